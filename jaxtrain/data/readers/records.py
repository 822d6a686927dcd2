"""Recognises a record's shape from its keys, and sees that nothing that matters is left unread."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtrain.data.examples import Example, Located, Tokens
from jaxtrain.data.readers import json_text
from jaxtrain.data.readers.decoding import first_surrogate
from jaxtrain.data.readers.messages import MEDIA
from jaxtrain.data.readers.shapes import PAIR, PROMPTS, SHAPES, TEXT, Fields, Shape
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
_MESSAGES_IN_A_CELL = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']:\s*["'](system|user|human|assistant|gpt)["']""",
    re.I | re.S,
)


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
                _check_characters(fields["text"] if shape is TEXT else example)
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
            raise self._unrecognised(record)
        shape = next(filter(self._is_named, fits), fits[0])
        read = {name: fields[name] for name in shape.needs + shape.takes if name in fields}
        if shape is PAIR:
            self._keep_one_prompt(read)
        for name in fields:
            if name in read or not _says_something(name, fields[name]):
                continue
            # What belongs to another whole shape repeats this one, and beside a text it is a note.
            is_repeat = any(name in other.needs + other.takes for other in fits)
            if name in _DECISIVE and not (is_repeat or shape is TEXT or self._is_named(shape)):
                named = ", ".join(f"{name}: {keys[name][0]}" for name in shape.needs)
                raise UserError(
                    f"{keys[name][0]!r} changes what the record means, but would not be read; "
                    "name it in data.columns or remove it, or to train without it set "
                    f"data.columns: {{{named}}}"
                )
            self._unread[keys[name][0]] = None
        if self._has_only_text:
            for name in ("prompt", "completion", "chosen", "rejected"):
                if _MESSAGES_IN_A_CELL.match(read.get(name, "")):
                    read[name] = json_text.parse(read[name], f'"{name}"')
        return shape, read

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

    def _unrecognised(self, record: dict[str, Any]) -> UserError:
        found = f"found the keys {[*record]!r:.300}"
        shapes = "; ".join(" and ".join(shape.needs) for shape in reversed(SHAPES))
        if self._columns:
            named = ", ".join(f"{name}: {key}" for name, key in self._columns.items())
            return UserError(f"with data.columns: {{{named}}}, expected one of: {shapes}; {found}")
        names = ("text",) if len(record) == 1 else ("prompt", "completion")
        keys = [*record][-2:] or ["question", "answer"]
        example = ", ".join(f"{name}: {key:.40}" for name, key in zip(names, keys, strict=True))
        return UserError(
            f"expected one of: {shapes}; {found}. Name yours, as in data.columns: {{{example}}}"
        )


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
        return str(value).lower() == "false"
    return value is not None and not (isinstance(value, str | list) and len(value) == 0)


def _check_characters(content: str | Example) -> None:
    """JSON can spell half of a character, which no tokenizer takes."""
    if not isinstance(content, Tokens):
        text = content if isinstance(content, str) else _AS_TEXT(content)
        if (at := first_surrogate(text)) is not None:
            raise UserError(f"the text has half of a UTF-16 pair, {text[at]!r}; remove it")


_AS_TEXT = json.JSONEncoder(ensure_ascii=False, default=str).encode
