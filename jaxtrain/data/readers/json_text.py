"""Streams JSON records: the items of one array, or objects that follow each other, as in JSONL."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.readers import decoding
from jaxtrain.errors import UserError

MAX_NESTING = 64

_BLOCK_CHARS = 2**20
_LONG_CHARS = 3 * 2**20
# Files that were joined end to end keep their byte-order marks.
_SPACE = re.compile("[ \t\r\n\f\v\xa0\ufeff]*")
# A value that is merely cut off fails this near the end at most, unless it is in a string.
_LONGEST_WORD = len("\\ud83d\\ude00")
_CONTAINERS = frozenset((dict, list))
_FORMS = "write one array of objects, or one object on each line"
_TOO_DEEP = f"the JSON is nested too deeply; it may have {MAX_NESTING} levels"


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place. The content decides between the two forms, not the suffix."""
    with decoding.open_text(path) as file:
        cursor = _Cursor(file, str(path))
        if cursor.peek() != "[":
            while cursor.peek():
                where = cursor.where()
                yield where, cursor.value(where)
            return
        cursor.take("[", "an array")
        cursor.is_in_array = True
        count = 0
        while cursor.peek() != "]":
            if count:
                cursor.take(",", "a comma, or the ] that ends the array")
                cursor.peek()
            count += 1
            # A whole array is often on one line.
            where = f"{cursor.where()}, record {count}"
            yield where, cursor.value(where)
        cursor.take("]", "the end of the array")
        cursor.take("", "nothing after the array")


def parse(text: str, name: str) -> Any:
    """The value that a cell or a string holds as JSON."""
    try:
        value, end = _decode(text, len(text) - len(text.lstrip()))
        if text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise UserError(f"{name} must hold JSON; found {text!r:.40} ({cause})") from None
    return value


class _Cursor:
    """A place in a file, of which it holds a block or one record, whichever is longer."""

    def __init__(self, file: decoding.TextFile, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._dropped_columns = 0
        self.is_in_array = False

    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Moves past white space to the next character, which is "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            end = space.end()
            if end < len(self._text) or not self._read_on(self.where()):
                break
        self._move(end)
        return self._text[end : end + 1]

    def take(self, mark: str, expected: str) -> None:
        if self.peek() != mark:
            found = self._text[self._at : self._at + 20]
            found = repr(found) if found else "the end of the file"
            raise UserError(f"{self.where()}: not JSON; expected {expected}; found {found}")
        self._at += len(mark)

    def value(self, where: str) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self._text) - _LONGEST_WORD
                is_cut = is_near_end or error.msg.startswith("Unterminated string")
                if not (is_cut and self._read_on(where)):
                    raise UserError(f"{where}: not JSON ({self._cause(error)}); {_FORMS}") from None
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
        if end - self._at > decoding.MAX_RECORD_CHARS:
            raise decoding.too_long(where)
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_on(self, where: str) -> bool:
        """Doubles what is held, then jumps to the limit, so that no record is parsed often."""
        held = len(self._text) - self._at
        if (room := decoding.MAX_RECORD_CHARS + 1 - held) <= 0:
            raise decoding.too_long(where)
        size = room if held > _LONG_CHARS else min(max(_BLOCK_CHARS, held), room)
        if more := self._file.read(size):
            self._dropped_columns = self._column(self._at) - 1
            self._text, self._at = self._text[self._at :] + more, 0
        # A line of JSONL is known to be too long without parsing it, which could take seconds.
        if held and len(more) == room and not self.is_in_array and "\n" not in self._text:
            raise decoding.too_long(where)
        return bool(more)

    def _column(self, at: int) -> int:
        newline = self._text.rfind("\n", 0, at)
        return at - newline + (self._dropped_columns if newline < 0 else 0)

    def _cause(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._text.count("\n", self._at, error.pos)
        place = f"line {line}, column {self._column(error.pos)}"
        found = self._text[error.pos : error.pos + 20]
        return f"{error.msg.removesuffix(' at')} at {place}" + (f": {found!r}" if found else "")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"the key {key!r:.40} is given twice; keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, at)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except ValueError:
        raise UserError("a number has thousands of digits; write it as a string") from None
    if type(value) is dict and _CONTAINERS.isdisjoint(map(type, value.values())):
        return value, end
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if type(item) in _CONTAINERS]):
            return value, end
        level = [item for box in level for item in (box.values() if type(box) is dict else box)]
    raise UserError(_TOO_DEEP)
