"""Runs any schedule. It only dispatches, so the devices keep the order and the host runs ahead."""

from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.core.types import PyTree, Shape
from jaxtrain.parallel.sub_meshes import SubMeshes, resized
from jaxtrain.training.pipeline.chain import Chain, Link
from jaxtrain.training.pipeline.compiled_stage import Feed, Sums, Worker
from jaxtrain.training.pipeline.schedule import Action
from jaxtrain.training.state import Params

Outputs = dict[Mesh, dict[int, PyTree]]
"""What the last stage gives, by lane and microbatch."""


class Executor:
    """One pass of a batch. Every process goes through every action, and computes its own lanes.

    Args:
      ranks: each stage's rank.
      feeds: by lane.
      scores: for each frozen model, the `outputs` of an earlier pass.
    """

    def __init__(
        self,
        meshes: SubMeshes,
        chain: Chain,
        ranks: tuple[int, ...],
        feeds: dict[Mesh, Feed],
        scores: dict[str, Outputs],
    ) -> None:
        self._meshes, self.chain, self._ranks = meshes, chain, ranks
        self._feeds, self._scores = feeds, scores
        self._stages: list[list[int]] = [[] for _ in ranks]
        self._workers: dict[tuple[int, Mesh], Worker] = {}
        for at, (link, compiled) in enumerate(chain):
            self._stages[link.stage].append(at)
            for lane in self._lanes(link.stage):
                self._workers[at, lane] = Worker(compiled, meshes, lane)
        self._heads: dict[Mesh, Params] = {}
        self._in_flight: dict[tuple[bool, int, int], PyTree] = {}
        self.outputs: Outputs = {lane: {} for lane in self._lanes(-1)}
        """What the last stage gave for each microbatch, until its backward takes it."""

    def load(self, stage: int, weights: dict[Mesh, Params], with_gradients: bool = True) -> None:
        """Gives a stage its weights, by lane, for the actions that follow."""
        for at in self._stages[stage]:
            for lane in self._lanes(stage):
                link, compiled = self.chain[at]
                own = {name: weights[lane][name] for name in link.names}
                self._workers[at, lane].load([*own.values()], with_gradients)
                if link.part == "head" and compiled.output is not None:
                    self._heads[lane] = own

    def head(self, lane: Mesh) -> Params:
        """The weights that the last link has been given, in a pass that gives scores."""
        return self._heads[lane]

    def unload(self, stage: int) -> dict[int, Sums]:
        """Drops the weights of a stage that has one lane, and gives its links' sums."""
        (lane,) = self._lanes(stage)
        return {at: self._workers[at, lane].unload() for at in self._stages[stage]}

    def run(self, order: Iterable[Action]) -> None:
        for action in order:
            self._perform(action)

    def in_flight(self) -> list:
        """What the stages have given, and none has yet taken."""
        return list(self._in_flight.values())

    def sums(self, rank: int) -> list[tuple[Link, Sums]]:
        """The sums of a rank's links, with the lanes stacked. This process must have one."""
        lanes, mesh = self._meshes.lanes[rank], self._meshes.ranks[rank]
        return [
            (link, self._meshes.join([self._workers[at, lane].sums() for lane in lanes], mesh))
            for at, (link, _) in enumerate(self.chain)
            if self._ranks[link.stage] == rank
        ]

    def _perform(self, action: Action) -> None:
        (kind, stage, microbatch), meshes = action, self._meshes
        is_forward, is_last = kind == "F", stage == len(self._stages) - 1
        key = (is_forward, stage, microbatch)
        received = None if kind == "W" else self._in_flight.pop(key, None)
        results = []
        for lane in self._lanes(stage):
            if is_last and kind in "BI":
                given = self.outputs[lane].pop(microbatch)
            else:
                given = meshes.view(received, lane)
            results.append(self._through(action, lane, given))
            if is_last and is_forward:
                self.outputs[lane][microbatch] = results.pop()

        first = self._stages[stage][0]
        if is_forward and not is_last:
            target, like = stage + 1, self.chain[self._stages[stage][-1]][1].output
        elif kind in "BI" and self.chain[first][1].pulls_back:
            target, like = stage - 1, self.chain[first - 1][1].output
        else:
            return

        def sent(shape: Shape, *parts: jax.Array) -> jax.Array:
            whole = meshes.recast(resized(shape, meshes.ranks[self._ranks[stage]]), parts)
            return meshes.send(whole, self._ranks[target])

        self._in_flight[is_forward, target, microbatch] = jax.tree.map(sent, like, *results)

    def _through(self, action: Action, lane: Mesh, given: PyTree) -> PyTree:
        places = self._stages[action.stage]
        for at in places if action.kind == "F" else reversed(places):
            link = self.chain[at][0]
            feed = self._feeds[lane]._replace(
                microbatch=np.int32(action.microbatch), first_layer=np.int32(link.layers.start)
            )
            if link.part == "head":
                scores = {k: own[lane][action.microbatch] for k, own in self._scores.items()}
                feed = feed._replace(scores=scores)
            given = self._workers[at, lane](action.kind, feed, given)
        return given

    def _lanes(self, stage: int) -> list[Mesh]:
        return self._meshes.lanes[self._ranks[stage]]
