"""The order of examples, as a pure function of the seed and the global example index."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrain.data.rows import Rows

Source = Callable[[np.ndarray], Any]
"""From int64 global example indices to a tree of arrays with one row for each. Pure."""

_ROUNDS = 6


def shuffled(rows: Rows, seed: int, limit: int) -> Source:
    """Epoch after epoch, each in a new order. From index `limit` on, there is padding."""

    def source(indices: np.ndarray) -> Any:
        epochs, places = np.divmod(indices, len(rows))
        return rows(np.where(indices < limit, permute(places, len(rows), seed, epochs), -1))

    return source


def in_order(rows: Rows, limit: int) -> Source:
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
