"""Skips the tokens that have no weight: the others move to the front, and the loop ends early."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


class Front:
    """The order of the tokens in which the `count` wanted ones come first."""

    def __init__(self, is_wanted: jax.Array) -> None:
        self.count = is_wanted.sum(dtype=jnp.int32)
        ranks = jnp.cumsum(is_wanted, dtype=jnp.int32)
        tokens = jnp.arange(len(is_wanted), dtype=jnp.int32)
        self._places = jnp.where(is_wanted, ranks - 1, self.count + tokens - ranks)
        self._order = jnp.zeros_like(tokens).at[self._places].set(tokens, unique_indices=True)

    def moved(self, x: jax.Array) -> jax.Array:
        """`[tokens, ...]`, in this order."""
        return _permuted(x, self._order)

    def restored(self, x: jax.Array) -> jax.Array:
        """The inverse of `moved`."""
        return _permuted(x, self._places)


def _permuted(x: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.asarray(x).at[order].get(unique_indices=True, mode="promise_in_bounds")


def split(x: jax.Array, most: int, multiple: int = 1, fill: int = 0) -> jax.Array:
    """`[tokens, ...]` as equal chunks of at most `most` tokens, padded to a `multiple` of them."""
    chunks = -(-len(x) // most)
    padding = [(0, -len(x) % (chunks * multiple))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, constant_values=fill).reshape(chunks, -1, *x.shape[1:])


def scan_front(
    step: Callable[[Any, Any], tuple], carry: Any, chunks: Any, count: jax.Array | None
) -> tuple:
    """`jax.lax.scan` over the chunks that hold the first `count` tokens, or with None over all.

    The other chunks' outputs are 0. Devices that meet in `step` must have the same `count`.
    """
    if count is None:
        return jax.lax.scan(step, carry, chunks)

    def body(at: jax.Array, state: tuple) -> tuple:
        carry, outputs = step(state[0], jax.tree.map(lambda x: x[at], chunks))
        return carry, jax.tree.map(lambda every, one: every.at[at].set(one), state[1], outputs)

    shapes = jax.eval_shape(lambda: jax.lax.scan(step, carry, chunks)[1])
    size = jax.tree.leaves(chunks)[0].shape[1]
    return jax.lax.fori_loop(
        0, -(-count // size), body, (carry, jax.tree.map(jnp.zeros_like, shapes))
    )
