"""Rolls a diverged run back to an earlier checkpoint, or stops it."""

import logging
from dataclasses import dataclass
from itertools import chain
from typing import NoReturn

from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config
from jaxtrain.config.rl_batches import steps_per_batch
from jaxtrain.core.errors import RolledBack, RunError, UserError
from jaxtrain.parallel.hosts import is_primary
from jaxtrain.run.history import History
from jaxtrain.training.divergence import RollbackConfig
from jaxtrain.training.trend import Trend

log = logging.getLogger(__name__)


class Diverged(RunError):
    """The run has diverged. All processes raise it together."""


class DivergedForGood(Diverged, UserError):
    """The run has diverged, and a restart would not cure that."""


@dataclass(frozen=True)
class Rollback:
    config: Config
    history: History
    checkpoints: Checkpoints
    start: Progress
    """Where this attempt began."""

    def __call__(self, first: int, last: int, reason: str) -> NoReturn:
        """Ends the attempt, whose steps from `first` to `last` were bad."""
        if self.config.rollback:
            self._go_back(first, last, reason, self.config.rollback)
        advice = "" if self.config.rollback else "set rollback={} to skip that data, or "
        # Once may be a fault of the hardware, which a restart would cure.
        saved = max(chain(*self.checkpoints.held.values()), default=0)
        is_repeat = self.history.note_divergence(last, saved)
        again = ", as in the attempt before" if is_repeat else ""
        raise (DivergedForGood if is_repeat else Diverged)(
            f"{reason}{again}; {advice}lower optimizer.lr, and move away any checkpoint from step "
            f"{max(first - 1, 1)} on, so that the run resumes from before it diverged"
        )

    def check_result(self, trend: Trend) -> None:
        """Fails a run that has saved its last step, if that is no model to use."""
        config, rise = self.config, trend.divergence()
        reason = rise or trend.skipping(config.faults.skipped_share)
        if trend.step != config.train.steps or not reason:
            return
        advice = "train again in another run.dir, with a lower optimizer.lr"
        held = self.checkpoints.held[self.checkpoints.shared.name]
        if rise and (sound := [step for step in held if step <= trend.turns[-1]]):
            name = f"{config.run.dir}/checkpoints/{sound[-1]}"
            advice = f"use {name}, from before that, or {advice} and run.start_from={name}"
        allow = "faults.loss_rise=null" if rise else "faults.skipped_share=1"
        # A restart would find the run finished, so this has the exit code that no launcher retries.
        raise DivergedForGood(
            f"the run has diverged: {reason}; {advice}. If this is expected, set {allow}"
        )

    def _go_back(self, first: int, last: int, reason: str, rules: RollbackConfig) -> None:
        """Raises `RolledBack`, unless the run has done so too often, or has nowhere to go."""
        self.checkpoints.wait(is_last=False)
        steps = sorted(chain(*self.checkpoints.held.values())) or [0]
        is_spent = self.history.own_rollbacks >= rules.limit
        if is_spent or steps[0] >= first:
            spent = f"rollback.limit={rules.limit} is reached"
            why = spent if is_spent else "no checkpoint is old enough"
            if is_primary():
                log.warning("the run cannot roll back: %s", why)
            return
        # A run that had finished does not go back behind its last checkpoint.
        kept = (step for step in self.history.record["kept"] if step < first and step in steps)
        target = max(first - 1 - rules.margin, steps[0], *kept)
        end = last + -last % steps_per_batch(self.config)
        skipped = range(self._examples_at(target), self._examples_at(end))
        self.history.roll_back(target, skipped, reason)
        resumed = max(step for step in steps if step <= target)
        raise RolledBack(
            f"{reason}, so the run goes back to step {resumed}, and will skip the {len(skipped)} "
            f"examples after step {target}"
        )

    def _examples_at(self, step: int) -> int:
        updates = steps_per_batch(self.config)
        batches = step // updates - self.start.step // updates
        return max(0, self.start.examples + batches * self.config.train.batch_size)
