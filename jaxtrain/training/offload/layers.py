"""Layer offload, for a state that the devices cannot hold: groups of layers take turns on them.

Each group comes three times: for all the microbatches' forward passes, for their backward passes,
and for its update. The gradients wait in the store in between, since clipping needs them all.
"""

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.models.plain_module import blocks_of
from jaxtrain.parallel.offload import OffloadedArray, OffloadedShape, OffloadStore, fetched
from jaxtrain.parallel.sub_meshes import Program, SubMeshes, shaped_as
from jaxtrain.training.abstract_state import without
from jaxtrain.training.engine import Summary
from jaxtrain.training.loss import Loss
from jaxtrain.training.objectives import Terms
from jaxtrain.training.pipeline.chain import Link, Purpose, links_of
from jaxtrain.training.pipeline.compiled_stage import Sums
from jaxtrain.training.pipeline.executor import Executor
from jaxtrain.training.pipeline.schedule import Action, Kind
from jaxtrain.training.pipeline.staged import StagedEngine
from jaxtrain.training.pipeline.totals import added
from jaxtrain.training.split_update import SplitUpdate
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.update import Update, squared_norm


class LayerOffloadEngine(StagedEngine):
    """The state's leaves are `OffloadedArray`s, but for the buffers and the step counts."""

    def __init__(self, loss: Loss, meshes: SubMeshes, store: OffloadStore, layers: int) -> None:
        super().__init__(loss, meshes)
        abstract, model, self.store = self.abstract, self.abstract.model(), store
        every = range(len(blocks_of(model)))
        self._groups = [every[first : first + layers] for first in every[::layers]]
        stages = (range(0), *self._groups, range(0))
        self.links = links_of(model, stages, one_by_one=loss.execution.scan)
        self._ranks, self._on_lane = (0,) * len(stages), abstract.shapes.weights
        self._used: list[list[str]] = [[] for _ in stages]
        for link in self.links:
            self._used[link.stage] += link.names
        first = {name: link.stage for link in reversed(self.links) for name in link.names}
        self.stage_of = {k: stage for k, stage in first.items() if k not in abstract.shapes.buffers}
        """The first stage that uses each offloaded weight."""

        def place(path: tuple, like: Shape) -> Shape:
            return store.shape_of(like) if abstract.owner(path) in self.stage_of else like

        self._layers = layers
        self.shapes = self._with_teacher(jax.tree.map_with_path(place, abstract.shapes))
        self._closing, self._summing = cache(self._closer), Program(self._sum, PartitionSpec())

    def of(self, loss: Loss) -> Self:
        return type(self)(loss, self.meshes, self.store, self._layers)

    def on(self, meshes: SubMeshes, store: OffloadStore) -> Self:
        return type(self)(self.loss, meshes, store, self._layers)

    def reserve(self) -> None:
        grads, leaves = self.abstract.gradients, jax.tree.leaves(self.shapes)
        twice = [grads[k] for k in self._used[-1] if k in grads and self.stage_of.get(k) == 0]
        state = (like for like in leaves if isinstance(like, OffloadedShape))
        self.store.reserve([*state, *grads.values(), *twice])

    def init(self, weights: Params) -> TrainState:
        missing, by_stage = without(self.shapes, weights), dict[int | None, list[int]]()
        for at, (path, _) in enumerate(jax.tree.leaves_with_path(missing)):
            by_stage.setdefault(self.stage_of.get(self.abstract.owner(path) or ""), []).append(at)
        parts = ((self.mesh, numbers) for numbers in by_stage.values())
        drawn, leaves = self._draw(weights, [*map(list, self._groups)], parts), dict[int, PyTree]()
        for stage in by_stage:
            leaves |= next(drawn) if stage is None else self.store.put(next(drawn))
        return self.abstract.completed(shaped_as(missing, map(leaves.get, sorted(leaves))), weights)

    def model(self, state: TrainState) -> nnx.Module:
        return self.abstract.model(fetched(state.weights))

    def _execute(
        self, purpose: Purpose, executor: Executor, weights: Params
    ) -> tuple[Params, Summary]:
        meshes, turns = self.meshes, list(self._turns(purpose, executor))
        microbatches, trained = range(self.loss.microbatches), self.abstract.updates
        coming = self.store.in_turn({k: weights[k] for k in self._used[s]} for s, _ in turns)
        grads, squares, noted = Params(), Params(), dict[int, Sums]()
        for stage, kinds in turns:
            executor.load(stage, {self.mesh: next(coming)}, with_gradients="B" in kinds)
            executor.run(Action(kind, stage, at) for at in microbatches for kind in kinds)
            made: Params = {}
            for place, sums in executor.unload(stage).items():
                noted[place] = sums._replace(grads={})
                if sums.grads:
                    self._close(self.links[place], sums.grads, grads, made, squares)
            sums = None  # type: ignore[assignment]
            meshes.wait((executor.in_flight(), made))
            grads |= {name: made.pop(name) for name in list(made) if name not in trained}
            grads |= self.store.put(made) if made else {}
        parts = [squares[name] for name in sorted(squares) if name in trained]
        return grads, meshes.run(self._summing, self.mesh, noted, parts)

    def _turns(self, purpose: Purpose, executor: Executor) -> Iterator[tuple[int, list[Kind]]]:
        last = len(self._ranks) - 1
        for stage in range(last):
            yield stage, ["F"]
        yield last, ["F", "B"] if purpose == "train" else ["F"]
        learning = {link.stage for link, compiled in executor.chain if compiled.sums.grads}
        for stage in reversed(range(min(learning, default=last), last)):
            yield stage, ["B"]

    def _close(self, link: Link, sums: dict, grads: Params, made: Params, squares: Params) -> None:
        """Adds what another stage has found, as for a tied table, and takes the squared norms."""
        names, shapes = {at: link.names[at] for at in sums}, self.abstract.gradients
        offloaded = {at: grads.pop(name) for at, name in names.items() if name in grads}
        (earlier,) = self.store.in_turn([offloaded]) if offloaded else [{}]
        program = self._closing(*((at, shapes[name].sharding.spec) for at, name in names.items()))
        results = self.meshes.run(program, self.mesh, sums, earlier)
        for total, parts in zip((made, squares), results, strict=True):
            total |= {names[at]: part for at, part in parts.items()}

    def _closer(self, *specs: tuple[int, PartitionSpec]) -> Program:
        def close(sums: dict, earlier: dict) -> tuple[dict, dict]:
            grads = {at: grad[0] + earlier.get(at, 0) for at, grad in sums.items()}
            return grads, {at: squared_norm({at: grads[at]}, dict(specs)) for at in grads}

        return Program(close, (dict(specs), PartitionSpec()))

    def _sum(self, noted: dict[int, Sums], squares: list[jax.Array]) -> Summary:
        summary = added([self.links[place] for place in noted], [*noted.values()])[1]
        return summary._replace(square=sum(squares, jnp.float32(0)))


class LayerOffloadUpdate(Update[LayerOffloadEngine]):
    is_one_program = False
    _split: SplitUpdate | None = None

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Terms]:
        """The metrics are on the host, since the step has ended when it returns."""
        state, metrics = super().step(state, batch)
        return state, self.engine.meshes.read(metrics)

    def apply(self, state: TrainState, grads: Params, summary: Summary) -> tuple[TrainState, Terms]:
        meshes, store = self.engine.meshes, self.engine.store
        split = self._split = self._split or self._split_by_stage(summary)
        inputs, results = split.inputs(state, grads, summary), dict[Hashable, PyTree]()
        coming = store.in_turn(phase.arguments(inputs) for phase in self._phases)
        for phase in self._phases:
            made = meshes.run(phase.program, meshes.whole, *next(coming))
            for used in jax.tree.leaves(phase.arguments(inputs)):
                if isinstance(used, OffloadedArray):
                    used.delete()
            made = made if phase is self._phases[-1] else store.put(meshes.wait(made))
            results.update(zip(phase.written, made, strict=True))
        store.wait()
        return split.outputs(state, results)

    def _split_by_stage(self, summary: Summary) -> SplitUpdate:
        """One program for each stage, and a last for what all read, such as Adam's count."""
        groups, shared = dict[int, list[str | None]](), [None, *self.shapes.buffers]
        for name in self.shapes.params:
            groups.setdefault(self.engine.stage_of[name], []).append(name)
        every = [*groups.values(), shared]
        split = SplitUpdate(self.rule, summary, self.engine.mesh, every)
        self._phases = [split.phase(own, {*own, *shared}, "memory.stream=none") for own in every]
        return split
