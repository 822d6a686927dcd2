"""Sharded training on JAX. The names in `jaxtrain` are public, and the modules beneath are not.

`train` and `load` are all that a script or a notebook needs. A program with a loop of its own calls
`start_recipe` or `load_config`, then `open_run`, `build_step`, `Run.state` and `fit`. Names are
imported on first use, so that the command line starts without loading JAX.

Example:
  >>> import jaxtrain
  >>> config = jaxtrain.load_config("quickstart", ["optimizer.name=muon", "train.microbatches=2"])
  >>> config.optimizer.name, config.train.microbatches
  ('muon', 2)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxtrain.core.pid_one import end_on_signals as _end_on_signals

if TYPE_CHECKING:
    from jaxtrain.api.model import LoadedModel as LoadedModel
    from jaxtrain.api.model import load as load
    from jaxtrain.api.sweep import sweep as sweep
    from jaxtrain.api.training import TrainResult as TrainResult
    from jaxtrain.api.training import train as train
    from jaxtrain.checkpoint.part import Progress as Progress
    from jaxtrain.config import Config as Config
    from jaxtrain.config import load_config as load_config
    from jaxtrain.config.build import build_step as build_step
    from jaxtrain.core.errors import RunError as RunError
    from jaxtrain.core.errors import UserError as UserError
    from jaxtrain.core.errors import exit_on_error as exit_on_error
    from jaxtrain.data.streams.reservoir import Reservoir as Reservoir
    from jaxtrain.data.streams.stream import Stream as Stream
    from jaxtrain.data.user_source import Source as Source
    from jaxtrain.models.protocol import Model as Model
    from jaxtrain.models.run_blocks import run_blocks as run_blocks
    from jaxtrain.run.check import check as check
    from jaxtrain.run.opening import open_run as open_run
    from jaxtrain.run.process import start_process as start_process
    from jaxtrain.run.process import start_recipe as start_recipe
    from jaxtrain.run.run import Run as Run
    from jaxtrain.run.sweep import SweepResult as SweepResult
    from jaxtrain.run.text_generation import Completion as Completion
    from jaxtrain.training.loop import Hook as Hook
    from jaxtrain.training.loop import fit as fit
    from jaxtrain.training.objectives import Objective as Objective
    from jaxtrain.training.objectives import TokenObjective as TokenObjective
    from jaxtrain.training.objectives.contrastive import contrastive_losses as contrastive_losses
    from jaxtrain.training.objectives.functions import Joint as Joint
    from jaxtrain.training.objectives.functions import Mean as Mean
    from jaxtrain.training.rl.environment import Environment as Environment
    from jaxtrain.training.state import TrainState as TrainState
    from jaxtrain.training.step import Step as Step

_NAMES = {
    "api.model": ("LoadedModel", "load"),
    "api.training": ("TrainResult", "train"),
    "api.sweep": ("sweep",),
    "checkpoint.part": ("Progress",),
    "config": ("Config", "load_config"),
    "config.build": ("build_step",),
    "core.errors": ("RunError", "UserError", "exit_on_error"),
    "data.streams.reservoir": ("Reservoir",),
    "data.streams.stream": ("Stream",),
    "data.user_source": ("Source",),
    "models.protocol": ("Model",),
    "training.objectives": ("Objective", "TokenObjective"),
    "models.run_blocks": ("run_blocks",),
    "run.check": ("check",),
    "run.opening": ("open_run",),
    "run.process": ("start_process", "start_recipe"),
    "run.run": ("Run",),
    "run.text_generation": ("Completion",),
    "run.sweep": ("SweepResult",),
    "training.loop": ("Hook", "fit"),
    "training.objectives.contrastive": ("contrastive_losses",),
    "training.objectives.functions": ("Joint", "Mean"),
    "training.rl.environment": ("Environment",),
    "training.state": ("TrainState",),
    "training.step": ("Step",),
}
__all__ = sorted(name for names in _NAMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"jaxtrain.{home}"), name)
    raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]


_end_on_signals()
