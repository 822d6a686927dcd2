"""What XLA works out from the mask before a kernel starts: which tiles to visit, in what order."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kernels_pallas.attention import blocks
from kernels_pallas.attention.mask import Mask
from kernels_pallas.attention.mosaic.tiles import Tiles


class Visits(NamedTuple):
    """The tiles that each row of tiles visits. All are int32.

    Attributes:
      order: `[batch, row tiles, column tiles]`: partial tiles, then full ones, then empty ones.
      masked: `[batch, row tiles]`: how many of those, from the start, to mask element by element.
      total: `[batch, row tiles]`: how many to visit.

    Both counts are at least 1, so that a kernel's first step needs no branch. Masking changes
    nothing in a full tile, and makes an empty one add nothing.
    """

    order: jax.Array
    masked: jax.Array
    total: jax.Array

    @classmethod
    def of(cls, kinds: jax.Array) -> "Visits":
        """From the `[batch, row tiles, column tiles]` of `blocks.classify`."""
        column = jnp.broadcast_to(jnp.arange(kinds.shape[-1], dtype=jnp.int32), kinds.shape)
        order = jnp.put_along_axis(column, cls.turns(kinds), column, axis=-1, inplace=False)
        masked, total = (
            jnp.maximum(x.sum(-1, dtype=jnp.int32), 1)
            for x in (kinds == blocks.PARTIAL, kinds != blocks.EMPTY)
        )
        return cls(order, masked, total)

    @staticmethod
    def turns(kinds: jax.Array) -> jax.Array:
        """Each tile's place in its row's `order`."""
        is_partial, is_full = kinds == blocks.PARTIAL, kinds == blocks.FULL
        partial, full = (jnp.cumsum(x, -1, dtype=jnp.int32) for x in (is_partial, is_full))
        masked, total = partial[..., -1:], partial[..., -1:] + full[..., -1:]
        if_empty = total + jnp.arange(kinds.shape[-1], dtype=jnp.int32) - partial - full
        return jnp.where(is_partial, partial - 1, jnp.where(is_full, masked + full - 1, if_empty))


@dataclass(frozen=True)
class Schedule:
    """A mask, padded to whole tiles and turned to face one kernel.

    Attributes:
      row_ids, column_ids: int32 `[batch, length]` under "segments" and "positions", where the
        mask uses them. Padding is -1 in rows and -2 in columns, so that equal ids are enough.
        Queries that see ahead have their last key's position under "last" or, with no window to
        measure from their own, in place of those.
    """

    tiles: Tiles
    rows_are_queries: bool
    causal: bool
    window: int | None
    visits: Visits
    row_ids: dict[str, jax.Array]
    column_ids: dict[str, jax.Array]

    @classmethod
    def of(
        cls, q: jax.Array, k: jax.Array, mask: Mask, tiles: Tiles, *, rows_are_queries: bool
    ) -> "Schedule":
        batch, q_len, kv_len = q.shape[0], q.shape[1], k.shape[1]
        turn = 1 if rows_are_queries else -1
        q_block, kv_block = (tiles.rows, tiles.columns)[::turn]
        mask = blocks.pad_mask(mask, batch, q_len, kv_len, q_block, kv_block)
        q_len, kv_len = q_len + -q_len % q_block, kv_len + -kv_len % kv_block
        kinds = blocks.classify(mask, batch, q_len, kv_len, q_block, kv_block)

        row_ids, column_ids = {}, {}
        if mask.q_segments is not None and mask.kv_segments is not None:
            rows, columns = (mask.q_segments, mask.kv_segments)[::turn]
            row_ids["segments"] = jnp.where(rows < 0, -1, rows)
            column_ids["segments"] = jnp.where(columns < 0, -2, columns)
        if mask.causal or mask.window is not None:
            # Even default positions are loaded: counted in the kernel, they become dozens of loop
            # invariants, which spill.
            mask = mask.with_positions(batch, q_len, kv_len)
            assert mask.q_positions is not None
            assert mask.kv_positions is not None
            by_query, by_key = (row_ids, column_ids)[::turn]
            by_query["positions"], by_key["positions"] = mask.q_positions, mask.kv_positions
            if mask.q_ahead is not None:
                by_query["positions" if mask.window is None else "last"] = mask.q_last

        visits = Visits.of(kinds if rows_are_queries else kinds.swapaxes(1, 2))
        return cls(tiles, rows_are_queries, mask.causal, mask.window, visits, row_ids, column_ids)

    @property
    def hides_anything(self) -> bool:
        return bool(self.row_ids)
