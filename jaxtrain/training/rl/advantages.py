"""Advantages: how much better each completion of a prompt is than the others of its group.

Rewards are float64 `[groups, group_size]`. NaN is a completion that is left out of its group.
"""

import numpy as np

_EPSILON = 1e-4


def with_truncation(rewards: np.ndarray, is_truncated: np.ndarray, rule: str) -> np.ndarray:
    """The rewards that are compared, by the rule of `grpo.truncated`."""
    if rule == "keep":
        return rewards
    finished = np.where(is_truncated, np.nan, rewards)
    if rule == "mask":
        return finished
    lowest = np.nan_to_num(np.fmin.reduce(finished, axis=1, keepdims=True))
    return np.where(is_truncated, lowest - 1, rewards)


def has_signal(rewards: np.ndarray) -> np.ndarray:
    """`[groups]`: whether any two of a group's rewards differ."""
    return np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)


def deviations(rewards: np.ndarray) -> np.ndarray:
    """`[groups]`: the sample standard deviation, or 0 with fewer than two rewards."""
    return np.sqrt(np.nansum(_centred(rewards) ** 2, axis=1) / _others(rewards))


def advantages_of(rewards: np.ndarray, kind: str) -> np.ndarray:
    """The advantages of `grpo.advantage`, with NaN where the reward is."""
    centred = _centred(rewards)
    if kind == "grpo":
        return centred / (deviations(rewards)[:, None] + _EPSILON)
    return centred * (1 + 1 / _others(rewards)[:, None]) if kind == "rloo" else centred


def _centred(rewards: np.ndarray) -> np.ndarray:
    # From the lowest, so that equal rewards give exactly 0, which their rounded mean may not.
    shifted = rewards - np.fmin.reduce(rewards, axis=1, keepdims=True)
    counts = np.maximum(np.isfinite(rewards).sum(axis=1, keepdims=True), 1)
    return shifted - np.nansum(shifted, axis=1, keepdims=True) / counts


def _others(rewards: np.ndarray) -> np.ndarray:
    """How many others each completion is compared with, and at least 1."""
    return np.maximum(np.isfinite(rewards).sum(axis=1) - 1, 1)
