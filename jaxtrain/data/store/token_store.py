"""The token store: files are tokenised once, and memory-mapped from then on.

A store is a folder named by a hash of the files' content and of all that decides their tokens,
`TOKEN_RULES` included, so it cannot be stale. docs/data.md lists its files.
"""

import hashlib
import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import allow_open_files
from jaxtrain.core.types import Json
from jaxtrain.data.cache import FORMAT, FileSnapshot, cached, cached_arrays, find_cached, hash_of
from jaxtrain.data.example_types import IGNORE_INDEX
from jaxtrain.data.readers import ReadOptions, format_of
from jaxtrain.data.readers.megatron import is_megatron, map_tokens, open_megatron, underlying_files
from jaxtrain.data.reading import Reading, reading_of
from jaxtrain.data.store.part_pictures import PartPictures, Repeated, arrange
from jaxtrain.data.store.picture_list import (
    PictureList,
    PictureWriter,
    cached_by_pictures,
    has_pictures,
    picture_key,
)
from jaxtrain.data.store.picture_table import PictureTable
from jaxtrain.data.tokenization.encoder import LARGEST_ID, Encoder, TokenBlock, locate
from jaxtrain.data.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TOKEN_RULES = 4
"""The last version of the data rules in which the same files came to give other tokens."""
_EARLIER_TOKEN_RULES = 2

_REPORT_SECONDS = 10
_MAPS_PER_PAIR = 8
"""A Megatron pair's memory maps, with its split's and its packing's. Each holds a file open."""
_BLOCK_TOKENS = 2**22
_FLUSHED_BYTES = 2**17
_DTYPES = {
    **{"offsets": "<i8", "keys": "<u4", "undesirable": "?", "picture_places": "<i8"},
    **dict.fromkeys(("labels", "needs", "targets"), "<i4"),
}


@dataclass(frozen=True)
class StorePart:
    """A store's documents, or its whole examples. A pair is two segments, the chosen one first."""

    tokens: np.ndarray | Repeated
    offsets: np.ndarray
    """Where each segment starts, and where the last ends."""
    keys: np.ndarray
    """A CRC-32 of each segment's tokens or, if it has a label, of its prompt's."""
    digest: str = ""
    sides: int = 1
    labels: np.ndarray | Repeated | None = None
    """Unshifted labels. Only whole examples have these, `needs` and `targets`."""
    needs: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The shortest length to which each segment can be truncated and keep a target."""
    targets: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """How many of each segment's tokens are trained on."""
    undesirable: np.ndarray | None = None
    """Whether each example's reply is one to avoid. Only `kto` has these."""
    path: Path = Path()
    files: list[Path] = field(default_factory=list)
    places: list[str] | None = None
    """The examples' locations, for a part that is in memory and has no `path`."""
    inputs_last_token: bool = False
    """Whether a segment of n tokens takes n positions of a sequence, and not n - 1."""
    picture_places: np.ndarray | None = None
    """Where the store has each picture's one token."""
    pictures: PartPictures | None = None
    """With these, all else counts a picture as the tokens that it takes."""

    def __len__(self) -> int:
        return (len(self.offsets) - 1) // self.sides

    @property
    def record(self) -> Path:
        """The store's `store.json`, whose permissions are no wider than those of `files`."""
        return self.path / "store.json"

    @property
    def groups(self) -> np.ndarray:
        """The keys by which examples are held out: those of one picture have the same."""
        return self.pictures.groups if self.pictures else self.keys

    def with_pictures(self, table: PictureTable) -> "StorePart":
        """The part of a store as it was written, with what its pictures turn out to be."""
        places, tokens, labels = self.picture_places, self.tokens, self.labels
        if places is None:
            return self
        assert isinstance(tokens, np.ndarray)
        assert isinstance(labels, np.ndarray)
        digest = hash_of([self.digest, table.digest, table.form.merge, table.form.extra_tokens])
        compute = partial(arrange, table, places, self.offsets, self.needs, self.keys, self.sides)
        arrays = cached_arrays("layouts", [digest, self.sides], compute, [self.record])
        pictures, length = PartPictures(table, arrays), int(arrays["offsets"][-1])
        own: Json = {name: np.asarray(arrays[name]) for name in ("offsets", "needs", "keys")}
        own["tokens"], own["labels"] = (Repeated(a, pictures, length) for a in (tokens, labels))
        return replace(self, digest=digest, pictures=pictures, **own)

    def positions(self, segments: np.ndarray) -> np.ndarray:
        """How many positions of a sequence each of these segments takes."""
        return self.offsets[segments + 1] - self.offsets[segments] - (not self.inputs_last_token)

    def where(self, example: int) -> str:
        if self.labels is None:  # No locations are kept for documents.
            further = " and the files after it" if self.files[1:] else ""
            return f"document {example + 1:,} of {self.files[0]}{further}"
        if self.places is not None:
            return locate(self.places[example], self.files)
        with (self.path / "examples.places.bin").open("rb") as places:
            return locate(json.loads(next(islice(places, example, None))), self.files)


@dataclass(frozen=True)
class Store:
    parts: list[StorePart]
    kinds: set[str]
    """The names of the types of example in the files."""
    notes: dict[str, tuple[int, list[str]]]
    """For each thing that the user should know, how often it happened, and where first."""
    largest_id: int

    def read_as(self, reading: Reading) -> "Store":
        """The store for one of the objectives that share it."""
        parts = [replace(part, inputs_last_token=reading.inputs_last_token) for part in self.parts]
        return replace(self, parts=parts)


Encode = Callable[[list[Path], ReadOptions, Tokenizer, str], Store]
"""Loads or builds the token store of some files, for an objective."""


def derived_arrays(
    kind: str,
    key: object,
    compute: Callable[[], Mapping[str, np.ndarray]],
    parts: Sequence[StorePart],
) -> Mapping[str, np.ndarray]:
    """Arrays that are computed from `parts`, and are cached if all of those are."""
    if any(part.places is not None for part in parts):
        return compute()
    return cached_arrays(kind, key, compute, [part.record for part in parts])


def tokenize(
    files: list[Path], options: ReadOptions, tokenizer: Tokenizer, objective: str, encode: Encode
) -> list[Store]:
    """One store for each Megatron pair that can be read in place, and one for all other files."""
    reading = reading_of(objective)
    pairs = [path for path in files if reading.takes_documents and is_megatron(path)]
    in_place = set(pairs)
    others = [path for path in files if path not in in_place]
    allow_open_files(_MAPS_PER_PAIR * len(pairs))
    stores = [encode(others, options, tokenizer, objective).read_as(reading)] if others else []
    return stores + [_megatron_store(path) for path in pairs]


def build_store(
    files: list[Path],
    options: ReadOptions,
    tokenizer: Tokenizer,
    objective: str,
    began_under: int = TOKEN_RULES,
) -> Store:
    """The token store of these files, which is built if it is not in the cache.

    A run that `began_under` earlier data rules gets the store that it had, if that is still cached.
    """
    snapshot = FileSnapshot([file for path in files for file in underlying_files(path)])
    reading = reading_of(objective)

    def write(path: Path) -> None:
        log.info("Tokenising %d file(s), %.1f MB", len(files), snapshot.megabytes)
        encoder = Encoder(files, options, tokenizer, objective)
        with snapshot.unchanged():
            parts = _write(path, encoder.blocks(), tokenizer.vocab_size, reading.sides)
        _write_metadata(path, parts, encoder.kinds, encoder.notes)

    formats, read = [format_of(path) for path in files], partial(read_store, files=files)
    key = [snapshot.hash(), formats, options.text_key, tokenizer.fingerprint, reading.store]
    if began_under < TOKEN_RULES and (
        earlier := find_cached("tokens", [*key, _EARLIER_TOKEN_RULES], read, snapshot.files)
    ):
        return earlier
    more = partial(picture_key, files, options, form := tokenizer.picture_format)
    key.append(TOKEN_RULES)
    store = cached_by_pictures("tokens", key, options, more, write, read, snapshot.files)
    if not (form and store.parts and has_pictures(folder := store.parts[0].path)):
        return store
    table = PictureTable(folder, files, options, form)
    parts = [part.with_pictures(table) for part in store.parts]
    return replace(store, parts=parts, notes=store.notes | table.notes)


def _megatron_store(file: Path) -> Store:
    snapshot = FileSnapshot(underlying_files(file))

    def blocks() -> Iterator[TokenBlock]:
        (tokens, offsets), done = open_megatron(file), 1
        for start in range(0, len(tokens), _BLOCK_TOKENS):
            ids = tokens[start : start + _BLOCK_TOKENS]
            if ids.min() < 0 or int(ids.max()) > LARGEST_ID:
                raise UserError(f"{file} has a token id that is not from 0 to {LARGEST_ID:,}")
            first, done = done, int(np.searchsorted(offsets, start + len(ids), "right"))
            yield TokenBlock(ids.astype(np.uint32), offsets[first:done] - start)

    def write(path: Path) -> None:
        log.info("Checking %s, %.1f MB", file, snapshot.megabytes)
        with snapshot.unchanged():
            _write_metadata(path, _write(path, blocks(), None, 1), {"Tokens"}, {})

    def read(path: Path) -> Store:
        return read_store(path, [file], map_tokens(file))

    return cached("tokens", snapshot.hash(), write, read, snapshot.files)


def read_store(path: Path, files: list[Path], tokens: np.ndarray | None = None) -> Store:
    """Opens a token store. Raises `ValueError` or the like if it is damaged."""
    metadata = json.loads((path / "store.json").read_bytes())
    if isinstance(found := metadata["format"], int) and found > FORMAT:
        raise UserError(
            f"the token store {path} has format {found}, and this jaxtrain reads up to {FORMAT}; "
            "upgrade jaxtrain, or set JAXTRAIN_CACHE to another folder"
        )
    parts = []
    for name, part in metadata["parts"].items():
        for column, size in part["bytes"].items():
            if (path / f"{name}.{column}.bin").stat().st_size != size:
                raise ValueError(f"{path} has a file of the wrong size")
        arrays: Json = {"tokens": tokens} | {
            column: np.asarray(np.memmap(path / f"{name}.{column}.bin", dtype, "r"))
            for column, dtype in (_DTYPES | {"tokens": part["dtype"]}).items()
            if column in part["bytes"]
        }
        parts.append(
            StorePart(**arrays, digest=part["digest"], sides=part["sides"], path=path, files=files)
        )
    if has_pictures(path):
        PictureList(path, files)  # It is checked as it is opened.
    notes = {}
    for text, (count, kept) in metadata["notes"].items():
        places = [kept] if isinstance(kept, str) else kept  # Version 1 kept only the first.
        notes[text] = count, [locate(place, files) for place in places]
    largest = max((part["largest_id"] for part in metadata["parts"].values()), default=0)
    return Store(parts, set(metadata["kinds"]), notes, largest)


def _write_metadata(path: Path, parts: Json, kinds: set[str], notes: object) -> None:
    metadata = {"format": FORMAT, "parts": parts, "kinds": sorted(kinds), "notes": notes}
    (path / "store.json").write_text(json.dumps(metadata, sort_keys=True))


def _write(path: Path, blocks: Iterable[TokenBlock], vocab_size: int | None, sides: int) -> Json:
    """Writes each part and returns its metadata. With no `vocab_size`, it omits the tokens."""
    reported_at = time.monotonic()
    with ExitStack() as stack:
        writers = {
            name: _Writer(path / name, vocab_size, stack) for name in ("documents", "examples")
        }
        pictures = stack.enter_context(PictureWriter(path))
        for block in blocks:
            if block.pictures:
                places = [place for place in block.locations for _ in range(sides)]
                for refs, place in zip(block.pictures, places, strict=True):
                    pictures.add(refs, place)
            elif block.labels is not None:
                pictures.skip(len(block.ends))
            writers["documents" if block.labels is None else "examples"].add(block)
            if time.monotonic() > reported_at + _REPORT_SECONDS:
                log.info("%s tokens so far", f"{sum(w.count for w in writers.values()):,}")
                reported_at = time.monotonic()
        return {name: w.metadata() | {"sides": sides} for name, w in writers.items() if w.count}


class _Writer:
    def __init__(self, stem: Path, vocab_size: int | None, stack: ExitStack) -> None:
        self._stem, self._stack = stem, stack
        self._dtype = _narrowest(vocab_size - 1) if vocab_size else None
        self._files: dict[str, BinaryIO] = {}
        # The keys stand in for the tokens, which would take as long to hash as to find.
        self._hashes = {column: hashlib.sha256() for column in ("offsets", "keys", "labels")}
        self.count = self._largest = self._key = 0

    def add(self, block: TokenBlock) -> None:
        if not self._files:
            self._append("offsets", [0])
        self._largest = max(self._largest, int(block.ids.max(initial=0)))
        if self._dtype:
            self._widen(_narrowest(self._largest))
            self._write("tokens", block.ids.astype(self._dtype).data)

        ids, keys, start = block.ids.data, [], 0
        for end in block.ends.tolist():
            keys.append(zlib.crc32(ids[start:end], self._key))
            start, self._key = end, 0
        self._key = zlib.crc32(ids[start:], self._key)
        if block.undesirable:
            self._hashes.setdefault("undesirable", hashlib.sha256()).update(ids)
            self._append("undesirable", block.undesirable)
            keys = prompt_keys(block)
        self._append("keys", keys)
        self._append("offsets", self.count + block.ends)
        if block.picture_places:
            self._hashes.setdefault("picture_places", hashlib.sha256())
            self._append("picture_places", np.add(self.count, block.picture_places))
        self.count += len(block.ids)

        if block.labels is not None:
            starts = np.append(0, block.ends[:-1])
            block.labels[starts] = IGNORE_INDEX
            self._largest = max(self._largest, int(block.labels.max()))
            self._append("labels", block.labels)
            self._append("needs", block.needs)
            self._append("targets", np.add.reduceat(block.labels != IGNORE_INDEX, starts))
            places = json.dumps([*block.locations], separators=("\n", ":"))
            self._write("places", f"{places[1:-1]}\n".encode())

    def metadata(self) -> Json:
        return {
            "dtype": self._dtype and self._dtype.str,
            "largest_id": self._largest,
            "bytes": {column: file.tell() for column, file in self._files.items()},
            "digest": hash_of([digest.hexdigest() for digest in self._hashes.values()]),
        }

    def _append(self, column: str, values: ArrayLike) -> None:
        block = np.ascontiguousarray(values, _DTYPES[column]).data
        self._write(column, block)
        if column in self._hashes:
            self._hashes[column].update(block)

    def _write(self, column: str, block: bytes | memoryview) -> None:
        file = self._file(column)
        size = file.write(block)
        if size >= _FLUSHED_BYTES and hasattr(os, "posix_fadvise"):
            # Linux then starts to write it out, and the wait for the disk at the end is short.
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)

    def _file(self, column: str) -> BinaryIO:
        if column not in self._files:
            path = self._stem.with_suffix(f".{column}.bin")
            self._files[column] = self._stack.enter_context(path.open("w+b"))
        return self._files[column]

    def _widen(self, dtype: np.dtype) -> None:
        """Rewrites the tokens in a wider dtype, since pre-tokenised ids have no known bound."""
        assert self._dtype
        if dtype.itemsize <= self._dtype.itemsize:
            return
        if narrow := self._files.pop("tokens", None):
            Path(narrow.name).unlink()
            narrow.seek(0)
            while block := narrow.read(_BLOCK_TOKENS):
                self._file("tokens").write(np.frombuffer(block, self._dtype).astype(dtype).data)
            narrow.close()
        self._dtype = dtype


def prompt_keys(block: TokenBlock) -> list[int]:
    """A CRC-32 of each example's prompt, so that a prompt's replies are held out together."""
    assert block.labels is not None
    starts, targets = np.append(0, block.ends[:-1]), np.flatnonzero(block.labels != IGNORE_INDEX)
    ends = targets[np.searchsorted(targets, starts, "right")]
    return [zlib.crc32(block.ids[start:end].data) for start, end in zip(starts, ends, strict=True)]


def _narrowest(largest: int) -> np.dtype:
    return np.min_scalar_type(largest).newbyteorder("<")
