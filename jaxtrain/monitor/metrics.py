"""`metrics.jsonl`: one JSON object on each line."""

import json
import math
import os
from pathlib import Path
from typing import Any

from jaxtrain.files import explain_os_errors, write_atomically

Row = dict[str, Any]
"""`step`, and either that step's training metrics or an evaluation's."""


def read_rows(path: Path) -> list[Row]:
    """The file's rows, without the broken line that a crash may have left."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class MetricsFile:
    """Appends rows. Those after `resumed_step` go first, since those steps will be run again."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        kept = (row for row in read_rows(path) if row["step"] <= resumed_step)
        with explain_os_errors(f"write {path}"):
            write_atomically(path, "".join(map(_line, kept)))

    def append(self, row: Row) -> None:
        with explain_os_errors(f"write {self._path}"), self._path.open("a") as file:
            file.write(_line(row))

    def sync(self) -> None:
        with explain_os_errors(f"write {self._path}"), self._path.open("a") as file:
            os.fsync(file.fileno())


def _line(row: Row) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite) + "\n"
