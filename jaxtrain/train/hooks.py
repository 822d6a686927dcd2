"""The hooks of an ordinary run."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxtrain.checkpoint.manager import Checkpoints, Progress
from jaxtrain.errors import RunError
from jaxtrain.monitor.config import ProfileConfig
from jaxtrain.monitor.display import Display
from jaxtrain.monitor.metrics import MetricsFile, Row
from jaxtrain.monitor.mirrors import Mirrors
from jaxtrain.parallel.hosts import is_primary
from jaxtrain.section import Count, Section
from jaxtrain.train.loop import Hook
from jaxtrain.train.state import TrainState
from jaxtrain.train.step import Step

log = logging.getLogger(__name__)


class EvalConfig(Section):
    every: Count | None = 1000
    """Steps between evaluations on held-out data; null for the last step alone."""
    at_start: bool = False
    """Whether to evaluate before the first step too, as step 0."""
    max_rows: Count | None = None
    """Evaluates on the first rows only."""


@dataclass
class Periodic(Hook):
    """Due every `every` steps, and on the last."""

    every: int | None
    last_step: int

    def is_due(self, step: int) -> bool:
        return step == self.last_step or (self.every is not None and step % self.every == 0)


def evaluate(step: Step, state: TrainState, batches: Iterable[tuple[int, Any]]) -> Row:
    """Each term's mean over all the batches, and how many things the loss is a mean over."""
    totals: tuple[Any, Any] = Counter(), Counter()
    for _, batch in batches:
        for total, terms in zip(totals, step.evaluate(state, batch), strict=True):
            total.update({name: float(value) for name, value in terms.items()})
    sums, counts = totals
    means = {name: sums[name] / counts[name] if counts[name] else math.nan for name in sums}
    return {"loss": means["loss"], **means, step.unit: round(counts["loss"])}


@dataclass
class Evaluate(Periodic):
    step: Step
    batches: Callable[[], Iterable[tuple[int, Any]]]
    evaluated_step: int
    """The newest on record. A run may have stopped between a checkpoint and its evaluation."""
    at_start: bool

    def start(self, state: TrainState, progress: Progress) -> Row | None:
        is_owed = self.is_due(progress.step) and self.evaluated_step < progress.step
        is_first = self.at_start and not progress.step
        return self.visit(state, progress) if is_owed or is_first else None

    def visit(self, state: TrainState, progress: Progress) -> Row:
        return {f"eval_{k}": v for k, v in evaluate(self.step, state, self.batches()).items()}


@dataclass
class Save(Periodic):
    """While steps are being skipped, a save waits, so that bad states push out no good ones."""

    checkpoints: Checkpoints
    before: Callable[[], None]
    """Makes durable whatever must not be older than the checkpoint."""
    _is_skipping: bool = False
    _is_owed: bool = False

    def record(self, row: Row) -> None:
        self._is_skipping = row.get("skipped", self._is_skipping)
        self.checkpoints.raise_failure()

    def is_due(self, step: int) -> bool:
        return self._is_owed or super().is_due(step)

    def visit(self, state: TrainState, progress: Progress) -> None:
        self._is_owed = self._is_skipping and progress.step != self.last_step
        if not self._is_owed:
            self.before()
            self.checkpoints.save(progress, *state.parts())


@dataclass
class Log(Hook):
    """For the primary process alone."""

    file: MetricsFile
    display: Display
    peak_tflops: float | None
    """Of all the devices together."""
    mirrors: Mirrors

    def record(self, row: Row) -> None:
        if self.peak_tflops and "tflops" in row:
            row = row | {"mfu": row["tflops"] / self.peak_tflops}
        self.file.append(row)
        self.mirrors.append(row)
        self.display.show(row)

    def close(self) -> None:
        self.display.close()
        self.mirrors.close()


@dataclass
class StopWhenDiverged(Hook):
    max_skipped_steps: int
    last_step: int
    _streak: int = 0

    def record(self, row: Row) -> None:
        if "skipped" not in row:
            return
        self._streak = self._streak + 1 if row["skipped"] else 0
        if self._streak > self.max_skipped_steps:
            self._stop(row["step"])
        if self._streak and is_primary():
            log.warning("step %d was skipped: its loss or gradient is not finite", row["step"])

    def is_due(self, step: int) -> bool:
        return step == self.last_step

    def visit(self, state: TrainState, progress: Progress) -> None:
        """One bad batch at the end is bad luck. More are not a run that succeeded."""
        if self._streak > 1:
            self._stop(progress.step)

    def _stop(self, step: int) -> None:
        raise RunError(
            f"the loss or its gradient was not finite for {self._streak} step(s) in a row, up to "
            f"step {step}; lower optimizer.lr, and move away any checkpoint from step "
            f"{max(step - self._streak, 1)} on, so that the run resumes from before it diverged"
        )


class Profile(Hook):
    """Traces a window of steps, for XProf or Perfetto."""

    def __init__(self, config: ProfileConfig, folder: Path) -> None:
        self._folder, self._is_tracing = folder, False
        self._before, self._last = config.start - 1, config.start + config.steps - 1

    def start(self, state: TrainState, progress: Progress) -> None:
        self.visit(state, progress)

    def is_due(self, step: int) -> bool:
        return step in (self._before, self._last)

    def visit(self, state: TrainState, progress: Progress) -> None:
        if self._before <= progress.step < self._last:
            jax.profiler.start_trace(self._folder)
            self._is_tracing = True
        else:
            self.close()

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            log.info("Wrote a profile to %s", self._folder)
