"""Which pages of the KV cache hold which sequence (PagedAttention, Kwon et al., 2023).

This is the host's bookkeeping for one replica. Layers of one reach have pools of the same size, and
a page number stands for that page in all of them.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxtrain.models.layers.kv_cache import STATE


@dataclass(eq=False)
class Blocks:
    """The cache of the first `length` tokens of a sequence."""

    pages: dict[int, list[int]]
    """For each reach, the pages in order, from the first that the next token can see."""
    length: int = 0
    routes: list[np.ndarray] = field(default_factory=list)
    """If they are recorded, the experts with which each token's cache was computed."""


class Allocator:
    """Hands out pages, and counts their references, since sequences may share a prefix's."""

    def __init__(self, reaches: Collection[int], page_size: int) -> None:
        self.page_size, self.sizes = page_size, dict.fromkeys(reaches, 0)
        self._free: dict[int, list[int]] = {reach: [] for reach in reaches}
        self._references: dict[int, Counter[int]] = {reach: Counter() for reach in reaches}
        self.copies: dict[int, dict[int, int]] = {reach: {} for reach in reaches}
        """For each reach, the source of each page that must be copied before the next pass."""

    def grow(self, sizes: Mapping[int, int]) -> None:
        for reach, size in sizes.items():
            self._free[reach][:0] = reversed(range(self.sizes[reach], size))
        self.sizes = dict(sizes)

    def empty(self) -> Blocks:
        return Blocks({reach: [] for reach in self.sizes})

    def reserve(self, blocks: Blocks, count: int) -> bool:
        """Gives `blocks` the pages for `count` more tokens, if there are that many."""
        missing = {}
        for reach, pages in blocks.pages.items():
            end = 1 if reach == STATE else -(-(blocks.length + count) // self.page_size)
            missing[reach] = end - self._start(reach, blocks.length) - len(pages)
        if any(missing[reach] > len(free) for reach, free in self._free.items()):
            return False
        for reach, pages in blocks.pages.items():
            pages += [self._take(reach) for _ in range(missing[reach])]
        return True

    def advance(self, blocks: Blocks, count: int) -> None:
        """Records that `count` tokens were written, and frees the pages that a window has left."""
        for reach, pages in blocks.pages.items():
            left = self._start(reach, blocks.length + count) - self._start(reach, blocks.length)
            self._drop(reach, pages[:left])
            del pages[:left]
        blocks.length += count

    def has_prefix(self, blocks: Blocks, length: int) -> bool:
        """Whether `blocks` holds the cache of its first `length` tokens. A state cannot go back."""
        if length > blocks.length or (STATE in self.sizes and length < blocks.length):
            return False
        return all(self._start(r, length) == self._start(r, blocks.length) for r in self.sizes)

    def fork(self, blocks: Blocks, length: int) -> Blocks | None:
        """The cache of such a prefix, or None if no page is free for it.

        Full pages are shared. A state, or a page that the next token is written to, is copied.
        """
        full, rest = divmod(length, self.page_size)
        copied = [reach for reach in self.sizes if rest or reach == STATE]
        if not all(self._free[reach] for reach in copied):
            return None
        forked = Blocks({}, length, blocks.routes[:length])
        for reach, pages in blocks.pages.items():
            shared = 0 if reach == STATE else full - self._start(reach, length)
            forked.pages[reach] = pages[:shared]
            self._references[reach].update(pages[:shared])
            if reach in copied:
                pending, source = self.copies[reach], pages[shared]
                forked.pages[reach].append(page := self._take(reach))
                pending[page] = pending.get(source, source)
        return forked

    def free(self, blocks: Blocks) -> None:
        for reach, pages in blocks.pages.items():
            self._drop(reach, pages)

    def table(self, blocks: Blocks, reach: int, width: int) -> np.ndarray:
        """The row of a page table: a ring, in which the sequence's page `i` is at `i % width`."""
        pages, row = blocks.pages[reach], np.zeros(width, np.int32)
        row[(self._start(reach, blocks.length) + np.arange(len(pages))) % width] = pages
        return row

    def _start(self, reach: int, position: int) -> int:
        """The first page of its sequence that the token at `position` can see."""
        return 0 if reach == STATE else max(position + 1 - reach, 0) // self.page_size

    def _take(self, reach: int) -> int:
        page = self._free[reach].pop()
        self._references[reach][page] = 1
        return page

    def _drop(self, reach: int, pages: list[int]) -> None:
        references = self._references[reach]
        references.subtract(pages)
        self._free[reach] += [page for page in pages if not references[page]]
