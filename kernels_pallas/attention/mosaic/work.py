"""One thread block's share of a `Schedule`: its row of tiles, its steps, and each step's mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.attention.mosaic.memory import Span
from kernels_pallas.attention.mosaic.schedule import Schedule, Visits
from kernels_pallas.hopper import registers
from kernels_pallas.hopper.registers import COLUMNS, ROWS
from kernels_pallas.hopper.ring import Ref, Refs, divide

Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Work:
    """A row of tiles in one head. Each visit takes `repeats` steps, one for each column head."""

    schedule: Schedule
    visits: Visits
    batch: jax.Array
    row_tile: jax.Array
    row_head: jax.Array
    first_column_head: jax.Array
    repeats: int

    @classmethod
    def of_this_block(
        cls, schedule: Schedule, visits: Visits, row_heads: int, column_heads: int
    ) -> "Work":
        """`visits` are the kernel's references to the schedule's."""
        # Heads vary fastest, so that blocks which run together find each other's keys in L2.
        row_tiles = visits.total.shape[1]
        rest, head = divide(lax.axis_index("block"), row_heads)
        batch, tile = divide(rest, row_tiles)
        # Long rows start first, and short ones fill the gaps at the end.
        if schedule.causal and schedule.rows_are_queries:
            tile = row_tiles - 1 - tile
        repeats = max(column_heads // row_heads, 1)
        column_head, _ = divide(head * repeats, max(row_heads // column_heads, 1))
        return cls(schedule, visits, batch, tile, head, column_head, repeats)

    def steps(self) -> jax.Array:
        return self.visits.total[self.batch, self.row_tile] * self.repeats

    def column_span(self, step: jax.Array) -> Span:
        (visit, repeat), columns = divide(step, self.repeats), self.schedule.tiles.columns
        start = self.visits.order[self.batch, self.row_tile, visit] * columns
        return Span(self.batch, self.first_column_head + repeat, start, columns)

    def walk(
        self, step: Callable[[jax.Array, Carry, bool], Carry], carry: Carry, first: int = 0
    ) -> Carry:
        """Folds `step(index, carry, masked)` over the steps from `first`, which is 0 or 1.

        Masked steps have a loop of their own, so the other has no branch and no masking in it.
        """
        start, stop = jnp.int32(first), self.steps()
        if self.schedule.hides_anything:
            middle = self.visits.masked[self.batch, self.row_tile] * self.repeats
            carry = lax.fori_loop(start, middle, lambda i, c: step(i, c, True), carry)
            start = middle
        return lax.fori_loop(start, stop, lambda i, c: step(i, c, False), carry)

    def bias(self, rows: Refs, columns: Refs, load: Callable[[Ref, int], jax.Array]) -> jax.Array:
        """0 where visible and -inf elsewhere, from the ids of a tile's two sides.

        Scores accumulate on top of it. Masking them afterwards would need the registers for the
        ids and for the scores at the same time.
        """
        causal, window = self.schedule.causal, self.schedule.window
        queries, query_axis = (rows, ROWS) if self.schedule.rows_are_queries else (columns, COLUMNS)

        def ids(name: str) -> tuple[jax.Array, jax.Array]:
            shape = (*rows[name].shape, *columns[name].shape)
            down = registers.spread(load(rows[name], ROWS), ROWS, shape)
            across = registers.spread(load(columns[name], COLUMNS), COLUMNS, shape)
            return (down, across) if self.schedule.rows_are_queries else (across, down)

        conditions = []
        if "positions" in columns:
            query, key = ids("positions")
            if "last" in queries:
                last = registers.spread(load(queries["last"], query_axis), query_axis, key.shape)
                conditions.append(last >= key)
            elif causal:
                conditions.append(query >= key)
            if window is not None:
                conditions.append(query - key < window)
            if window is not None and not causal:
                conditions.append(key - query < window)
        if "segments" in columns:
            query, key = ids("segments")
            conditions.append(query == key)
        return jnp.where(reduce(jnp.logical_and, conditions), 0.0, -jnp.inf)
