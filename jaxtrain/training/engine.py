"""The gradient engine, which turns a state and a batch into terms and raw gradients."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree
from jaxtrain.models.layers.router import Aux
from jaxtrain.training.loss import Loss
from jaxtrain.training.objectives import Terms
from jaxtrain.training.state import Params, TrainState


class Summary(NamedTuple):
    """The small results of a step, which every weight's update may read."""

    terms: Terms
    aux: dict[int, Aux]
    """Each layer's auxiliary outputs, summed over the batch."""
    statistics: Params
    """The buffers that the forward passes have changed."""
    square: jax.Array | None = None
    """The gradients' squared global norm, from an engine that never holds them all at once."""

    @property
    def block_aux(self) -> list[Aux]:
        return [self.aux[layer] for layer in sorted(self.aux)]


class Gradients(NamedTuple):
    """What an engine gives for a batch."""

    values: Params
    """The float32 gradients, before clipping, with the shapes of `AbstractState.gradients`."""
    summary: Summary
    work: Terms
    """The batch's tokens, and the step's FLOPs if they are known."""


class Engine(ABC):
    """A way to compute a loss's gradients on a mesh. All processes call every method."""

    is_one_program: ClassVar[bool]
    """Whether the methods that take a batch are to be traced, or else dispatch programs."""

    def __init__(self, loss: Loss, mesh: Mesh) -> None:
        self.loss, self.mesh, self.abstract = loss, mesh, loss.abstract
        self.shapes = loss.abstract.shapes
        """The state's shapes, dtypes and shardings."""

    @abstractmethod
    def of(self, loss: Loss) -> "Engine":
        """An engine that cuts the work as this one does, for another model or objective."""

    @cached_property
    def teacher(self) -> "Engine | None":
        return self.of(self.loss.teacher) if self.loss.teacher else None

    def prepass(self, state: TrainState, batch: Batch) -> tuple[Terms, Terms] | None:
        """The sums and the denominators of the objective's `prepass`, if it has one."""
        return self._prepass.evaluate(state, batch) if self._prepass else None

    @cached_property
    def _prepass(self) -> "Engine | None":
        return self.of(loss) if (loss := self.loss.prepass) else None

    @abstractmethod
    def init(self, weights: Params) -> TrainState:
        """The first state, with these weights, placed as `shapes` says, and the others drawn."""

    @abstractmethod
    def gradients(self, state: TrainState, batch: Batch) -> Gradients: ...

    @abstractmethod
    def evaluate(self, state: TrainState, batch: Batch) -> tuple[Terms, Terms]:
        """Each term's sum over the batch, with no dropout, and the denominators."""

    @abstractmethod
    def score(self, state: TrainState, batch: Batch) -> PyTree:
        """The objective's `score` of the batch under the state's own weights, with no dropout."""

    def model(self, state: TrainState) -> nnx.Module:
        """The module with the state's weights, all on the whole mesh."""
        return self.abstract.model(state.weights)

    def reserve(self) -> None:  # noqa: B027
        """Reserves the disk space for offload, or refuses, before there is a state."""
