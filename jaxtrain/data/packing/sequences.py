"""Packed sequences of a token store, read by their int64 indices. A negative index is padding."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Protocol

import jax
import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.data.cache import hash_of
from jaxtrain.data.example_types import IGNORE_INDEX
from jaxtrain.data.packing.best_fit import best_fit
from jaxtrain.data.packing.room import Room
from jaxtrain.data.packing.truncation import BLOCK_EXAMPLES, Truncation
from jaxtrain.data.packing.two_sizes import pack_two_sizes
from jaxtrain.data.store.holdout import Selection
from jaxtrain.data.store.part_pictures import Shown
from jaxtrain.data.store.token_store import derived_arrays


class PackedSequences(Protocol):
    def __len__(self) -> int: ...

    def __call__(self, indices: np.ndarray) -> TextBatch: ...

    def shown(self, index: int) -> list[Shown]:
        """The pictures of one sequence, in the order of their first tokens."""


class DocumentSequences:
    """Documents, concatenated and cut into sequences of `seq_len`.

    Without packing, each document starts a sequence, and a long one continues in the next. Either
    way every token but a document's first is a target exactly once.
    """

    def __init__(self, selection: Selection, seq_len: int, pack: bool) -> None:
        self.store, self._seq_len = selection.store, seq_len
        # Sequences are cut from the chosen ranges, as if these lay end to end.
        starts, ends = selection.ranges().T
        self._joints = np.append(0, np.cumsum(ends - starts))
        self._shifts = starts - self._joints[:-1]
        self.digest = hash_of([selection.digest(), seq_len, pack])
        if pack or not len(starts):
            runs: Mapping[str, np.ndarray] = self._runs(self._joints[[0, -1]])
        else:
            compute = partial(self._document_runs, selection)
            runs = derived_arrays("rows", self.digest, compute, [self.store])
        self._bounds, self._first_sequences = runs["bounds"], runs["first_rows"]
        self.examples, self.tokens = selection.count(), int(self._joints[-1])
        self.targets = max(0, self.tokens - self.examples)
        self.positions = max(0, self.tokens - 1) if pack else self.targets

    def __len__(self) -> int:
        return int(self._first_sequences[-1])

    def __call__(self, indices: np.ndarray) -> TextBatch:
        is_sequence, indices = indices[:, None] >= 0, np.maximum(indices, 0)[:, None]
        run = np.searchsorted(self._first_sequences, indices, "right") - 1
        start = self._bounds[run] + (indices - self._first_sequences[run]) * self._seq_len
        columns = np.arange(self._seq_len + 1)
        index, last = start + columns, self._bounds[run + 1] - 1
        is_real = (is_sequence & (index < last))[:, :-1]
        index = np.minimum(index, last)
        index += self._shifts[np.searchsorted(self._joints, index, "right") - 1]

        ids = self.store.tokens[index]
        documents = np.searchsorted(self.store.offsets, index, "right")
        is_first = np.diff(documents, prepend=documents[:, :1]) != 0
        positions = columns - np.maximum.accumulate(is_first * columns, axis=1)

        def real(values: np.ndarray, fill: int = 0) -> np.ndarray:
            return np.where(is_real, values.astype(np.int32), np.int32(fill))

        return TextBatch(
            tokens=real(ids[:, :-1]),
            targets=real(ids[:, 1:]),
            positions=real(positions[:, :-1]),
            segments=real(is_first.cumsum(1)[:, :-1], PADDING),
            weights=real(~is_first[:, 1:]).astype(np.float32),
        )

    def shown(self, index: int) -> list[Shown]:
        return []

    def _document_runs(self, selection: Selection) -> dict[str, np.ndarray]:
        edges = self._joints.repeat(2)[1:-1]
        joined = np.interp(self.store.offsets, selection.ranges().ravel(), edges)
        return self._runs(np.union1d(joined.astype(np.int64), self._joints))

    def _runs(self, bounds: np.ndarray) -> dict[str, np.ndarray]:
        """The spans of tokens that each start a sequence, with that sequence's index."""
        counts = -(-np.maximum(np.diff(bounds) - 1, 0) // self._seq_len)
        return {"bounds": bounds, "first_rows": np.append(0, np.cumsum(counts))}


class ExampleSequences:
    """Whole examples, packed into sequences. One of n tokens is a segment of n - 1 positions.

    The sides of a pair are neighbours in one sequence, so the chosen one has the even segment id.
    Likewise a desirable example has an even id, and an undesirable one an odd id.
    """

    def __init__(
        self, selection: Selection, seq_len: int, pack: bool, overlong: str | None, patches: int = 0
    ) -> None:
        self.store, self._seq_len = selection.store, seq_len
        self._truncation = Truncation(self.store, seq_len, patches, overlong)
        self.may_cut = self._truncation.may_cut
        room = [patches] if self.store.pictures else []
        key = [selection.digest(), seq_len, pack, "cut" if self.may_cut else "drop", *room]
        key += ["last token"] if self.store.inputs_last_token else []
        arrays = derived_arrays("rows", key, lambda: self._pack(selection, pack), [self.store])
        self._members, self._starts = arrays["members"], arrays["starts"]
        self.cut, self.dropped = arrays["cut"], arrays["dropped"]
        """The indices of the examples that were truncated, and of those that were dropped."""
        self.examples = len(self._members)
        self.positions, self.targets = map(int, arrays["totals"])
        self.patches = int(arrays["patches"][0]) if room else 0
        """The patches in all the sequences, less padding."""
        only_targets = 0 if self.store.inputs_last_token else self.examples * self.store.sides
        self.tokens = self.positions + only_targets
        self.digest = hash_of([selection.store.digest, seq_len, arrays["hash"].tolist(), *room])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __call__(self, indices: np.ndarray) -> TextBatch:
        batch, store = _padding(len(indices), self._seq_len), self.store
        assert store.labels is not None
        for i in np.flatnonzero(indices >= 0):
            examples = self._members[self._starts[indices[i]] : self._starts[indices[i] + 1]]
            sizes = self._truncation.sizes(examples)[0].ravel()
            segments = np.arange(len(sizes)).repeat(sizes)
            positions = np.arange(len(segments)) - (np.cumsum(sizes) - sizes)[segments]
            index = store.offsets[self._truncation.sides(examples).ravel()][segments] + positions
            has_next = positions + store.inputs_last_token < sizes[segments]
            labels = store.labels[index + has_next]
            is_trained = has_next & (labels != IGNORE_INDEX)
            targets = np.where(is_trained, labels, store.tokens[index + has_next])
            if store.undesirable is not None:
                segments = 2 * segments + store.undesirable[examples][segments]
            at = i, slice(len(index))
            batch.tokens[at], batch.targets[at] = store.tokens[index], targets
            batch.positions[at], batch.segments[at] = positions, segments
            batch.weights[at] = is_trained
        return batch

    def shown(self, index: int) -> list[Shown]:
        if not self.store.pictures:
            return []
        examples = self._members[self._starts[index] : self._starts[index + 1]]
        sizes = self._truncation.sizes(examples)[0]
        firsts = (sizes.sum(1).cumsum() - sizes.sum(1)).tolist()
        return [*chain(*map(self._truncation.shown, examples.tolist(), sizes, firsts))]

    def shown_in(self, example: int) -> list[Shown]:
        """An example's pictures after truncation, with its sides counted as lying end to end."""
        sizes = self._truncation.sizes(np.array([example]))[0][0]
        return self._truncation.shown(example, sizes) if self.store.pictures else []

    def count_undesirable(self) -> int:
        """How many of the examples in the sequences are labelled as ones to avoid."""
        labels = self.store.undesirable
        return 0 if labels is None else int(labels[self._members].sum())

    def first(self) -> int:
        """The earliest example that is in a sequence."""
        return int(self._members.min())

    def read(self, example: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens and labels of each side of an example, after truncation."""
        store, examples = self.store, np.array([example])
        assert store.labels is not None
        starts, sizes = (
            store.offsets[self._truncation.sides(examples)[0]],
            self._truncation.sizes(examples)[0][0],
        )
        spans = map(slice, starts, starts + sizes + (not store.inputs_last_token))
        return [(store.tokens[span], store.labels[span]) for span in spans]

    def shortest_fit(self) -> tuple[int, int]:
        """The least `seq_len` that holds one of the dropped examples whole, and all of them."""
        full_sizes = self._truncation.sizes(self.dropped)[1].sum(1)
        return int(full_sizes.min()), int(full_sizes.max())

    def _pack(self, selection: Selection, pack: bool) -> dict[str, np.ndarray]:
        store, examples = self.store, selection.examples()
        assert store.labels is not None
        if store.pictures:  # They are counted in the store's notes.
            examples = examples[~store.pictures.is_broken[examples]]
        totals = np.zeros(len(examples), np.min_scalar_type(self._seq_len))
        is_cut, targets = np.zeros(len(examples), bool), 0
        for start in range(0, len(examples), BLOCK_EXAMPLES):
            block = slice(start, start + BLOCK_EXAMPLES)
            sides = self._truncation.sides(examples[block])
            sizes, full_sizes = self._truncation.sizes(examples[block])
            is_short = (sizes > 0) & (sizes < full_sizes)
            totals[block], is_cut[block] = sizes.sum(1), is_short.any(1)
            targets += int(store.targets[sides[sizes == full_sizes]].sum())
            for at, size in zip(store.offsets[sides[is_short]], sizes[is_short], strict=True):
                end = at + size + (not store.inputs_last_token)
                targets += int((store.labels[at:end] != IGNORE_INDEX).sum())

        arrays = {"cut": examples[is_cut], "dropped": examples[totals == 0]}
        members, totals = examples[totals > 0], totals[totals > 0]
        del examples
        patches = self._truncation.totals(members)[1] if store.pictures else np.zeros(0, int)
        arrays |= {"patches": patches.sum(keepdims=True)} if store.pictures else {}
        if pack and patches.any():
            order, starts = pack_two_sizes(totals, patches, self._seq_len, self._truncation.patches)
            members = members[order]
        elif pack and len(members):
            order, starts = best_fit(totals, self._seq_len)
            members = members[order]
        else:
            starts = np.arange(len(members) + 1)
        digest = hashlib.sha256(members.data)
        digest.update(starts.data)
        return arrays | {
            "members": members,
            "starts": starts,
            "totals": np.array([int(totals.sum()), targets]),
            "hash": np.frombuffer(digest.digest(), np.uint8),
        }


class Concatenated:
    """The sequences of several parts, one part after another. With a `room`, with pictures."""

    def __init__(self, parts: Sequence[PackedSequences], room: Room | None = None) -> None:
        self._parts, self._room = [part for part in parts if len(part)], room
        self.starts = np.cumsum([0, *map(len, self._parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __call__(self, indices: np.ndarray) -> TextBatch:
        owners = np.searchsorted(self.starts, np.maximum(indices, 0), "right") - 1
        read = [self._parts[i](indices[owners == i] - self.starts[i]) for i in np.unique(owners)]
        back = np.argsort(np.argsort(owners, kind="stable"))
        batch = jax.tree.map(lambda *arrays: np.concatenate(arrays)[back], *read)
        if self._room is None:
            return batch
        return self._room.filled(batch, [self.shown(i) if i >= 0 else [] for i in indices.tolist()])

    def shown(self, index: int) -> list[Shown]:
        owner = int(np.searchsorted(self.starts, index, "right")) - 1
        return self._parts[owner].shown(index - int(self.starts[owner]))


def _padding(batch_size: int, seq_len: int) -> TextBatch:
    tokens, targets, positions, segments = np.zeros((4, batch_size, seq_len), np.int32)
    return TextBatch(tokens, targets, positions, segments + PADDING, tokens.astype(np.float32))
