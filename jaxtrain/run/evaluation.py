"""Evaluates a saved model on held-out data, for `jaxtrain eval`."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Self, get_args

import jax
import optax
from pydantic import BaseModel, ValidationError, model_validator

from jaxtrain.config import Config
from jaxtrain.config.backends import with_checked_backends
from jaxtrain.config.build import assemble_step
from jaxtrain.config.schema import amend
from jaxtrain.config.validate import check_layout
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import cache_dir, explain_os_errors
from jaxtrain.core.section import Section
from jaxtrain.core.types import Json
from jaxtrain.core.user_code import call
from jaxtrain.data.config import TOKENIZER_KEYS, DataConfig
from jaxtrain.data.corpus import Corpus, find_eval_files, prepare_eval
from jaxtrain.data.example_types import Document, Labelled, Preference, Tokens
from jaxtrain.data.readers import read_examples
from jaxtrain.data.reading import REPLIES, Reading, reading_of
from jaxtrain.data.resuming import Record, is_legacy, prepare_resumed
from jaxtrain.data.sampler import in_order
from jaxtrain.data.user_source import CheckedSource, Dataset
from jaxtrain.parallel import hosts
from jaxtrain.parallel.memory import explain_memory_errors
from jaxtrain.parallel.rules import shards
from jaxtrain.run.accumulation import with_trained_accumulation
from jaxtrain.run.assets import CLASSES, TRAINING
from jaxtrain.run.batches import batches_of
from jaxtrain.run.load_model import SavedModel
from jaxtrain.run.model_checks import check_vocabulary, vocab_size, with_checked_ids
from jaxtrain.run.picture_token import with_picture_token
from jaxtrain.run.sources import held_out_arrays, is_text, prepare_data
from jaxtrain.run.teacher import recorded_teacher
from jaxtrain.run.vocab_checks import (
    check_positions,
    fit_examples,
    fit_length,
    fit_vocabulary,
    position_limit,
)
from jaxtrain.training.hooks import evaluate
from jaxtrain.training.objectives.registry import POST_TRAINING, compares_replies, frozen_models_of

log = logging.getLogger(__name__)

KEYS = (
    *("data.*", "mesh.*", "eval.max_rows", "train.objective", "train.batch_size"),
    *("train.microbatches", "train.dtype", "train.attention", "train.scan", "moe.*"),
    *("train.linear_attention", "train.cross_entropy", "train.remat", "train.chunk_tokens"),
    *("pipeline.layers", "pipeline.keep_gathered", "precision.matmul", "precision.skip"),
    *("memory.stream", "memory.layers", "memory.dir", "model.max_positions"),
    *("model.factory", "model.args.*", "model.vision.min_pixels", "model.vision.max_pixels"),
    *(f"{name}.*" for name in POST_TRAINING if compares_replies(name)),
)


class _Trained(BaseModel):
    """What an export records of its run."""

    objective: str = "sft"
    settings: Json = {}
    """The objective's section."""
    data: DataConfig = DataConfig()

    @model_validator(mode="after")
    def _is_built_in(self) -> Self:
        if compares_replies(self.objective):
            _section(self.objective, self.settings)
        elif self.objective not in ("lm", "sft", *POST_TRAINING):
            raise ValueError(self.objective)
        return self


@explain_memory_errors(
    "lower train.batch_size or data.seq_len, set train.dtype=bfloat16, or split each sequence "
    "over devices with mesh.context"
)
def evaluate_model(saved: SavedModel) -> Json:
    """The objective's terms on `data.eval` or, without that, on the split that was held out."""
    saved = replace(saved, config=with_picture_token(saved.config))
    config, mesh = saved.config, saved.mesh()
    record = saved.run.read_record() if saved.run else {}
    _check_objective(config.train.objective, record)
    if not record and config.data.eval is None:
        raise UserError("name the data to evaluate on, with data.eval=FILE")
    if config.distill:
        config = _with_teacher(config, record)
    if record:
        _check_length(config, record)
    else:
        config = hosts.together(lambda: _as_trained(saved))
    open_data = _held_out_examples if config.data.source else _held_out_text
    config, corpus = hosts.together(lambda: open_data(saved, config, record))
    hosts.check_same("data", corpus.eval_digest)
    if not (held_out := corpus.eval):
        raise UserError("there is no held-out data; set data.eval to the files to evaluate on")
    count = min(len(held_out), config.eval.max_rows or len(held_out))
    if count < len(held_out):
        log.info("eval.max_rows takes the first %d of those", count)

    config = with_trained_accumulation(config, record)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        size = config.train.batch_size
        size += -size % (shards("rows") * config.train.microbatch_count)
    memory = {"dir": config.memory.dir or str(cache_dir())}
    config = amend(config, train={"batch_size": size}, memory=memory)
    check_layout(config, mesh)
    step = assemble_step(with_checked_backends(config, mesh), mesh, None, None, optax.identity())
    check_vocabulary(config, corpus, vocab_size(config, corpus, step))
    source = with_checked_ids(in_order(held_out, count), config, corpus, step)
    batches = batches_of(source, range(count), config, corpus, step)
    results = evaluate(step, saved.state(step.shapes), batches)
    if step.unit == "tokens":
        perplexity = math.exp(min(results["cross_entropy" if config.distill else "loss"], 700))
        results = {"loss": results["loss"], "perplexity": perplexity, **results}
    return results


def _check_objective(name: str, record: Record) -> None:
    """Refuses an objective whose loss needs more than the saved model and the data."""
    needed = frozen_models_of(name)
    held = frozen_models_of(record["config"]["train"]["objective"]) if record else ()
    if missing := [model for model in needed if model not in held]:
        raise UserError(
            f"train.objective={name} needs a run of {name}, which holds the {missing[0]} model"
        )
    if name in POST_TRAINING and not (needed or compares_replies(name)):
        raise UserError(
            f"train.objective={name} is scored by its rewards, which the run logs as eval_reward; "
            "give train.objective=sft and data.eval=FILE for the loss on that file's replies"
        )


def _with_teacher(config: Config, record: Record) -> Config:
    """A run of distill, set to compare with its teacher on the given text, and to sample none."""
    if config.distill and config.distill.on_policy == 1 and config.data.eval is None:
        raise UserError("this run held out only prompts; name chats or text with data.eval=FILE")
    return amend(config, distill={"on_policy": 0.0}).with_teacher(recorded_teacher(record))


def _check_length(config: Config, record: Record) -> None:
    model, trained = config.model, record["config"]
    has_table = getattr(model, "learns_positions", False)
    if has_table and position_limit(config) != trained["model"]["max_positions"]:
        raise UserError(f"a {model.family} has a table of positions; leave model.max_positions out")
    if config.data.seq_len != (seq_len := trained["data"]["seq_len"]):
        check_positions(config)
    if model.family == "custom" and config.data.seq_len > seq_len:
        log.warning("the model was trained on %d positions, and may not have more", seq_len)


def _as_trained(saved: SavedModel) -> Config:
    """The config of an export, which takes its run's objective and packing unless they are given.

    A model that does not say how it was trained is scored on the replies, if the data has any.
    """
    config, facts = saved.config, saved.assets.read_json(TRAINING, if_cached=True) or {}
    check_positions(config)
    try:
        trained = _Trained.model_validate(facts)
    except ValidationError:
        raise UserError(
            f"{TRAINING} of {saved.name} is not as an export has it; remove it"
        ) from None
    data = trained.data
    keys = ({"seq_len", "pack", "overlong"} & data.model_fields_set) - config.data.model_fields_set
    config = amend(config, data={key: getattr(data, key) for key in keys})
    if "objective" not in config.train.model_fields_set:
        name = _default_objective(saved.name, trained if facts else None, config.data)
        config = amend(config, train={"objective": name})
    if (name := config.train.objective) != trained.objective or not compares_replies(name):
        return config
    given = own.model_dump(exclude_unset=True) if (own := getattr(config, name)) else {}
    section = _section(name, trained.settings | given)
    return config.model_copy(update={name: section})


def _section(name: str, keys: Json) -> Section:
    kind: type[Section] = get_args(Config.model_fields[name].annotation)[0]
    return kind.model_validate(keys)


def _default_objective(name: str, trained: _Trained | None, data: DataConfig) -> str:
    """The run's objective, if `data.eval` has what that compares, or else a cross-entropy."""
    objective = trained.objective if trained else "sft"
    kinds = _first_kinds(data, reading_of(objective))
    if compares_replies(objective) and kinds & {Preference, Labelled}:
        if frozen_models_of(objective):
            raise UserError(
                f"{name} was trained with {objective}, whose loss needs the run's reference model; "
                "evaluate the run, or give train.objective=sft to score the chosen replies"
            )
        return objective
    is_text = not kinds - {Document} or (kinds <= {Document, Tokens} and not trained)
    return "lm" if is_text or objective == "lm" else "sft"


def _first_kinds(data: DataConfig, as_trained: Reading) -> set[type]:
    """The type of the first example of each file of `data.eval`."""
    with explain_os_errors("read data.eval", UserError):
        (files,) = find_eval_files(data).eval

        def kinds(reading: Reading) -> set[type]:
            each = (read_examples(p, files.options, reading=reading) for p in files.paths)
            return {type(example) for examples in each for _, example in islice(examples, 1)}

        with suppress(UserError):  # The records may have no labels.
            return kinds(as_trained)
        return kinds(REPLIES)


def _held_out_text(
    saved: SavedModel, config: Config, record: Record
) -> tuple[Config, Corpus | Dataset]:
    """A corpus whose `eval` is `data.eval` or, without that, what the run held out."""
    data, objective, limit = config.data, config.train.text_objective, position_limit(config)
    corpus = None if data.eval is None else prepare_eval(data, objective, limit)
    if not corpus and is_legacy(record):  # Its store is named for the original tokenizer's files.
        original = {key: record["config"]["data"][key] for key in TOKENIZER_KEYS}
        with suppress(UserError):
            corpus = prepare_resumed(data.model_copy(update=original), objective, limit, record)
    corpus = corpus or prepare_resumed(data, objective, limit, record)
    _check_same_split(saved, corpus, record)
    config, name = fit_length(config, corpus.config), config.train.objective
    fit_vocabulary(config, corpus)
    log.info("Under train.objective=%s, in sequences of %d", name, config.data.seq_len)
    for line in corpus.describe():
        log.info("%s", line)
    return config, corpus


def _held_out_examples(
    saved: SavedModel, config: Config, record: Record
) -> tuple[Config, Corpus | Dataset]:
    """The same for images or a user's source."""
    data = config.data
    has_own = data.source and data.source != "images" and data.eval is not None
    own = call("data.source", str(data.source), data.eval) if has_own else None
    if has_own and not is_text(config, own):  # It needs no data.train.
        source = CheckedSource("the held-out data", held_out_arrays(own))
        config = fit_examples(config, source.shapes)
        dataset: Corpus | Dataset = Dataset(source, source, source.digest, source.digest)
    else:
        config, dataset = prepare_data(config, record=record)
        _check_same_split(saved, dataset, record)
    if data.source == "images" and isinstance(dataset, Dataset):
        trained = saved.assets.read_json(CLASSES) or {}
        if trained.get("classes") != [*dataset.train.source.classes]:
            raise UserError(
                f"data.train has other classes than {saved.assets.name}/{CLASSES}, so the labels "
                "would be wrong; set it to the images that the run was trained on"
            )
    log.info("Under train.objective=%s", config.train.objective)
    return config, dataset


def _check_same_split(saved: SavedModel, corpus: Corpus | Dataset, record: Record) -> None:
    if saved.config.data.eval is None and record["data"] not in corpus.digests:
        raise UserError(
            f"data.train, as it is now and with these keys, is not what {saved.name} split, so "
            "what it held out is not known; name the data to evaluate on, with data.eval=FILE"
        )
