"""Recognises a record's shape from its keys, and sees that nothing that matters is left unread."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.examples import Located
from jaxtrain.data.readers import json_text
from jaxtrain.data.readers.decoding import first_surrogate
from jaxtrain.data.readers.messages import MEDIA
from jaxtrain.data.readers.shapes import PAIR, PROMPTS, SHAPES, TEXT, TOKENS, Fields, Shape
from jaxtrain.errors import UserError, suggest

log = logging.getLogger(__name__)

COLUMNS = (
    *("text", "prompt", "completion", "instruction", "input", "output", "system"),
    *("messages", "tools", "chosen", "rejected", "input_ids", "labels"),
)

_SPELLINGS = {
    "conversations": "messages",
    "conversation": "messages",
    "functions": "tools",
    "system_prompt": "system",
    "kto_tag": "label",
}
# Without these, the rest of a record would teach something else than its author meant.
_DECISIVE = {
    *("chosen", "rejected", "system", "tools", "history", "input", "context", "label", *MEDIA),
    *("loss_mask", "completion_mask", "assistant_masks", "seq_lengths"),
}
_KNOWN = {*_DECISIVE, *(name for shape in SHAPES for name in shape.needs + shape.takes)}
_TEXT_OR_MESSAGES = ("prompt", "completion", "chosen", "rejected")
_MESSAGES_IN_A_CELL = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']:\s*["'](system|user|human|assistant|gpt)["']""",
    re.I | re.S,
)
_all_text = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Recogniser:
    """Turns the records of one file into examples."""

    def __init__(self, columns: Mapping[str, str], has_only_text: bool) -> None:
        for name in columns:
            if name not in COLUMNS:
                raise UserError(f"data.columns: {name} is not known; {suggest(name, COLUMNS)}")
        self._columns, self._has_only_text = columns, has_only_text
        self._named = {_plain(key) for key in columns.values()}
        self._may_be_text = set(columns) <= {"text"}
        self._unseen = dict(columns)
        self._unread: dict[str, None] = {}
        # Records mostly repeat their keys, and this keeps the work for each one small.
        self._keys_by_name = functools.lru_cache(256)(self._match)

    def wants(self, key: str) -> bool:
        return (key := _plain(key)) in _KNOWN or key in _SPELLINGS or key in self._named

    def examples(self, records: Iterable[tuple[str, Any]], path: Path) -> Iterator[Located]:
        is_blank = True
        for where, record in records:
            try:
                shape, fields = self._recognise(record)
                example = shape.build(fields)
                if shape is not TOKENS:
                    _check_characters(fields["text"] if shape is TEXT else _all_text(example))
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            is_blank = is_blank and shape is TEXT and not fields["text"].strip()
            yield Located(where, example)
        if is_blank:
            raise UserError(f"{path} is empty: it has no record with any text")
        # An optional column may be absent from any one record, but from all it is a misspelling.
        for name, key in self._unseen.items():
            raise UserError(f"{path}: no record has {key!r}, which data.columns.{name} names")
        if self._unread:
            message = "%s: not reading the column(s) %s; data.columns chooses what is read"
            log.warning(message, path, ", ".join(self._unread))

    def _match(self, keys: tuple[str, ...]) -> dict[str, list[str]]:
        """The keys that stand for each of our names."""
        found: dict[str, list[str]] = {}
        for name, named in self._columns.items():
            if alike := [key for key in keys if _plain(key) == _plain(named)]:
                found[name] = [named] if named in alike else alike
                self._unseen.pop(name, None)
        for key in keys:
            name = _SPELLINGS.get(_plain(key), _plain(key))
            if name in _KNOWN and name not in self._columns and _plain(key) not in self._named:
                found.setdefault(name, []).append(key)
        return found

    def _recognise(self, record: Any) -> tuple[Shape, Fields]:
        if not isinstance(record, dict):
            found = f"found {record!r:.40}"
            raise UserError(f'expected an object such as {{"text": "..."}}; {found}')
        keys = self._keys_by_name(tuple(record))
        fields = {
            name: record[same[0]] if len(same) == 1 else _only_value(record, same, name)
            for name, same in keys.items()
        }
        if len(fields) == 1 and "text" in fields and self._may_be_text:
            return TEXT, fields
        # Null stands for absent. If nothing fits then, the shape's builder says what is null.
        fits = self._fitting({name for name, value in fields.items() if value is not None})
        if not (fits := fits or self._fitting(set(fields))):
            raise self._unrecognised([*record])
        shape = next(filter(self._is_named, fits), fits[0])
        read = {
            name: value if shape is TOKENS else self._as_json(value, name)
            for name, value in fields.items()
            if name in shape.needs or name in shape.takes
        }
        if shape is PAIR:
            self._keep_one_prompt(read)
        for name, value in fields.items():
            if name not in read and _says_something(name, value):
                # What another whole shape takes repeats this one; beside a text it is a note.
                is_repeat = any(name in other.needs + other.takes for other in fits)
                if name in _DECISIVE and not (is_repeat or shape is TEXT or self._is_named(shape)):
                    raise _would_be_lost(keys[name][0], {n: keys[n][0] for n in shape.needs})
                self._unread[keys[name][0]] = None
        return shape, read

    def _as_json(self, value: Any, name: str) -> Any:
        """What a JSON file would have in place of a table's value."""
        if self._has_only_text and name in _TEXT_OR_MESSAGES and _MESSAGES_IN_A_CELL.match(value):
            return json_text.parse(value, f'"{name}"')
        return value.tolist() if isinstance(value, np.ndarray) else value

    def _fitting(self, names: set[str]) -> list[Shape]:
        return [
            shape
            for shape in SHAPES
            if names.issuperset(shape.needs)
            and all(name in shape.needs or name in shape.takes for name in self._columns)
        ]

    def _is_named(self, shape: Shape) -> bool:
        return all(name in self._columns for name in shape.needs)

    def _keep_one_prompt(self, fields: Fields) -> None:
        """A pair often has its prompt in two forms."""
        given = [name for name in PROMPTS if fields.get(name)]
        for name in sorted(given, key=lambda name: name not in self._columns)[1:]:
            del fields[name]
            if name == "instruction":
                fields.pop("input", None)
        if fields.get("input") and (fields.get("messages") or type(fields.get("prompt")) is list):
            raise UserError('"input" has no place beside a prompt of messages; move it into them')

    def _unrecognised(self, keys: list[str]) -> UserError:
        found = "the first row names the columns" if self._has_only_text else "found the keys"
        shapes = "; ".join(" and ".join(shape.needs) for shape in reversed(SHAPES))
        if self._columns:
            fix = f"Correct {_setting(self._columns)}"
        else:
            names = ("text",) if len(keys) == 1 else ("prompt", "completion")
            example = dict(zip(names, keys[-2:] or ["question", "answer"], strict=True))
            fix = f"Name yours, as in {_setting(example)}"
        return UserError(f"{found} {keys!r:.300}; expected one of: {shapes}. {fix}")


def _would_be_lost(key: str, needed: Mapping[str, str]) -> UserError:
    return UserError(
        f"{key!r} changes what the record means, but would not be read; name it in data.columns, "
        f"or to train without it set {_setting(needed)}"
    )


def _setting(columns: Mapping[str, str]) -> str:
    return f"data.columns: {{{', '.join(f'{name}: {key:.40}' for name, key in columns.items())}}}"


def _plain(key: str) -> str:
    return key.strip().lower()


def _only_value(record: dict[str, Any], keys: list[str], name: str) -> Any:
    """A table that joins two spellings has one of them in each row."""
    if len(given := [key for key in keys if _says_something(name, record[key])]) > 1:
        raise UserError(f'expected one "{name}" key; found {given}; keep one')
    return record[(given or keys)[0]]


def _says_something(name: str, value: Any) -> bool:
    if name == "label":
        # Unpaired preference data marks a reply to avoid so. Any other label is a note.
        return str(value).lower() in ("false", "0")
    return value is not None and not (isinstance(value, str | list) and len(value) == 0)


def _check_characters(text: str) -> None:
    """JSON can spell half of a character, which no tokenizer takes."""
    if (at := first_surrogate(text)) is not None:
        raise UserError(f"the text has half of a UTF-16 pair, {text[at]!r}; remove it")
