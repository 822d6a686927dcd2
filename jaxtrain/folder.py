"""The run folder, and who may write to it.

`run.json` marks a folder as a run's. It records what a resumed run must not change, apart from
`config.yaml`, which a user may well edit and run again.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from jaxtrain.checkpoint.store import Store, parts_in
from jaxtrain.config import Config, auto, syntax
from jaxtrain.config.load import validate
from jaxtrain.errors import UserError
from jaxtrain.files import explain_os_errors, user_path, write_atomically
from jaxtrain.optim import groups

FORMAT = 1

_OF_THE_STATE = (
    *("model.", "lora.", "train.freeze", "train.objective", "islands.name", "islands.overlap"),
    *(f"optimizer.{key}" for key in (*groups.OF_THE_STATE, "groups.layout")),
    *("precision.scaling", "precision.frozen", "precision.weights"),
)
_OF_THE_BALANCE = ("model.balance_loss", "model.router_z_loss", "model.capacity_factor")
OF_THE_ORDER = ("run.seed", "data.seq_len", "data.pack")
"""The keys that give the position in the data its meaning."""


class RunFolder:
    def __init__(self, name: str) -> None:
        if "://" in name:
            raise UserError(f"run.dir={name} is a URL; use a folder that every host has mounted")
        self.path = user_path(name)
        self.record = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.goodput = self.path / "goodput.jsonl"
        self.assets = self.path / "assets"
        self.origin = self.path / "pretrained.json"
        self.pipeline = self.path / "pipeline.json"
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
            for path in (self.config, self.metrics, self.checkpoints, self.assets):
                if path.exists():
                    raise UserError(
                        f"{path} exists, and no jaxtrain run wrote it; set another run.dir"
                    )
            return {}
        record = self.read_record()
        has_rows = self.metrics.exists() and self.metrics.stat().st_size > 0
        saved = self.recorded_store().steps()
        if not (has_rows or saved):
            return {}

        changed = changes(record, config)
        for key, (before, now) in sorted(changed.items()):
            if is_of_the_state(key, config) or key.startswith((*OF_THE_ORDER, "run.start_from")):
                raise UserError(
                    f"{self.path} holds a run with {key}={before}, and this one has {key}={now}; "
                    f"{advice}"
                )
        if record["data"] != data_digest:
            raise UserError(
                f"{self.path} holds a run on other tokens or examples: the training data, or the "
                f"tokenizer, has changed; {advice}"
            )
        if saved and saved[-1] not in (store := self.store(config.checkpoint.dir)).steps():
            raise UserError(
                f"the run's checkpoints are in {self.recorded_store().path}; move them to "
                f"{store.path}, or leave checkpoint.dir as it was"
            )
        return record

    def store(self, name: str | None) -> Store:
        """The shared level, for a value of `checkpoint.dir`."""
        return Store.at(name or self.checkpoints)

    def recorded_store(self) -> Store:
        return self.store(validate(self.read_record()["config"]).checkpoint.dir)

    def claim_store(self, name: str) -> None:
        """Keeps two runs from one `checkpoint.dir`, as the runs of a sweep might inherit it."""
        store, own = self.store(name), os.fsencode(self.path.resolve())
        owner = store.path / "owner.txt"
        with explain_os_errors(f"write to checkpoint.dir={name}", UserError):
            if not owner.exists():
                for entry in store.entries():
                    if not (self.record.exists() and parts_in(store.path / entry)):
                        raise UserError(
                            f"checkpoint.dir={name} holds {entry}, which this run did not write; "
                            "set a folder of its own"
                        )
                store.path.mkdir(parents=True, exist_ok=True)
                owner.write_bytes(own)
            elif (found := owner.read_bytes()) != own:
                raise UserError(
                    f"checkpoint.dir={name} belongs to the run in {os.fsdecode(found)}; set "
                    f"another, or if this is that run, moved, delete {owner}"
                )

    def write(self, config: Config, facts: dict[str, Any]) -> None:
        tree = auto.dump(config)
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


def is_of_the_state(key: str, config: Config) -> bool:
    """Whether the key gives the weights or the optimizer's state their meaning."""
    if key == "model.bias_rate":  # Any other router has a bias only while that moves.
        return getattr(config.model, "router", None) != "sigmoid"
    if key == "precision.skip":
        return config.precision.scaling == "delayed" or config.precision.frozen is not None
    return key.startswith(_OF_THE_STATE) and key not in _OF_THE_BALANCE


def changes(record: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Each key that differs from the recorded config, with its old and its new value."""
    before, now = _flatten(validate(record["config"])), _flatten(config)
    pairs = {key: (before.get(key), now.get(key)) for key in before | now if key != "run.dir"}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def _flatten(config: Config) -> dict[str, Any]:
    sections = config.model_dump().items()
    flat = {f"{name}.{k}": v for name, section in sections for k, v in (section or {}).items()}
    return flat | {"optimizer.groups.layout": groups.shape_of_state(config.optimizer)}
