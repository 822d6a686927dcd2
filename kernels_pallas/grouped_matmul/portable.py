"""Both products in plain XLA, for any device: one loop over the tiles of rows in each group."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

_TILE = 128


def _fold(visit: Callable, out: jax.Array, bounds: jax.Array, m: int) -> jax.Array:
    tile = min(_TILE, m)
    counts = (jnp.diff(bounds) + tile - 1) // tile
    ends = jnp.cumsum(counts)

    def step(i: jax.Array, out: jax.Array) -> jax.Array:
        group = (ends <= i).sum()
        first = bounds[group] + (i - ends[group] + counts[group]) * tile
        start = jnp.minimum(first, m - tile)
        rows = start + jnp.arange(tile)[:, None]
        return visit(out, group, start, (first <= rows) & (rows < bounds[group + 1]))

    return lax.fori_loop(0, ends[-1], step, out)


@partial(jax.jit, static_argnames="transposed")
def matmul(x: jax.Array, w: jax.Array, bounds: jax.Array, transposed: bool) -> jax.Array:
    def visit(out: jax.Array, group: jax.Array, start: jax.Array, own: jax.Array) -> jax.Array:
        rows, old = (lax.dynamic_slice_in_dim(a, start, len(own)) for a in (x, out))
        spec = "mk,nk->mn" if transposed else "mk,kn->mn"
        new = jnp.einsum(spec, rows, w[group].astype(x.dtype), preferred_element_type=jnp.float32)
        return lax.dynamic_update_slice_in_dim(
            out, jnp.where(own, new.astype(x.dtype), old), start, 0
        )

    return _fold(visit, jnp.zeros((len(x), w.shape[2 - transposed]), x.dtype), bounds, len(x))


@jax.jit
def outer(x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
    def visit(out: jax.Array, group: jax.Array, start: jax.Array, own: jax.Array) -> jax.Array:
        a, b = (jnp.where(own, lax.dynamic_slice_in_dim(a, start, len(own)), 0) for a in (x, y))
        new = jnp.einsum("mk,mn->kn", a, b, preferred_element_type=jnp.float32)
        return lax.dynamic_update_index_in_dim(out, out[group] + new, group, 0)

    out = jnp.zeros((len(bounds) - 1, x.shape[1], y.shape[1]), jnp.float32)
    return _fold(visit, out, bounds, len(x))
