"""CLIP's loss in tiles that go round a ring of devices (Inf-CL, Cheng et al., 2024).

It needs of the similarities only each row's and each column's log-sum-exp. A device keeps its rows,
and the columns visit it with their sums so far. The backward pass makes each tile again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxtrain.parallel.rules import mesh_axes, per_device, shards, spec

_NEVER = -1e30
"""The similarity with padding. Infinity would make its gradient NaN."""


def contrastive_losses(
    a: jax.Array, b: jax.Array, is_real: jax.Array | None = None, *, tile: int = 1024
) -> jax.Array:
    """For each pair, the mean of the cross-entropies of picking its `b` by its `a`, and back.

    The logits are `a @ b.T`, so scale `a` by any temperature. No more than `tile × tile` are held.

    Args:
      a, b: `[rows, dim]`.
      is_real: `[rows]`. The other rows are no one's negatives, and have a loss of 0.
    """
    chex.assert_rank(a, 2)
    chex.assert_equal_shape([a, b])
    a, b, rows = a.astype(jnp.float32), b.astype(jnp.float32), len(a)
    is_real = jnp.ones(rows, bool) if is_real is None else is_real
    own = -(-rows // shards("rows"))
    tiles = -(-own // tile)
    size = -(-own // tiles)

    def on_device(*parts: jax.Array) -> jax.Array:
        cut = (_padded(x, tiles * size).reshape(tiles, size, *x.shape[1:]) for x in parts)
        by_row, by_column = _log_sums(mesh_axes("rows"), *cut)
        return ((by_row + by_column) / 2).ravel()[:own]

    parts = (_padded(x, own * shards("rows")) for x in (a, b, is_real))
    sums = per_device(on_device, [spec("rows")] * 3, spec("rows"))(*parts)[:rows]
    return jnp.where(is_real, sums - jnp.sum(a * b, axis=1), 0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_sums(axes: tuple[str, ...], a: jax.Array, b: jax.Array, is_real: jax.Array) -> Any:
    """All have a device's rows as `[tiles, tile, ...]`."""

    def meet(logits: jax.Array, row: tuple, column: tuple) -> tuple[jax.Array, jax.Array]:
        sums = (jax.nn.logsumexp(logits, axis) for axis in (1, 0))
        return tuple(map(jnp.logaddexp, (row[-1], column[-1]), sums))  # type: ignore[return-value]

    start = jnp.full(is_real.shape, _NEVER)
    return _all_tiles(axes, meet, (a, is_real, start), (b, is_real, start))


def _forward(axes: tuple[str, ...], *inputs: jax.Array) -> tuple:
    sums = _log_sums(axes, *inputs)
    return sums, (*inputs, sums)


def _backward(axes: tuple[str, ...], saved: tuple, pulls: tuple) -> tuple:
    a, b, is_real, sums = saved

    def meet(logits: jax.Array, row: tuple, column: tuple) -> tuple[jax.Array, jax.Array]:
        (a, _, row_sum, row_pull, da), (b, _, column_sum, column_pull, db) = row, column
        dlogits = row_pull[:, None] * jnp.exp(logits - row_sum[:, None])
        dlogits += column_pull * jnp.exp(logits - column_sum)
        return da + dlogits @ b, db + dlogits.T @ a

    sides = (
        (x, is_real, *rest, jnp.zeros_like(x)) for x, *rest in zip((a, b), sums, pulls, strict=True)
    )
    return *_all_tiles(axes, meet, *sides), None


_log_sums.defvjp(_forward, _backward)


def _all_tiles(axes: tuple[str, ...], meet: Callable, rows: tuple, columns: tuple) -> tuple:
    """Each side has its vectors and `is_real` first, and last what `meet` gives anew for it."""

    def one(row: tuple, column: tuple) -> tuple[tuple, jax.Array]:
        logits = jnp.where(row[1][:, None] & column[1], row[0] @ column[0].T, _NEVER)
        of_row, of_column = meet(logits, row, column)
        return (*row[:-1], of_row), of_column

    def across(columns: tuple, row: tuple) -> tuple[tuple, jax.Array]:
        row, of_columns = jax.lax.scan(one, row, columns)
        return (*columns[:-1], of_columns), row[-1]

    def visit(_: Any, sides: tuple[tuple, tuple]) -> tuple[tuple, tuple]:
        columns, of_rows = jax.lax.scan(across, sides[1], sides[0])
        return (*sides[0][:-1], of_rows), jax.lax.ppermute(columns, axes, ring) if axes else columns

    devices = jax.lax.axis_size(axes) if axes else 1
    ring = [(at, (at + 1) % devices) for at in range(devices)]
    rows, columns = jax.lax.fori_loop(0, devices, visit, (rows, columns))
    return rows[-1], columns[-1]


def _padded(x: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))
