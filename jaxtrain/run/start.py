"""Where a run starts from: its own newest checkpoint, another run's, or nothing."""

import logging

from jaxtrain.activity import RESTORING, activity
from jaxtrain.checkpoint.levels import open_levels
from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.checkpoint.part import Progress
from jaxtrain.checkpoint.reading import Checkpoint, read_constants
from jaxtrain.checkpoint.recovery import Recovery
from jaxtrain.checkpoint.retention import Retention
from jaxtrain.config import Config
from jaxtrain.config.load import validate
from jaxtrain.errors import UserError
from jaxtrain.files import explain_os_errors
from jaxtrain.folder import RunFolder, changes
from jaxtrain.monitor.metrics import iter_rows
from jaxtrain.parallel.hosts import from_primary, together
from jaxtrain.run.adapting import check_average, read_adapted, stored_islands
from jaxtrain.run.branch import Branch, open_branch
from jaxtrain.run.history import History
from jaxtrain.train.state import TrainState
from jaxtrain.train.step import Step

log = logging.getLogger(__name__)


class Start:
    """All processes call every method. Until `settle`, the run can be refused and lose nothing."""

    def __init__(self, config: Config, folder: RunFolder, history: History) -> None:
        self._config, self._folder, self._history = config, folder, history
        self._store, record = folder.store(config.checkpoint.dir), history.record
        self._levels = open_levels(config.checkpoint, folder.path, self._store)
        with activity.doing(RESTORING):
            self._recovery = Recovery(self._levels, record["attempts"])
        self.is_resumed = self._recovery.progress is not None
        self.progress = self._recovery.progress or Progress()
        if record.get("has_saved") and not self.is_resumed:
            raise UserError(
                f"this run has saved checkpoints, and none is in {self._store.path}; put them "
                f"back or set checkpoint.dir, or delete {folder.path} to start again"
            )
        self._checkpoint: Checkpoint | None = None
        self._branch: Branch | None = None
        if config.run.start_from and not self.is_resumed:
            self._branch = open_branch(config.run.start_from, config, record["data"])
            self.progress, record["rollbacks"] = self._branch.progress, self._branch.rollbacks
            record["branched_at"] = self.progress.step
        elif self.is_resumed:
            check_average(config, validate(record["config"]), self.progress.step)
        self._retention = Retention(config.checkpoint)
        from_primary(self._check_retention)

    def settle(self, is_finished: bool) -> Checkpoints:
        """Begins the attempt, and clears the way for its checkpoints."""
        history, step = self._history, self.progress.step
        if is_finished and self._branch:
            raise UserError(
                f"run.start_from={self._config.run.start_from} is at step {step}, where this run "
                "would end; make it longer"
            )
        if not (is_finished and self._recovery.is_on_shared):
            history.begin(step if self.is_resumed else 0)
        self._checkpoint, held = self._recovery.tidy(history.attempt)
        rules = (self._retention, self._config.checkpoint)
        return Checkpoints(self._levels, history.attempt, held, *rules, history.note_saved)

    def restore(self, trainer: Step, is_finished: bool) -> TrainState:
        step, (changing, fixed) = self.progress.step, trainer.shapes.parts()
        with activity.doing(RESTORING):
            if branch := self._branch:
                log.info("Starting from step %d of %s", step, branch.source.run.path)
                source, checkpoint = branch.source, branch.source.checkpoint
                changing = read_adapted(
                    checkpoint, lambda some: together(lambda: source.read(some, {})[0]), changing
                )
                constants = together(lambda: read_constants(source.store, fixed))
                with explain_os_errors(f"copy {branch.source.run.assets}"):
                    from_primary(lambda: branch.copy_assets(self._folder))
            else:
                what = "This run has already finished, at" if is_finished else "Resuming from"
                log.info("%s step %d (%s)", what, step, self._recovery.describe())
                assert self._checkpoint is not None
                checkpoint = self._checkpoint
                changing = read_adapted(checkpoint, checkpoint.read, changing)
                constants = together(lambda: read_constants(self._store, fixed))
        state = TrainState(**changing, **constants)
        stored = {
            name.removeprefix("params/") for name in checkpoint.cuts if name.startswith("params/")
        }
        if lost := sorted(stored - state.params.keys()):
            raise UserError(
                f"the checkpoint of step {step} has the weight {lost[0]}, and the model has not; "
                "change the model back, or set another run.dir"
            )
        return trainer.restored(state, stored_islands(checkpoint))

    def _check_retention(self) -> None:
        """Gives it the scores so far, and refuses new rules that would delete what was kept."""
        if self._config.checkpoint.keep_best:
            for row in iter_rows(self._folder.metrics):
                if row["step"] <= self.progress.step:
                    self._retention.note(row)
        changed = changes(self._history.record, self._config)
        if key := next((key for key in changed if key.startswith("checkpoint.keep")), None):
            steps = [step for step in self._store.steps() if step <= self.progress.step]
            if self._retention.surplus(steps):
                raise UserError(
                    f"{key}={changed[key][1]} would delete some of the {len(steps)} checkpoints "
                    f"in {self._store.path}; change it back, or first delete those yourself"
                )
