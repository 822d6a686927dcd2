"""One layer's part of the paged KV cache, as a forward pass of generation sees it.

A row of the batch is a run of one sequence's tokens, padded on the right. In a prefill, consecutive
rows may be consecutive runs of the same sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxtrain.parallel.rules import Names

ALL_TOKENS, STATE = 2**31 - 1, 0
"""The reach of full attention, and of a recurrent layer, whose state is a sequence's one page."""


class CacheSpec(NamedTuple):
    """The shape, dtype and logical axes of one pool of pages. "rows" names the pages' axis."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    names: Names


class Rows(NamedTuple):
    """Where each row's tokens lie in its sequence, and that sequence in the pool. All are int32."""

    table: jax.Array
    """`[rows, width]`: the sequence's pages on its own replica, as a ring."""
    first: jax.Array
    """`[rows]`: the position of the row's first token."""
    counts: jax.Array
    """`[rows]`: how many of its tokens are real. An idle row has none."""

    def states(self, pool: jax.Array) -> jax.Array:
        """The state that each row's sequence has stored, or 0 at the sequence's start."""
        stored = pool.at[self.table[:, 0]].get(mode="clip")
        return jnp.where(self.first.reshape(-1, *[1] * (pool.ndim - 1)) > 0, stored, 0)

    def chained(
        self, stored: jax.Array, advance: Callable[..., jax.Array], *by_row: jax.Array
    ) -> jax.Array:
        """The state before each row, given `advance(state, *row)`, which takes one across a row."""

        def step(carried: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            continues, own, *inputs = row
            before = jnp.where(continues, carried, own)
            return advance(before, *inputs), before

        return jax.lax.scan(step, stored[0], (self._continues(), stored, *by_row))[1]

    def store(self, pool: jax.Array, after: jax.Array) -> jax.Array:
        """The pool with the state after each sequence's last row."""
        is_last = (self.counts > 0) & ~jnp.roll(self._continues(), -1)
        return pool.at[jnp.where(is_last, self.table[:, 0], len(pool))].set(after, mode="drop")

    def _continues(self) -> jax.Array:
        """Whether each row goes on from the one before."""
        pages = jnp.where(self.counts > 0, self.table[:, 0], -1)
        return jnp.append(False, (pages[1:] == pages[:-1]) & (pages[1:] >= 0))


@jax.tree_util.register_dataclass
@dataclass
class KVCache:
    """A layer's pools, which it replaces within a trace, and the rows that use them."""

    pools: list[jax.Array]
    rows: Rows
    horizons: jax.Array | None = None
    """`[rows]`: the end of the two-way picture that a row begins in. Its tokens see that far."""
