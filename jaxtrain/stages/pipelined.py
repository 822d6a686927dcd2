"""The training step over a pipeline's stages."""

from functools import cache, partial
from typing import Any

from jaxtrain.objectives import Terms
from jaxtrain.pipeline.plan import Plan
from jaxtrain.stages.chain import Purpose, links_of
from jaxtrain.stages.ending import Advance, Totals
from jaxtrain.stages.executor import Executor
from jaxtrain.stages.fabric import Fabric
from jaxtrain.stages.homes import Homes
from jaxtrain.stages.step import StagedStep
from jaxtrain.train.gradients import Loss
from jaxtrain.train.state import Params, TrainState
from jaxtrain.train.step import Summary
from jaxtrain.train.update import Update


class PipelineStep(StagedStep):
    plan: Plan

    def __init__(self, loss: Loss, update: Update, fabric: Fabric, seed: int, plan: Plan) -> None:
        super().__init__(loss, update, fabric, seed)
        blueprint, self._placement = loss.blueprint, plan.schedule.placement
        model = blueprint.model(blueprint.shapes.weights)
        self._links = links_of(model, plan.layers, one_by_one=loss.config.scan)
        self._homes = Homes(blueprint, fabric, self._links, self._placement, loss.config.dtype)
        self.plan, self.shapes, self._lent = plan, self._homes.shapes, self._homes.lent
        self._order = plan.order()
        forwards = (action for action in self._order if action.kind == "F")
        self._forwards = sorted(forwards, key=lambda a: (a.stage + a.microbatch, -a.stage))
        self._totals = cache(partial(Totals, fabric, self._homes))
        self._ending: Advance | None = None

    def on(self, fabric: Fabric) -> "PipelineStep":
        """The same step on a stand-in for the devices, such as one that only compiles."""
        return PipelineStep(self._loss, self._update, fabric, self._seed, self.plan)

    def init(self, weights: Params | None = None) -> TrainState:
        return self._homes.initialize(self._seed, weights or {})

    def model(self, state: TrainState) -> Any:
        return self._loss.blueprint.model(self._homes.spread(state.weights))

    def _execute(
        self, purpose: Purpose, executor: Executor, weights: Params
    ) -> tuple[Params, Summary]:
        lent = self._homes.lend(weights)
        for stage in range(len(self._placement)):
            executor.load(stage, lent)
        executor.run(self._order if purpose == "train" else self._forwards)
        if purpose == "score":
            return {}, Summary({}, {}, None)
        return self._totals(executor.chain)(executor)

    def _finish(
        self, state: TrainState, grads: Params, summary: Summary
    ) -> tuple[TrainState, Terms]:
        if self._ending is None:
            blueprint = self._loss.blueprint
            self._ending = Advance(self.fabric, self._homes, blueprint, self._advance, summary)
        return self._ending(state, grads, summary)
