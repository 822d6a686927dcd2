"""Paged attention in plain XLA, at a cost that follows the visible tokens.

The work is a list of every row's visible pages, end to end. A loop takes it a block at a time, for
as many blocks as there are, and merges each page into its row's online softmax.
"""

import jax
import jax.numpy as jnp
from jax import lax

from kernels_pallas.paged_attention.call import Call, extent
from kernels_pallas.paged_attention.pool import Sequences
from kernels_pallas.target import Target

_LOWEST = float(jnp.finfo(jnp.float32).min)
_ACCELERATOR_BLOCK = 2**24
"""The elements that a block gathers and makes, where each turn of a loop waits for the host."""

_State = tuple[jax.Array, jax.Array, jax.Array]
"""For each query: its greatest score, the sum of `exp(score - peak)`, and the values so weighed."""


def attend(
    call: Call, q: jax.Array, keys: jax.Array, values: jax.Array, sequences: Sequences
) -> tuple[jax.Array, jax.Array]:
    """This device's keys as one part: see `api.Backend`."""
    table, first, count, offset, horizons = sequences
    count = extent(first, count, horizons)
    block = _block(call, len(q), q.shape[2] // call.group, table.shape[1])
    begin, spans = call.visible_spans(first, count)
    ends = jnp.cumsum(spans)
    by_row = jnp.stack([begin + spans - ends, first, count], axis=1)

    def step(index: jax.Array, state: _State) -> _State:
        peak, total, out = state
        item = index * block + jnp.arange(block)
        row = (ends <= item[:, None]).sum(1)  # Past the list's end it is out of range, and dropped.
        shift, first, count = jnp.split(_take(by_row, row), 3, axis=1)
        span = item[:, None] + shift
        page = _take(table, (row, lax.rem(span[:, 0], table.shape[1])))
        positions = span * call.span + offset + jnp.arange(call.page_size)
        queries = first + jnp.arange(q.shape[2]) // call.group
        horizon = None if horizons is None else _take(horizons, row)[:, None, None, None]
        visible = call.sees(queries[:, None, :, None], positions[:, None, None], horizon)

        scores = _matmul(_take(q, row), _take(keys, page))
        scores = jnp.where(visible, call.scores(scores), -jnp.inf)
        new_peak = peak.at[row].max(scores.max(-1), mode="drop")
        weights = jnp.exp(scores - _take(new_peak, row)[..., None])
        # A weight of 0 would not stop a NaN.
        is_used = call.any_sees(first, count, positions)[:, None, :, None]
        mixed = _matmul(weights.astype(q.dtype), jnp.where(is_used, _take(values, page), 0))
        shrink = jnp.exp(peak - new_peak)
        total = (total * shrink).at[row].add(weights.sum(-1), mode="drop")
        return new_peak, total, (out * shrink[..., None]).at[row].add(mixed, mode="drop")

    zeros = jnp.zeros(q.shape[:-1], jnp.float32)
    state = (zeros + _LOWEST, zeros, jnp.zeros((*zeros.shape, call.value_dim), jnp.float32))
    peak, total, out = lax.fori_loop(0, lax.div(ends[-1] + block - 1, block), step, state)
    out, lse = out / jnp.where(total == 0, 1, total)[..., None], peak + jnp.log(total)
    return out[None], lse[None]


def _block(call: Call, rows: int, q_len: int, width: int) -> int:
    """Pages in a block: at least one for each row, since every block rescales every row."""
    if Target.current().platform == "cpu":
        return max(rows, 8 // q_len)
    dims, queries = call.head_dim + call.value_dim, q_len * call.heads
    each = call.page_size * (call.kv_heads * dims + queries) + queries * dims
    return max(rows, min(_ACCELERATOR_BLOCK // each, rows * width))


def _take(x: jax.Array, index: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)
