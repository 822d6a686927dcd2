"""The run folder, and who may write to it.

`run.json` marks a folder as a run's. It records what a resumed run must not change, apart from
`config.yaml`, which a user may well edit and run again.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from jaxtrain.config import Config, syntax
from jaxtrain.config.load import validate
from jaxtrain.errors import UserError
from jaxtrain.files import explain_os_errors, user_path, write_atomically

FORMAT = 1

# These give the weights, the optimizer's state and the data's position their meaning.
_FIXED = (
    *("model.", "lora.", "train.freeze", "train.objective", "optimizer.name"),
    *("run.seed", "data.seq_len", "data.pack"),
)


class RunFolder:
    def __init__(self, name: str) -> None:
        if "://" in name:
            raise UserError(f"run.dir={name} is a URL; use a folder that every host has mounted")
        self.path = user_path(name)
        self.record = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.constants = self.path / "constants"
        self.assets = self.path / "assets"
        self.origin = self.path / "pretrained.json"
        self.profile = self.path / "profile"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system drops the lock if this process is killed."""
        lock = FileLock(self.path / ".lock", timeout=0)
        with explain_os_errors(f"write to run.dir={self.path}", UserError):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                message = f"another run is using {self.path}; stop it, or set another run.dir"
                raise UserError(message) from None
        try:
            yield
        finally:
            lock.release()

    def check(self, config: Config, data_digest: str) -> dict[str, Any]:
        """Refuses a folder that holds anything but this run, and returns its record.

        The record is empty if nothing has been trained there.
        """
        advice = "set another run.dir, or delete the folder to start again"
        if not self.record.exists():
            for path in (self.config, self.metrics, self.checkpoints, self.constants, self.assets):
                if path.exists():
                    raise UserError(
                        f"{path} exists, and no jaxtrain run wrote it; set another run.dir"
                    )
            return {}
        record = self.read_record()
        has_rows = self.metrics.exists() and self.metrics.stat().st_size > 0
        if not (has_rows or any(self.checkpoints.glob("*"))):
            return {}

        changed = changes(record, config)
        for key, (before, now) in sorted(changed.items()):
            if key.startswith(_FIXED):
                raise UserError(
                    f"{self.path} holds a run with {key}={before}, and this one has {key}={now}; "
                    f"{advice}"
                )
        if record["data"] != data_digest:
            raise UserError(
                f"{self.path} holds a run on other tokens: the text of data.train, or the "
                f"tokenizer, has changed; {advice}"
            )
        saved = sum(path.name.isdecimal() for path in self.checkpoints.glob("*"))
        if "checkpoint.keep" in changed and (keep := config.checkpoint.keep or saved) < saved:
            raise UserError(
                f"checkpoint.keep={keep} would delete some of the {saved} checkpoints in "
                f"{self.checkpoints}; raise it, or first delete those that you do not want"
            )
        return record

    def write(self, config: Config, facts: dict[str, Any]) -> None:
        tree = config.model_dump()
        record = facts | {"format": FORMAT, "config": tree}
        with explain_os_errors(f"write to run.dir={self.path}"):
            write_atomically(self.record, json.dumps(record, indent=2) + "\n")
            write_atomically(self.config, syntax.dump(tree))

    def read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self.record.read_bytes())
            is_newer = record["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.record} is not a jaxtrain run's record: {error!r}") from None
        if is_newer:
            raise UserError(f"{self.path} was written by a newer jaxtrain; upgrade to use it")
        return dict(record)


def changes(record: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Each key that differs from the recorded config, with its old and its new value."""
    before, now = _flatten(validate(record["config"])), _flatten(config)
    pairs = {key: (before.get(key), now.get(key)) for key in before | now if key != "run.dir"}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def _flatten(config: Config) -> dict[str, Any]:
    sections = config.model_dump().items()
    return {f"{name}.{k}": v for name, section in sections for k, v in (section or {}).items()}
