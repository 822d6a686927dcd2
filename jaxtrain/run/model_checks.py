"""Checks a built language model: that it has the data's token ids, and that it is causal.

A device reports no id that is out of range, and a model that sees its targets just has a low loss.
"""

import logging
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.config import Config
from jaxtrain.core.batch import Batch, TextBatch, as_text, data_of, offsets_in_segments
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import PyTree
from jaxtrain.core.user_code import blamed_on, describe
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.loader import load_batches
from jaxtrain.data.sampler import BatchSource
from jaxtrain.data.streams.stream import StreamedDataset
from jaxtrain.data.user_source import Dataset
from jaxtrain.models.plain_module import methods_of
from jaxtrain.models.predictions import Predictions
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.hosts import from_primary
from jaxtrain.planner import present
from jaxtrain.run.sources import abstract_batch
from jaxtrain.run.vocab_checks import position_limit
from jaxtrain.training.objectives import TokenObjective
from jaxtrain.training.objectives.distill import Distillation
from jaxtrain.training.objectives.grpo import GroupRelativePolicy
from jaxtrain.training.objectives.lm import LanguageModelling
from jaxtrain.training.objectives.pairs import PreferenceObjective
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)

_TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2}
"""The leak that is allowed, relative to the intended change. A mask leaks 0, and an FFT rounds."""
_IF_MEANT = "If that is meant, name an objective of your own with train.objective"

_CAUSAL = (LanguageModelling, PreferenceObjective, Distillation, GroupRelativePolicy)
_NO_TARGET = -100
"""As in transformers. `as_text` gives such a target the weight 0."""


def vocab_size(config: Config, corpus: Corpus | Dataset, step: Step) -> int | None:
    """The model's logits for each token, or None if nothing takes it for a language model."""
    if size := getattr(config.model, "vocab_size", None):
        return int(size)
    objective = step.engine.loss.objective
    if not isinstance(objective, TokenObjective):
        if not config.sample:
            return None
        objective = LanguageModelling()

    def logits(weights: Params, batch: Batch) -> jax.Array | None:
        batch = step.engine.loss.prepare(batch)
        with blamed_on("the model", lambda: f" on a batch of {describe(batch)}"):
            outputs = objective.call(step.abstract.model(weights), batch, None)
        return outputs.logits() if isinstance(outputs, Predictions) else None

    batch = abstract_batch(config, corpus, config.train.microbatch_size)
    with jax.sharding.use_abstract_mesh(step.engine.mesh.abstract_mesh):
        shape = jax.eval_shape(logits, step.abstract.shapes.weights, batch)
    return None if shape is None else shape.shape[-1]


def check_vocabulary(config: Config, corpus: Corpus | Dataset, size: int | None) -> None:
    """Refuses data that is known ahead to have ids beyond a vocabulary of `size`."""
    if isinstance(corpus, Dataset):
        for part in filter(None, (corpus.train, corpus.eval)):
            _check_ids(part.source, _limits(config, size))
    elif size and not config.pretrained and size < corpus.vocab_size:
        owner = f"the tokenizer {corpus.tokenizer.name}" if corpus.tokenizer else "the data"
        raise UserError(
            f"the model gives {size} logits for each token, and {owner} has {corpus.vocab_size} "
            "ids; make its embedding and its output layer that large"
        )


def with_checked_ids(
    source: BatchSource, config: Config, corpus: Corpus | Dataset, step: Step
) -> BatchSource:
    """`source` with each batch's ids checked, if they are not from a token store."""
    if isinstance(corpus, Corpus):
        return source
    check = id_check(config, corpus, step)

    def checked(indices: np.ndarray) -> Batch:
        check(batch := source(indices))
        return batch

    return checked


def id_check(config: Config, corpus: Corpus | Dataset, step: Step) -> Callable[[Batch], None]:
    """A function that refuses a batch with an id that the model does not have."""
    limits = _limits(config, vocab_size(config, corpus, step))
    return lambda batch: _check_ids(
        batch._asdict() if isinstance(batch, TextBatch) else data_of(batch), limits
    )


def _limits(config: Config, size: int | None) -> dict[str, int]:
    """The size of the table that each field of an example indexes."""
    limits = dict.fromkeys(("tokens", "targets"), size) if size else {}
    if getattr(config.model, "learns_positions", False):
        limits["positions"] = position_limit(config) or config.data.seq_len
    return limits


def _check_ids(examples: PyTree, limits: dict[str, int]) -> None:
    for name in sorted(limits.keys() & examples.keys()) if isinstance(examples, dict) else ():
        ids = examples[name]
        ids = np.where(ids == _NO_TARGET, 0, ids) if name == "targets" else ids
        least, most = ids.min(), ids.max()
        if least < 0 or most >= limits[name]:
            fix = f"write {_NO_TARGET} for no target" if least < 0 else "the model"
            raise UserError(
                f"the examples' {name} have the id {least if least < 0 else most}, and the model "
                f"takes 0 to {limits[name] - 1}; correct the data, or {fix}"
            )


def check_causality(
    step: Step, state: TrainState, corpus: Corpus | Dataset, seq_len: int, vocab_size: int
) -> None:
    """Refuses a model that sees future tokens or, on preferences, other segments.

    It changes one side of each sequence, and compares the token losses on the other side. All
    processes call it.
    """
    loss, mesh = step.engine.loss, step.engine.mesh
    is_ours = isinstance(loss.objective, _CAUSAL)
    if not is_ours or seq_len < 2 or methods_of(step.abstract.model()).is_built_in:
        return
    if not step.engine.is_one_program and not from_primary(lambda: _fits_one_device(step.shapes)):
        log.warning("the model is too large to be probed whole; make sure that it is causal")
        return
    graph, *weights = nnx.split(step.model(state), nnx.Param, ...)
    size, ids = loss.batch_size // loss.microbatches, min(vocab_size, 32)
    index, examples = np.arange(seq_len, dtype=np.int32), np.arange(size, dtype=np.int32)[:, None]

    def token_losses(
        params: nnx.State,
        rest: nnx.State,
        batch: PyTree,
        is_changed: jax.Array,
        segments: jax.Array,
    ) -> jax.Array:
        plain = (7 * jnp.asarray(index) + examples) % ids
        tokens = jnp.where(is_changed, ids // 2, plain)  # Equal, or attention averages them out.
        positions, weights = offsets_in_segments(segments), jnp.ones(tokens.shape)
        targets, extras = jnp.roll(tokens, -1, axis=1), as_text(batch).extras if batch else {}
        text = TextBatch(tokens, targets, positions, segments, weights, extras)
        model = nnx.merge(graph, jax.tree.map(_nonzero, params), rest, copy=True)
        return loss.objective.call(model, text, None).token_losses(plain)

    program = jit_on(mesh, token_losses, NamedSharding(mesh, PartitionSpec()))
    batch = None
    if isinstance(corpus, Dataset):  # The model may read any of its fields.
        source = corpus.blanks if isinstance(corpus, StreamedDataset) else corpus.source(0, size)
        ((_, batch),) = load_batches(source, range(size), size, step.batch_sharding)

    def leaks(is_changed: np.ndarray, segments: np.ndarray) -> bool:
        before, after = (
            np.asarray(program(*weights, batch, mask, segments.astype(np.int32)))
            for mask in (np.zeros_like(is_changed), is_changed)
        )
        change = np.abs(after - before)
        allowed = _TOLERANCES[loss.execution.dtype] * change[is_changed].max() + 1e-5
        return bool(change[~is_changed].max() > allowed)

    # Each sequence is cut at another place, for a model that leaks only within chunks.
    is_late = index > (seq_len // 2 + examples) % (seq_len - 1)
    if leaks(is_late, np.zeros_like(is_late)):
        raise UserError(
            "the model sees future tokens: its logits at a position change with later tokens, so "
            f"it would learn to copy its targets; give it a causal mask. {_IF_MEANT}"
        )
    if isinstance(loss.objective, PreferenceObjective) and leaks(~is_late, is_late):
        raise UserError(
            "the model lets the segments of a sequence see each other, and the replies that "
            "are compared share one; attend only where batch.segments are equal, and take "
            f"positions from batch.positions. {_IF_MEANT}"
        )


def _nonzero(weight: jax.Array) -> jax.Array:
    """The weight, or a pattern if it starts as zeros, which would hide the layers before it."""
    if not jnp.issubdtype(weight.dtype, jnp.floating):
        return weight
    pattern = 0.05 * jnp.sin(jnp.arange(weight.size, dtype=jnp.float32)).reshape(weight.shape)
    return jnp.where(weight.any(), weight, pattern.astype(weight.dtype))


def _fits_one_device(shapes: TrainState) -> bool:
    """Whether the weights of all stages or offloaded layers fit together, with room to compute."""
    size = sum(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves(shapes.weights))
    return 4 * size <= (present.device_limit() or math.inf)
