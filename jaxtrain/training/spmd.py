"""The SPMD engine: one program over the whole mesh, with gradient accumulation."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxtrain.core.batch import Batch, is_real
from jaxtrain.core.types import PyTree
from jaxtrain.models.precision.quantised import cast
from jaxtrain.parallel.rules import constrain, constrain_like
from jaxtrain.training.engine import Engine, Gradients, Summary
from jaxtrain.training.loss import Loss, Pass, named_terms
from jaxtrain.training.objectives import Terms
from jaxtrain.training.state import Params, TrainState


class SpmdEngine(Engine):
    is_one_program = True

    def __init__(self, loss: Loss, mesh: Mesh) -> None:
        super().__init__(loss, mesh)
        self._initializer = cache(self.abstract.initializer)

    def of(self, loss: Loss) -> "SpmdEngine":
        return SpmdEngine(loss, self.mesh)

    def with_seed(self, seed: int) -> Self:
        """This engine with another seed, which may be traced. It shares `init`'s program."""
        engine = copy(self)
        engine.loss = replace(self.loss, seed=seed)
        return engine

    def init(self, weights: Params) -> TrainState:
        drawn = self._initializer(frozenset(weights))(self.loss.seed, weights)
        return self.abstract.completed(drawn, weights)

    def gradients(self, state: TrainState, batch: Batch) -> Gradients:
        return self.differentiate(state, self.prepare(state, batch), self.loss.keys(state.step))

    def evaluate(self, state: TrainState, batch: Batch) -> tuple[Terms, Terms]:
        batch = self.prepare(state, batch)
        sums = self.forward(state, batch, None).outputs
        return self.loss.reported(state.step, sums), self.loss.denominators(batch)

    def score(self, state: TrainState, batch: Batch) -> PyTree:
        loss, batch = self.loss, self.loss.prepare(batch)

        @jax.jit
        def scored(part: Batch) -> PyTree:
            return loss.score(loss.forward(state.weights, part, None).outputs, part)

        def blank(part: Batch) -> PyTree:
            return _zeros(jax.eval_shape(scored, part))

        def unless_padding(part: Batch) -> PyTree:
            return jax.lax.cond(is_real(part).any(), scored, blank, part)

        if loss.microbatches == 1:
            return scored(batch)
        one = unless_padding if loss.objective.skips_padding else scored
        return joined(jax.lax.map(one, microbatches_of(batch, loss.microbatches)))

    def prepare(self, state: TrainState, batch: Batch) -> Batch:
        """The batch with the objective's own fields, and the results of its pre-pass."""
        return self.loss.prepare(batch, self.prepass(state, batch))

    def differentiate(self, state: TrainState, batch: Batch, keys: jax.Array) -> Gradients:
        """The gradients on a prepared batch, whose examples have these random keys."""
        loss, counts = self.loss, self.loss.counts(batch)

        def total(params: Params, statistics: Params, *inputs: PyTree) -> tuple[jax.Array, Pass]:
            sums, aux, statistics = self.sums(state.weights | params | statistics, *inputs)
            terms = named_terms(sums, aux, counts)
            return loss.total(terms, aux), Pass(terms, aux, statistics)

        def microbatch(statistics: Params, inputs: tuple[Batch, jax.Array]) -> tuple:
            # So that the gradients are float32. The compiler undoes it where it is cast back.
            wide = cast(self.abstract.differentiated(state), jnp.float32)
            others = (statistics, loss.with_scores(state, inputs[0]), inputs[1])
            grads, (terms, aux, statistics) = jax.grad(total, has_aux=True)(wide, *others)
            return statistics, (terms, constrain_like(grads, self.abstract.gradients), aux)

        statistics, (terms, grads, aux) = self._accumulate(microbatch, state, (batch, keys))
        return Gradients(grads, Summary(terms, dict(enumerate(aux)), statistics), loss.work(batch))

    def forward(self, state: TrainState, batch: Batch, keys: jax.Array | None) -> Pass:
        """The objective's sums over a prepared batch, with no backward pass."""

        def microbatch(before: Params, inputs: tuple[Batch, jax.Array | None]) -> tuple:
            part = self.loss.with_scores(state, inputs[0])
            sums, aux, after = self.sums(state.weights | before, part, inputs[1])
            return before if keys is None else after, (sums, aux)

        statistics, (sums, aux) = self._accumulate(microbatch, state, (batch, keys))
        return Pass(sums, aux, statistics)

    def sums(self, weights: Params, batch: Batch, keys: jax.Array | None) -> Pass:
        """The objective's sums over one of the parts into which the batch is cut."""
        result = self.loss.forward(weights, batch, keys)
        return result._replace(outputs=self.loss.sums(result.outputs, batch))

    @property
    def parts(self) -> int:
        """How many parts of a batch are differentiated, one after another."""
        return self.loss.microbatches

    def _accumulate(
        self, function: Callable[..., tuple], state: TrainState, inputs: tuple[Batch, PyTree]
    ) -> tuple:
        statistics = {name: state.buffers[name] for name in self.abstract.statistics}
        needed = is_real(inputs[0]) if self.loss.objective.skips_padding else None
        return accumulate(function, statistics, inputs, self.parts, needed)


def accumulate(
    function: Callable[..., tuple],
    carry: PyTree,
    batch: PyTree,
    count: int,
    needed: jax.Array | None = None,
) -> tuple:
    """Runs `carry, values = function(carry, microbatch)` on each of `count` microbatches.

    Gives the last carry, and the sum of the values. If `needed` marks examples, a microbatch that
    has none of them is not run.
    """
    if count == 1:
        return function(carry, batch)

    def add(before: tuple, part: PyTree) -> tuple[tuple, None]:
        after, values = once(before[0], part)
        return (after, jax.tree.map(jnp.add, before[1], values)), None

    once, parts = jax.jit(function), microbatches_of(batch, count)
    zeros = _zeros(jax.eval_shape(once, carry, jax.tree.map(lambda x: x[0], parts))[1])
    if needed is None:
        return jax.lax.scan(add, (carry, zeros), parts)[0]
    # All devices take the same turns, since the collectives in one would wait for them all.
    is_run = constrain(microbatches_of(needed, count).any(axis=1), None)
    order = jnp.flatnonzero(is_run, size=count)

    def turn(number: jax.Array, before: tuple) -> tuple:
        return add(before, jax.tree.map(lambda x: x[order[number]], parts))[0]

    return jax.lax.fori_loop(0, is_run.sum(), turn, (carry, zeros))


def microbatches_of(batch: PyTree, count: int) -> PyTree:
    """Stacks the microbatches. Number `i` is examples `i::count`, so none leaves its device."""

    def split(x: jax.Array) -> jax.Array:
        return constrain(x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), None, "rows")

    return jax.tree.map(split, batch)


def joined(parts: PyTree) -> PyTree:
    """The batch of which these are the stacked microbatches."""

    def join(x: jax.Array) -> jax.Array:
        return constrain(x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), "rows")

    return jax.tree.map(join, parts)


def filling_order(rows: int, count: int) -> np.ndarray:
    """A batch's rows, by their microbatch. Filled in this order, they take the fewest."""
    return np.arange(rows).reshape(-1, count).T.ravel()


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
