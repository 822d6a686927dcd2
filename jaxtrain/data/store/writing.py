"""Writes the files of a token store, which docs/data.md lists."""

import hashlib
import json
import logging
import os
import time
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from jaxtrain.core.types import Json
from jaxtrain.data.cache import FORMAT, hash_of
from jaxtrain.data.example_types import IGNORE_INDEX
from jaxtrain.data.store.picture_list import PictureWriter
from jaxtrain.data.tokenization.encoder import TokenBlock

log = logging.getLogger(__name__)

_REPORT_SECONDS = 10
_WIDENED_BYTES = 2**22
_FLUSHED_BYTES = 2**17
DTYPES = {
    **{"offsets": "<i8", "keys": "<u4", "undesirable": "?", "picture_places": "<i8"},
    **dict.fromkeys(("labels", "needs", "targets"), "<i4"),
}


def write_metadata(path: Path, parts: Json, kinds: set[str], notes: object) -> None:
    metadata = {"format": FORMAT, "parts": parts, "kinds": sorted(kinds), "notes": notes}
    (path / "store.json").write_text(json.dumps(metadata, sort_keys=True))


def write_parts(
    path: Path, blocks: Iterable[TokenBlock], vocab_size: int | None, sides: int
) -> Json:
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
        block = np.ascontiguousarray(values, DTYPES[column]).data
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
            while block := narrow.read(_WIDENED_BYTES):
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
