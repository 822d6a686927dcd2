"""The token store: files are tokenised once, and memory-mapped from then on.

A store is a folder named by a hash of the files' content and of all that decides their tokens,
`TOKEN_RULES` included, so it cannot be stale. docs/data.md lists its files.
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import allow_open_files
from jaxtrain.core.types import Json
from jaxtrain.data.cache import FORMAT, FileSnapshot, cached, cached_arrays, find_cached, hash_of
from jaxtrain.data.readers import ReadOptions, format_of
from jaxtrain.data.readers.megatron import is_megatron, map_tokens, open_megatron, underlying_files
from jaxtrain.data.reading import Reading, reading_of
from jaxtrain.data.store.part_pictures import PartPictures, Repeated, arrange
from jaxtrain.data.store.picture_list import (
    PictureList,
    cached_by_pictures,
    has_pictures,
    picture_key,
)
from jaxtrain.data.store.picture_table import PictureTable
from jaxtrain.data.store.writing import DTYPES, write_metadata, write_parts
from jaxtrain.data.tokenization.encoder import LARGEST_ID, Encoder, TokenBlock, locate
from jaxtrain.data.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TOKEN_RULES = 4
"""The last version of the data rules in which the same files came to give other tokens."""
_EARLIER_TOKEN_RULES = 2

_MAPS_PER_PAIR = 8
"""A Megatron pair's memory maps, with its split's and its packing's. Each holds a file open."""
_BLOCK_TOKENS = 2**22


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
            parts = write_parts(path, encoder.blocks(), tokenizer.vocab_size, reading.sides)
        write_metadata(path, parts, encoder.kinds, encoder.notes)

    formats, read = [format_of(path) for path in files], partial(read_store, files=files)
    key: list[object] = [snapshot.hash(), formats, options.text_key]
    key += [tokenizer.fingerprint, reading.store]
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
    return replace(store, parts=parts, notes=store.notes | table.notes(reading.sides))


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
            write_metadata(path, write_parts(path, blocks(), None, 1), {"Tokens"}, {})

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
            for column, dtype in (DTYPES | {"tokens": part["dtype"]}).items()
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
