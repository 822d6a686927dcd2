"""Flash attention in plain XLA, for any device: one loop over the blocks that are not empty.

Arrays are laid out `[blocks, batch, kv_heads, rows, dim]`. The query heads of a group are
stacked along `rows`, so each block is one batched matmul and the group's key gradients sum in it.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from kernels_pallas.attention import blocks, flash
from kernels_pallas.attention.mask import Mask
from kernels_pallas.outer import summed_outer
from kernels_pallas.softmax import capped
from kernels_pallas.target import Target

_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024

_Index = jax.Array | int


class _Grid:
    """How one call is cut into blocks."""

    def __init__(self, q: jax.Array, k: jax.Array, mask: Mask, block: int | None) -> None:
        block = block or (_CPU_BLOCK if Target.current().platform == "cpu" else _ACCELERATOR_BLOCK)
        self.batch, q_len, heads, _ = q.shape
        _, kv_len, self.kv_heads, _ = k.shape
        self.group = heads // self.kv_heads
        self.q_block, self.kv_block = (-(-n // -(-n // block)) for n in (q_len, kv_len))
        self.lengths = (q_len + -q_len % self.q_block, kv_len + -kv_len % self.kv_block)
        mask = blocks.pad_mask(mask, self.batch, q_len, kv_len, self.q_block, self.kv_block)
        self.mask = mask.with_positions(self.batch, *self.lengths)

    def split(self, x: jax.Array, block: int) -> jax.Array:
        """`[batch, length, heads, dim]` to blocks."""
        group, dim = x.shape[2] // self.kv_heads, x.shape[3]
        x = blocks.pad(x, 1, block).reshape(self.batch, -1, block, self.kv_heads, group, dim)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(len(x[0]), self.batch, self.kv_heads, -1, dim)

    def join(self, x: jax.Array, block: int, length: int) -> jax.Array:
        """The inverse of `split`."""
        count, dim = len(x), x.shape[-1]
        x = x.reshape(count, self.batch, -1, block, dim).transpose(1, 0, 3, 2, 4)
        return x.reshape(self.batch, count * block, -1, dim)[:, :length]

    def hide(self, scores: jax.Array, i: _Index, j: _Index) -> jax.Array:
        """Masks the scores `[batch, kv_heads, rows, kv_block]` of blocks `i` and `j` with -inf."""

        def cut(x: jax.Array | None, index: _Index, size: int) -> jax.Array | None:
            return None if x is None else jax.lax.dynamic_slice_in_dim(x, index * size, size, 1)

        visible = dataclasses.replace(
            self.mask,
            q_segments=cut(self.mask.q_segments, i, self.q_block),
            q_positions=cut(self.mask.q_positions, i, self.q_block),
            q_ahead=cut(self.mask.q_ahead, i, self.q_block),
            kv_segments=cut(self.mask.kv_segments, j, self.kv_block),
            kv_positions=cut(self.mask.kv_positions, j, self.kv_block),
        ).dense(self.batch, self.q_block, self.kv_block)
        visible = jnp.tile(visible, (1, self.group, 1))[:, None]
        return jnp.where(visible, scores, -jnp.inf)

    def fold(self, visit: Callable[[_Index, _Index, tuple], tuple], carry: tuple) -> tuple:
        """Applies `visit(i, j, carry)` to each pair of blocks that some sequence needs."""
        if self.lengths == (self.q_block, self.kv_block):
            return visit(0, 0, carry)
        kinds = blocks.classify(self.mask, self.batch, *self.lengths, self.q_block, self.kv_block)
        is_needed = (kinds != blocks.EMPTY).any(0)
        i, j = jnp.nonzero(is_needed, size=is_needed.size)
        return jax.lax.fori_loop(0, is_needed.sum(), lambda n, c: visit(i[n], j[n], c), carry)


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    spec = "bh" + spec.replace(",", ",bh").replace("->", "->bh")
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _update(x: jax.Array, index: _Index, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(x, block, index, 0)


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    soft_cap: float | None = None,
    *,
    block: int | None = None,
) -> flash.Outputs:
    grid, q_len = _Grid(q, k, mask, block), q.shape[1]
    q, k, v = grid.split(q, grid.q_block), *(grid.split(x, grid.kv_block) for x in (k, v))

    def visit(i: _Index, j: _Index, carry: tuple) -> tuple:
        peaks, totals, outs = carry
        scores = grid.hide(capped(scale * _dot("qd,kd->qk", q[i], k[j]), soft_cap), i, j)
        peak = jnp.maximum(peaks[i], scores.max(-1, keepdims=True))
        p, decay = jnp.exp(scores - peak), jnp.exp(peaks[i] - peak)
        total = decay * totals[i] + p.sum(-1, keepdims=True)
        out = decay * outs[i] + _dot("qk,kd->qd", p, v[j])
        return _update(peaks, i, peak), _update(totals, i, total), _update(outs, i, out)

    # Peaks start finite, so that a row of -inf gives weights of 0 and not NaN.
    rows = q.shape[:-1]
    peaks = jnp.full((*rows, 1), jnp.finfo(jnp.float32).min, jnp.float32)
    outs = jnp.zeros((*rows, v.shape[-1]), jnp.float32)
    peaks, totals, outs = grid.fold(visit, (peaks, jnp.zeros_like(peaks), outs))
    out = (outs / jnp.where(totals == 0, 1.0, totals)).astype(q.dtype)
    lse = grid.join(peaks + jnp.log(totals), grid.q_block, q_len)
    return grid.join(out, grid.q_block, q_len), lse[..., 0].swapaxes(1, 2)


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    dout: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    soft_cap: float | None = None,
    *,
    block: int | None = None,
) -> flash.Gradients:
    grid, q_len, kv_len = _Grid(q, k, mask, block), q.shape[1], k.shape[1]
    lse, delta = (x.swapaxes(1, 2)[..., None] for x in (jnp.nan_to_num(lse, neginf=0.0), delta))
    q, dout, lse, delta = (grid.split(x, grid.q_block) for x in (q, dout, lse, delta))
    k, v = (grid.split(x, grid.kv_block) for x in (k, v))

    def visit(i: _Index, j: _Index, carry: tuple) -> tuple:
        dq, dk, dv = carry
        scores = capped(scale * _dot("qd,kd->qk", q[i], k[j]), soft_cap)
        p = jnp.exp(grid.hide(scores, i, j) - lse[i])
        dscores = scale * p * (_dot("qd,kd->qk", dout[i], v[j]) - delta[i])
        if soft_cap is not None:
            dscores *= 1 - jnp.square(scores / soft_cap)
        return (
            _update(dq, i, dq[i] + _dot("qk,kd->qd", dscores, k[j])),
            _update(dk, j, dk[j] + summed_outer(dscores.astype(q.dtype), q[i])),
            _update(dv, j, dv[j] + summed_outer(p.astype(dout.dtype), dout[i])),
        )

    dq, dk, dv = grid.fold(visit, tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v)))
    return (
        grid.join(dq.astype(q.dtype), grid.q_block, q_len),
        grid.join(dk.astype(k.dtype), grid.kv_block, kv_len),
        grid.join(dv.astype(v.dtype), grid.kv_block, kv_len),
    )


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    *,
    block: int | None = None,
) -> flash.Outputs:
    """As `reference.attend`. No block has more than `block` queries or keys."""
    ahead, back = (partial(each, soft_cap=soft_cap, block=block) for each in (forward, backward))
    return flash.attend(ahead, back, q, k, v, mask, scale, sinks)
