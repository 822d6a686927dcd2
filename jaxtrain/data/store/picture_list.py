"""A store's list of pictures: the distinct ones, and which of them each entry shows.

It has a picture's path or URL, or the bytes of an inline one. No picture is opened to write it.
"""

import json
import os
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

import numpy as np
import xxhash

from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.data.cache import cached
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.readers.origin import folders_of
from jaxtrain.data.tokenization.encoder import locate

T = TypeVar("T")

PATH, URL, INLINE = range(3)
_FIELDS, _ELSEWHERE = "pictures.bin", "has-pictures"


class PictureWriter:
    """Writes the list into a store's folder. It writes nothing if there is no picture."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, dict[bytes, int]()
        self._file: BinaryIO | None = None
        self._entries, self._owners = 0, array("q")
        self._arrays = {"uses": array("q"), "edges": array("q", [0]), "kinds": array("B")}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
            identities = np.frombuffer(b"".join(self._numbers), "V16")
            ends = np.searchsorted(self._owners, np.arange(self._entries + 1))
            for name, values in (self._arrays | {"identities": identities, "ends": ends}).items():
                np.save(self._folder / f"pictures.{name}.npy", np.asarray(values))

    def add(self, refs: Sequence[PictureRef], place: str) -> None:
        """Adds an entry, which shows these pictures. `place` is as `locate` takes it."""
        if refs:
            self._file = self._file or (self._folder / _FIELDS).open("wb")
            self._arrays["uses"].extend([self._number(ref, place, self._file) for ref in refs])
            self._owners.extend([self._entries] * len(refs))
        self._entries += 1

    def skip(self, count: int) -> None:
        """Adds so many entries with no picture."""
        self._entries += count

    def _number(self, ref: PictureRef, place: str, file: BinaryIO) -> int:
        source = ref.source
        kind = INLINE if isinstance(source, bytes) else PATH if isinstance(source, Path) else URL
        content = os.fsencode(source)
        if (identity := xxhash.xxh3_128_digest(content, kind)) not in self._numbers:
            self._numbers[identity] = len(self._numbers)
            self._arrays["kinds"].append(kind)
            edges = self._arrays["edges"]
            for field in (json.dumps([place, ref.name]).encode(), content):
                edges.append(edges[-1] + file.write(field))
        return self._numbers[identity]


class PictureList:
    """The memory-mapped list. Its length is the number of distinct pictures."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        """Raises `ValueError` or the like if the folder is damaged."""

        def load(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / f"pictures.{name}.npy", mmap_mode="r"))

        self.uses, self.ends = load("uses"), load("ends")
        """The number of each picture that is shown, and where each entry's start and end."""
        self.kinds, self.identities = load("kinds"), load("identities")
        """For each picture: its kind of source, and a hash of its path, its URL or its bytes."""
        self._edges, self._files = load("edges"), files
        self._fields = np.memmap(folder / _FIELDS, np.uint8, "r").data
        if len(self._fields) != self._edges[-1]:
            raise ValueError(f"{folder} has a file of the wrong size")

    def __len__(self) -> int:
        return len(self.kinds)

    def numbers(self, entry: int) -> np.ndarray:
        """The pictures that an entry shows, in order."""
        return self.uses[self.ends[entry] : self.ends[entry + 1]]

    def source(self, number: int) -> bytes:
        """A picture's path, its URL or its bytes."""
        return self._field(2 * number + 1)

    def ref(self, number: int) -> PictureRef:
        """A picture, with the location of the first record that has it."""
        (place, name), content = json.loads(self._field(2 * number)), self.source(number)
        where = locate(place, self._files)
        if (kind := self.kinds[number]) == INLINE:
            return PictureRef(content, where, name)
        text = os.fsdecode(content)
        return PictureRef(Path(text) if kind == PATH else text, where, name)

    def _field(self, index: int) -> bytes:
        return bytes(self._fields[self._edges[index] : self._edges[index + 1]])


def has_pictures(folder: Path) -> bool:
    """Whether a store's folder has a list of pictures."""
    return (folder / _FIELDS).exists()


def picture_key(files: list[Path], options: ReadOptions, form: PictureFormat | None) -> object:
    """What else decides a store that has pictures. Their content and their sizes do not."""
    folders = [[*map(str, folders_of(path, options))] for path in files]
    markup = form and [form.token, form.placeholder, form.before, form.after]
    return [folders, markup, options.image_urls, bool(options.picture_refusal)]


def cached_by_pictures(
    kind: str,
    key: list[object],
    options: ReadOptions,
    more_key: Callable[[], object],
    write: Callable[[Path], None],
    read: Callable[[Path], T],
    sources: Sequence[Path],
) -> T:
    """As `cached`, but a store with pictures has `more_key()` too. One of text keeps its key.

    Which it is shows only once it is written. It then moves, and leaves a mark under `key`.
    """

    # A model that takes no picture may have passed over them all, and left what looks like text.
    may_pass_over = options.on_error == "skip" or "text" in (options.columns or ())
    key = [*key, "pictures"] if may_pass_over and not options.picture_refusal else key

    def write_first(folder: Path) -> None:
        def move(to: Path) -> None:
            for path in [*folder.iterdir()]:
                path.rename(to / path.name)

        write(folder)
        if has_pictures(folder):
            cached(kind, [*key, more_key()], move, has_pictures, sources)
            for path in [*folder.iterdir()]:  # If it was there already.
                path.unlink()
            (folder / _ELSEWHERE).touch()

    def read_first(folder: Path) -> list[T]:
        return [] if (folder / _ELSEWHERE).exists() else [read(folder)]

    found = cached(kind, key, write_first, read_first, sources)
    return found[0] if found else cached(kind, [*key, more_key()], write, read, sources)
