"""Opens a run's data: text, images, or the user's own."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard
from uuid import uuid4

import jax
from jax.sharding import Sharding

from jaxtrain.config import Config
from jaxtrain.config.prefixes import with_sampled_prefixes
from jaxtrain.config.schema import amend
from jaxtrain.config.text_batches import abstract_text
from jaxtrain.core import user_code
from jaxtrain.core.batch import Batch
from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.data.config import TOKENIZER_KEYS, DataConfig
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.failures import explain_failures
from jaxtrain.data.given_records import Records
from jaxtrain.data.hf_datasets import first_row, is_dataset, is_iterable
from jaxtrain.data.hf_pictures import undecoded, without_ignored
from jaxtrain.data.prompts.corpus import PromptCorpus
from jaxtrain.data.resuming import (
    Given,
    Record,
    as_recorded,
    is_legacy,
    prepare_branch,
    prepare_resumed,
    prepare_text,
)
from jaxtrain.data.store.verifying import looking_once
from jaxtrain.data.streams.rows import RowStream, read_rows, stacked
from jaxtrain.data.streams.stream import CheckedStream, Stream, StreamedDataset
from jaxtrain.data.streams.text import StreamedCorpus
from jaxtrain.data.user_source import Dataset
from jaxtrain.models.peft.sections import tokenizer_of
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.parallel.hosts import from_primary, together
from jaxtrain.run.picture_token import with_found_pictures, with_picture_token
from jaxtrain.run.prompt_data import fit_prompts, read_prompts, sampled_tokens
from jaxtrain.run.vocab_checks import (
    check_positions,
    check_tokenizer,
    fit_examples,
    fit_length,
    fit_vocabulary,
    position_limit,
    with_recorded_positions,
)

Streamed = StreamedCorpus | StreamedDataset
"""Data that comes from a stream, whose state the checkpoints hold."""

_TRAIN, _HELD_OUT = "the training data", "the held-out data"


def prepare_data(
    config: Config,
    train: object = None,
    held_out: object = None,
    record: Record | None = None,
    origin: Record | None = None,
) -> tuple[Config, Corpus | Dataset]:
    """The config with the sizes that follow from the data, and the data, for one process alone.

    Args:
      train, held_out: the sources that a program gives, if any.
      record: that of the run, if it has trained.
      origin: for a new run, the record of `run.start_from`.
    """
    train, held_out = _own_data(config, train, held_out)
    train = _checked(train, lambda describe: describe())
    return _fitted(*_prepare(config, train, held_out, record or {}, origin or {}), config.data)


def open_data(
    config: Config, train: object, held_out: object, record: Record, origin: Record
) -> tuple[Config, Corpus | Dataset]:
    """As `prepare_data`, on all processes, of which only the primary touches a user's stream."""
    train, held_out = together(partial(_own_data, config, train, held_out))
    train = _checked(train, from_primary)
    is_shared = config.is_decoder and config.decoder.vision and jax.process_count() > 1
    with looking_once(from_primary(lambda: uuid4().hex) if is_shared else None):
        fitted, corpus = together(partial(_prepare, config, train, held_out, record, origin))
    return _fitted(with_sampled_prefixes(fitted, corpus), corpus, config.data)


def _fitted(
    config: Config, corpus: Corpus | Dataset, asked: DataConfig
) -> tuple[Config, Corpus | Dataset]:
    if isinstance(corpus, PromptCorpus):
        config, corpus = fit_prompts(config, corpus)
    return (
        with_found_pictures(config, corpus, asked) if isinstance(corpus, Corpus) else config
    ), corpus


def is_text(config: Config, source: object) -> bool:
    """Whether a source is a data set of records for the tokenizer, and not one of arrays."""
    if not is_dataset(source):
        return isinstance(source, Records)
    with explain_failures("reading the data set"):
        return is_text_row(config, first_row(undecoded(source) if config.is_decoder else source))


def is_text_row(config: Config, row: Json) -> bool:
    """Whether a row is a record for the tokenizer, and not an example's arrays."""
    if config.is_decoder:
        return not {"tokens", "targets"} <= row.keys()
    return any(isinstance(leaf, str) for leaf in jax.tree.leaves(row))


def _own_data(config: Config, train: object, held_out: object) -> tuple[object, object]:
    """The program's sources, or those of the factory that `data.source` names, or None."""
    data = config.data
    if train is None and held_out is not None and (data.source or not is_text(config, held_out)):
        raise UserError("there is eval_data, and no data; give both, or set data.eval")
    if train is None and held_out is not None:
        _refuse_key(data.first_set("eval"))
    if train is not None:
        has_eval_files = held_out is None and is_text(config, train)
        _refuse_key(data.first_set("train", "source", *() if has_eval_files else ["eval"]))
    elif data.source and data.source != "images":
        arguments = [] if data.train is None else [data.train]
        train = user_code.call("data.source", data.source, *arguments)
        held_out = data.eval and user_code.call("data.source", data.source, data.eval)
    if is_iterable(train) and not is_text(config, train):
        held_out = held_out_arrays(held_out)  # It may be the same object, which a thread will read.
        with explain_failures("reading the IterableDataset"):
            train = RowStream(train)
    return train, held_out


def _checked(train: object, once: Callable[[Callable[[], str]], str]) -> object:
    return CheckedStream(train, once) if _is_stream(train) else train


def _is_stream(source: object) -> TypeGuard[Stream]:
    """Whether it is a `Stream`. An `IterableDataset` has methods of the same names, and is none."""
    return isinstance(source, Stream) and not is_iterable(source)


def _refuse_key(key: str | None) -> None:
    if key:
        raise UserError(
            f"the program gives its own data, so data.{key} would be ignored; remove it"
        )


def _prepare(
    config: Config, train: object, held_out: object, record: Record, origin: Record
) -> tuple[Config, Corpus | Dataset]:
    config = with_recorded_positions(config, record or origin)
    is_iterated = isinstance(train, CheckedStream) or is_iterable(train)
    if config.train.epochs is not None and (is_iterated or config.data.stream):
        raise UserError("a stream has no length for train.epochs; set train.steps, and it to null")
    if is_text(config, held_out if train is None else train):
        return _prepare_records(config, train, held_out, record, origin)
    if train is None and config.data.source is None:
        return _prepare_text(config, record, origin)
    if sampled_tokens(config):
        raise UserError(
            f"train.objective={config.train.objective} samples completions of prompts, and the "
            "data is arrays; give files, a list of records or a datasets.Dataset"
        )
    return _prepare_arrays(config, train, held_out, record, origin)


def _prepare_records(
    config: Config, train: object, held_out: object, record: Record, origin: Record
) -> tuple[Config, Corpus]:
    """Prepares a program's data sets as text, under names that stand in for paths."""
    data, names, given = config.data, {} if train is None else {"train": _TRAIN}, {_TRAIN: train}
    if held_out is not None:
        if not (is_dataset(held_out) or isinstance(held_out, Records)):
            raise UserError(
                f"the training data is a data set of records, and the held-out data is "
                f"{user_code.describe(held_out):.200}; make that a datasets.Dataset too"
            )
        if data.eval_fraction:
            raise UserError("there is held-out data already; set data.eval_fraction=null")
        names["eval"], given[_HELD_OUT] = _HELD_OUT, held_out
    given = {
        name: x.path if isinstance(x, Records) else without_ignored(x, data.ignore)
        for name, x in given.items()
    }
    config, corpus = _prepare_text(amend(config, data=names), record, origin, given)
    return amend(config, data={key: getattr(data, key) for key in names}), corpus


def _prepare_arrays(
    config: Config, train: object, held_out: object, record: Record, origin: Record
) -> tuple[Config, Dataset]:
    data, earlier = config.data, record or origin
    if data.source == "images":
        from jaxtrain.data.images import open_images  # Pillow is slow to import.

        train, held_out = open_images(data, is_legacy(record))
        config = _fit_images(config, image_shape=train.shape, classes=len(train.classes))
    elif ("data", "tokenizer") in config.keys_of_pretrained:
        config = amend(config, data={"tokenizer": None})
    if data.source and (key := config.data.first_of_text()):
        raise UserError(f"data.{key} is for text, and data.source={data.source}; remove it")
    _refuse_key(config.data.first_of_text())
    held_out = held_out_arrays(held_out)
    if not isinstance(train, CheckedStream):
        dataset = Dataset.of(train, held_out, data.eval_fraction)
    elif data.eval_fraction:
        raise UserError("a stream has no length for data.eval_fraction; give held-out data instead")
    else:
        dataset = StreamedDataset.of_stream(train, held_out)
    is_same = earlier.get("data") in dataset.digests
    seq_len = earlier["config"]["data"]["seq_len"] if is_same else None
    config = fit_examples(config, dataset.train.shapes, seq_len)
    if record:
        config = config.model_copy(update={"data": as_recorded(config.data, record)})
    return config, dataset


def held_out_arrays(held_out: Any) -> object:
    """A held-out source that can be indexed. An `IterableDataset` is read whole."""
    if _is_stream(held_out):
        raise UserError("held-out data must stay the same, and so is no stream; give take's arrays")
    if not is_iterable(held_out):
        return held_out
    with explain_failures(f"reading {_HELD_OUT}"):
        return stacked(_HELD_OUT, [*read_rows(held_out, {}, False)])


def abstract_batch(
    config: Config, corpus: Corpus | Dataset, size: int, sharding: Sharding | None = None
) -> Batch:
    """The shapes of a batch of `size` examples."""
    if isinstance(corpus, Dataset):
        return corpus.abstract(size, sharding)
    return abstract_text(config, size, sharding)


def _prepare_text(
    config: Config, record: Record, origin: Record, given: Given = None
) -> tuple[Config, Corpus]:
    if isinstance(config.model, VisionConfig):
        raise UserError(f"a {config.model.family} takes images; set data.source=images")
    config = with_picture_token(config)
    data, objective, limit = config.data, config.train.text_objective, position_limit(config)

    # What a run has already trained with is not refused later.
    recorded = record["config"]["data"] if record else {}
    if recorded.get("seq_len") != data.seq_len and data.has_seq_len:
        check_positions(config)
    is_same = recorded and all(recorded[key] == getattr(data, key) for key in TOKENIZER_KEYS)
    if config.pretrained and not is_same:
        check_tokenizer(data, Repository(tokenizer_of(config.pretrained, config.lora_init)))

    if sampled_tokens(config):  # `fit_prompts` follows, since it may need all processes.
        return config, read_prompts(config, record, origin, given)
    if record:
        corpus = prepare_resumed(data, objective, limit, record, given)
    elif origin:
        corpus = prepare_branch(data, objective, limit, origin, given)
    else:
        corpus = prepare_text(data, objective, limit, {}, given)
    has_no_vocabulary = config.is_decoder and not (corpus.tokenizer or config.decoder.vocab_size)
    if has_no_vocabulary and isinstance(corpus, StreamedCorpus):
        raise UserError("a stream's largest token id is not known ahead; set model.vocab_size")
    config = fit_length(config, corpus.config)
    if config.sample and not corpus.tokenizer:
        raise UserError("the sample needs a tokenizer; set data.tokenizer, or sample=null")
    return fit_vocabulary(config, corpus), corpus


def _fit_images(config: Config, **sizes: object) -> Config:
    if not isinstance(config.model, VisionConfig):
        return config
    for key, size in sizes.items():
        if (own := getattr(config.model, key)) not in (None, size):
            raise UserError(f"model.{key} is {own}, and the images have {size}; leave it out")
    return amend(config, model=sizes)
