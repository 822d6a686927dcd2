"""Batches that are made from the weights being trained, and the hook that makes them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import jax
from jax.sharding import Sharding

from jaxtrain.core.batch import Batch, Examples, TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Shape
from jaxtrain.monitor.metrics import Row
from jaxtrain.parallel.offload import from_shards
from jaxtrain.training.loop import Hook, StepFunction
from jaxtrain.training.objectives import Terms
from jaxtrain.training.state import TrainState


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Deferred:
    """A stand-in for a batch that cannot be made until the state of its step is known."""

    make: Callable[[TrainState], tuple[TextBatch, Row]]
    """Gives the global batch on the host, the same on all processes, and metrics of its own."""

    def tree_flatten(self) -> NoReturn:
        raise UserError(
            "this run samples each batch from the model, which the last of run.hooks(step) does; "
            "give run.batches(step) and those hooks to jaxtrain.fit, and put any hook of yours "
            "that reads the batch before them"
        )

    @classmethod
    def tree_unflatten(cls, *_: object) -> NoReturn:
        raise NotImplementedError

    def __getattr__(self, name: str) -> NoReturn:
        if name in (*TextBatch._fields, *Examples._fields):
            self.tree_flatten()
        raise AttributeError(name)


@dataclass
class MakeBatches(Hook):
    """Makes each deferred batch. It is a run's last hook, so that the others wrap a real step."""

    sharding: Sharding

    def wrap(self, step: StepFunction) -> StepFunction:
        return partial(self._take, step)

    def _take(
        self, step: StepFunction, state: TrainState, batch: Deferred | Batch
    ) -> tuple[TrainState, Terms]:
        if not isinstance(batch, Deferred):
            return step(state, batch)
        made, own = batch.make(state)
        began = time.perf_counter()
        state, metrics = step(state, to_devices(made, self.sharding))
        # The next batch needs these weights, so nothing is lost by waiting for them.
        metrics = jax.device_get(metrics)
        seconds = own.get("training_seconds", 0) + time.perf_counter() - began
        return state, metrics | own | {"training_seconds": seconds}


def to_devices(batch: TextBatch, sharding: Sharding) -> TextBatch:
    """Shards a global batch that every process holds."""
    return jax.tree.map(
        lambda x: from_shards(Shape(x.shape, x.dtype, sharding=sharding), x.__getitem__), batch
    )
