"""The training step: one gradient engine and one update, put together."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.offload import OffloadStore
from jaxtrain.parallel.rules import spec
from jaxtrain.parallel.sub_meshes import SubMeshes
from jaxtrain.training.objectives import Terms
from jaxtrain.training.pipeline.engine import PipelineEngine
from jaxtrain.training.pipeline.plan import Plan
from jaxtrain.training.pipeline.staged import StagedEngine
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.update import Update


class Step:
    """The training step, as `build_step` gives it. All processes call every method."""

    def __init__(self, update: Update) -> None:
        self.update, self.engine = update, update.engine
        engine, mesh = self.engine, self.engine.mesh
        self.abstract, self.unit = engine.abstract, engine.loss.objective.unit
        self.shapes = update.shapes
        """The state's shapes, dtypes and shardings."""
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.batch_sharding = NamedSharding(mesh, spec("rows"))

        def program(function: Callable, shardings: PyTree, donated: int | tuple[()] = ()) -> Any:
            return jit_on(mesh, function, shardings, donated) if engine.is_one_program else function

        state = jax.tree.map(lambda like: like.sharding, self.shapes)
        grads = {name: self.abstract.gradients[name].sharding for name in self.abstract.updates}
        is_fused, everywhere = update.is_one_program, NamedSharding(mesh, spec())
        self._train: Any = program(update.step, (state, everywhere), 0) if is_fused else update.step
        self._evaluate = program(engine.evaluate, everywhere)
        self._score = program(engine.score, self.batch_sharding)
        self._gradients = program(self._raw_gradients, (everywhere, grads))

    def init(self, weights: Params | None = None, teacher: Params | None = None) -> TrainState:
        """The first state, with these weights, placed as `shapes` says, and the others drawn.

        `teacher` has all the teacher's weights. Without them, one with random weights is drawn.
        """
        state = self._first_state(weights or {})
        if teacher is None and (engine := self.engine.teacher):
            teacher = engine.init({}).weights
        return state._replace(teacher=teacher)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Terms]:
        """The next state and the step's metrics. It consumes `state`."""
        return self._train(state, batch)

    def evaluate(self, state: TrainState, batch: Batch) -> tuple[Terms, Terms]:
        """Each term's sum over the batch, with no dropout, and the denominators."""
        return self._evaluate(state, batch)

    def score(self, state: TrainState, batch: Batch) -> PyTree:
        """The objective's `score` of the batch under the state's own weights, with no dropout."""
        return self._score(state, batch)

    def gradients(self, state: TrainState, batch: Batch) -> tuple[Terms, Params]:
        """The terms and the gradients that the next step would have, before clipping."""
        return self._gradients(state, batch)

    def model(self, state: TrainState) -> Any:
        """The NNX module with the state's weights, in evaluation mode."""
        return self.engine.model(state)

    def reserve(self) -> None:
        """Reserves the disk space for offload, or refuses, before there is a state."""
        self.engine.reserve()

    def restored(self, state: TrainState, islands: int) -> TrainState:
        """The state to go on from, given one that a run of so many islands had saved."""
        return self.update.restored(state, islands)

    @property
    def plan(self) -> Plan | None:
        """The stages and their schedule, if it is a pipeline."""
        return self.engine.plan if isinstance(self.engine, PipelineEngine) else None

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        """A step of one program, ready to compile for a batch's shapes. It needs no real device."""
        return self._train.lower(self.shapes, batch)

    def on(self, meshes: SubMeshes, store: OffloadStore) -> "Step":
        """A step of many programs on stand-ins for the devices, such as ones that only compile."""
        assert isinstance(self.engine, StagedEngine)
        return Step(type(self.update)(self.update.rule, self.engine.on(meshes, store)))

    def _first_state(self, weights: Params) -> TrainState:
        return self.update.begin(self.engine.init(weights))

    def _raw_gradients(self, state: TrainState, batch: Batch) -> tuple[Terms, Params]:
        grads, summary, _ = self.engine.gradients(state, batch)
        return summary.terms, {name: grads[name] for name in state.params}
