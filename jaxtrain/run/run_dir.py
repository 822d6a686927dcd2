"""The run folder, and who may write to it.

`run.json` marks a folder as a run's. It records the resolved config, which a resumed run is held
to. `config.yaml` has what was asked, and a user may well edit it and run it again.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from filelock import FileLock, Timeout

from jaxtrain.checkpoint.store import Store
from jaxtrain.config import syntax
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import (
    expand,
    explain_os_errors,
    is_foreign,
    local_folder,
    write_atomically,
)
from jaxtrain.core.object_stores import is_url
from jaxtrain.core.types import Json
from jaxtrain.monitor.metrics import EXAMPLES, ROLLOUTS, SAMPLES

FORMAT = 1
OWNER = "owner.txt"
"""In a `checkpoint.dir`: the path of the run folder that it belongs to."""

Record: TypeAlias = Json
"""The content of `run.json`."""

# A run begins in no folder that has one of these, so any that is there later is the run's.
_RESERVED = (
    *("config.yaml", "metrics.jsonl", "goodput.jsonl", "checkpoints", "assets", "wandb/id"),
    *("tensorboard/*.jaxtrain", f"samples/{'[0-9]' * 7}.png"),
)
# Only some runs write these, so a user may add a file of the same name at any time.
_MARKS = {
    "pipeline.json": rb'\A\{"name": "[^"]*", "actions": \[',
    "pretrained.json": rb'\A\{\s*"commit": \S+,\s*"fingerprint": ',
    "text.jsonl": rb'\A\{"step": \d+, "samples": ',
    "rollouts.jsonl": rb'\A\{"step": \d+, "groups": ',
    "examples.jsonl": rb'\A\{"step": 0, "where": ',
    "hang.txt": rb"\Aerror: ",
    ".lock": rb"\A\Z",  # Ours is empty.
}
_HEADER = "# What was asked, and some defaults. run.json has every value that the run used.\n"


class RunFolder:
    def __init__(self, name: str | Path) -> None:
        self.path = name if isinstance(name, Path) else local_folder("run.dir", name)
        self.record = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.goodput = self.path / "goodput.jsonl"
        self.assets = self.path / "assets"
        self.origin = self.path / "pretrained.json"
        self.pipeline = self.path / "pipeline.json"
        self.samples = self.path / SAMPLES
        self.rollouts = self.path / ROLLOUTS
        self.examples = self.path / EXAMPLES
        self.profile = self.path / "profile"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system drops the lock if this process is killed."""
        lock = FileLock(self.path / ".lock", timeout=0)
        with explain_os_errors(f"write to run.dir={self.path}", UserError):
            self.path.mkdir(parents=True, exist_ok=True)
            self.check_free(Path(lock.lock_file))
            try:
                lock.acquire()
            except Timeout:
                message = f"another run is using {self.path}; stop it, or set another run.dir"
                raise UserError(message) from None
        try:
            yield
        finally:
            lock.release()

    def is_foreign(self, path: Path) -> bool:
        """Whether a user's own file has the name of one that only some runs write."""
        return is_foreign(path, _MARKS[path.name])

    def check_free(self, path: Path) -> None:
        """Refuses a run that would write over a user's own file."""
        if self.is_foreign(path):
            raise _taken(path)

    def check_names(self) -> None:
        """Refuses a folder in which the names that any run writes are a user's."""
        for pattern in () if self.record.exists() else _RESERVED:
            for path in self.path.glob(pattern):
                raise _taken(path)
        self.check_free(self.path / "hang.txt")

    def trained_record(self) -> Record:
        """The record of the run in this folder, or an empty one if nothing has been trained."""
        with explain_os_errors(f"read run.dir={self.path}", UserError):
            if not self.record.exists():
                return {}
            record = self.read_record()
            has_rows = self.metrics.exists() and self.metrics.stat().st_size > 0
            return record if has_rows or self.recorded_store().steps() else {}

    def read_origin(self) -> Json | None:
        """Which published weights the run began from, if any."""
        if not self.origin.exists() or self.is_foreign(self.origin):
            return None
        try:
            return dict(json.loads(self.origin.read_bytes()))
        except (OSError, ValueError) as error:
            raise UserError(f"{self.origin} is not as a run wrote it: {error}") from None

    def store(self, name: str | None) -> Store:
        """The checkpoint store on shared storage, for a value of `checkpoint.dir`."""
        if name is None:
            return Store.at(self.checkpoints)
        if not ((place := expand(name, "checkpoint.dir")).startswith("/") or is_url(place)):
            raise UserError(
                f"checkpoint.dir={name} is {place}; use an absolute path, or an s3:// or gs:// URL"
            )
        return Store.at(place)

    def recorded_store(self) -> Store:
        return self.store(self.store_name(self.read_record()))

    def store_name(self, record: Record) -> str | None:
        """The recorded `checkpoint.dir`. One inside the folder has moved with the folder."""
        name: str | None = record["config"]["checkpoint"].get("dir")
        parts = Path(expand(name, "checkpoint.dir")).parts if name and "://" not in name else ()
        for at in range(1, len(parts)):
            before, inside = Path(*parts[:at]).resolve(), self.path.joinpath(*parts[at:])
            is_owned = (inside / OWNER).is_file() and before != self.path.resolve()
            if is_owned and (inside / OWNER).read_bytes() == os.fsencode(before):
                return str(inside.resolve()).replace("$", "$$")
        return name

    def write(self, record: Record) -> None:
        with explain_os_errors(f"write to run.dir={self.path}"):
            # `run.json` makes the folder a run's, so it comes first in a new one. In a copy it
            # comes last: `config.yaml` must not be left naming a folder that the record does not.
            files = {
                self.config: _HEADER + syntax.dump(record["asked"]),
                self.record: json.dumps(record | {"format": FORMAT}, indent=2) + "\n",
            }
            for path in files if self.record.exists() else reversed(files):
                write_atomically(path, files[path])

    def read_record(self) -> Record:
        try:
            record = json.loads(self.record.read_bytes())
            is_newer = record["format"] > FORMAT
            if not is_newer and not {"run", "model", "checkpoint"} <= set(record["config"]):
                raise ValueError("its config lacks sections")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.record} is not a jaxtrain run's record: {error!r}") from None
        if is_newer:
            raise UserError(f"{self.path} was written by a newer jaxtrain; upgrade to use it")
        if "experts" in (model := record["config"]["model"]):
            model.setdefault("balance_form", "switch")  # The only one that earlier releases had.
        return dict(record)


def _taken(path: Path) -> UserError:
    return UserError(
        f"{path} exists, and no jaxtrain run wrote it; move it away, or set another run.dir"
    )
