"""Where a run starts from: its own newest checkpoint, another run's, or nothing."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import jax.numpy as jnp
import numpy as np

from jaxtrain.checkpoint.levels import open_levels
from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.checkpoint.part import Progress
from jaxtrain.checkpoint.reading import Checkpoint, read_constants
from jaxtrain.checkpoint.recovery import Recovery
from jaxtrain.checkpoint.retention import Retention
from jaxtrain.config import Config
from jaxtrain.config.load import validate
from jaxtrain.config.tree import Tree
from jaxtrain.core.activity import RESTORING, activity
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Shape
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.streams.feed import on_primary
from jaxtrain.data.user_source import Dataset
from jaxtrain.monitor.metrics import iter_rows
from jaxtrain.parallel.hosts import from_primary, is_primary
from jaxtrain.run.adapting import check_average, check_no_lost_weight, read_adapted, stored_islands
from jaxtrain.run.branch import Branch, Origin, open_branch
from jaxtrain.run.changes import Change, alters_scores, changes, has_other_held_out
from jaxtrain.run.history import History
from jaxtrain.run.moving import sign_store
from jaxtrain.run.run_dir import Record, RunFolder
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step
from jaxtrain.training.trend import Trend

log = logging.getLogger(__name__)


class Start:
    """A run's starting point, on all processes. Until `settle`, a refusal loses nothing."""

    def __init__(
        self,
        config: Config,
        asked: Tree,
        corpus: Corpus | Dataset,
        folder: RunFolder,
        history: History,
        origin: Origin,
    ) -> None:
        self._config, self._folder, self._history = config, folder, history
        self._store, record = folder.store(config.checkpoint.dir), history.record
        self._levels = open_levels(config.checkpoint, folder.path, self._store)
        with activity.doing(RESTORING):
            has_room = config.memory.stream == "none"
            self._recovery = Recovery(self._levels, record["attempts"], keep=has_room)
        self.is_resumed = self._recovery.progress is not None
        self.progress = self._recovery.progress or Progress()
        if record.get("has_saved") and not self.is_resumed:
            raise UserError(
                f"this run has saved checkpoints, and none is in {self._store.path}; put them "
                f"back or set checkpoint.dir, or delete {folder.path} to start again"
            )
        self._checkpoint: Checkpoint | None = None
        self.branch: Branch | None = None
        if config.run.start_from and not self.is_resumed:
            self.branch = open_branch(origin, config, asked, corpus.digests)
            self.progress, record["rollbacks"] = self.branch.progress, self.branch.rollbacks
            record["branched_at"] = self.progress.step
            if self.branch.source.run.read_origin():
                folder.check_free(folder.origin)
        elif self.is_resumed:
            check_average(config, validate(record["config"]).averaging, self.progress.step)
            history.keep_if_finished(self.progress, corpus.epoch_size)
        elif config.pretrained:
            folder.check_free(folder.origin)
        self._retention = Retention(config.checkpoint, record.setdefault("kept", []))
        self.trend = Trend(**from_primary(lambda: asdict(self._replay())))
        self._retention.healthy_steps = [*self.trend.turns, *self.trend.onsets]
        self._retention.verified_step = record.get("verified")
        changed = changes(record, config, asked)
        from_primary(lambda: self._check_retention(changed))
        if has_other_held_out(record, corpus) or any(alters_scores(c, config) for c in changed):
            self._reset_scores()

    @property
    def schedule_source(self) -> Record | None:
        """The record of the run whose schedule goes on, or None if a new schedule begins."""
        if not (branch := self.branch):
            return self._history.record if self.is_resumed else None
        is_anew = branch.has_new_data and self._config.schedule.name != "cooldown"
        return None if is_anew else branch.record

    def settle(self, is_finished: bool) -> Checkpoints:
        """Begins the attempt, and clears the way for its checkpoints."""
        history, step = self._history, self.progress.step
        if is_finished and self.branch:
            raise UserError(
                f"run.start_from={self._config.run.start_from} is at step {step}, where this run "
                "would end; make it longer"
            )
        if not (is_finished and self._recovery.is_on_shared):
            history.begin(step if self.is_resumed else 0)
            if self._config.checkpoint.dir:
                from_primary(lambda: sign_store(self._store, self._folder))
        self._checkpoint, held = self._recovery.tidy(history.attempt)
        rules = (self._retention, self._config.checkpoint)
        return Checkpoints(self._levels, history.attempt, held, *rules, history.note_saved)

    def restore(self, trainer: Step, is_finished: bool) -> TrainState:
        step, (changing, fixed) = self.progress.step, trainer.shapes.parts()
        with activity.doing(RESTORING):
            if branch := self.branch:
                log.info("Starting from step %d of %s", step, branch.source.run.path)
                source, checkpoint = branch.source, branch.source.checkpoint
                changing = read_adapted(checkpoint, lambda some: source.read(some, {})[0], changing)
                constants = read_constants(source.store, fixed)
                copy = partial(branch.copy_assets, self._folder)
                from_primary(lambda: self._history.replace_assets(copy))
            else:
                what = "This run has already finished, at" if is_finished else "Resuming from"
                log.info("%s step %d (%s)", what, step, self._recovery.describe())
                assert self._checkpoint is not None
                checkpoint = self._checkpoint
                changing = read_adapted(checkpoint, checkpoint.read, changing)
                constants = read_constants(self._store, fixed)
        checkpoint.verified.clear()  # What this run has no use for.
        state = TrainState(**changing, **constants)
        advice = "change the model back, or set another run.dir"
        check_no_lost_weight(checkpoint, state.params, advice)
        return trainer.restored(state, stored_islands(checkpoint))

    def source_state(self) -> dict[str, np.ndarray]:
        """The arrays of a stream's state, on the primary. There are none if it starts anew."""
        if not self.progress.examples:
            return {}
        if not (arrays := self._read_source(on_primary)):
            raise UserError(f"step {self.progress.step} was saved with no state of a stream")
        return {name: np.asarray(array) for name, array in arrays.items() if is_primary()}

    def pending_rollouts(self) -> dict[str, np.ndarray]:
        """The arrays of the rollouts that were yet to be trained on, on every process."""
        return self._read_source(Shape) if self.progress.step else {}

    def _read_source(self, like: Callable[..., Shape]) -> dict[str, np.ndarray]:
        checkpoint = self.branch.source.checkpoint if self.branch else self._checkpoint
        assert checkpoint is not None
        shapes = {
            name.removeprefix("source/"): like(grid.shape, jnp.dtype(grid.dtype))
            for name, grid in checkpoint.grids.items()
            if name.startswith("source/")
        }
        with activity.doing(RESTORING):
            return dict(checkpoint.read({"source": shapes})["source"])

    def _replay(self) -> Trend:
        """The loss trend from the recorded metrics, which also give the retention its scores."""
        trend = Trend(self._config.faults.loss_rise, self._config.has_built_in_loss)
        scored_from = self._history.record.get("scored_from", 0)
        for row in iter_rows(self._folder.metrics) if self.is_resumed else ():
            if row["step"] <= self.progress.step:
                trend.add(row)
                if row["step"] >= scored_from:
                    self._retention.note(row)
        return trend

    def _check_retention(self, changed: list[Change]) -> None:
        """Refuses new rules that would delete what was kept."""
        if change := next((c for c in changed if c.key.startswith("checkpoint.keep")), None):
            steps = [step for step in self._store.steps() if step <= self.progress.step]
            if self._retention.surplus(steps):
                raise UserError(
                    f"{change.key}={change.new} would delete some of the {len(steps)} checkpoints "
                    f"in {self._store.path}; change it back, or first delete those yourself"
                )

    def _reset_scores(self) -> None:
        """Starts the best checkpoints afresh for new held-out data, and keeps the best so far."""
        self._history.keep(from_primary(lambda: self._retention.best(self._store.steps())))
        self._history.record["scored_from"] = self.progress.step + 1 if self.is_resumed else 0
        self._retention.reset_scores(self._history.record["kept"])
