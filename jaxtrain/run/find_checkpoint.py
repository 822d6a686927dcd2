"""Finds the checkpoint that a user names, on a run's shared storage."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxtrain.checkpoint.part import Damaged, Unreadable
from jaxtrain.checkpoint.reading import Checkpoint, read_constants
from jaxtrain.checkpoint.shards import ShardGrid
from jaxtrain.checkpoint.store import CONSTANTS, Store
from jaxtrain.core.errors import UserError, either
from jaxtrain.core.files import explain_os_errors, user_path
from jaxtrain.core.types import PyTree
from jaxtrain.parallel.hosts import from_primary, together
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.training.state import Params, TrainState

_WEIGHTS = ("params", "buffers", "frozen")


@dataclass(frozen=True)
class StoredStep:
    run: RunFolder
    store: Store
    step: int

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.at(self.store.path / str(self.step))

    def read(self, changing: PyTree, constants: PyTree) -> tuple[PyTree, PyTree]:
        """Reads the arrays of these shapes: the step's own, and those that all steps share."""
        try:
            changing = together(lambda: self.checkpoint).read(changing)
        except Unreadable:
            raise
        except Damaged as error:
            raise Damaged(f"{error}. Name another step, as {self.run.checkpoints}/STEP") from error
        return changing, read_constants(self.store, constants)

    @cached_property
    def grids(self) -> dict[str, ShardGrid]:
        """The step's arrays and those that all steps share, by name."""
        constants = self.store.path / CONSTANTS
        return self.checkpoint.grids | (
            Checkpoint.at(constants).grids if constants.exists() else {}
        )

    def fields(self) -> dict[str, str]:
        """The field of the state that each weight is stored in. All processes call it."""
        names = (name.split("/") for name in together(lambda: self.grids))
        return {name[1]: name[0] for name in names if name[0] in _WEIGHTS}

    def read_weights(self, shapes: TrainState, is_averaged: bool = False) -> Params:
        """The weights of `shapes`, whether or not the run trained the same ones."""
        stored, wanted = self.fields(), {name: dict[str, PyTree]() for name in _WEIGHTS}
        for own in _WEIGHTS:
            for path, like in getattr(shapes, own).items():
                wanted[stored.get(path, own)][path] = like
        frozen = {"frozen": wanted.pop("frozen")}
        if is_averaged:
            wanted["average"] = wanted.pop("params")
        found = (part for fields in self.read(wanted, frozen) for part in fields.values())
        return {path: weight for part in found for path, weight in part.items()}


def find_step(name: str) -> StoredStep | None:
    """The checkpoint `RUN/checkpoints/STEP`, or a run's newest. All processes call it."""
    # A run in progress could show each process another checkpoint as its newest.
    if not (found := from_primary(lambda: _find(name))):
        return None
    return StoredStep(run := RunFolder(Path(found[0])), run.recorded_store(), found[1])


def _find(name: str) -> tuple[str, int] | None:
    path, wanted = user_path(name), None
    with explain_os_errors(f"read {name:.200}", UserError):
        for form in (path.absolute(), path.resolve()):
            is_step = form.name.isdecimal() and form.parent.name == "checkpoints"
            if is_step and (form.parent.parent / "run.json").is_file():
                path, wanted = form.parent.parent, int(form.name)
        if not (path / "run.json").is_file():
            return None
        steps = (run := RunFolder(path)).recorded_store().steps()
        attempts = run.read_record().get("attempts")
    # After a rollback or a corruption, the later ones are in the store until the next attempt.
    if wanted is None and attempts and attempts[-1]["id"] is None:
        steps = [step for step in steps if step <= attempts[-1]["step"]]
    if not steps:
        raise UserError(f"{path} has no checkpoint yet; wait for one, or lower checkpoint.every")
    if wanted not in (None, *steps):
        raise UserError(f"there is no checkpoint {name}; use step {either(steps[-8:])}")
    return str(path), steps[-1] if wanted is None else wanted
