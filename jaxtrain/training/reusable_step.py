"""A step whose programs take their hyperparameters as arguments, so that runs can share them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.optim.schedules import BaseScheduleConfig
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.training.objectives import Terms
from jaxtrain.training.spmd import SpmdEngine
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.step import Step
from jaxtrain.training.update import Update

MakeOptimizer = Callable[[list[PyTree]], optax.GradientTransformation]
"""Builds the optimizer from `Hyperparameters.groups`."""


class Hyperparameters(NamedTuple):
    """The scalars in which runs that share a step's program may differ."""

    seed: PyTree
    clip_norm: PyTree
    batch_scale: PyTree
    """The factor on all learning rates for the batch size."""
    groups: list[PyTree]
    """`lr`, and perhaps `weight_decay`, of the weights in no group and then of each group."""


class ReusableStep(Step):
    """A step that compiles nothing if an `earlier` one differs only in these scalars.

    The schedule is a small program of its own, so it may differ too. `update` must be the plain
    one, on the devices.
    """

    def __init__(
        self,
        update: Update[SpmdEngine],
        make_optimizer: MakeOptimizer,
        scalars: Hyperparameters,
        schedule: BaseScheduleConfig,
        steps: int,
        earlier: "ReusableStep | None",
    ) -> None:
        super().__init__(update)
        self._everywhere = NamedSharding(self.engine.mesh, PartitionSpec())
        self._scalars = jax.device_put(scalars, self._everywhere)
        self._share = partial(_share, schedule, steps)
        self._first_engine: SpmdEngine = earlier._first_engine if earlier else update.engine
        if earlier:
            self._train, self._evaluate = earlier._train, earlier._evaluate
            self._score = earlier._score
        else:
            state = jax.tree.map(lambda like: like.sharding, self.shapes)
            step = partial(_step, update, make_optimizer, folds_factors())
            self._train = jit_on(self.engine.mesh, step, (state, self._everywhere), 0)

    def _first_state(self, weights: Params) -> TrainState:
        return self._first_engine.with_seed(self.engine.loss.seed).init(weights)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Terms]:
        return self._train(state, batch, self._scalars, self._share(state.step))

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        share = Shape((), jnp.float32, sharding=self._everywhere)
        return self._train.lower(self.shapes, batch, self._scalars, share)


@cache
def folds_factors() -> bool:
    """Whether XLA computes `y * (constant * x)` as `(y * constant) * x`. That of JAX 0.11 does."""
    x, y, constant = np.arange(64, dtype=np.float32), np.float32(0.7), np.float32(0.3)
    found = jax.jit(lambda x, y: y * (constant * x))(x, y)
    return not np.array_equal(found, y * (constant * x))


@partial(jax.jit, static_argnums=(0, 1))
def _share(schedule: BaseScheduleConfig, steps: int, taken: jax.Array) -> jax.Array:
    """The next step's learning rate, as a share of the peak."""
    return schedule.factor(taken + 1, steps).astype(jnp.float32)


def _step(
    update: Update[SpmdEngine],
    make_optimizer: MakeOptimizer,
    is_folded: bool,
    state: TrainState,
    batch: Batch,
    scalars: Hyperparameters,
    share: jax.Array,
) -> tuple[TrainState, Terms]:
    """`update.step` with these scalars, multiplied in the order that XLA gives to constants."""
    groups, factor = scalars.groups, scalars.batch_scale * share
    if is_folded:
        groups = [group | {"lr": group["lr"] * scalars.batch_scale * share} for group in groups]
        factor = 1.0
    engine = update.engine.with_seed(scalars.seed)
    rule = replace(
        update.rule,
        loss=engine.loss,
        optimizer=make_optimizer(groups),
        peak_lr=groups[0]["lr"],
        schedule=lambda _: factor,
        clip_norm=scalars.clip_norm,
    )
    return Update(rule, engine).step(state, batch)
