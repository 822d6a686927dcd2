"""The `data` section."""

import math
from collections import Counter
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, PlainValidator, PrivateAttr, model_validator

from jaxtrain.core.errors import suggest
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.core.section import BelowOne, Natural, Section, Several, Text
from jaxtrain.core.types import Json
from jaxtrain.core.user_code import is_import_path
from jaxtrain.data.readers.keys import COLUMNS
from jaxtrain.data.readers.options import NO_TOWER, ReadOptions

_READER_KEYS = ("encoding", "tsv_quotes", "on_error", "blank_replies", "ignore")
RECORD_KEYS = (*_READER_KEYS, "template_args", "reasoning")
"""The keys that decide a record's tokens, beside its columns and the tokenizer."""
TOKENIZER_KEYS = ("tokenizer", "eos_token", "chat_template")
_TEXT_KEYS = (
    *("columns", *RECORD_KEYS, *TOKENIZER_KEYS, "new_tokens", "pack", "stream", "shuffle_buffer"),
    *("image_folder", "image_urls"),
)
_IMAGE_KEYS = ("image_size", "channels", "classes")


class SourceConfig(NamedTuple):
    """One entry of a mixture."""

    path: str | list[str]
    weight: float | None = None
    columns: dict[str, str] | None = None


def _check_paths(value: object, whose: str = "") -> object:
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str) and item and "\0" not in item for item in items):
        raise ValueError(
            f"{whose}must be a file, a folder, a glob, or a list of them; found {value!r:.80}"
        )
    return value


def _check_columns(value: object, whose: str = "") -> object:
    if not (isinstance(value, dict) and all(isinstance(v, str) and v for v in value.values())):
        raise ValueError(
            f"{whose}must give the file's name for each column, as in {{text: body}}; "
            f"found {value!r:.80}"
        )
    for key in value:
        if key not in COLUMNS:
            raise ValueError(
                f"{whose}has the unknown key {key!r:.80}; {suggest(str(key), COLUMNS)}"
            )
    return value


def _check_sources(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("takes its sources in a list, as in [{path: a.jsonl, weight: 2}, ...]")
    if not (entries := _mixture(value)):
        return _check_paths(value)
    for number, entry in enumerate(entries, 1):
        for key in entry:
            if key not in SourceConfig._fields:
                advice = suggest(str(key), SourceConfig._fields)
                raise ValueError(f"has the unknown key {key!r:.80} in source {number}; {advice}")
        whose = f"has a source, number {number}, whose "
        _check_paths(entry.get("path"), f"{whose}path ")
        if entry.get("columns") is not None:
            _check_columns(entry["columns"], f"{whose}columns: ")
        weight = entry.get("weight")
        if weight is not None and not (type(weight) in (int, float) and 0 < weight < math.inf):
            raise ValueError(f"{whose}weight must be a number above 0; found {weight!r:.80}")
    if len({entry.get("weight") is None for entry in entries}) > 1:
        raise ValueError("gives only some sources a weight; give one to all of them, or to none")
    return value


def _mixture(value: object) -> list[Json]:
    """The entries of a mixture of sources, or none if `value` is only paths."""
    if not (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        return []
    return [item if isinstance(item, dict) else {"path": item} for item in value]


Paths = Annotated[str | list[str], PlainValidator(lambda value: _check_paths(value))]
Columns = Annotated[dict[str, str], PlainValidator(lambda value: _check_columns(value))]
Sources = Annotated[str | list[str | Json], PlainValidator(_check_sources)]


class DataConfig(Section):
    train: Sources | None = None
    """A file, folder, glob or `hf://` name, or a list of them or of `{path, weight, columns}`."""
    eval: Paths | None = None
    """A file, a folder, a glob, an `hf://` name, or a list of them, to evaluate on."""
    eval_fraction: BelowOne | None = None
    """Held out of `train` when there is no `eval`. Text has [a default](data.md#held-out-data)."""
    columns: Columns | None = None
    """The files' own names for their columns, as in `{prompt: question, completion: answer}`."""
    ignore: Several[Text] = ()
    """Keys of records and turns that are not to be read, as in `[notes, difficulty]`."""
    encoding: Text | None = None
    """The encoding of text, JSON and CSV files that are not UTF-8 and have no BOM, as `cp1251`."""
    tsv_quotes: bool | None = None
    """Whether a TSV's cells are quoted as in CSV. By default the file must show it."""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` passes over broken records and a folder's unreadable files, and counts them."""
    blank_replies: Literal["skip", "train"] = "skip"
    """An empty reply is left out and counted, unless this is `train`."""
    tokenizer: Text | None = None
    """`bytes`, a `tokenizer.json`, a folder or a hub name. By default the model's, or `bytes`."""
    new_tokens: Several[str] = ()
    """Texts to [add to the tokenizer](chat.md#new-tokens) and the model, as in `["<tool>"]`."""
    new_token_ids: Several[Natural] = ()
    """Their ids, which a run takes from the tokenizer and records. If given, they must match."""
    eos_token: Text | None = None
    """The token that ends each document. By default the tokenizer's own."""
    chat_template: Text | None = None
    """A Jinja file that replaces the tokenizer's own chat template."""
    template_args: dict[str, JsonValue] | None = None
    """Variables for the chat template, as in `{enable_thinking: false}`. A record's own win."""
    reasoning: Literal["template", "inline", "drop"] = "template"
    """Reasoning is trained in the template's own form, `inline` in `<think>` tags, or not."""
    seq_len: Annotated[int, Field(gt=0, le=2**24)] = 256
    """The sequence length, up to 2^24. By default [the examples' own](data.md#sequence-length)."""
    patches: Annotated[int, Field(ge=0, le=2**24)] | None = None
    """The room for pictures' patches in a sequence. By default it follows from the examples."""
    eval_only_pictures: bool = False
    """Whether only held-out data has pictures, which freezes the tower. A run finds it out."""
    image_folder: Text | None = None
    """The folder that pictures' paths are relative to. By default that of the record's file."""
    image_urls: bool = False
    """Whether pictures at URLs are fetched."""
    image_pixel_limit: Annotated[int, Field(gt=0, le=2**32)] = 2**27
    """A picture of more pixels is refused before it is decoded."""
    pack: bool = True
    """Sequence packing: whether several documents or examples share a sequence."""
    overlong: Literal["cut", "drop"] | None = None
    """Truncates or drops examples over `seq_len`. By default up to 5% are cut; more stop a run."""
    stream: bool = False
    """Whether text is [tokenised as training goes on](streaming.md), and not before it starts."""
    shuffle_buffer: Annotated[int, Field(gt=0, le=2**32)] = 2**24
    """The characters, or token ids, of a streamed source that are packed and shuffled together."""
    source: Text | None = None
    """[`images`](images.md), or [an import path](own-models.md#from-a-config). By default text."""
    image_size: Annotated[int, Field(gt=0, le=8192)] | None = None
    """The side of the square that images are scaled and cropped to. By default the first's size."""
    channels: Literal[1, 3] | None = None
    """Grey or RGB. By default 3, or an IDX file's own."""
    classes: Several[Text] | None = None
    """The names of an IDX file's labels. By default their numbers."""
    _distinct_tokens: tuple[tuple[int, int], ...] = PrivateAttr(())
    _pictures: PictureFormat | str = PrivateAttr(NO_TOWER)

    @model_validator(mode="before")
    @classmethod
    def _null_length_is_left_out(cls, tree: object) -> object:
        if isinstance(tree, dict) and tree.get("seq_len", 0) is None:
            return {key: value for key, value in tree.items() if key != "seq_len"}
        return tree

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.source not in (None, "images") and not is_import_path(self.source or ""):
            raise ValueError(
                f"data.source must be images, or like file.py:name; found {self.source!r:.80}"
            )
        if self.source == "images" and (key := self.first_of_text()):
            raise ValueError(f"data.{key} is for text, and data.source={self.source}; remove it")
        if self.source != "images" and (key := self.first_set(*_IMAGE_KEYS)):
            raise ValueError(f"data.{key} needs data.source=images; set that, or remove it")
        if self.eval is not None and self.eval_fraction:
            raise ValueError("data.eval and data.eval_fraction are both set; remove one of them")
        return self

    @model_validator(mode="after")
    def _new_tokens_are_distinct(self) -> Self:
        for token, count in Counter(self.new_tokens).items():
            if not token.strip():
                raise ValueError(f"data.new_tokens has {token!r:.80}, which is blank; take it out")
            if count > 1:
                raise ValueError(f"data.new_tokens has {token!r:.80} twice; list each token once")
        if len(self.new_token_ids) not in (0, len(self.new_tokens)):
            raise ValueError(
                f"data.new_tokens has {len(self.new_tokens)} token(s), and data.new_token_ids "
                f"{len(self.new_token_ids)}; leave the ids out or, for a trained run, both keys"
            )
        return self

    @property
    def has_seq_len(self) -> bool:
        """Whether `seq_len` was given or derived from the data, and is not just the default."""
        return "seq_len" in self.model_fields_set

    @property
    def distinct_tokens(self) -> tuple[tuple[int, int], ...]:
        """In an open run on pairs: some sequences' numbers of distinct tokens, and of all."""
        return self._distinct_tokens

    def with_distinct_tokens(self, counts: tuple[tuple[int, int], ...]) -> Self:
        config = self.model_copy()
        config._distinct_tokens = counts
        return config

    @property
    def picture_format(self) -> PictureFormat | None:
        """Once the data is being prepared: how the model takes pictures, if it takes any."""
        return None if isinstance(self._pictures, str) else self._pictures

    @property
    def trains_on_pictures(self) -> bool:
        """Once the data has been prepared: whether a training example has a picture."""
        return bool(self.patches) and not self.eval_only_pictures

    def with_pictures(self, form: PictureFormat | str) -> Self:
        """The section for a model that takes pictures in this format, or none for this reason."""
        config = self.model_copy()
        config._pictures = form
        return config

    def first_of_text(self) -> str | None:
        """The first text-only key that is set. A stored config of any source may say `cut`."""
        return self.first_set(*_TEXT_KEYS) or ("overlong" if self.overlong == "drop" else None)

    def read_options(self, source: SourceConfig | None = None) -> ReadOptions:
        """How the files of `source` are read or, without one, those of `eval`."""
        keys = (*_READER_KEYS, "image_folder", "image_urls", "image_pixel_limit")
        shared = {key: getattr(self, key) for key in keys}
        shared["picture_refusal"] = None if self.picture_format else self._pictures
        return ReadOptions(columns=source.columns if source else self.columns, **shared)

    def sources(self) -> list[SourceConfig]:
        """The sources of `train`, in which a plain list of paths is one source."""
        entries = _mixture(self.train) or [{"path": self.train}]
        sources = [SourceConfig(**entry) for entry in entries]
        return [s._replace(columns=self.columns) if s.columns is None else s for s in sources]
