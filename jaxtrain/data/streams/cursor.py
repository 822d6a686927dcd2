"""Reads the records of a source's shards, a few shards at a time, from a state that it keeps."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxtrain.core.activity import activity
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import Document, Labelled, LocatedExample, Tokens
from jaxtrain.data.hf_datasets import as_record
from jaxtrain.data.readers import ReadOptions, read_examples
from jaxtrain.data.readers.filtering import parse_records
from jaxtrain.data.readers.keys import KeyMatcher
from jaxtrain.data.readers.options import Note, Records
from jaxtrain.data.readers.records import RecordParser
from jaxtrain.data.reading import REPLIES, Reading
from jaxtrain.data.streams.rows import read_rows
from jaxtrain.data.tokenization.encoder import Piece, Unit, pieces

if TYPE_CHECKING:
    from datasets import IterableDataset

_OPEN_SHARDS = 8


class Shard(NamedTuple):
    """A file or, with a `dataset`, a part of a data set that is read from its own beginning."""

    name: Path
    options: ReadOptions
    dataset: "Callable[[], IterableDataset] | None" = None
    whole: tuple[str, ...] = ()
    """Texts inside which no document is cut."""
    reading: Reading = REPLIES

    def units(self, position: Json, is_replay: bool, note: Note) -> Iterator[tuple[str, Unit]]:
        """The examples after `position`, which is kept up to date. A document comes in pieces."""
        if self.dataset is not None:
            rows = self._parse_rows(self.dataset(), position, is_replay, note)
            yield from _in_pieces(rows, self.whole)
            return
        examples = read_examples(self.name, self.options, note, self.reading)
        for number, unit in enumerate(_in_pieces(examples, self.whole), 1):
            activity.beat()
            if number > position.get("units", 0):
                position["units"] = number
                yield unit

    def _parse_rows(
        self, dataset: "IterableDataset", position: Json, is_replay: bool, note: Note
    ) -> Iterator[LocatedExample]:
        is_whole, has_ended, features = not position, False, dataset.features

        def records() -> Records:
            nonlocal has_ended
            for row in read_rows(dataset, position, is_replay):
                yield f"{self.name}, row {position['rows']}", as_record(row, features)
            has_ended = True

        parser = RecordParser(KeyMatcher(self.options), has_only_text=False, reading=self.reading)
        try:
            yield from parse_records(records(), self.name, parser, note)
        except UserError:
            if is_whole or not has_ended:  # The checks at the end are of a whole shard.
                raise


class Run(NamedTuple):
    """Consecutive examples of one shard."""

    name: Path
    units: list[tuple[str, Unit]]


class Cursor:
    """Reads `shards` in an order, and takes turns among those that are open."""

    def __init__(
        self,
        shards: Sequence[Shard],
        order: Sequence[int],
        state: Json | None,
        is_replay: bool,
        note: Note,
    ) -> None:
        self._shards, self._order, self._note = shards, order, note
        self._open: deque[tuple[int, Json, Iterator[tuple[str, Unit]]]] = deque()
        self._opened = state["opened"] if state else 0
        for number, position in deepcopy(state["open"]) if state else ():
            self._start(number, position, is_replay)

    def state(self) -> Json:
        positions = [[number, deepcopy(position)] for number, position, _ in self._open]
        return {"opened": self._opened, "open": positions}

    def read(self, characters: int) -> list[Run]:
        """About so many characters, or none at the end."""
        runs, left = [], characters
        while left > 0 and self._open_more():
            share = min(left, -(-characters // len(self._open)))
            number, _, units = self._open[0]
            shard, taken, size = self._shards[number], [], 0
            for where, unit in units:
                size += _size(unit)
                is_inside = isinstance(unit, Piece) and not unit.is_last
                # A data set's position is a row's, and a file may be one document of any size.
                is_full = size >= share and not (is_inside and shard.dataset is not None)
                if is_full and isinstance(unit, Piece):
                    unit = unit._replace(is_cut=is_inside)
                taken.append((where, unit))
                if is_full:
                    self._open.rotate(-1)
                    break
            else:
                self._open.popleft()
            left -= size
            runs += [Run(shard.name, taken)] if taken else []
        return runs

    def _open_more(self) -> bool:
        while len(self._open) < _OPEN_SHARDS and self._opened < len(self._order):
            self._start(self._order[self._opened], {}, False)
            self._opened += 1
        return bool(self._open)

    def _start(self, number: int, position: Json, is_replay: bool) -> None:
        units = self._shards[number].units(position, is_replay, self._note)
        self._open.append((number, position, units))


def _in_pieces(
    examples: Iterator[LocatedExample], whole: tuple[str, ...]
) -> Iterator[tuple[str, Unit]]:
    for where, example in examples:
        if isinstance(example, Document):
            yield from ((where, piece) for piece in pieces(example.chunks, whole))
        else:
            yield where, example


def _size(unit: Unit) -> int:
    """The characters of an example, or its ids. Saved runs depend on its exact values."""
    if isinstance(unit, Piece):
        return len(unit.text)
    unit = unit.example if isinstance(unit, Labelled) else unit
    return len(unit.ids) if isinstance(unit, Tokens) else _characters(unit)


def _characters(value: object) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
