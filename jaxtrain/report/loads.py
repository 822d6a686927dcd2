"""Reads `expert_load`, and keeps as much of it as a page can show."""

from array import array
from typing import Any, NamedTuple

import numpy as np

_MOST_KEPT = 48


class Load(NamedTuple):
    """How one step's tokens chose their experts."""

    step: int
    layers: list[int]
    """Those that have experts."""
    shares: np.ndarray
    """`[layers, experts]`: an expert's tokens over its layer's mean, so that 1 is even."""


class LoadSampler:
    """Keeps evenly spaced loads and the latest, in the same memory however many it is given."""

    def __init__(self) -> None:
        self._kept: list[Load] = []
        self._latest: Load | None = None
        self._seen, self._stride = 0, 1

    def add(self, step: int, value: Any) -> None:
        """Ignores a value that is not a list of counts for each layer."""
        if (load := _parse(step, value)) is None:
            return
        if self._latest is None or step >= self._latest.step:
            self._latest = load
        if self._seen % self._stride == 0:
            self._kept.append(load)
        self._seen += 1
        if len(self._kept) == _MOST_KEPT:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def loads(self) -> list[Load]:
        """In order of step, and all of the latest's shape."""
        if (latest := self._latest) is None:
            return []
        by_step = {
            load.step: load
            for load in (*self._kept, latest)
            if (load.layers, load.shares.shape) == (latest.layers, latest.shares.shape)
        }
        return [by_step[step] for step in sorted(by_step)]


def _parse(step: int, value: Any) -> Load | None:
    if not isinstance(value, list) or not all(isinstance(layer, list) for layer in value):
        return None
    layers = [index for index, layer in enumerate(value) if layer]
    try:
        # NumPy alone would take strings of digits, and deeper lists.
        counts = np.stack([array("d", value[index]) for index in layers])
    except (TypeError, ValueError, OverflowError):
        return None
    if not 0 <= counts.min() <= counts.max() < 2**53:
        return None
    means = counts.mean(1, keepdims=True)
    return Load(step, layers, counts / np.where(means > 0, means, 1))
