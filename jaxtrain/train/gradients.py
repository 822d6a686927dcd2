"""From a batch to the objective's terms and the raw gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.objectives import Objective, RelativeObjective, Terms
from jaxtrain.parallel.rules import constrain
from jaxtrain.train.blocks import run_blocks
from jaxtrain.train.config import TrainConfig
from jaxtrain.train.state import Blueprint, Params, TrainState


@dataclass(frozen=True)
class Loss:
    """A model under an objective."""

    blueprint: Blueprint
    objective: Objective | RelativeObjective
    config: TrainConfig

    def evaluate(self, state: TrainState, batch: Any) -> tuple[Terms, Terms]:
        """Each term's sum and its denominator, with no dropout."""

        def microbatch(part: Any) -> Terms:
            return self._sums(state.weights, part, None, self._reference(state, part))

        return accumulate(microbatch, batch, self.config), self.objective.denominators(batch)

    def gradients(self, state: TrainState, batch: Any, keys: jax.Array) -> tuple[Terms, Params]:
        """Each term, and the gradient of their total. `keys` holds a dropout key for each row."""
        # A batch with no targets has a loss of 0, and not 0 / 0.
        counts = {k: jnp.where(n == 0, 1, n) for k, n in self.objective.denominators(batch).items()}

        def total(params: Params, *inputs: Any) -> tuple[jax.Array, Terms]:
            terms = {
                k: s / counts[k] for k, s in self._sums(state.frozen | params, *inputs).items()
            }
            return jnp.asarray(sum(terms.values())), terms

        def microbatch(inputs: tuple[Any, jax.Array]) -> tuple[Terms, Params]:
            reference = self._reference(state, inputs[0])
            grads, terms = jax.grad(total, has_aux=True)(state.params, *inputs, reference)
            specs = jax.tree.map(lambda sharding: sharding.spec, self.blueprint.shardings.params)
            return terms, jax.lax.with_sharding_constraint(grads, specs)

        return accumulate(microbatch, (batch, keys), self.config)

    def work(self, state: TrainState, batch: Any) -> Terms:
        """The tokens in the batch, and the FLOPs of a step on them."""
        work = self.blueprint.model(state.weights).work(batch, state.frozen)
        forward = work["forward"] * (2 if state.reference else 1)
        return {"tokens": work["tokens"], "flops": forward + work["backward"]}

    def _sums(self, weights: Params, batch: Any, keys: jax.Array | None, reference: tuple) -> Terms:
        return self.objective.sums(*self._forward(weights, batch, keys), batch, *reference)

    def _reference(self, state: TrainState, batch: Any) -> tuple:
        """The objective's further arguments."""
        if not isinstance(self.objective, RelativeObjective):
            return ()
        head, hidden = self._forward(state.frozen | state.reference, batch, None)
        return (self.objective.score(head, hidden, batch),)

    def _forward(
        self, weights: Params, batch: Any, keys: jax.Array | None
    ) -> tuple[Any, jax.Array]:
        """The model's last part, and its input."""
        model = self.blueprint.model(weights)
        context = model.context(batch, keys, self.config.attention)
        hidden = model.first(batch, context, jnp.dtype(self.config.dtype))
        return model.last(), run_blocks(model.blocks, hidden, context, self.config)


def accumulate(function: Callable[[Any], Any], batch: Any, config: TrainConfig) -> Any:
    """Sums `function` over the microbatches of `batch`, in float32.

    Microbatch `i` of `n` is rows `i::n`, so no row leaves its device.
    """
    if config.microbatches == 1:
        return function(batch)

    def split(x: jax.Array) -> jax.Array:
        parts = x.reshape(-1, config.microbatches, *x.shape[1:]).swapaxes(0, 1)
        return constrain(parts, None, "batch")

    def add(total: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, once(part)), None

    once, parts = jax.jit(function), jax.tree.map(split, batch)
    shapes = jax.eval_shape(once, jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, jnp.float32), shapes)
    return jax.lax.scan(add, zeros, parts)[0]
