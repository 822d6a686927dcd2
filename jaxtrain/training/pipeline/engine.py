"""The pipeline-parallel engine, and the update in which each rank updates its own weights."""

from dataclasses import replace
from functools import cache, partial
from typing import Self

import jax
from flax import nnx

from jaxtrain.models.plain_module import blocks_of
from jaxtrain.parallel.offload import OffloadStore
from jaxtrain.parallel.sub_meshes import SubMeshes, placed
from jaxtrain.training.abstract_state import without
from jaxtrain.training.engine import Summary
from jaxtrain.training.loss import Loss
from jaxtrain.training.objectives import Terms
from jaxtrain.training.pipeline.chain import Purpose, links_of
from jaxtrain.training.pipeline.executor import Executor
from jaxtrain.training.pipeline.placement import ParamPlacement
from jaxtrain.training.pipeline.plan import Plan
from jaxtrain.training.pipeline.split import ranges, split_layers
from jaxtrain.training.pipeline.staged import StagedEngine
from jaxtrain.training.pipeline.totals import Totals
from jaxtrain.training.split_update import SplitUpdate
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.update import Update


class PipelineEngine(StagedEngine):
    def __init__(self, loss: Loss, meshes: SubMeshes, plan: Plan) -> None:
        super().__init__(loss, meshes)
        self.plan, self._ranks, self._order = plan, plan.schedule.placement, plan.order()
        self.links = links_of(self.abstract.model(), plan.layers, one_by_one=loss.execution.scan)
        dtype = loss.execution.dtype
        self.placement = ParamPlacement(self.abstract, meshes, self.links, self._ranks, dtype)
        self.shapes = self._with_teacher(self.placement.shapes)
        self._on_lane = self.placement.on_lane
        forwards = (action for action in self._order if action.kind == "F")
        self._forwards = sorted(forwards, key=lambda a: (a.stage + a.microbatch, -a.stage))
        self._totals = cache(partial(Totals, meshes, self.placement))

    def of(self, loss: Loss) -> Self:
        """A model of another depth takes the same schedule, with its layers split evenly."""
        plan, layers = self.plan, len(blocks_of(loss.abstract.model()))
        if loss.abstract is not self.abstract:
            plan = replace(plan, layers=ranges(split_layers([1.0] * layers, self._ranks)))
        return type(self)(loss, self.meshes, plan)

    def on(self, meshes: SubMeshes, store: OffloadStore) -> Self:
        return type(self)(self.loss, meshes, self.plan)

    def init(self, weights: Params) -> TrainState:
        meshes, missing = self.meshes, without(self.shapes, weights)
        leaves = [*enumerate(jax.tree.leaves(missing))]
        parts = (
            (mesh, [at for at, like in leaves if like.sharding.mesh in (meshes.whole, mesh)])
            for mesh in (meshes.ranks[rank] for rank in meshes.own_ranks)
        )
        drawn = [*self._draw(weights, self.placement.layers, parts)]
        return self.abstract.completed(self.placement.put_together(missing, drawn), weights)

    def model(self, state: TrainState) -> nnx.Module:
        return self.abstract.model(self.placement.spread(state.weights))

    def _execute(
        self, purpose: Purpose, executor: Executor, weights: Params
    ) -> tuple[Params, Summary]:
        by_lane = self.placement.distribute(weights)
        for stage in range(len(self._ranks)):
            executor.load(stage, by_lane)
        executor.run(self._order if purpose == "train" else self._forwards)
        if purpose in ("score", "teach"):
            return {}, Summary({}, {}, {})
        return self._totals(executor.chain)(executor)


class PipelineUpdate(Update[PipelineEngine]):
    is_one_program = False
    _split: SplitUpdate | None = None

    def apply(self, state: TrainState, grads: Params, summary: Summary) -> tuple[TrainState, Terms]:
        meshes, placement = self.engine.meshes, self.engine.placement
        if self._split is None:
            owners = [
                {None, *(name for name, home in placement.rank_of.items() if home == rank)}
                for rank in range(len(meshes.ranks))
            ]
            self._split = SplitUpdate(self.rule, summary, meshes.ranks[0], owners)
            self._phases = [self._split.phase(own, own, "mesh.pipeline=1") for own in owners]
        split, parts = self._split, []
        given = split.inputs(state, grads, summary)
        numbers = {key: at for at, key in enumerate(split.keys)}
        # All the views come first, since one of a consumed array can no longer be taken.
        views = {
            rank: meshes.view(self._phases[rank].arguments(given), meshes.ranks[rank])
            for rank in meshes.own_ranks
        }
        for rank, own in views.items():
            phase = self._phases[rank]
            made = meshes.run(phase.program, meshes.ranks[rank], *own)
            parts.append({numbers[key]: x for key, x in zip(phase.written, made, strict=True)})
        metrics = jax.tree.map(partial(placed, mesh=meshes.whole), split.metrics)
        changed, metrics = placement.put_together((self.shapes.parts()[0], metrics), parts)
        return state._replace(**changed), metrics
