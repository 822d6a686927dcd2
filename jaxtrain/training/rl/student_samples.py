"""Mixes a student's own samples into a batch of given text, for on-policy distillation."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.training.objectives.distill import SAMPLED
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.packing import Rows, pack

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""The golden ratio's fractional part, times 2^64."""


def is_sampled(indices: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Whether the student answers each example, from its index in the data.

    Multiples of the golden ratio give every batch nearly the exact share, and have no period that
    could fall in step with a mixture's order of sources.
    """
    offset = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    return (indices.astype(np.uint64) * _GOLDEN + offset) / 2**64 < share


def prompts_of(batch: TextBatch, rows: np.ndarray) -> dict[int, list[int]]:
    """All the ids before each row's last reply. A row has one example, and a document has none."""
    prompts = {}
    for row in rows.tolist():
        starts = 1 + np.flatnonzero(np.diff(np.int8(batch.weights[row] != 0)) > 0)
        if len(starts) and starts[-1] + 1 < batch.tokens.shape[1]:
            prompts[row] = batch.tokens[row, : starts[-1] + 1].tolist()
    return prompts


def with_samples(batch: TextBatch, episodes: Mapping[int, Episode]) -> TextBatch:
    """The batch with an episode in place of those rows' last replies. Earlier replies stay."""
    mixed = jax.tree.map(np.array, batch)
    sampled = np.zeros(batch.tokens.shape, bool)
    for row, episode in episodes.items():
        own, start = pack([episode], Rows(1, sampled.shape[1])), len(episode.prompt_ids) - 1
        for field, new in zip(mixed[:-1], own[:-1], strict=True):
            field[row, start:] = new[0, start:]
        sampled[row] = own.weights[0] != 0
    return mixed._replace(extras={SAMPLED: sampled})
