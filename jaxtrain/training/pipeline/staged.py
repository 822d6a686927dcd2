"""The base of the pipeline and layer offload engines, which run a chain of programs."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.parallel.offload import OffloadStore, fetched
from jaxtrain.parallel.rules import spec
from jaxtrain.parallel.sub_meshes import Program, SubMeshes, placed, resized
from jaxtrain.training.abstract_state import without
from jaxtrain.training.engine import Engine, Gradients, Summary
from jaxtrain.training.jaxpr_phases import Trace
from jaxtrain.training.loss import Loss, unrouted
from jaxtrain.training.objectives import REFERENCE, TEACHER, Terms
from jaxtrain.training.pipeline.chain import Chain, Link, Purpose, trace_chain
from jaxtrain.training.pipeline.compiled_stage import Feed
from jaxtrain.training.pipeline.executor import Executor, Outputs
from jaxtrain.training.spmd import joined
from jaxtrain.training.state import Params, TrainState


class StagedEngine(Engine):
    is_one_program = False

    links: list[Link]
    teacher: "StagedEngine | None"
    _ranks: tuple[int, ...]
    """Each stage's rank."""
    _on_lane: dict[str, Shape]
    """Each weight as a lane computes with it."""

    def __init__(self, loss: Loss, meshes: SubMeshes) -> None:
        super().__init__(loss, meshes.whole)
        self.meshes, self._chain = meshes, cache(self._trace_chain)
        with jax.sharding.use_abstract_mesh(meshes.whole.abstract_mesh):
            rows, same = spec("rows"), PartitionSpec()
        self._training_feed = Program(self._to_train, (rows, rows, same, same))
        self._evaluation_feed = Program(self._to_evaluate, (rows, same))
        self._reported = Program(loss.reported, same)
        self._rows, self._joined = rows, Program(_in_order, rows)

    @abstractmethod
    def on(self, meshes: SubMeshes, store: OffloadStore) -> Self:
        """The same engine on stand-ins for the devices and for any store."""

    @abstractmethod
    def _execute(
        self, purpose: Purpose, executor: Executor, weights: Params
    ) -> tuple[Params, Summary]:
        """Takes all the microbatches through the chain, and gives the sums over them."""

    def gradients(self, state: TrainState, batch: Batch) -> Gradients:
        inputs = (state.step, batch, self.prepass(state, batch))
        *feed, work = self.meshes.run(self._training_feed, self.mesh, *inputs)
        return Gradients(*self._pass("train", state, Feed(*feed)), work)

    def evaluate(self, state: TrainState, batch: Batch) -> tuple[Terms, Terms]:
        inputs = (batch, self.prepass(state, batch))
        batch, counts = self.meshes.run(self._evaluation_feed, self.mesh, *inputs)
        sums = self._pass("evaluate", state, Feed(batch))[1].terms
        if self.loss.objective.zero_at_start:
            sums = self.meshes.run(self._reported, self.mesh, state.step, sums)
        return sums, counts

    def score(self, state: TrainState, batch: Batch) -> PyTree:
        meshes, last = self.meshes, self._ranks[-1]
        batch, _ = meshes.run(self._evaluation_feed, self.mesh, batch, None)
        done, count = self._scored("score", state.weights, batch), self.loss.microbatches
        by_lane = [
            meshes.run(self._joined, lane, [own[at] for at in range(count)])
            for lane, own in done.outputs.items()
        ]

        def on_every_rank(one: Shape, *parts: jax.Array) -> jax.Array:
            sharding = NamedSharding(meshes.some_lane, self._rows)
            like = Shape((one.shape[0] * count, *one.shape[1:]), one.dtype, sharding=sharding)
            found = meshes.recast(resized(like, meshes.ranks[last]), parts)
            others = (meshes.send(found, at) for at in range(len(meshes.ranks)) if at != last)
            return meshes.recast(resized(like, self.mesh), [found, *others])

        return jax.tree.map(on_every_rank, done.chain[-1][1].output, *by_lane)

    def _with_teacher(self, shapes: TrainState) -> TrainState:
        """The shapes with the teacher's weights where its own stages need them."""
        return shapes._replace(teacher=self.teacher.shapes.weights) if self.teacher else shapes

    def _draw(
        self, given: Params, groups: list[list[int]], parts: Iterable[tuple[Mesh, Collection[int]]]
    ) -> Iterator[dict[int, jax.Array]]:
        """Draws the first state a part at a time, to the values that one device would draw.

        A part is a mesh, and the numbers of its leaves in the state without the `given` weights.
        `groups` are the blocks that are drawn together.
        """
        abstract, mesh, seed = self.abstract, self.meshes.ranks[0], np.int32(self.loss.seed)
        shapes = {name: abstract.shapes.weights[name] for name in given}
        shapes = jax.tree.map(partial(placed, mesh=mesh), shapes)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            trace = Trace(lambda x, _: abstract.draw(x[0], x[1], groups), (seed, shapes), None)
        inputs = dict(zip(*map(jax.tree.leaves, (trace.steady, (seed, given))), strict=True))
        atoms, likes = map(jax.tree.leaves, (trace.outputs, without(abstract.shapes, given)))
        for mesh, numbers in parts:
            (phase,) = trace.cut({at: (atoms[at], likes[at].sharding.spec) for at in numbers})
            made = self.meshes.run(phase.program, mesh, *fetched(phase.arguments(inputs)))
            yield dict(zip(numbers, made, strict=True))
            del made  # The next part may need its memory.

    def _pass(self, purpose: Purpose, state: TrainState, feed: Feed) -> tuple[Params, Summary]:
        scores, batch = {}, unrouted(feed.batch)
        if self.loss.has_reference:
            weights = state.frozen | state.reference
            scores[REFERENCE] = self._scored("score", weights, batch).outputs
        if self.teacher:
            scores[TEACHER] = self.teacher._taught(state.teacher or {}, batch)
        return self._execute(purpose, self._executor(purpose, feed, scores), state.weights)

    def _scored(self, purpose: Purpose, weights: Params, batch: Batch) -> Executor:
        self._execute(purpose, executor := self._executor(purpose, Feed(batch), {}), weights)
        return executor

    def _taught(self, weights: Params, batch: Batch) -> Outputs:
        """As a teacher, each microbatch's last hidden states, with the weights of the head."""
        done = self._scored("teach", weights, batch)
        return {
            lane: {at: (hidden, done.head(lane)) for at, hidden in own.items()}
            for lane, own in done.outputs.items()
        }

    def _executor(self, purpose: Purpose, feed: Feed, scores: dict[str, Outputs]) -> Executor:
        meshes = self.meshes
        on_lane = jax.tree.map(partial(resized, mesh=meshes.some_lane), feed[:3])
        lanes = (lane for own in meshes.lanes for lane in own)
        feeds = {lane: Feed(*meshes.view(feed[:3], lane)) for lane in lanes}
        return Executor(meshes, self._chain_for(purpose, on_lane), self._ranks, feeds, scores)

    def _chain_for(self, purpose: Purpose, shapes: tuple) -> Chain:
        leaves, structure = jax.tree.flatten(shapes)
        return self._chain(purpose, structure, *leaves)

    def _trace_chain(self, purpose: Purpose, structure: PyTree, *leaves: Shape) -> Chain:
        feed = Feed(*structure.unflatten(leaves))
        if purpose in ("train", "evaluate"):
            scores, shapes = {}, (unrouted(feed.batch), None, None)
            if self.loss.has_reference:
                scores[REFERENCE] = self._chain_for("score", shapes)[-1][1].output
            if teacher := self.teacher:
                link, last = teacher._chain_for("teach", shapes)[-1]
                scores[TEACHER] = last.output, {k: teacher._on_lane[k] for k in link.names}
            feed = feed._replace(scores=scores)
        return trace_chain(self.loss, self.meshes, self.links, purpose, self._on_lane, feed)

    def _to_train(self, step: jax.Array, batch: Batch, prepass: PyTree) -> tuple:
        loss, batch = self.loss, self.loss.prepare(batch, prepass)
        return batch, jax.random.key_data(loss.keys(step)), loss.counts(batch), loss.work(batch)

    def _to_evaluate(self, batch: Batch, prepass: PyTree) -> tuple[Batch, Terms]:
        batch = self.loss.prepare(batch, prepass)
        return batch, self.loss.denominators(batch)


def _in_order(microbatches: list[PyTree]) -> PyTree:
    return joined(jax.tree.map(lambda *parts: jnp.stack(parts), *microbatches))
