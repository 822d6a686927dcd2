"""Sharded training on JAX. The names here are the public interface; the modules are not.

They are imported on first use, so that the command line starts without loading JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxtrain.build import build_step
    from jaxtrain.config import load_config
    from jaxtrain.errors import RunError, UserError, exit_on_error
    from jaxtrain.run.opening import open_run
    from jaxtrain.run.process import start_process
    from jaxtrain.train.loop import Hook, fit

__all__ = [
    "Hook",
    "RunError",
    "UserError",
    "build_step",
    "exit_on_error",
    "fit",
    "load_config",
    "open_run",
    "start_process",
]

_HOMES = ("errors", "config", "build", "train.loop", "run.opening", "run.process")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if value := getattr(import_module(f"jaxtrain.{home}"), name, None):
            return value
    raise AttributeError(f"module 'jaxtrain' has no attribute {name!r}")
