"""Where a prompt shows its pictures, and what follows from that for its prefill."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES, Picture, Placed, with_pictures
from jaxtrain.models.layers.kv_cache import ALL_TOKENS
from jaxtrain.models.towers.config import TowerConfig

NO_TOWER = "a prompt has a picture, and the model has no vision tower; use a vision-language model"


def digest(picture: Picture) -> int:
    """A picture's hash, from 0 to 2**63."""
    rows, columns = picture.grid
    pixels = np.ascontiguousarray(picture.pixels)
    return xxhash.xxh3_64_intdigest(pixels, seed=int(rows) << 32 | int(columns)) >> 1


class Run(NamedTuple):
    """A picture, and the tokens of a prompt from `start` up to `end` that stand for it."""

    start: int
    end: int
    digest: int
    picture: Picture


class Shown:
    """The pictures of one prompt, in order. A prompt of text has none."""

    def __init__(
        self, pictures: Sequence[Placed] = (), vision: TowerConfig | None = None, length: int = 0
    ) -> None:
        self._pictures, self._length, self.runs = pictures, length, list[Run]()
        self.is_two_way = bool(pictures and vision and vision.two_way)
        if not pictures:
            return
        if vision is None:
            raise UserError(NO_TOWER)
        self._form = vision.picture_format()
        for picture, starts in pictures:
            count, own = self._form.tokens(picture.grid.patches), digest(picture)
            self.runs += [Run(start, start + count, own, picture) for start in starts]
        self.runs.sort(key=lambda run: run.start)
        if self.runs[-1].end >= length:  # The last token goes to a decode step, which takes text.
            raise UserError("a prompt ends with a picture; put some text after it")

    def identities(self, tokens: Sequence[int]) -> np.ndarray:
        """The tokens as the prefix cache compares them: a picture's are its hash, below 0."""
        marked = np.array(tokens, np.int64 if self.runs else np.int32)
        for run in self.runs:
            marked[run.start : run.end] = -1 - run.digest
        return marked

    def after(self, position: int) -> list[Run]:
        """The pictures that have tokens from this position on."""
        return [run for run in self.runs if run.end > position]

    def first_missing(self, position: int, digests: Collection[int]) -> int:
        """The first position from this one on whose picture is not among these, if any is."""
        missing = (run for run in self.after(position) if run.digest not in digests)
        return next((max(run.start, position) for run in missing), ALL_TOKENS)

    def rows(self, first: int, end: int, length: int, most: int) -> Iterator[tuple[int, int]]:
        """Cuts tokens into at most `most` rows of a prefill: each one's first position and count.

        A two-way picture begins a row, so that a row has one `horizon`. It is taken whole or not
        at all, since its first tokens need the keys of its last.
        """
        whole = {run.start: run.end for run in self.runs} if self.is_two_way else {}
        while first < end and whole.get(first, first + 1) - first <= most * length:
            stop = min([first + length, end, *(start for start in whole if start > first)])
            yield first, stop - first
            first, most = stop, most - 1

    def horizon(self, position: int) -> int:
        """The end of the picture that has this position, or 0."""
        return next((run.end for run in self.runs if run.start <= position < run.end), 0)

    def lags(self, first: int, count: int) -> np.ndarray:
        """`[count, 3]`: how far multi-axis RoPE's positions are behind those in the sequence."""
        return self._lags.take(np.arange(first, first + count), axis=0, mode="clip")

    @cached_property
    def _lags(self) -> np.ndarray:
        if not self.runs:
            return np.zeros((1, 3), np.int32)
        index = np.arange(self._length, dtype=np.int32)[None]
        patches = sum(picture.grid.patches for picture, _ in self._pictures)
        text = TextBatch(index, None, index, 0 * index, None)
        laid_out = with_pictures(text, [self._pictures], patches, self._form).extras[PICTURES]
        return index[0, :, None] - laid_out.positions[0]
