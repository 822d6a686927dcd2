"""What the islands' updates have in common.

An island runs the engine in a program that has only its own devices, so nothing in it can cross
the slow link. Its own state lies in `state.islands["each"]`, with a first axis of islands.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.parallel.rules import ISLAND
from jaxtrain.parallel.sub_meshes import Program, SubMeshes, shaped_as, specs_of
from jaxtrain.training.engine import Summary
from jaxtrain.training.memory import split_over_data
from jaxtrain.training.objectives import Terms
from jaxtrain.training.spmd import SpmdEngine
from jaxtrain.training.state import Params, TrainState
from jaxtrain.training.update import Update, UpdateRule


class Report(NamedTuple):
    """The few numbers that an island tells the others in every step."""

    summary: Summary
    counts: Terms
    """What each term is a mean over."""
    work: Terms
    buffer_grads: Params
    """The gradients of the `GradientBuffer`s."""
    norm: jax.Array

    def combined(self) -> "Report":
        """The whole batch's report, from all the islands'. Its norm is the mean of theirs."""
        terms = {k: (shares_of(self.counts[k]) * x).sum() for k, x in self.summary.terms.items()}
        total = jax.tree.map(partial(jnp.sum, axis=0), self)
        norm = (shares_of(self.counts["loss"]) * self.norm).sum()
        return total._replace(summary=total.summary._replace(terms=terms), norm=norm)


class IslandUpdate(Update[SpmdEngine], ABC):
    """Evaluation and `Step.gradients` are of `state.params`, with the islands as a data axis."""

    is_one_program = False

    def __init__(self, rule: UpdateRule, engine: SpmdEngine) -> None:
        super().__init__(rule, engine)
        self.meshes, self.count = SubMeshes(engine.mesh, (), ISLAND), engine.mesh.shape[ISLAND]
        self._sent: Params = jax.tree.map(split_over_data, engine.abstract.updates)
        """The weights as they are exchanged. An island's replicas each send a different part."""

    def begin(self, state: TrainState) -> TrainState:
        specs = specs_of(self.shapes.parts()[0])
        program = Program(lambda own: self._with_islands(own).parts()[0], specs, donates=True)
        return state._replace(**self._on_all(program, state._replace(frozen={}, reference={})))

    def restored(self, state: TrainState, islands: int) -> TrainState:
        """The islands from number `islands` on are new, and copies of another."""
        if islands >= self.count:
            return state

        def reset(each: PyTree, common: dict) -> PyTree:
            new = self._newcomer(common | {"each": each})
            return jax.tree.map(lambda old, value: old.at[islands:].set(value), each, new)

        common = dict(state.islands)
        program = Program(reset, specs_of(self.shapes.islands["each"]), donates=True)
        each = self._on_all(program, common.pop("each"), common)
        return state._replace(islands=common | {"each": each})

    @abstractmethod
    def _with_islands(self, state: TrainState) -> TrainState:
        """The first state, from that of a run with no islands."""

    @abstractmethod
    def _newcomer(self, islands: dict) -> PyTree:
        """The state of an island that joins on a resume."""

    def _on_all(self, program: Program, *arguments: PyTree) -> PyTree:
        return self.meshes.run(program, self.meshes.whole, *arguments)

    def _on_each(self, program: Program, *arguments: PyTree) -> PyTree:
        """Runs a program on each island, with its number too, and stacks the results."""
        meshes = self.meshes
        views = {at: meshes.view(arguments, meshes.ranks[at]) for at in meshes.own_ranks}
        made = [
            meshes.run(program, meshes.ranks[at], *own, np.int32(at)) for at, own in views.items()
        ]
        return meshes.join(made, meshes.whole)

    def _learn(self, state: TrainState, batch: Batch, island: jax.Array) -> tuple[Params, Report]:
        """On one island, the gradients of the mean over its own examples."""
        loss, batch = self.engine.loss, self.engine.prepare(state, batch)
        keys = loss.keys(state.step).reshape(self.count, -1)[island]
        grads, summary, work = self.engine.differentiate(state, batch, keys)
        norm, denominators = jnp.sqrt(self.rule.square(grads, summary)), loss.denominators(batch)
        for aux in summary.block_aux:
            denominators |= dict.fromkeys(aux.get("losses", ()), work["tokens"])
        counts = {k: jnp.float32(denominators.get(k, denominators["loss"])) for k in summary.terms}
        buffer_grads = {name: grads.pop(name) for name in loss.abstract.gradient_buffers}
        return grads, Report(summary._replace(square=None), counts, work, buffer_grads, norm)

    def _gathered(self, reports: Report) -> Report:
        """All islands' reports on each, by one all-gather."""
        leaves = jax.tree.leaves(reports)
        words = jnp.concatenate([x.view(jnp.uint32).reshape(self.count, -1) for x in leaves], 1)
        words = jax.lax.with_sharding_constraint(words, PartitionSpec(ISLAND))
        words = jax.lax.with_sharding_constraint(words, PartitionSpec())
        parts = jnp.split(words, np.cumsum([x.size // self.count for x in leaves[:-1]]), axis=1)
        pairs = zip(parts, leaves, strict=True)
        return shaped_as(reports, (part.view(x.dtype).reshape(x.shape) for part, x in pairs))

    def _traffic(self, reports: Report, more: int) -> dict[str, PyTree]:
        """What one island has sent in a step, if each of its devices has sent `more` bytes."""
        told = sum(x.nbytes for x in jax.tree.leaves(reports)) // self.count * (self.count - 1)
        return {"exchanged_bytes": (told + more) * self.meshes.some_lane.size}

    def _shards(self) -> Params:
        """One device's part of what is exchanged."""
        return {k: Shape(x.sharding.shard_shape(x.shape), x.dtype) for k, x in self._sent.items()}

    def _exchange(self, function: Callable[..., tuple], each: Params, shares: jax.Array) -> tuple:
        """`function(shards, shares)` gives a sum that all islands have, and each one's rest."""

        def on_shards(own: Params, shares: jax.Array) -> tuple[Params, Params]:
            total, left = function(unstack(own), shares)
            return total, stack(left)

        own, common = specs_of(self._stacked(self._sent)), specs_of(self._sent)
        return jax.shard_map(
            on_shards, in_specs=(own, PartitionSpec()), out_specs=(common, own), check_vma=False
        )(each, shares)

    def _stacked(self, shapes: PyTree) -> PyTree:
        def one(like: Shape) -> Shape:
            sharding = NamedSharding(self.meshes.whole, PartitionSpec(ISLAND, *like.sharding.spec))
            return Shape((self.count, *like.shape), like.dtype, sharding=sharding)

        return jax.tree.map(one, shapes)


def stack(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)


def unstack(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], tree)


def shares_of(counts: jax.Array) -> jax.Array:
    return counts / jnp.where(counts.sum() > 0, counts.sum(), 1)
