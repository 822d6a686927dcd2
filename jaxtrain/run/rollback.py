"""What a run does once it has diverged."""

import logging
from dataclasses import dataclass
from itertools import chain
from typing import NoReturn

from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config
from jaxtrain.errors import RolledBack, RunError, UserError
from jaxtrain.parallel.hosts import is_primary
from jaxtrain.run.history import History
from jaxtrain.train.divergence import RollbackConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollback:
    config: Config
    history: History
    checkpoints: Checkpoints
    start: Progress
    """Of this attempt."""

    def __call__(self, first: int, last: int, reason: str) -> NoReturn:
        """Ends the attempt, whose steps from `first` to `last` were bad."""
        if self.config.rollback:
            self._go_back(first, last, reason, self.config.rollback)
        advice = "" if self.config.rollback else "set rollback={} to skip that data, or "
        # Once may be a fault of the hardware, which a restart would cure.
        kind = UserError if self.history.note_divergence(last) else RunError
        raise kind(
            f"{reason}{', as in the attempt before' * (kind is UserError)}; {advice}lower "
            f"optimizer.lr, and move away any checkpoint from step {max(first - 1, 1)} on, so that "
            "the run resumes from before it diverged"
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
        target = max(first - 1 - rules.margin, steps[0])
        skipped = range(self._examples_at(target), self._examples_at(last))
        self.history.roll_back(target, skipped, reason)
        resumed = max(step for step in steps if step <= target)
        raise RolledBack(
            f"{reason}, so the run goes back to step {resumed}, and will skip the {len(skipped)} "
            f"examples after step {target}"
        )

    def _examples_at(self, step: int) -> int:
        return max(0, self.start.examples + (step - self.start.step) * self.config.train.batch_size)
