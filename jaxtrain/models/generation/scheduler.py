"""Decides which tokens of which sequences a data-parallel replica computes next.

It runs on the host, and depends on no clock, so every process decides alike.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxtrain.models.generation.pages import Allocator, Blocks
from jaxtrain.models.generation.request import Reply
from jaxtrain.models.layers.kv_cache import ALL_TOKENS

_LEAST_SHARED = 8
"""A shorter prefix is computed again, which is cheaper than waiting for it and copying its page.

A prompt that is given again is shared however short it is, since a group has many.
"""


@dataclass(eq=False)
class Prefix:
    """Tokens whose cache `blocks` holds, or will once they are prefilled.

    Those of a picture are its hash, so two pictures of one size never pass for each other.
    """

    tokens: np.ndarray
    adapter: int
    is_long: bool
    """Whether the cache is that of a sequence past LongRoPE's switch, which differs throughout."""
    blocks: Blocks
    is_fork: bool = field(default=False, kw_only=True)
    """Whether several sequences began with it, as with a system prompt."""

    def common(self, other: "Prefix") -> int:
        if (self.adapter, self.is_long) != (other.adapter, other.is_long):
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differ = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        return int(differ[0]) if len(differ) else length


@dataclass(eq=False)
class Slot(Prefix):
    """A running sequence. Its `tokens` leave out the last, which the first decode step takes."""

    reply: Reply
    source: Prefix | None = None
    """Whose cache it will begin with, once that has `shared` tokens."""
    shared: int = 0

    @property
    def is_prefilled(self) -> bool:
        return self.blocks.length >= len(self.tokens)


class Work(NamedTuple):
    """The next `size` tokens of a sequence, for which it has the pages."""

    slot: Slot
    size: int


class Scheduler:
    """One replica's slots, with a prefix cache of what earlier sequences have left.

    When pages run out it evicts from that cache, then has the pools grow, and last preempts the
    youngest sequence, which returns to `waiting` and is later prefilled again. So does a
    sequence that outgrows `switch` tokens, where LongRoPE changes the keys of all of them.
    """

    def __init__(
        self,
        allocator: Allocator,
        most_kept: int,
        waiting: deque[Reply],
        grow: Callable[[], bool],
        switch: int | None,
    ) -> None:
        self.allocator, self._waiting, self._grow = allocator, waiting, grow
        self._switch = switch or ALL_TOKENS
        self.slots: list[Slot] = []
        """The oldest first."""
        self.is_full = False
        """Whether it has preempted a sequence, and none has finished since."""
        self._most_kept = most_kept
        self._kept: list[Prefix] = []  # The least recently used first.
        # A state or a sliding window forgets, so a prefix is shared only just as it ends.
        self._forgets = set(allocator.sizes) != {ALL_TOKENS}

    def offer(self, reply: Reply) -> Slot:
        """The slot that `reply` would have here, with the longest prefix that it can share."""
        tokens, is_long = reply.shown.identities(reply.tokens[:-1]), reply.length > self._switch
        slot = Slot(tokens, reply.request.adapter, is_long, self.allocator.empty(), reply)
        for other in (*reversed(self._kept), *self.slots):
            length = len(other.tokens)
            least = min(length, _LEAST_SHARED) if length == len(slot.tokens) else _LEAST_SHARED
            best = max(slot.shared, least - 1)
            if best >= min(length, len(slot.tokens)) or other.tokens[best] != slot.tokens[best]:
                continue  # One token rules most out, and the devices wait meanwhile.
            common = slot.common(other)
            is_to_come = isinstance(other, Slot) and common > other.blocks.length
            is_there = is_to_come or self.allocator.has_prefix(other.blocks, common)
            if is_there and common > best:
                slot.source, slot.shared = other, common
        return slot

    def admit(self, slot: Slot) -> None:
        if slot.source in self._kept:
            self._kept.sort(key=lambda kept: kept is slot.source)
        self.slots.append(slot)
        self._fork_ready()

    def plan_prefill(
        self, rows: int, length: int, held: Callable[[Slot], Collection[int]] | None = None
    ) -> list[Work]:
        """The work for a prefill of `rows` rows of `length` tokens. It is empty if all is done.

        A slot stops before any picture whose digest is not `held` for it.
        """
        work = []
        for slot in self.slots:  # Preemption shortens this list from its end.
            if rows and not slot.is_prefilled and not slot.source:
                first, shown, end = slot.blocks.length, slot.reply.shown, self._next_cut(slot)
                if held:
                    end = min(end, shown.first_missing(first, held(slot)))
                counts = [count for _, count in shown.rows(first, end, length, rows)]
                if counts and self._reserve(slot, sum(counts)):
                    work.append(Work(slot, sum(counts)))
                    rows -= len(counts)
        return work

    def prefilled(self, work: list[Work]) -> None:
        for slot, count in work:
            is_at_cut = slot.blocks.length + count == self._next_cut(slot)
            self.allocator.advance(slot.blocks, count)
            length = slot.blocks.length
            if self._forgets and is_at_cut and length >= _LEAST_SHARED:
                self._trim_kept(self._most_kept - 1)
                if snapshot := self.allocator.fork(slot.blocks, length):
                    is_fork = any(o.source is slot and o.shared == length for o in self.slots)
                    held = (slot.tokens[:length], slot.adapter, slot.is_long, snapshot)
                    self._keep(Prefix(*held, is_fork=is_fork))
        self._fork_ready()

    def plan_decode(self, steps: int) -> list[Work]:
        wanted = (Work(slot, min(steps, self._steps_left(slot))) for slot in self.slots)
        return [work for work in wanted if self._reserve(*work)]

    def decoded(self, slot: Slot, known: int, drawn: list[int]) -> None:
        """Records the tokens drawn after the first `known`. The reply may not have taken all.

        A slot that cannot go on is freed, and its cache is kept for a later turn.
        """
        self.allocator.advance(slot.blocks, len(drawn))
        if not slot.reply.finish_reason:
            if self._steps_left(slot):
                return
            self._waiting.appendleft(slot.reply)
        self.slots.remove(slot)
        tokens = slot.reply.shown.identities([*slot.reply.tokens[:known], *drawn[:-1]])
        self._keep(Prefix(tokens, slot.adapter, slot.is_long, slot.blocks))
        self.is_full = False

    def _steps_left(self, slot: Slot) -> int:
        """The decode steps that the slot may yet take with the cache that it has."""
        if slot.is_long:
            return slot.reply.remaining
        return min(slot.reply.remaining, self._switch + 1 - slot.reply.length)

    def _next_cut(self, slot: Slot) -> int:
        """The length at which the slot's prefill must next pause."""
        forks = [other.shared for other in self.slots if self._forgets and other.source is slot]
        return min([len(slot.tokens), *forks])

    def _fork_ready(self) -> None:
        for slot in self.slots:
            if (source := slot.source) and source.blocks.length >= slot.shared:
                self._fork(slot, source)

    def _fork(self, slot: Slot, source: Prefix) -> None:
        """Gives the slot its source's prefix. With no room for that, it is prefilled by itself."""
        slot.source = None
        while self.allocator.has_prefix(source.blocks, slot.shared):
            if blocks := self.allocator.fork(source.blocks, slot.shared):
                slot.blocks = blocks
            if blocks or not (self._evict(but=source) or self._grow()):
                return

    def _reserve(self, slot: Slot, count: int) -> bool:
        """Finds the pages for `count` more tokens. It is False if the slot itself was preempted."""
        while not self.allocator.reserve(slot.blocks, count):
            if self._evict() or self._grow():
                continue
            assert len(self.slots) > 1, "a request that cannot fit alone is refused"
            self.allocator.free((youngest := self.slots.pop()).blocks)
            self._waiting.appendleft(youngest.reply)
            self.is_full = True
            if youngest is slot:
                return False
        return True

    def _keep(self, prefix: Prefix) -> None:
        """Adds to the prefix cache. A fork that this began with counts as just used."""
        self._kept.append(prefix)
        self._kept.sort(key=lambda kept: kept.is_fork and kept.common(prefix) == len(kept.tokens))
        self._trim_kept(self._most_kept)

    def _trim_kept(self, count: int) -> None:
        while len(self._kept) > count:
            self._evict()

    def _evict(self, but: Prefix | None = None) -> bool:
        if oldest := next((kept for kept in self._kept if kept is not but), None):
            self._kept.remove(oldest)
            self.allocator.free(oldest.blocks)
        return oldest is not None
