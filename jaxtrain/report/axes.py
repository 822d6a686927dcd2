"""Scales with round ticks, and numbers that are short enough to label them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]
    is_log: bool = False

    def place(self, values: Any) -> np.ndarray:
        """From 0 at the low end to 1 at the high end."""
        scale = np.log if self.is_log else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(float(self.place(value)), label) for value, label in self.labels.items()]


def step_axis(last: float) -> Axis:
    last = max(last, 1)
    gap = max(1, _round_gap(last / 5.5))
    return Axis(0, last, _labels([gap * n for n in range(int(last / gap) + 1)], gap))


def linear_axis(low: float, high: float) -> Axis:
    """From a tick to a tick. Values that hardly differ are shown as the constant that they are."""
    if high - low <= max(1e-5 * abs(high), 1e-300):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    gap = _round_gap((high - low) / 5)
    first, last = math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6)
    return Axis(first * gap, last * gap, _labels([gap * n for n in range(first, last + 1)], gap))


def log_axis(low: float, high: float) -> Axis:
    """For positive values that span more than a power of ten."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    low, high = low / 1.1, high * 1.1
    multiples = (1, 2, 5) if high / low < 300 else (1,)
    powers = range(first, last + 1, math.ceil((last - first) / 7))
    ticks = [tick for p in powers for m in multiples if low <= (tick := m * 10.0**p) <= high]
    return Axis(low, high, {tick: _labels([tick], tick)[tick] for tick in ticks}, is_log=True)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(m * power for m in (1, 2, 5, 10) if m * power >= least * (1 - 1e-9))


def _labels(ticks: list[float], gap: float) -> dict[float, str]:
    """All in one unit, with the digits that tell neighbours apart."""
    largest = max(map(abs, ticks))
    if not 0.00099 < largest < 1e15:
        power = math.floor(math.log10(largest) + 1e-9)
        unit, suffix = 10.0**power, f"e{power}"
    else:
        unit, suffix = next(
            ((u, s) for u, s in _SUFFIXES if largest >= u and gap >= u / 10), (1, "")
        )
        if suffix == "k" and gap < 1e3 and largest < 1e4:
            unit, suffix = 1, ""
    digits = max(0, -math.floor(math.log10(gap / unit) + 1e-9))
    return {tick: f"{tick / unit:,.{digits}f}{suffix}" if tick else "0" for tick in ticks}
