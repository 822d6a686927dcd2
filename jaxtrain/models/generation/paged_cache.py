"""The KV cache of all replicas: how large its pools are, and the arrays that describe a batch."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.models.generation.geometry import Geometry, power_at_least, round_up
from jaxtrain.models.generation.pages import Allocator
from jaxtrain.models.generation.programs import Inputs, Programs
from jaxtrain.models.generation.request import Reply
from jaxtrain.models.generation.scheduler import Scheduler, Slot
from jaxtrain.models.layers.kv_cache import STATE

_LEAST_PAGES, _MOST_TOKENS, _COPIES = 64, 2**30, 8

Row = tuple[Slot, int, Sequence[int] | np.ndarray, int]
"""A sequence, the position of the row's first token, its tokens, and its `Inputs.counts`."""


class PagedCache:
    """Pools that double as they fill, up to `memory` bytes on each device, and their schedulers."""

    def __init__(
        self, programs: Programs, geometry: Geometry, memory: int, longest: int = 0
    ) -> None:
        self._programs, self._memory, self._page_bytes = programs, memory, programs.page_bytes()
        self.asked_slots, state = geometry.slots, self._page_bytes.get(STATE, 0)
        while geometry.slots > 1 and 2 * state * (geometry.slots + geometry.kept) > memory:
            geometry = replace(geometry, slots=geometry.slots // 2)
        self.geometry = geometry
        """It has fewer slots than were asked for if their states would take over half of memory."""
        self.sizes = dict.fromkeys(self._page_bytes, 0)
        self._tokens, self._longest, self._is_sized = 0, longest, False
        self._most = bisect_right(range(1, _MOST_TOKENS), memory, key=self._bytes)
        self.waiting: deque[Reply] = deque()
        allocators = [Allocator(self.sizes, geometry.page_size) for _ in range(programs.replicas)]
        self.replicas = [
            Scheduler(a, geometry.kept, self.waiting, self._double, programs.switch)
            for a in allocators
        ]

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or any(replica.slots for replica in self.replicas))

    def check_fit(self, prompt: int, budget: int) -> None:
        """Refuses a request that would not fit in the largest pools, even alone."""
        sizes, length = self._sizes(self._most), prompt + budget - 1
        if not self._most or any(self.geometry.pages_of(r, length) > sizes[r] for r in sizes):
            needed = sum(self.geometry.pages_of(r, length) * self._page_bytes[r] for r in sizes)
            slots = self.geometry.slots * len(self.replicas)
            raise UserError(
                f"a prompt of {prompt:,} tokens with up to {budget:,} more needs "
                f"{needed / 2**20:,.1f} MiB of KV cache on each device, and the "
                f"{self._memory / 2**20:,.1f} MiB that are free hold {self._most:,} tokens at a "
                f"batch size of {slots}; lower max_tokens or the batch size, or use more devices "
                "with mesh.tensor or mesh.context"
            )

    def allocate(self, tokens: int) -> None:
        """Makes the pools for this many tokens. From then on they grow only when they are full."""
        self._grow(tokens)
        self._is_sized = True

    def sizes_for(self, tokens: int) -> dict[int, int]:
        """The pages of each reach's pool for this many tokens, or for as many as memory holds."""
        return self.geometry.pool_sizes(self.sizes, min(tokens, self._most))

    def submit(self, replies: list[Reply]) -> None:
        """Queues the replies, and makes room for as many tokens as they are likely to hold."""
        geometry, page = self.geometry, self.geometry.page_size
        # With the longest first, the slots run out of work at nearly the same time.
        self.waiting += sorted(replies, key=lambda reply: -reply.budget)
        self._longest = max(self._longest, *(reply.length + reply.budget for reply in replies))
        likely = [r.length + min(r.budget, geometry.expected_reply) + page for r in replies]
        running = min(geometry.slots, -(-len(replies) // len(self.replicas)))
        tokens = max(sum(likely) * running // len(likely), max(likely))
        pages = max(tokens // page, _LEAST_PAGES)
        tokens = page * round_up(pages, power_at_least(pages, 2) // 8)  # 4 sizes in an octave
        if tokens > self._tokens and not self._is_sized:
            self._grow(max(tokens, 2 * self._tokens))  # At least double: each size is compiled.

    def inputs(self, rows: dict[int, Row], size: int, length: int) -> Inputs:
        """A batch of `size` rows on each replica. Any pages that were forked are copied first."""
        self._copy_forked()
        inputs = self.idle_inputs(size, length, self.sizes)
        tokens, first, count, adapter, lengths, tables, *_ = inputs
        for at, (slot, position, own, most) in rows.items():
            tokens[at, : len(own)], allocator = own, self.replicas[at // size].allocator
            first[at], count[at], adapter[at] = position, most, slot.adapter
            lengths[at] = slot.reply.length
            for reach, table in tables.items():
                table[at] = allocator.table(slot.blocks, reach, table.shape[1])
        return inputs

    def idle_inputs(self, size: int, length: int, sizes: Mapping[int, int]) -> Inputs:
        """A batch of `size` idle rows on each replica, for pools of these sizes."""
        total = size * len(self.replicas)
        longest = power_at_least(max(self._longest, 256 * self.geometry.page_size), 4)
        widths = {r: min(pages, self.geometry.pages_of(r, longest)) for r, pages in sizes.items()}
        tables = {reach: np.zeros((total, width), np.int32) for reach, width in widths.items()}
        first, count, adapter, lengths = np.zeros((4, total), np.int32)
        return Inputs(np.zeros((total, length), np.int32), first, count, adapter, lengths, tables)

    def _copy_forked(self) -> None:
        allocators = [replica.allocator for replica in self.replicas]
        most = max(len(copies) for allocator in allocators for copies in allocator.copies.values())
        if not most:
            return
        # A source may be another copy's target, so all are copied at once.
        shape = (2, len(allocators), power_at_least(max(most, _COPIES), _COPIES))
        pages = {reach: np.full(shape, size, np.int32) for reach, size in self.sizes.items()}
        for replica, allocator in enumerate(allocators):
            for reach, copies in allocator.copies.items():
                pages[reach][:, replica, : len(copies)] = [*copies.values()], [*copies]
                copies.clear()
        self._programs.copy(*({reach: both[i] for reach, both in pages.items()} for i in (0, 1)))

    def _double(self) -> bool:
        """Grows the pools, unless memory or the geometry allows no more."""
        while self._tokens < self._most:
            if self._grow(2 * self._tokens):
                return True
        return False

    def _grow(self, tokens: int) -> bool:
        self._tokens = max(self._tokens, min(tokens, self._most))
        if (sizes := self._sizes(self._tokens)) == self.sizes:
            return False
        self._programs.grow(sizes)
        self.sizes = sizes
        for replica in self.replicas:
            replica.allocator.grow(sizes)
        return True

    def _sizes(self, tokens: int) -> dict[int, int]:
        return self.geometry.pool_sizes(self.sizes, tokens)

    def _bytes(self, tokens: int) -> int:
        return sum(size * self._page_bytes[reach] for reach, size in self._sizes(tokens).items())
