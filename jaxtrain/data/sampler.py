"""Shuffling and mixing, as pure functions of the seed and the global example index."""

import heapq
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.types import PyTree
from jaxtrain.data.packing.room import Room
from jaxtrain.data.packing.sequences import Concatenated, PackedSequences

BatchSource = Callable[[np.ndarray], PyTree]
"""A pure function from int64 global example indices `[batch]` to a tree of `[batch, ...]`."""

_FEISTEL_ROUNDS = 6


def shuffled(
    sources: Sequence[PackedSequences],
    shares: Sequence[Fraction],
    seed: int,
    limit: int,
    room: Room | None = None,
) -> BatchSource:
    """Mixes the sources by `shares`, reshuffling each every epoch. Padding follows `limit`."""
    joined, pick = Concatenated(sources, room), mixer([*map(len, sources)], shares, seed)

    def source(indices: np.ndarray) -> TextBatch:
        source_ids, offsets = pick(indices)
        picked = np.asarray(joined.starts)[source_ids] + offsets
        return joined(np.where(indices < limit, picked, -1))

    return source


def mixer(
    sizes: Sequence[int], shares: Sequence[Fraction], seed: int
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from global indices to each one's source, and its shuffled place in that."""
    interleave = interleaver(shares)

    def pick(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source_ids, ordinals = interleave(indices)
        picked = np.empty_like(indices)
        for source_id in np.unique(source_ids).tolist():
            size, is_own = sizes[source_id], source_ids == source_id
            epochs, offsets = np.divmod(ordinals[is_own], size)
            picked[is_own] = permute(offsets, size, seed + (source_id << 32), epochs)
        return source_ids, picked

    return pick


def interleaver(
    shares: Sequence[Fraction],
) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from global indices to each one's source, and its index in that source.

    Two sources take turns as the steps of Bresenham's line do, so neither is ever more than half
    a sequence off its share. More are paired up in a Huffman tree, which keeps that error least.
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

    def interleave(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source_ids, ordinals = np.array([one(index) for index in indices.tolist()], np.int64).T
        return source_ids, ordinals

    return interleave


def in_order(source: BatchSource, limit: int) -> BatchSource:
    """The first `limit` examples, unshuffled, and then padding."""
    return lambda indices: source(np.where(indices < limit, indices, -1))


def permute(indices: np.ndarray, size: int, seed: int, epochs: np.ndarray) -> np.ndarray:
    """Maps each of `indices` through its epoch's permutation of `range(size)`, with no table.

    A Feistel network permutes the smallest power of 4 that holds `size`. A result beyond `size`
    goes through it again, which keeps the map one to one (Black and Rogaway, 2002).
    """
    bits = np.uint64(max(2, -(-(size - 1).bit_length() // 2)))
    low = np.uint64(2 ** int(bits) - 1)
    keys = _mix(_mix(np.full(indices.shape, seed, np.uint64)) + epochs.astype(np.uint64))
    values, is_outside = indices.astype(np.uint64), np.ones(indices.shape, bool)
    while is_outside.any():
        left, right, key = values[is_outside] >> bits, values[is_outside] & low, keys[is_outside]
        for _ in range(_FEISTEL_ROUNDS):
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
