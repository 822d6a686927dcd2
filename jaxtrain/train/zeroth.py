"""A step with no backward pass (MeZO, Malladi et al., 2023; DistZO2, Wang et al., 2025).

The gradient's estimate is `z (L(w + εz) - L(w - εz)) / 2ε`, for Gaussian `z`. Each device draws
its shard of `z` again wherever it is needed, so replicas exchange only their losses.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxtrain.objectives import Terms, minimised
from jaxtrain.parallel.rules import constrain_like
from jaxtrain.train.gradients import Loss
from jaxtrain.train.state import Params, TrainState, dropout_keys, noise_key
from jaxtrain.train.step import Summary, WholeStep
from jaxtrain.train.update import Update


class ZerothOrderStep(WholeStep):
    def __init__(self, loss: Loss, update: Update, mesh: Mesh, seed: int, size: float) -> None:
        super().__init__(loss, update, mesh, seed)
        self._size = size

    def _raw_gradients(self, state: TrainState, batch: Any) -> tuple[Terms, Params, list]:
        terms, slope, tallies = self._slope(state, batch)
        return terms, self._noise(state, slope), tallies

    def _step(self, state: TrainState, batch: Any) -> tuple[TrainState, Terms]:
        terms, slope, tallies = self._slope(state, batch)
        square = optax.tree.norm(self._noise(state, slope), squared=True)
        slope, square = jax.lax.optimization_barrier((slope, square))
        summary = Summary(terms, dict(enumerate(tallies)), square)
        state, metrics = self._advance(state, self._noise(state, slope), summary)
        return state, metrics | self._loss.work(batch, passes=2)

    def _slope(self, state: TrainState, batch: Any) -> tuple[Terms, jax.Array, list]:
        """The two passes' mean terms, the slope between them, and the first's tallies."""
        keys = dropout_keys(self._seed, state.step + 1, self._loss.config.batch_size)

        def moved(size: jax.Array) -> tuple[Terms, list]:
            params = optax.tree.add(state.params, self._noise(state, size))
            return self._loss.terms(state._replace(params=params), batch, keys)

        terms, tallies = jax.lax.map(moved, jnp.array([self._size, -self._size]))
        rise = jnp.asarray(sum(above - below for above, below in minimised(terms)))
        first = jax.tree.map(lambda both: both[0], tallies)
        return jax.tree.map(jnp.mean, terms), rise / (2 * self._size), first

    def _noise(self, state: TrainState, scale: jax.Array) -> Params:
        # Tied to `scale`, or the compiler would draw the noise once, and hold all of it.
        step, scale = jax.lax.optimization_barrier((state.step + 1, scale))
        noise = {
            name: scale * jax.random.normal(noise_key(self._seed, step, name), weight.shape)
            for name, weight in state.params.items()
        }
        return constrain_like(noise, self.shapes.params)
