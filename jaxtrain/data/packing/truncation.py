"""How much of each example fits a sequence. No picture is cut: an example stops before it."""

from dataclasses import dataclass

import numpy as np

from jaxtrain.data.store.part_pictures import Shown
from jaxtrain.data.store.token_store import StorePart

BLOCK_EXAMPLES = 2**20


@dataclass(frozen=True)
class Truncation:
    store: StorePart
    seq_len: int
    patches: int
    """A sequence's room for patches, or 0 for any number."""
    overlong: str | None

    @property
    def may_cut(self) -> bool:
        """By default an example is cut, unless it is scored at its last token."""
        return self.overlong == "cut" or not (self.overlong or self.store.inputs_last_token)

    def sides(self, examples: np.ndarray) -> np.ndarray:
        """`[examples, sides]`: their segments in the store."""
        return examples[:, None] * self.store.sides + np.arange(self.store.sides)

    def sizes(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[examples, sides]`: the lengths after truncation (0 if dropped), and before it."""
        store, sides, room = self.store, self.sides(examples), self.seq_len
        full_sizes = store.positions(sides)
        needs = store.needs[sides] + store.inputs_last_token if self.may_cut else full_sizes
        sizes = np.minimum(full_sizes, room)
        if store.sides == 2:  # They share the sequence evenly, as far as their needs allow.
            even = np.minimum(full_sizes[:, 0], np.maximum(room // 2, room - full_sizes[:, 1]))
            sizes[:, 0] = np.minimum(np.maximum(even, needs[:, 0]), room - needs[:, 1])
            sizes[:, 1] = np.minimum(full_sizes[:, 1], room - sizes[:, 0])
        sizes *= needs.sum(1, keepdims=True) <= room
        if pictures := store.pictures:
            sizes = pictures.outside(store.offsets[sides] + sizes) - store.offsets[sides]
            is_crowded = pictures.patches[examples] > (self.patches or np.inf)
            for at in np.flatnonzero(is_crowded & sizes.any(1)):
                self._stop_at_full_room(examples[at], sizes[at])
            sizes *= (sizes >= needs).all(1, keepdims=True) & ~pictures.is_broken[examples, None]
        return sizes, full_sizes

    def totals(self, examples: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and the patches that are kept of each example, of a store with pictures."""
        assert self.store.pictures
        examples = np.arange(len(self.store)) if examples is None else examples
        tokens, patches = np.zeros(len(examples), np.int64), self.store.pictures.patches[examples]
        for start in range(0, len(examples), BLOCK_EXAMPLES):
            sizes, full_sizes = self.sizes(block := examples[start : start + BLOCK_EXAMPLES])
            tokens[start : start + len(block)] = sizes.sum(1)
            for at in np.flatnonzero(sizes.any(1) & (sizes < full_sizes).any(1)):
                shown = self.shown(block[at], sizes[at])
                patches[start + at] = sum(each.table.grid(each.number).patches for each in shown)
        return tokens, patches * (tokens > 0)

    def shown(self, example: int, sizes: np.ndarray, first: int = 0) -> list[Shown]:
        """The distinct pictures of an example whose sides have these sizes and start at `first`."""
        assert self.store.pictures
        table, found = self.store.pictures.table, dict[int, Shown]()
        for start, side, number in self._places(example, sizes):
            own = found.setdefault(int(table.hashes[number]), Shown(table, number, []))
            own.starts.append(first + int(sizes[:side].sum()) + start)
        return [*found.values()]

    def _places(self, example: int, sizes: np.ndarray) -> list[tuple[int, int, int]]:
        """For each picture within these sizes: its start in its side, that side, and its number."""
        assert self.store.pictures
        return [
            (start, side, number)
            for side, size in enumerate(sizes.tolist())
            for segment in [example * self.store.sides + side]
            for offset, number in self.store.pictures.of_segment(segment)
            if (start := offset - int(self.store.offsets[segment])) < size
        ]

    def _stop_at_full_room(self, example: int, sizes: np.ndarray) -> None:
        """Shortens each side to end before its first picture for which no patches are left."""
        assert self.store.pictures
        table, room, kept = self.store.pictures.table, self.patches, set[int]()
        for start, side, number in sorted(self._places(example, sizes)):
            if start >= sizes[side] or (content := int(table.hashes[number])) in kept:
                continue
            if (patches := table.grid(number).patches) > room:
                sizes[side] = start
            else:
                room -= patches
                kept.add(content)
