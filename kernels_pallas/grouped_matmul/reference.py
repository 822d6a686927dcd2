"""The definition of both products. It holds a copy of the rows for each group, so is for checks."""

import jax
import jax.numpy as jnp


def matmul(x: jax.Array, w: jax.Array, bounds: jax.Array, transposed: bool) -> jax.Array:
    every = _einsum("mk,gnk->gmn" if transposed else "mk,gkn->gmn", x, w.astype(x.dtype))
    return _own_rows(every, bounds).sum(0).astype(x.dtype)


def outer(x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
    return _einsum("gmk,gmn->gkn", _own_rows(x, bounds), _own_rows(y, bounds))


def _own_rows(x: jax.Array, bounds: jax.Array) -> jax.Array:
    """`[groups, m, dim]`: for each group, `x` with 0 in the rows that are not the group's."""
    rows = jnp.arange(x.shape[-2])[:, None]
    return jnp.where((bounds[:-1, None, None] <= rows) & (rows < bounds[1:, None, None]), x, 0)


def _einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
