"""A mask seen one block at a time, so that a kernel can skip what it hides."""

import dataclasses

import jax
import jax.numpy as jnp

from kernels_pallas.attention.mask import PADDING, Mask

EMPTY, PARTIAL, FULL = 0, 1, 2
"""No query of the block sees any of its keys; some may; every query sees every key."""


def pad(x: jax.Array, axis: int, block: int, value: int = 0) -> jax.Array:
    """Extends one axis with `value` to a whole number of blocks."""
    return jnp.pad(x, _widths(x, axis, block), constant_values=value)


def pad_mask(mask: Mask, batch: int, q_len: int, kv_len: int, q_block: int, kv_block: int) -> Mask:
    """Extends a mask to whole blocks. The added tokens neither see nor are seen."""
    if q_len % q_block == 0 and kv_len % kv_block == 0:
        return mask

    def segments(ids: jax.Array | None, length: int, block: int) -> jax.Array:
        return pad(jnp.zeros((batch, length), jnp.int32) if ids is None else ids, 1, block, PADDING)

    def positions(x: jax.Array | None, block: int) -> jax.Array | None:
        # Repeating the last position leaves the last block's range as narrow as it was.
        return None if x is None else jnp.pad(x, _widths(x, 1, block), mode="edge")

    return dataclasses.replace(
        mask,
        q_segments=segments(mask.q_segments, q_len, q_block),
        kv_segments=segments(mask.kv_segments, kv_len, kv_block),
        q_positions=positions(mask.q_positions, q_block),
        kv_positions=positions(mask.kv_positions, kv_block),
        q_ahead=None if mask.q_ahead is None else pad(mask.q_ahead, 1, q_block),
    )


def classify(
    mask: Mask, batch: int, q_len: int, kv_len: int, q_block: int, kv_block: int
) -> jax.Array:
    """int32 `[batch, q_len / q_block, kv_len / kv_block]`: `EMPTY`, `PARTIAL` or `FULL`.

    Only each block's least and greatest position and id are compared. `EMPTY` and `FULL` are
    always true, but a `PARTIAL` block may turn out to hide everything.
    """
    if q_len % q_block or kv_len % kv_block:
        raise ValueError(
            f"blocks of {q_block} and {kv_block} do not divide lengths {q_len} and {kv_len}; "
            "call pad_mask first"
        )
    mask = mask.with_positions(batch, q_len, kv_len)
    assert mask.q_positions is not None
    assert mask.kv_positions is not None

    def by_q(x: jax.Array) -> jax.Array:
        return x.reshape(batch, -1, 1, q_block)

    def by_kv(x: jax.Array) -> jax.Array:
        return x.reshape(batch, 1, -1, kv_block)

    q, kv = by_q(mask.q_positions), by_kv(mask.kv_positions)
    least_behind, most_behind = q.min(-1) - kv.max(-1), q.max(-1) - kv.min(-1)
    some = every = jnp.ones(least_behind.shape, bool)
    if mask.causal:
        last = by_q(mask.q_last)
        some &= last.max(-1) >= kv.min(-1)
        every &= last.min(-1) >= kv.max(-1)
    if mask.window is not None:
        some &= least_behind < mask.window
        every &= most_behind < mask.window
    if mask.window is not None and not mask.causal:
        some &= most_behind > -mask.window
        every &= least_behind > -mask.window
    if mask.q_segments is not None and mask.kv_segments is not None:
        q, kv = by_q(mask.q_segments), by_kv(mask.kv_segments)
        some &= jnp.maximum(_least_id(q), _least_id(kv)) <= jnp.minimum(q.max(-1), kv.max(-1))
        least, most = jnp.minimum(q.min(-1), kv.min(-1)), jnp.maximum(q.max(-1), kv.max(-1))
        every &= (least == most) & (least >= 0)
    return jnp.where(every, FULL, jnp.where(some, PARTIAL, EMPTY)).astype(jnp.int32)


def _least_id(segments: jax.Array) -> jax.Array:
    """Ignores padding, so a block of nothing else has a range that meets no other."""
    return jnp.where(segments < 0, jnp.iinfo(jnp.int32).max, segments).min(-1)


def _widths(x: jax.Array, axis: int, block: int) -> list[tuple[int, int]]:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % block)
    return widths
