"""Prepares the text of a new run, or of a resumed or branched one as the recorded run had it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import cache_dir
from jaxtrain.core.types import Json
from jaxtrain.data import legacy
from jaxtrain.data.config import RECORD_KEYS, DataConfig
from jaxtrain.data.corpus import Corpus, prepare
from jaxtrain.data.hf_datasets import Catalog, is_iterable
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.store.holdout import RULES
from jaxtrain.data.store.token_store import Encode, Store, build_store
from jaxtrain.data.streams.text import prepare_streamed
from jaxtrain.data.tokenization.tokenizer import Tokenizer

Record = Json
"""A run's `run.json`."""
Given = Mapping[str, object] | None
"""The program's own data sets, by the names that stand for them in `data.train` and `data.eval`."""


def is_legacy(record: Record) -> bool:
    """Whether there is a run, and it began under version 1 of the data rules."""
    return bool(record) and _rules_of(record) == legacy.RULES


def _rules_of(record: Record) -> int:
    return int(record.get("data_rules", legacy.RULES))


def as_recorded(config: DataConfig, record: Record) -> DataConfig:
    """`config`, with the keys that it leaves unset as the recorded run resolved them."""
    recorded, kept = record["config"]["data"], {}
    if not config.has_seq_len:
        kept["seq_len"] = recorded["seq_len"]
    if not config.patches and recorded.get("patches"):
        kept["patches"] = recorded["patches"]
    if config.overlong is None and is_legacy(record) and recorded.get("overlong") == "cut":
        kept["overlong"] = "cut"  # Which was the default.
    return config.model_copy(update=kept)


def prepare_text(
    config: DataConfig,
    objective: str,
    limit: int | None,
    record: Record,
    given: Given = None,
    encode: Encode = build_store,
) -> Corpus:
    """The corpus, streamed or not, under the rules and the hub revisions of any `record`."""
    is_streamed = config.stream or is_iterable((given or {}).get(str(config.train)))
    catalog = Catalog(is_streamed, record.get("data_revisions"), given)
    if is_streamed:
        return prepare_streamed(config, objective, limit, catalog)
    if config.first_set("shuffle_buffer"):
        raise UserError("data.shuffle_buffer needs data.stream=true; set that, or remove it")
    rules = _rules_of(record) if record else RULES
    return prepare(config, objective, limit, rules, encode, catalog)


def prepare_resumed(
    config: DataConfig, objective: str, limit: int | None, record: Record, given: Given = None
) -> Corpus:
    """The corpus of a resumed run. The caller compares its digest with the record's."""
    config = as_recorded(config, record)
    if not is_legacy(record):
        as_it_began = partial(build_store, began_under=_rules_of(record))
        return prepare_text(config, objective, limit, record, given, as_it_began)
    missing: list[Path] = []

    def encode(files: list[Path], options: ReadOptions, tokenizer: Tokenizer, kind: str) -> Store:
        # A version 1 store follows none of the keys that were added later.
        is_usable = not config.first_set(*RECORD_KEYS)
        if is_usable and (store := legacy.find_store(files, options, tokenizer, kind)):
            return store
        missing.append(files[0])
        return build_store(files, options, tokenizer, kind)

    try:
        corpus = prepare(config, objective, limit, legacy.RULES, encode)
    except UserError as error:
        if not missing:
            raise
        raise _lost_store_error(missing[0], f"this release refuses the data ({error})") from None
    recorded = record["config"]["data"]
    is_packed_alike = all(getattr(config, key) == recorded[key] for key in ("seq_len", "pack"))
    if missing and is_packed_alike and corpus.digest != record["data"]:
        raise _lost_store_error(
            missing[0],
            "this release makes other tokens of the data (data.blank_replies=train and "
            "data.reasoning=drop read blank replies and reasoning as that one did)",
        )
    return corpus


def prepare_branch(
    config: DataConfig, objective: str, limit: int | None, record: Record, given: Given = None
) -> Corpus:
    """The corpus of a new run that starts from the recorded one.

    If today's tokens are those of a run under earlier rules, it keeps that run's split and
    sequences, and so can continue from its position.
    """
    is_same = config.train == record["config"]["data"]["train"]
    if _rules_of(record) < RULES and is_same and not config.stream:
        with suppress(UserError):
            corpus = prepare_text(as_recorded(config, record), objective, limit, record)
            if corpus.digest == record["data"]:
                return corpus
    return prepare_text(config, objective, limit, record | {"data_rules": RULES}, given)


def _lost_store_error(file: Path, today: str) -> UserError:
    """The error for a run whose old token store is gone, and cannot be made again."""
    return UserError(
        f"this run began under an earlier jaxtrain, and {cache_dir()} has no token store from then "
        f"for {file} as it is now, with this tokenizer and these keys; {today}. If you changed any "
        "of them, change it back. Otherwise set JAXTRAIN_CACHE to the cache that the run used, or "
        "make the store again with `jaxtrain prepare` of that release. To go on with today's "
        "tokens, name this run as run.start_from, with another run.dir"
    )
