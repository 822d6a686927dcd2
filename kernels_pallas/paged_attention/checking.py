"""Holds a back end to the reference, on the device that will run it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.choice import checked
from kernels_pallas.paged_attention import mosaic
from kernels_pallas.paged_attention.api import paged_attention, resolve_backend
from kernels_pallas.paged_attention.call import Call
from kernels_pallas.paged_attention.pool import pool_shapes

# Relative norm of one head's error. float32 leaves room for TF32, a GPU's default for its matmuls.
TOLERANCE = {"bfloat16": 1.2e-2, "float16": 1.5e-3, "float32": 5e-3}
_KV_HEADS, _WINDOW, _SOFT_CAP = 8, 700, 2.0
"""The most that are tried: to take little memory, to hide some keys, and to bend some scores."""
_ROWS = {
    1: [(0, 1), (63, 1), (64, 1), (500, 0), (2900, 1)],
    70: [(0, 70), (500, 0), (61, 5), (2780, 69)],
}
"""For decoding and for prefill, by `q_len`: each row's `first` and `count`. The last crosses from
one chunk of `_WINDOW` into the next."""


class Inputs(NamedTuple):
    """The arguments of `paged_attention`."""

    q: jax.Array
    keys: jax.Array
    values: jax.Array
    table: jax.Array
    firsts: jax.Array
    counts: jax.Array

    @classmethod
    def of(cls, call: Call, q_len: int, rows: Sequence[tuple[int, int]]) -> "Inputs":
        """Rows of `(first, count)`, in shuffled pages. All that no query sees is NaN."""
        first, count = np.array(rows, np.int32).T
        width = -(-max(first + count) // call.page_size)
        table = np.random.default_rng(0).permutation(len(rows) * width).astype(np.int32)
        positions = jnp.arange(width * call.page_size)
        is_seen = call.any_sees(first[:, None], count[:, None], positions) & (count[:, None] > 0)
        is_seen = is_seen.reshape(len(table), 1, -1)[np.argsort(table)]
        q, keys, values = _draw(call, (len(rows), q_len), is_seen)
        return cls(q, keys, values, *map(jnp.array, (table.reshape(-1, width), first, count)))


@partial(jax.jit, static_argnums=(0, 1))
def _draw(call: Call, queries: tuple[int, int], is_seen: jax.Array) -> tuple[jax.Array, ...]:
    pools = pool_shapes(len(is_seen), call.page_size, call.kv_heads, call.head_dim, call.value_dim)
    shapes = [(*queries, call.heads, call.head_dim), *pools]
    q, k, v = (jax.random.normal(jax.random.key(i), s, call.dtype) for i, s in enumerate(shapes))
    return q, jnp.where(is_seen[:, :, None], k, jnp.nan), jnp.where(is_seen[..., None], v, jnp.nan)


def check_backend(calls: Iterable[Call], cache_dir: Path | None = None) -> str:
    """The back end to name for these calls: "auto", or "portable" if that one is wrong.

    Call it outside `jax.jit` and outside any mesh. It tries this process's first device.
    `cache_dir` keeps the verdict on a back end that ended the process, as `trial` describes.
    """

    def excess(call: Call, name: str) -> object:
        found = error(name, call)
        return None if found <= TOLERANCE[call.dtype] else f"{found:.3g}, for {call}"

    for call in dict.fromkeys(calls):
        first, why_not = resolve_backend("auto", call), partial(mosaic.why_not, call)
        if checked("paged attention", first, why_not, partial(excess, call), cache_dir) != "auto":
            return "portable"
    return "auto"


def error(backend: str, call: Call) -> float:
    """The worst error of any query's head, in decoding and in prefill. NaN is infinite."""
    kv_heads, window = min(call.kv_heads, _KV_HEADS), call.window and min(call.window, _WINDOW)
    call = replace(call, heads=kv_heads * call.group, kv_heads=kv_heads, window=window)
    attend = partial(
        paged_attention,
        window=call.window,
        is_chunked=call.is_chunked,
        scale=call.scale,
        soft_cap=call.soft_cap and min(call.soft_cap, _SOFT_CAP),
        sinks=jnp.linspace(0, 6, call.heads, dtype=jnp.float32) if call.has_sinks else None,
    )
    samples = (Inputs.of(call, q_len, rows) for q_len, rows in _ROWS.items())
    pairs = ([attend(*each, backend=name) for name in (backend, "reference")] for each in samples)
    errors = [_error(*pair) for pair in pairs]
    if call.has_horizons:  # The first half of each row's queries sees the keys of all of them.
        whole = Inputs.of(call, max(_ROWS), _ROWS[max(_ROWS)])
        half, ends = whole._replace(counts=(whole.counts + 1) // 2), whole.firsts + whole.counts
        pair = (attend(*half, horizons=ends, backend=name) for name in (backend, "reference"))
        errors.append(_error(*pair))
    return max(map(float, errors))


@jax.jit
def _error(found: jax.Array, expected: jax.Array) -> jax.Array:
    found, expected = found.astype(jnp.float32), expected.astype(jnp.float32)
    distance, length = (jnp.linalg.norm(x, axis=-1) for x in (found - expected, expected))
    return jnp.nan_to_num(distance / jnp.maximum(length, 1e-3), nan=jnp.inf, posinf=jnp.inf).max()
