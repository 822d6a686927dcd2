"""The order of examples, as a pure function of the seed and the global example index."""

import heapq
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxtrain.data.rows import Joined, Rows

Source = Callable[[np.ndarray], Any]
"""From int64 global example indices to a tree of arrays with one row for each. Pure."""

_ROUNDS = 6


def shuffled(sources: Sequence[Rows], shares: Sequence[Fraction], seed: int, limit: int) -> Source:
    """Each source gives its share of rows, epoch after epoch, each in a new order.

    From index `limit` on, there is padding.
    """
    joined, deal = Joined(sources), dealer(shares)

    def source(indices: np.ndarray) -> Any:
        owners, turns = deal(indices)
        rows = np.empty_like(indices)
        for owner in np.unique(owners).tolist():
            size, is_own = len(sources[owner]), owners == owner
            epochs, places = np.divmod(turns[is_own], size)
            rows[is_own] = joined.starts[owner] + permute(
                places, size, seed + (owner << 32), epochs
            )
        return joined(np.where(indices < limit, rows, -1))

    return source


def dealer(shares: Sequence[Fraction]) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from indices to the source of each, and how many that source had before.

    Two sources take turns as the steps of Bresenham's line do, so neither is ever more than half
    a row from its share. More are paired up in a Huffman tree, where those halves shrink fastest.
    """
    heap: list[tuple[Fraction, int, Any]] = sorted((s, i, i) for i, s in enumerate(shares))
    while len(heap) > 1:
        (a, tie, left), (b, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (a + b, tie, (*(a / (a + b)).as_integer_ratio(), left, right)))

    def one(index: int) -> tuple[int, int]:
        node = heap[0][2]
        while isinstance(node, tuple):
            part, whole, left, right = node
            before, after = ((2 * n * part + whole) // (2 * whole) for n in (index, index + 1))
            node, index = (left, before) if after > before else (right, index - before)
        return node, index

    def deal(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners, turns = np.array([one(index) for index in indices.tolist()], np.int64).T
        return owners, turns

    return deal


def in_order(rows: Source, limit: int) -> Source:
    """The first `limit` rows, and then padding."""
    return lambda indices: rows(np.where(indices < limit, indices, -1))


def permute(places: np.ndarray, size: int, seed: int, epochs: np.ndarray) -> np.ndarray:
    """Where each of `places` goes under its epoch's permutation of `range(size)`, with no table.

    A Feistel network permutes the smallest power of 4 that holds `size`. A result beyond `size`
    goes through it again, which keeps the map one to one (Black and Rogaway, 2002).
    """
    bits = np.uint64(max(2, -(-(size - 1).bit_length() // 2)))
    low = np.uint64(2 ** int(bits) - 1)
    keys = _mix(_mix(np.full(places.shape, seed, np.uint64)) + epochs.astype(np.uint64))
    values, is_outside = places.astype(np.uint64), np.ones(places.shape, bool)
    while is_outside.any():
        left, right, key = values[is_outside] >> bits, values[is_outside] & low, keys[is_outside]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, left ^ (_mix(right ^ key) & low)
        values[is_outside] = left << bits | right
        is_outside = values >= size
    return values.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step. Saved runs depend on its exact values."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
