"""`metrics.jsonl`: one JSON object on each line."""

import itertools
import json
import logging
import math
import os
from collections import deque
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.core.files import explain_os_errors, write_atomically

log = logging.getLogger(__name__)

Row = dict[str, Any]
"""`step`, and either that step's training metrics or a hook's, such as an evaluation's."""
SAMPLES = "samples/text.jsonl"
"""A run's file of rows with `samples`, each a `prompt` and its `completion`."""
ROLLOUTS = "samples/rollouts.jsonl"
"""A run's file of rows with `groups`, each a `prompt` and its `completions` with their rewards."""
EXAMPLES = "samples/examples.jsonl"
"""A run's file of a few examples of its data, each with thumbnails of its `pictures`."""
TASK_PREFIX = "task/"
"""How the name of a benchmark's score begins, as in `task/hellaswag/acc`."""


def is_reinforcement(names: Container[str]) -> bool:
    """Whether these are GRPO's metrics. A user's own objective may report a `reward` too."""
    return "reward_failures" in names and "no_signal" in names


def iter_rows(path: Path) -> Iterator[Row]:
    """The file's rows, without the broken line that a crash may have left."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def read_rows(path: Path) -> list[Row]:
    return list(iter_rows(path))


class MetricsFile:
    """Appends to `metrics.jsonl` or a file like it, after dropping the rows past `resumed_step`."""

    def __init__(self, path: Path, resumed_step: int, recent: int = 0) -> None:
        self._path = path
        self._last_steps: dict[str, int] = {}
        self.recent: deque[Row] = deque(maxlen=recent)
        """The last `recent` training rows from before this attempt."""
        with explain_os_errors(f"write {path}"):
            if not resumed_step and any(iter_rows(path)):
                names = (path.with_suffix(f".{n}.old") for n in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
                log.warning("there is no checkpoint, so the run starts again; kept %s", aside)
            kept = (row for row in iter_rows(path) if row["step"] <= resumed_step)
            write_atomically(path, map(self._keep, kept))

    def last_step(self, prefix: str) -> int:
        """The last step from before this attempt that has a key with this prefix, or 0."""
        return max((n for key, n in self._last_steps.items() if key.startswith(prefix)), default=0)

    def _keep(self, row: Row) -> str:
        self._last_steps |= dict.fromkeys(row, int(row["step"]))
        if "skipped" in row:
            self.recent.append(row)
        return _line(row)

    def append(self, row: Row) -> None:
        with explain_os_errors(f"write {self._path}"), self._path.open("a") as file:
            file.write(_line(row))

    def sync(self) -> None:
        with explain_os_errors(f"write {self._path}"), self._path.open("a") as file:
            os.fsync(file.fileno())


def _line(row: Row) -> str:
    """A row as a line of JSON, with null for NaN and infinity."""
    return json.dumps({key: _finite(value) for key, value in row.items()}) + "\n"


def _finite(value: object) -> object:
    if isinstance(value, list):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value
