"""A run's attempts and rollbacks, which `run.json` records."""

import uuid
from typing import Any

import numpy as np

from jaxtrain.config import Config
from jaxtrain.folder import RunFolder
from jaxtrain.parallel.hosts import from_primary


class History:
    def __init__(self, folder: RunFolder, config: Config, record: dict[str, Any]) -> None:
        self._folder, self._config, self.record = folder, config, record
        self.attempt = from_primary(lambda: uuid.uuid4().hex[:12])

    @property
    def skipped(self) -> int:
        """The examples that rollbacks have taken out of the data."""
        return sum(each["count"] for each in self.record["rollbacks"])

    @property
    def own_rollbacks(self) -> int:
        return sum("inherited" not in each for each in self.record["rollbacks"])

    def in_data(self, positions: Any) -> Any:
        """From positions in the run to indices in the data, which go on past what was skipped."""
        for each in reversed(self.record["rollbacks"]):
            positions = positions + np.where(positions >= each["position"], each["count"], 0)
        return positions

    def write(self) -> None:
        from_primary(lambda: self._folder.write(self._config, self.record))

    def begin(self, step: int) -> None:
        """From now on, no checkpoint after `step` that is already there counts as the run's."""
        self.record["attempts"].append({"id": self.attempt, "step": step})
        self.write()

    def note_saved(self) -> None:
        """For the primary. From now on, finding no checkpoint is an error and not a fresh start."""
        if not self.record.get("has_saved"):
            self.record["has_saved"] = True
            self._folder.write(self._config, self.record)

    def note_divergence(self, step: int) -> bool:
        """Whether the last one was at this step too."""
        is_repeat, self.record["diverged"] = self.record.get("diverged") == step, step
        self.write()
        return is_repeat

    def roll_back(self, step: int, skipped: range, reason: str) -> None:
        """Has the next attempt resume from `step` or before."""
        entry = {"step": step, "position": skipped.start, "count": len(skipped), "reason": reason}
        self.record["rollbacks"].append(entry)
        self.record["attempts"].append({"id": None, "step": step})
        self.write()
