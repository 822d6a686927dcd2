"""Decodes each picture of a store once, so that a broken one is found before the run begins.

What is found is cached by blocks of pictures, under their files' sizes and times. So a file that
changes or is mended costs one block, and other tokens or sizes cost none.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jaxtrain.core.errors import UserError
from jaxtrain.data.cache import cached, shared_by
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.store.picture_list import PATH, URL, PictureList
from jaxtrain.data.tokenization.encoder import LOCATIONS_KEPT

log = logging.getLogger(__name__)

BLOCK_PICTURES = 2**14
_TASK_PICTURES, _MOST_THREADS, _REPORT_SECONDS = 16, 32, 10
_FACTS = np.dtype([("size", "<i4", 2), ("hash", "<u8"), ("fetched", "<i8", 2)])
"""The height and the width, or zeros if it is broken; and where a fetched one's bytes are."""

_launches: list[str | None] = [None]


class Block(NamedTuple):
    """What is known of `BLOCK_PICTURES` consecutive pictures."""

    folder: Path
    faults: dict[str, str]
    """The errors of its first broken pictures by their index, without the record's location."""

    def facts(self) -> np.ndarray:
        return np.load(self.folder / "facts.npy", mmap_mode="r")

    def fetched(self, index: int) -> bytes:
        start, end = self.facts()[index]["fetched"]
        with (self.folder / "fetched.bin").open("rb") as file:
            file.seek(start)
            return file.read(end - start)


def decoding_threads() -> int:
    """As many threads as this process has cores, and at least two: one may wait for a disk."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 0, 2), _MOST_THREADS)


def content_hash(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content)


@contextmanager
def looking_once(launch: str | None) -> Iterator[None]:
    """Within this, of the processes that give one name and share a cache, one looks at files."""
    _launches.append(launch)
    try:
        yield
    finally:
        _launches.pop()


def verified(pictures: PictureList, options: ReadOptions, sources: Sequence[Path]) -> list[Block]:
    """The blocks of all the pictures. A broken one is an error unless it may be skipped."""
    numbers = range(len(pictures))
    spans = [numbers[start : start + BLOCK_PICTURES] for start in numbers[::BLOCK_PICTURES]]

    def look() -> list[str]:
        # On a network file system, each look at a file is a wait.
        with ThreadPoolExecutor(decoding_threads()) as pool:
            return [*pool.map(partial(_stamp, pictures), spans)]

    launch = _launches[-1]
    stamps = shared_by(launch, "stamps", [*map(str, sources)], look) if launch else look()
    blocks, reported_at = [], time.monotonic()
    for span, stamp in zip(spans, stamps, strict=True):
        key = [stamp, options.image_pixel_limit, options.image_urls, options.on_error]
        write = partial(_write, pictures, span, options)
        blocks.append(cached("pictures", key, write, _read, sources))
        if time.monotonic() > reported_at + _REPORT_SECONDS:
            log.info("%s of %s pictures are checked", f"{span.stop:,}", f"{len(pictures):,}")
            reported_at = time.monotonic()
    return blocks


def _stamp(pictures: PictureList, span: range) -> str:
    """A hash of what the pictures are. No tool can restore a file's change time."""
    digest = hashlib.sha256(pictures.identities[span.start : span.stop].tobytes())
    for index in np.flatnonzero(pictures.kinds[span.start : span.stop] == PATH).tolist():
        try:
            found = os.stat(pictures.source(span[index]))  # noqa: PTH116
            digest.update(b"%d %d %d;" % (found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        except OSError:
            digest.update(b";")
    return digest.hexdigest()


def _read(folder: Path) -> Block:
    block = Block(folder, json.loads((folder / "faults.json").read_bytes()))
    if block.facts()[-1]["fetched"][1] != (folder / "fetched.bin").stat().st_size:
        raise ValueError(f"{folder} has a file of the wrong size")
    return block


class _Found(NamedTuple):
    size: tuple[int, int] = (0, 0)
    hash: int = 0
    fetched: bytes = b""
    fault: str = ""


def _write(pictures: PictureList, span: range, options: ReadOptions, folder: Path) -> None:
    def examine(start: int) -> list[_Found]:
        return [_examined(pictures.ref(n), options) for n in span[start : start + _TASK_PICTURES]]

    if not span.start:
        log.info("Checking %s picture(s)", f"{len(pictures):,}")
    has_urls = URL in pictures.kinds[span.start : span.stop]
    facts, faults, end = np.zeros(len(span), _FACTS), dict[int, str](), 0
    with (
        ThreadPoolExecutor(_MOST_THREADS if has_urls else decoding_threads()) as pool,
        (folder / "fetched.bin").open("wb") as file,
    ):
        tasks = pool.map(examine, range(0, len(span), _TASK_PICTURES))
        for index, found in enumerate(chain.from_iterable(tasks)):
            facts[index] = found.size, found.hash, (end, end := end + file.write(found.fetched))
            if found.fault and len(faults) < LOCATIONS_KEPT:
                faults[index] = found.fault
    np.save(folder / "facts.npy", facts)
    (folder / "faults.json").write_text(json.dumps(faults))


def _examined(ref: PictureRef, options: ReadOptions) -> _Found:
    # Pillow is slow to import, and text has no need of it.
    from jaxtrain.data.pictures.decoding import decode, measure
    from jaxtrain.data.pictures.fetching import read_bytes

    try:
        if isinstance(ref.source, Path):  # A huge file that is no picture must not be read whole.
            measure(ref, options)
        content = read_bytes(ref, options)
        image = decode(ref._replace(source=content), options)
    except UserError as error:
        if options.on_error == "stop":
            raise
        return _Found(fault=error.args[0].removeprefix(ref.where))
    fetched = content if isinstance(ref.source, str) else b""
    return _Found((image.height, image.width), content_hash(content), fetched)
