"""Everything static about one call: its shapes, and which keys a query sees."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.softmax import capped


def extent(first: jax.Array, count: jax.Array, horizon: jax.Array | None) -> jax.Array:
    """How many causal queries from `first` on would see what these `count` do, with a horizon."""
    if horizon is None:
        return count
    return jnp.where(count > 0, jnp.maximum(count, horizon - first), count)


@dataclass(frozen=True)
class Call:
    """The shapes on one device, and how scores are made. `devices` share the context."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int
    dtype: str
    window: int | None = None
    scale: float | None = None
    devices: int = 1
    is_chunked: bool = False
    soft_cap: float | None = None
    has_sinks: bool = False
    has_horizons: bool = False

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def span(self) -> int:
        """The positions under one entry of a page table."""
        return self.page_size * self.devices

    def scores(self, products: jax.Array) -> jax.Array:
        """The softmax's inputs, from the products of queries and keys, in every back end."""
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        return capped(products * scale, self.soft_cap)

    def sees(self, query: jax.Array, key: jax.Array, horizon: jax.Array | None = None) -> jax.Array:
        """Whether a query sees a key, by their positions and the horizon of the query's row."""
        if horizon is not None and self.window and self.is_chunked:
            horizon = jnp.minimum(horizon, self._oldest(query, self.window) + self.window)
        return self.any_sees(query, 1 if horizon is None else jnp.maximum(horizon - query, 1), key)

    def any_sees(self, first: jax.Array, count: jax.Array | int, key: jax.Array) -> jax.Array:
        """Whether any of `count` queries, from position `first` on, sees a key."""
        is_past = key < first + count
        return is_past & (key >= self._oldest(first, self.window)) if self.window else is_past

    def visible_spans(self, first: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first span that one of those queries sees, and how many spans they see."""
        oldest = jnp.maximum(self._oldest(first, self.window), 0) if self.window else 0 * first
        begin, last = lax.div(oldest, self.span), lax.div(first + count - 1, self.span)
        return begin, jnp.where(count > 0, last + 1 - begin, 0)

    def _oldest(self, query: jax.Array, window: int) -> jax.Array:
        """Where a query's window starts, which may be before position 0."""
        return query - (lax.rem(query, window) if self.is_chunked else window - 1)
