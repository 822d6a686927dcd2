"""Detects a divergence: non-finite steps, loss spikes, or a loss that rises and stays high."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

from jaxtrain.core.section import Count, Natural, Positive, Section
from jaxtrain.monitor.metrics import Row
from jaxtrain.parallel.hosts import is_primary
from jaxtrain.training.loop import Hook
from jaxtrain.training.trend import Trend, median_and_sigma

log = logging.getLogger(__name__)

WINDOW = 100
"""The steps whose losses are the baseline for a spike."""
SPIKE_SIGMAS = 6.0
_MIN_WINDOW = 10
_PATIENCE = 1000
"""The steps that a diverged loss is given to recover by itself."""


class RollbackConfig(Section):
    limit: Count = 5
    """The most rollbacks in the whole run. After those, a divergence stops it."""
    margin: Natural = 10
    """How many steps before the first bad one are undone too, and their data skipped."""
    spike_sigmas: Positive | None = SPIKE_SIGMAS
    """A loss this many standard deviations above the recent median is a spike; null for none."""
    spike_steps: Count = 5
    """How many consecutive loss spikes make the run roll back."""


class Divergence(Hook):
    """Ends an attempt that has diverged. Every process sees the same losses, so all decide alike.

    Args:
      earlier: the last steps' metrics, so that a resumed run decides as an unbroken one does.
      trend: the loss's trend before this attempt, which is continued here.
      end: takes the first and the last bad step, and the reason, and raises.
    """

    def __init__(
        self,
        max_skipped_steps: int,
        rollback: RollbackConfig | None,
        last_step: int,
        earlier: Iterable[Row],
        trend: Trend,
        end: Callable[[int, int, str], NoReturn],
    ) -> None:
        self._max_skipped, self._rollback = max_skipped_steps, rollback
        self._last_step, self.trend, self._end = last_step, trend, end
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._skipped = self._spikes = self._bad = 0
        for metrics in earlier:
            self._count(metrics)

    @property
    def is_suspect(self) -> bool:
        """Whether the last step was bad."""
        return self._bad > 0

    def record(self, metrics: Row) -> None:
        self.trend.add(metrics)
        if "skipped" not in metrics:
            return
        self._count(metrics)
        step = metrics["step"]
        # One bad batch at the end is bad luck. More are not a run that succeeded.
        if self._skipped > min(self._max_skipped, 1 if step == self._last_step else 2**31):
            what = f"the loss or its gradient was not finite for {self._skipped} step(s) in a row"
            self.give_up(step, f"{what}, up to step {step}")
        if self._rollback and self._spikes >= self._rollback.spike_steps:
            median, loss = statistics.median(self._losses), metrics["loss"]
            self.give_up(step, f"the loss rose from {median:.4g} to {loss:.4g} by step {step}")
        if reason := self.trend.divergence():
            if self.trend.diverged_steps > _PATIENCE:
                expected = "set faults.loss_rise=null if that is expected"
                self._end(self.trend.turns[-1] + 2, step, f"{reason} ({expected})")
            if self.trend.diverged_steps == 1 and is_primary():
                log.warning("%s; the run fails unless it comes back", reason)
        if self._skipped and is_primary():
            log.warning("step %d was skipped: its loss or gradient is not finite", step)

    def give_up(self, step: int, reason: str) -> NoReturn:
        self._end(step - max(self._bad - 1, 0), step, reason)

    def _count(self, metrics: Row) -> None:
        if metrics["skipped"]:
            self._skipped, self._bad = self._skipped + 1, self._bad + 1
        elif self._is_spike(metrics["loss"]):
            self._skipped, self._spikes, self._bad = 0, self._spikes + 1, self._bad + 1
        else:
            self._skipped = self._spikes = self._bad = 0
            self._losses.append(metrics["loss"])

    def _is_spike(self, loss: float) -> bool:
        sigmas = self._rollback and self._rollback.spike_sigmas
        return is_spike(self._losses, loss, sigmas) if sigmas else False


def is_spike(recent: Collection[float], loss: float, sigmas: float) -> bool:
    """Whether a loss is so many standard deviations above the median of the recent ones."""
    if len(recent) < _MIN_WINDOW or math.isinf(sigmas):
        return False
    median, sigma = median_and_sigma(recent)
    return loss > median + sigmas * max(sigma, 0.01 * abs(median))
