"""The config, the batch and the weights with which a new run would take its first step."""

from zlib import crc32

import numpy as np

from jaxtrain.config import Config
from jaxtrain.config.backends import with_checked_backends
from jaxtrain.config.load import validate
from jaxtrain.core.batch import PADDING, Batch, TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import pictures_of
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.user_source import Dataset
from jaxtrain.parallel import hosts
from jaxtrain.parallel.mesh import has_bfloat16
from jaxtrain.run.accumulation import with_accumulation
from jaxtrain.run.assets import load_pretrained
from jaxtrain.run.batches import first_batch
from jaxtrain.run.branch import Origin
from jaxtrain.run.changes import with_former_defaults
from jaxtrain.run.check.host_arrays import to_host
from jaxtrain.run.model_checks import check_vocabulary, vocab_size
from jaxtrain.run.planned import lay_out
from jaxtrain.run.sources import open_data
from jaxtrain.run.stages import carried_weights, gains_tower, is_new_stage
from jaxtrain.run.teacher import load_teacher, with_teacher
from jaxtrain.run.untrained import with_token_rows
from jaxtrain.training.abstract_state import original_path
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.step import Step

_FILLING = 0.01
"""The standard deviation that a weight of zeros is given."""


def open_inputs(config: Config, data: object) -> tuple[Config, Corpus | Dataset, Origin]:
    """What `open_run` settles for a new run, with no run folder."""
    hosts.check_same("config", config.model_dump())
    origin = Origin(name := config.run.start_from)
    if name and not origin.source:
        raise UserError(f"run.start_from={name} is neither a run folder nor one of its checkpoints")
    config = with_former_defaults(config, record := origin.record)
    config = config.with_dtype(hosts.from_primary(has_bfloat16))
    config, corpus = open_data(config, data, None, {}, record)
    config = hosts.together(lambda: with_token_rows(config, corpus, {}, record))
    hosts.check_same("data", corpus.digest)
    config = with_teacher(config, corpus.tokenizer, record)
    laid_out, mesh = lay_out(config)
    laid_out = with_accumulation(laid_out.with_teacher(config.teacher), mesh)
    return with_checked_backends(laid_out, mesh), corpus, origin


def host_batch(config: Config, corpus: Corpus | Dataset, step: Step) -> tuple[Batch, list[str]]:
    """The first batch, with two documents in every sequence of text, and notes on it."""
    check_vocabulary(config, corpus, vocab_size(config, corpus, step))
    batch = to_host(hosts.together(lambda: first_batch(config, corpus, step)))
    if not isinstance(batch, TextBatch):
        return batch, []
    is_real, first = batch.segments != PADDING, batch.segments[:, :1]
    cuts = is_real.sum(axis=1, keepdims=True) // 3 | 1  # Odd, so that it is inside a kernel's tile.
    is_second = is_real & (np.arange(is_real.shape[1]) >= cuts)
    is_second &= batch.segments.max(axis=1, keepdims=True) == first
    positions = np.where(is_second, batch.positions - cuts, batch.positions).astype(np.int32)
    count = is_second.any(axis=1).sum()
    note = f"{count} sequence(s) of one document were cut in two, to test the mask."
    notes = [note] if count else []
    if (pictures := pictures_of(batch)) and (pictures.sources == PADDING).all():
        notes.append("The first batch has no picture, so the tower was not tested.")
    return batch._replace(segments=batch.segments + is_second, positions=positions), notes


def first_state(config: Config, step: Step, origin: Origin, blocks: list[int] | None) -> TrainState:
    """The first weights, of these blocks if any are named, on the host.

    A trained weight of zeros gets small random values: while LoRA's B is 0, so is A's gradient.
    """
    step.reserve()
    source = origin.source
    before = validate(origin.record["config"]) if source else config
    if source and not is_new_stage(config, before):
        changing, constants = step.shapes.parts()
        wanted = {field: changing[field] for field in ("params", "buffers")}
        found, constants = hosts.together(lambda: source.read(wanted, constants))
        state = step.shapes._replace(**found, **constants)
    else:
        is_loaded = not source or gains_tower(config, before)
        weights = load_pretrained(config, step.shapes.weights)[0] if is_loaded else {}
        weights |= carried_weights(source, config, before, step.shapes) if source else {}
        state = step.init(weights, load_teacher(config, step.shapes.teacher))
    shapes = step.abstract.with_blocks(blocks).shapes if blocks else step.shapes

    def kept(field: str) -> Params:
        weights = getattr(state, field)
        return to_host({k: weights[original_path(k, blocks)] for k in getattr(shapes, field)})

    def filled(name: str, weight: np.ndarray) -> np.ndarray:
        if weight.any():
            return weight
        random = np.random.default_rng(crc32(name.encode()))
        return np.asarray(random.normal(0, _FILLING, weight.shape), weight.dtype)

    params = {name: filled(name, weight) for name, weight in kept("params").items()}
    others = map(kept, ("buffers", "frozen", "reference"))
    first = TrainState(np.zeros((), np.int32), params, (), *others)  # type: ignore[arg-type]
    return first._replace(teacher=to_host(state.teacher))
