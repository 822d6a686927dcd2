"""Builds the steps of several configs, which share their compiled programs where they can."""

from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.config.build import build_step
from jaxtrain.config.schema import Config
from jaxtrain.config.trained import optimizer_of
from jaxtrain.core.types import PyTree
from jaxtrain.optim.base import BaseOptimizerConfig, MatrixConfig
from jaxtrain.optim.groups import sections
from jaxtrain.optim.optimizers import CustomConfig, SgdConfig
from jaxtrain.training.reusable_step import Hyperparameters, ReusableStep, folds_factors
from jaxtrain.training.step import Step
from jaxtrain.training.update import Update

_NOT_COMPILED_IN: PyTree = {
    **dict.fromkeys(("run", "optimizer", "schedule", "eval", "checkpoint", "log"), True),
    "train": {"steps", "epochs"},
}


class StepBuilder:
    """`build_step` for one run after another. It keeps the last step's programs, and no weights."""

    def __init__(self) -> None:
        self._key: object = None
        self._last: ReusableStep | None = None

    def __call__(self, config: Config, mesh: Mesh) -> Step:
        step, key = build_step(config, mesh), (program_key(config), mesh)
        is_clipped = config.optimizer.clip_norm is not None
        takes_rates = (_takes_any_rate(each, is_clipped) for each in sections(config.optimizer))
        if type(step.update) is not Update or not all(takes_rates):
            return step
        make, earlier = partial(optimizer_of, config), self._last
        schedule = config.schedule, config.train.steps or 0
        self._last = ReusableStep(
            step.update, make, _scalars(config), *schedule, earlier if key == self._key else None
        )
        self._key = key
        return self._last


def program_key(config: Config) -> object:
    """All of a config that a `ReusableStep`'s programs may depend on."""
    optimizer = config.optimizer
    constants = [
        section.model_dump(exclude={"groups", "clip_norm", *_arguments(section)})
        for section in sections(optimizer)
    ]
    matches, clips = [group.match for group in optimizer.groups], optimizer.clip_norm is not None
    teacher = config.teacher and config.teacher.model_dump()
    return config.model_dump(exclude=_NOT_COMPILED_IN), teacher, constants, matches, clips


def _arguments(section: BaseOptimizerConfig) -> dict[str, float]:
    """The keys that are arguments. A decay of 0 or 1 is simplified away, and rounds otherwise."""
    is_special = section.weight_decay in (0, 1)
    return section.model_dump(include={"lr"} if is_special else {"lr", "weight_decay"})


def _scalars(config: Config) -> Hyperparameters:
    groups = [_arguments(section) for section in sections(config.optimizer)]
    floats = config.optimizer.clip_norm, config.schedule.for_batch(config.train.batch_size), groups
    return Hyperparameters(np.int32(config.run.seed), *jax.tree.map(np.float32, floats))


def _takes_any_rate(section: BaseOptimizerConfig, is_clipped: bool) -> bool:
    """Whether a rate that is an argument gives the bits of one that is a constant.

    A user's factory may do anything with its rate. An update that ends in a constant factor may
    have that folded into a constant rate.
    """
    may_end_in_factor = isinstance(section, SgdConfig) and not is_clipped
    may_end_in_factor |= isinstance(section, MatrixConfig) and not section.weight_decay
    return not (isinstance(section, CustomConfig) or (may_end_in_factor and folds_factors()))
