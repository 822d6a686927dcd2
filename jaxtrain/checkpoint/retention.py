"""Which checkpoints on shared storage are kept."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtrain.checkpoint.config import CheckpointConfig
from jaxtrain.errors import UserError, suggest

log = logging.getLogger(__name__)


class Retention:
    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._scores: dict[int, float] = {}

    def note(self, row: Mapping[str, Any]) -> None:
        """Takes a row of metrics."""
        if not (best := self._config.keep_best):
            return
        if best.metric in row:
            value = row[best.metric]
            is_number = isinstance(value, int | float) and math.isfinite(value)
            sign = 1 if best.mode == "min" else -1
            self._scores[row["step"]] = sign * value if is_number else math.inf
        elif best.metric.startswith("eval_") and "eval_loss" in row and not self._scores:
            raise UserError(
                f"checkpoint.keep_best.metric={best.metric} is not a metric of this run; "
                f"{suggest(best.metric, [key for key in row if key != 'step'])}"
            )

    def is_milestone(self, step: int) -> bool:
        every = self._config.keep_every
        return every is not None and step % every == 0

    def surplus(self, steps: Sequence[int]) -> list[int]:
        """Those of `steps`, which are in order, that no rule keeps."""
        config, best = self._config, self._config.keep_best
        kept = set(steps[-(config.keep or 0) :])
        kept |= set(filter(self.is_milestone, steps))
        if best and not self._scores:
            if len(kept) < len(steps):
                log.warning("no checkpoint is deleted until %s has been logged", best.metric)
            return []
        if best:
            scored = (step for step in steps if self._scores.get(step, math.inf) < math.inf)
            kept |= set(sorted(scored, key=self._scores.__getitem__)[: best.count])
        return [step for step in steps if step not in kept]
