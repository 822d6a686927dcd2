"""The layout of the KV cache's pools, and where a sequence's tokens lie in them."""

from typing import NamedTuple

import jax

POOL_AXES = (("pages", "heads", "dim", "tokens"), ("pages", "heads", "tokens", "dim"))
"""The axes of the pool of keys, and those of the pool of values. Each is the right operand of
its matmul as it lies: on a CPU, transposing the keys takes as long as multiplying by them."""


def pool_shapes(
    pages: int, page_size: int, kv_heads: int, head_dim: int, value_dim: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the pool of keys and of the pool of values, on one device."""
    return (pages, kv_heads, head_dim, page_size), (pages, kv_heads, page_size, value_dim)


class Sequences(NamedTuple):
    """Each row's page table and queries, as `paged_attention` describes them.

    A span is the run of positions under one entry of the table. This device's page holds the
    span's positions from `offset` on.
    """

    table: jax.Array
    firsts: jax.Array
    counts: jax.Array
    offset: jax.Array
    horizons: jax.Array | None = None
