"""Sharded training on JAX. The names here are the public interface; the modules are not.

They are imported on first use, so that the command line starts without loading JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxtrain.build import build_step as build_step
    from jaxtrain.checkpoint.part import Progress as Progress
    from jaxtrain.config import Config as Config
    from jaxtrain.config import load_config as load_config
    from jaxtrain.data.given import Source as Source
    from jaxtrain.errors import RunError as RunError
    from jaxtrain.errors import UserError as UserError
    from jaxtrain.errors import exit_on_error as exit_on_error
    from jaxtrain.layers.running import run_blocks as run_blocks
    from jaxtrain.objectives.contrastive import contrastive_losses as contrastive_losses
    from jaxtrain.objectives.plain import Joint as Joint
    from jaxtrain.objectives.plain import Mean as Mean
    from jaxtrain.run.opening import open_run as open_run
    from jaxtrain.run.process import start_process as start_process
    from jaxtrain.run.process import start_recipe as start_recipe
    from jaxtrain.run.run import Run as Run
    from jaxtrain.train.loop import Hook as Hook
    from jaxtrain.train.loop import fit as fit
    from jaxtrain.train.state import TrainState as TrainState
    from jaxtrain.train.step import Step as Step

_NAMES = {
    "build": ("build_step",),
    "checkpoint.part": ("Progress",),
    "config": ("Config", "load_config"),
    "data.given": ("Source",),
    "errors": ("RunError", "UserError", "exit_on_error"),
    "layers.running": ("run_blocks",),
    "objectives.contrastive": ("contrastive_losses",),
    "objectives.plain": ("Joint", "Mean"),
    "run.opening": ("open_run",),
    "run.process": ("start_process", "start_recipe"),
    "run.run": ("Run",),
    "train.loop": ("Hook", "fit"),
    "train.state": ("TrainState",),
    "train.step": ("Step",),
}
__all__ = sorted(name for names in _NAMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"jaxtrain.{home}"), name)
    raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
