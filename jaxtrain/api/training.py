"""`jaxtrain.train`, and what it returns."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from flax import nnx

from jaxtrain.api.arguments import Name, Overrides, as_config, as_name, with_data
from jaxtrain.api.folders import in_default_folders
from jaxtrain.api.guest import as_guest, start_jax
from jaxtrain.api.model import KEYS, LoadedModel
from jaxtrain.config import Config
from jaxtrain.core.errors import OtherRun
from jaxtrain.core.user_code import refuse_while_importing
from jaxtrain.export.assets import hold
from jaxtrain.export.held import weights_of
from jaxtrain.monitor.metrics import Row, read_rows
from jaxtrain.parallel.hosts import from_primary
from jaxtrain.run import builtin
from jaxtrain.run.load_model import open_model
from jaxtrain.run.run import Run
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.run.samples import as_text
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)


class TrainResult:
    """A finished run, as `train` returns it."""

    folder: Path
    """The run folder, which `load` and the commands take."""
    config: Config
    """The config, with every derived value."""
    summary: str
    """The last step and its losses, in a line."""
    sample: str | None
    """The model's text for the `sample` section, if there is one."""

    def __init__(self, run: Run, step: Step, state: TrainState) -> None:
        self.folder, self.config = run.folder.absolute(), run.config
        self.summary, self.sample = run.summary(), _last_sample(run, step, state)
        weights = TrainState(state.step, state.params, None, state.buffers, state.frozen, {})
        # A model that was trained with its layers offloaded may not fit the devices.
        is_offloaded = run.config.memory.stream != "none"
        self._module: partial[nnx.Module] | None = (
            None if is_offloaded else partial(step.model, weights)
        )

    def __repr__(self) -> str:
        return f"<TrainResult {self.summary}>"

    @cached_property
    def model(self) -> LoadedModel:
        """The trained model. It has the last step's weights, and none of the optimizer's state."""
        name = as_name("run.dir", self.folder / f"checkpoints/{self.config.train.steps}")
        factory = getattr(self.config.model, "factory", None)
        saved = open_model(name, [f"model.factory={factory}"] if factory else [], KEYS)
        module, self._module = self._module, None
        return LoadedModel(hold(saved, weights_of(module())) if module else saved)

    @cached_property
    def metrics(self) -> list[Row]:
        """The rows of [`metrics.jsonl`](monitoring.md): a dict for each step and evaluation."""
        return from_primary(lambda: read_rows(RunFolder(self.folder).metrics))

    def detached(self) -> Self:
        """The result, once it has read all that it needs from the run folder."""
        _ = self.model, self.metrics
        return self


def train(
    config: Name | Config | Mapping[str, object],
    overrides: Overrides = (),
    data: object = None,
    eval_data: object = None,
) -> TrainResult:
    """Trains to the last step, as `jaxtrain train` does. It resumes a run that was interrupted.

    Args:
      config: the name of a bundled config, a YAML file, a dict of sections or a `Config`.
      overrides: each `section.key=value`, or a dict of keys and values.
      data, eval_data: in place of `data.train` and `data.eval`, each a list of
        [records](formats.md), a `datasets.Dataset`, a path, or whatever `open_run` takes. `data`
        may be a `DatasetDict`.

    Example:
      >>> import jaxtrain
      >>> def tune(chats):
      ...     result = jaxtrain.train("smollm2-lora", {"train.epochs": 3}, data=chats)
      ...     return result.model, result.metrics[-1]
    """
    refuse_while_importing()
    loaded = as_config(config, overrides)
    start_jax(loaded)
    with as_guest():
        result = _train_somewhere(*with_data(loaded, data, eval_data, overrides)).detached()
        log.info("%s", "\n\n".join(filter(None, (result.summary, result.sample))))
        return result


def train_in_folder(
    config: Config, data: object = None, eval_data: object = None, *, is_guest: bool = False
) -> TrainResult:
    """`train` in a process that has been set up, and in no other folder than `run.dir`."""
    return TrainResult(*builtin.train(config, data, eval_data, is_guest=is_guest))


def _train_somewhere(config: Config, data: object, eval_data: object) -> TrainResult:
    def attempt(placed: Config) -> TrainResult:
        log.info("The run folder is %s", placed.run.dir)
        return train_in_folder(placed, data, eval_data, is_guest=True)

    is_named = "dir" in config.run.model_fields_set
    *earlier, last = [config] if is_named else in_default_folders(config, data, eval_data)
    for placed in earlier:
        with suppress(OtherRun):
            return attempt(placed)
    return attempt(last)


def _last_sample(run: Run, step: Step, state: TrainState) -> str | None:
    """The sample that the last step has just written or, of a run that had finished, a new one."""
    if not (section := run.config.sample) or run.progress.step == run.config.train.steps:
        return run.sample(step, state)
    row = from_primary(lambda: read_rows(RunFolder(run.folder).samples)[-1])
    return as_text(row["samples"], section)
