"""Asynchronous Orbax checkpoints, which restore onto any mesh."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from jaxtrain.checkpoint.reading import FORMAT, read_progress, read_state
from jaxtrain.errors import RunError
from jaxtrain.section import Count, Section


class CheckpointConfig(Section):
    every: Count | None = 1000
    """Steps between checkpoints; null for the last step alone, which is always saved."""
    keep: Count | None = 3
    """How many of the newest to keep; null for all."""


class Progress(NamedTuple):
    """How far a run has come. These counts outgrow 32 bits, so they stay on the host."""

    step: int = 0
    examples: int = 0
    """The data's whole position: the index of the next example."""
    tokens: int = 0


class Checkpoints:
    """A folder with one checkpoint for each saved step. All processes call every method.

    A checkpoint appears by one rename, and an old one is deleted only after that. The part of the
    state that never changes is written once, to `constants`, before the first checkpoint.
    """

    def __init__(self, folder: Path, constants: Path, config: CheckpointConfig) -> None:
        self._folder, self._constants = folder.resolve(), constants.resolve()
        keep = ocp.checkpoint_managers.LatestN(config.keep)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=keep, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def newest(self) -> Progress:
        """Where the newest checkpoint stands, or the start if there is none."""
        if (step := self._manager.latest_step()) is None:
            return Progress()
        facts = read_progress(self._folder / str(step))
        return Progress(*(facts[name] for name in Progress._fields))

    def restore(self, step: int, state: Any, constants: Any) -> tuple[Any, Any]:
        """The two trees at `step`, sharded as these shapes are."""
        return read_state(self._folder / str(step), self._constants, (state, constants))

    def save(self, progress: Progress, state: Any, constants: Any) -> None:
        """Returns once the state is off the devices. A failure is raised by a later call."""
        if not _is_finite(state):
            raise RunError(
                f"the state at step {progress.step} is not finite, and was not saved; "
                "lower optimizer.lr, and run again from the last checkpoint"
            )
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state),
            progress=ocp.args.JsonSave({"format": FORMAT, **progress._asdict()}),
        )
        with self._explaining_saves():
            if jax.tree.leaves(constants) and self._manager.latest_step() is None:
                with ocp.StandardCheckpointer() as writer:
                    writer.save(self._constants, constants, force=True)
                    writer.wait_until_finished()
            self._manager.save(progress.step, args=items, force=True)

    def raise_failure(self) -> None:
        """Raises if the last save has failed. It does not wait for one in flight."""
        # Orbax's `check_for_errors` would take the error from the thread that it has to stop
        # from deleting older checkpoints.
        if not self._manager.is_saving_in_progress():
            with self._explaining_saves():
                self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for the save in flight."""
        with self._explaining_saves():
            self._manager.close()

    @contextmanager
    def _explaining_saves(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(
                f"cannot save a checkpoint in {self._folder}; those before it are whole, and the "
                f"same command resumes from them. The cause: {error!s:.1000}"
            ) from error


@jax.jit
def _is_finite(state: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
