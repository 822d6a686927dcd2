"""Holds part of the training data out. What is held out depends on its content, not on a seed."""

import hashlib
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.cache import cached_arrays, hash_of
from jaxtrain.data.store import Sequences

DEFAULT_FRACTION = 0.01
DEFAULT_MOST_TOKENS = 2**20


class Selection(NamedTuple):
    """One side of a split. By default, the whole store."""

    store: Sequences
    held: np.ndarray = np.empty((0, 2), np.int64)
    """In order, each example of which something is held out, and the token where that starts."""
    is_held: bool = False

    def examples(self) -> np.ndarray:
        held = np.array(self.held[:, 0])
        return held if self.is_held else np.delete(np.arange(len(self.store)), held)

    def ranges(self) -> np.ndarray:
        """`[ranges, 2]`: where each stretch of chosen tokens starts and ends."""
        edges = np.stack([self.held[:, 1], self.store.offsets[self.held[:, 0] + 1]], axis=1)
        if not self.is_held:
            edges = np.concatenate([[0], edges.ravel(), self.store.offsets[-1:]]).reshape(-1, 2)
        return edges[edges[:, 0] < edges[:, 1]]

    def count(self) -> int:  # type: ignore[override]
        """A document whose end is held out counts on both sides."""
        if self.is_held:
            return len(self.held)
        return len(self.store) - int((self.store.offsets[self.held[:, 0]] == self.held[:, 1]).sum())

    def digest(self) -> str:
        held = hashlib.sha256(self.held.tobytes()).hexdigest()
        return hash_of([self.store.digest, self.store.sides, held, self.is_held])


def split(
    stores: list[Sequences], fraction: float | None, seq_len: int
) -> list[tuple[Selection, Selection]]:
    """For each store, what is trained on and what is held out."""
    share = Fraction(str(DEFAULT_FRACTION if fraction is None else fraction))
    most = DEFAULT_MOST_TOKENS // len(stores) if fraction is None else 2**62

    def compute() -> dict[str, Any]:
        # What one store holds out, all do: an example may be in several.
        chosen = np.concatenate([_choose(store, share, most, seq_len) for store in stores])
        chosen = chosen[np.lexsort((-chosen[:, 1], chosen[:, 0]))]
        keys, firsts = np.unique(chosen[:, 0], return_index=True)
        return {str(i): _find(store, keys, chosen[firsts, 1]) for i, store in enumerate(stores)}

    key = [[store.digest for store in stores], str(share), most, seq_len]
    held = cached_arrays("splits", key, compute).values()
    return [(Selection(s, h), Selection(s, h, True)) for s, h in zip(stores, held, strict=True)]


def _choose(store: Sequences, share: Fraction, most: int, seq_len: int) -> np.ndarray:
    """`[chosen, 2]`: a key, and how many tokens at the end of its examples are held out.

    These are whole examples, the ones with the smallest keys. A pair has its chosen side's key,
    so `sft` and `dpo` hold out the same.
    """
    keys, offsets = store.keys[:: store.sides], store.offsets[:: store.sides]
    count, tokens = int(share * len(store)), int(share * int(offsets[-1]))
    if store.labels is None:
        most = min(most, 2 * tokens)  # One document may be most of a corpus.
    if count:
        # With some to spare, for those that are too long or too often repeated.
        last = min(len(keys) - 1, 2 * min(count, most) + 1024)
        found = np.flatnonzero(keys <= np.partition(keys, last)[last])
        distinct, groups, copies = np.unique(keys[found], return_inverse=True, return_counts=True)
        sizes = np.bincount(groups, offsets[found + 1] - offsets[found]).astype(np.int64)
        fits = (copies <= count) & (sizes <= most) & (sizes > copies)
        fits &= (np.cumsum(copies * fits) <= count) & (np.cumsum(sizes * fits) <= most)
        if fits.any():
            return np.stack([distinct[fits], np.full(fits.sum(), 2**62)], axis=1)
    if store.labels is None:  # Few and long documents: take whole rows from the end of the longest.
        lengths = np.diff(offsets)
        key = keys[lengths.argmax()]
        each = min(min(tokens, most) // int((keys == key).sum()), int(lengths.max()) - 3)
        if each >= seq_len:
            return np.array([[key, each // seq_len * seq_len + 1]])
    return np.empty((0, 2), np.int64)


def _find(store: Sequences, keys: np.ndarray, tails: np.ndarray) -> np.ndarray:
    own, offsets = store.keys[:: store.sides], store.offsets[:: store.sides]
    found = np.flatnonzero(np.isin(own, keys.astype(own.dtype)))
    starts = offsets[found + 1] - tails[np.searchsorted(keys, own[found])]
    return np.stack([found, np.maximum(starts, offsets[found])], axis=1)
