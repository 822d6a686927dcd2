"""A run's state, which is one tree with no layout in it, and the random keys of its steps."""

from typing import NamedTuple, TypeAlias
from zlib import crc32

import jax
import numpy as np
import optax

from jaxtrain.core.types import PyTree

Params: TypeAlias = dict[str, PyTree]
"""Weights by path, such as "blocks.0.attention.q.kernel". A frozen one may be `Packed`."""

_WEIGHTS, _DROPOUT, _ROUNDING, _NOISE = range(4)


class TrainState(NamedTuple):
    """All that a checkpoint holds: the weights, the optimizer's state and the step."""

    step: jax.Array
    """The steps taken, skipped ones included."""
    params: Params
    """The weights that are trained."""
    optimizer: optax.OptState
    buffers: Params
    """The weights that the model moves itself, such as a router's bias or batch statistics."""
    frozen: Params
    """The other weights."""
    reference: Params
    """`params` and `buffers` as they began, if the objective has a reference model."""
    average: Params | None = None
    """The running average of `params`, if the run keeps one."""
    islands: PyTree = None
    """The islands' own weights and unsent gradients, if the run has islands."""
    teacher: Params | None = None
    """All the weights of the teacher, by their paths in it, if the objective has one."""

    @property
    def weights(self) -> Params:
        """All the model's weights, by path."""
        return self.frozen | self.buffers | self.params

    @property
    def averaged(self) -> "TrainState":
        """This state with the average for `params`, if there is one."""
        return self._replace(params=self.average or self.params)

    def with_weights(self, weights: Params) -> "TrainState":
        """This state with these weights alone, each in the field that has its path."""
        params, buffers, frozen = (
            {name: weights[name] for name in part if name in weights}
            for part in (self.params, self.buffers, self.frozen)
        )
        return self._replace(params=params, buffers=buffers, frozen=frozen)

    def parts(self) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """The fields that change from step to step, and those that never do."""
        changing = self._asdict()
        return changing, {name: changing.pop(name) for name in ("frozen", "reference", "teacher")}


def weights_key(seed: jax.Array) -> jax.Array:
    """The key of the initial weights."""
    return jax.random.fold_in(jax.random.key(seed), _WEIGHTS)


def dropout_keys(seed: int, step: jax.Array, batch_size: int) -> jax.Array:
    """One key for each example of the global batch at `step`."""
    stream = jax.random.fold_in(jax.random.key(seed), _DROPOUT)
    return jax.random.split(jax.random.fold_in(stream, step), batch_size)


def rounding_key(seed: int, step: jax.Array, name: str) -> jax.Array:
    """The key of one weight's stochastic rounding."""
    return _weight_key(_ROUNDING, seed, step, name)


def noise_key(seed: int, step: jax.Array, name: str) -> jax.Array:
    """The key of one weight's perturbation in a zeroth-order step."""
    return _weight_key(_NOISE, seed, step, name)


def _weight_key(purpose: int, seed: int, step: jax.Array, name: str) -> jax.Array:
    stream = jax.random.fold_in(jax.random.key(seed), purpose)
    return jax.random.fold_in(jax.random.fold_in(stream, step), np.uint32(crc32(name.encode())))
