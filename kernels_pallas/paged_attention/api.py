"""Checks a call, hands it to a back end, and merges the parts that come back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kernels_pallas.choice import choose
from kernels_pallas.paged_attention import mosaic, portable, reference
from kernels_pallas.paged_attention.call import Call
from kernels_pallas.paged_attention.pool import Sequences, pool_shapes
from kernels_pallas.softmax import check_softmax
from kernels_pallas.target import Target

AxisName = str | tuple[str, ...]


class Backend(NamedTuple):
    """`attend(call, q, keys, values, sequences)` splits this device's keys into parts.

    `q` is `[rows, kv_heads, q_len * group, head_dim]`: all that meets one KV head is one matrix.
    It returns each part's output `[parts, *q.shape[:3], value_dim]` and log-sum-exp
    `[parts, *q.shape[:3]]`, in float32. A real query that sees none of a part gets 0 and -inf.
    """

    attend: Callable[..., tuple[jax.Array, jax.Array]]
    why_not: Callable[[Call, Target], str | None] = lambda call, target: None


BACKENDS = {
    "mosaic": Backend(mosaic.attend, mosaic.why_not),
    "portable": Backend(portable.attend),
    "reference": Backend(reference.attend),
}
"""In order of preference."""


def resolve_backend(name: str, call: Call) -> str:
    """`name`, or for "auto" the first back end that is eligible on the ambient mesh's devices.

    Raises if `name` cannot serve the call.
    """
    obstacles = {each: b.why_not(call, Target.current()) for each, b in BACKENDS.items()}
    return choose("paged attention", name, obstacles)


def paged_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    table: jax.Array,
    first: jax.Array,
    count: jax.Array,
    *,
    window: int | None = None,
    is_chunked: bool = False,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    horizons: jax.Array | None = None,
    axis_name: AxisName = (),
    backend: str = "auto",
) -> jax.Array:
    """Causal attention of each row's newest tokens to its KV cache. It has no gradient.

    Its cost follows the tokens that are visible. What no query of a row sees may hold anything,
    NaN too. This works on one device's arrays: on a mesh, call it inside
    `jax.shard_map(check_vma=False)`.

    Args:
      q: `[rows, q_len, heads, head_dim]`.
      keys, values: pools of `pool_shapes`, in `q`'s dtype. They hold the queries' own tokens too:
        `append` those first.
      table: int32 `[rows, width]`. Position `p` is in page `table[row, p // span % width]`, where
        `span` is the page size times the devices of `axis_name`. So with a window it is a ring,
        which must hold all that the row's queries see. Rows may share pages. An entry that no
        query sees may be out of range.
      first: int32 `[rows]`, the position of each row's first query.
      count: int32 `[rows]`, how many of its queries are real: 0 for an idle row.
      window: how many keys a query sees, with its own. With 4, position 7 sees 4 to 7.
      is_chunked: windows start at multiples of `window`, and do not slide: 6 sees 4 to 6.
      scale: multiplies the scores. The default is `head_dim ** -0.5`.
      soft_cap, sinks: as in `kernels_pallas.attention.attention`.
      horizons: int32 `[rows]`. A row's queries also see the keys ahead of them that are before this
        position, as a picture's tokens do in Gemma 3. Those must have been appended, perhaps by
        other rows. A sliding window bounds only what lies behind a query, and a chunk both sides.
      axis_name: the mesh axes that shard the context. Device `c` holds the `c`-th page of each
        span, and the other arguments are replicated. Only outputs and their log-sum-exps cross
        devices, as in Tree Attention (Shyam et al., 2024, arXiv:2408.04093).
      backend: "mosaic", "portable" or "reference". "auto" is the first that is eligible.

    Returns:
      `[rows, q_len, heads, value_dim]` in `q`'s dtype, which is 0 past each row's `count`.
    """
    kv_heads, page_size, head_dim, value_dim = _check(keys, values, table, first, count)
    if q.ndim != 4 or len(q) != len(table) or q.shape[2] % kv_heads or q.shape[3] != head_dim:
        expected = f"[{len(table)}, q_len, a multiple of {kv_heads}, {head_dim}]"
        raise ValueError(f"expected q {expected}; found {q.shape}")
    if q.dtype != keys.dtype:
        raise ValueError(f"expected q of the pools' {keys.dtype}; found {q.dtype}")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None; found {window}")
    if horizons is not None and (horizons.shape, horizons.dtype) != (first.shape, first.dtype):
        found = f"{horizons.dtype}{list(horizons.shape)}"
        raise ValueError(f"expected horizons of int32[{len(first)}]; found {found}")
    check_softmax(soft_cap, sinks, heads=q.shape[2])
    sizes = (q.shape[2], kv_heads, head_dim, value_dim, page_size)
    variant = (is_chunked, soft_cap, sinks is not None, horizons is not None)
    call = Call(*sizes, q.dtype.name, window, scale, jax.lax.axis_size(axis_name), *variant)
    attend = BACKENDS[resolve_backend(backend, call)].attend
    arrays = (q, keys, values, table, first, count)
    return attend_with(attend, call, axis_name, *arrays, sinks=sinks, horizons=horizons)


def append(
    keys: jax.Array,
    values: jax.Array,
    k: jax.Array,
    v: jax.Array,
    table: jax.Array,
    first: jax.Array,
    count: jax.Array,
    *,
    axis_name: AxisName = (),
) -> tuple[jax.Array, jax.Array]:
    """The pools with the real queries' `k` and `v`, `[rows, q_len, kv_heads, dim]`, written in.

    Donated pools are updated in place. The other arguments are those of `paged_attention`.
    """
    kv_heads, _, head_dim, value_dim = _check(keys, values, table, first, count)
    expected = [(len(table), *k.shape[1:2], kv_heads, dim) for dim in (head_dim, value_dim)]
    if [k.shape, v.shape] != expected:
        raise ValueError(f"expected k and v of {expected}; found {k.shape} and {v.shape}")
    return _append(axis_name, keys, values, k, v, table, first, count)


def _check(keys: jax.Array, values: jax.Array, *rows: jax.Array) -> tuple[int, int, int, int]:
    """The pools' KV heads, page size, head dim and value dim."""
    table, first, count = rows
    if table.ndim != 2 or not table.size or not first.shape == count.shape == table.shape[:1]:
        found = ", ".join(str(x.shape) for x in rows)
        raise ValueError(f"expected table [rows, width], first and count [rows]; found {found}")
    if any(x.dtype != jnp.int32 for x in rows):
        found = ", ".join(x.dtype.name for x in rows)
        raise ValueError(f"expected table, first and count of int32; found {found}")
    if keys.ndim == values.ndim == 4 and keys.dtype == values.dtype:
        (pages, kv_heads, page_size, value_dim), head_dim = values.shape, keys.shape[2]
        if keys.shape == pool_shapes(pages, page_size, kv_heads, head_dim, value_dim)[0]:
            return kv_heads, page_size, head_dim, value_dim
    found = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (keys, values))
    raise ValueError(f"expected keys and values of `pool_shapes` and one dtype; found {found}")


def _sequences(axis_name: AxisName, page_size: int, q_len: int, *rows: jax.Array) -> Sequences:
    table, first, count = rows
    device = jax.lax.axis_index(axis_name) if axis_name else jnp.int32(0)
    return Sequences(table, first, jnp.clip(count, 0, q_len), device * page_size)


@partial(jax.jit, static_argnums=(0, 1, 2))  # So that a model's layers are traced once.
def attend_with(
    attend: Callable[..., tuple[jax.Array, jax.Array]],
    call: Call,
    axis_name: AxisName,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *rows: jax.Array,
    sinks: jax.Array | None = None,
    horizons: jax.Array | None = None,
) -> jax.Array:
    """`paged_attention`, unchecked, through a back end's `attend`."""
    sequences = _sequences(axis_name, call.page_size, q.shape[1], *rows)._replace(horizons=horizons)
    by_head = q.reshape(*q.shape[:2], call.kv_heads, call.group, -1).swapaxes(1, 2)
    matrices = by_head.reshape(len(q), call.kv_heads, -1, call.head_dim)
    out, lse = attend(call, matrices, keys, values, sequences)
    if sinks is not None:
        sinks = jnp.tile(sinks.reshape(call.kv_heads, call.group), (1, q.shape[1]))
    if len(out) * call.devices > 1 or sinks is not None:
        out = _merge(out, lse, sinks, axis_name)
    out = out.reshape(*by_head.shape[:4], -1).swapaxes(1, 2).reshape(*q.shape[:3], -1)
    is_real = jnp.arange(q.shape[1]) < sequences.counts[:, None]
    return jnp.where(is_real[..., None, None], out, 0).astype(q.dtype)


def _merge(
    out: jax.Array, lse: jax.Array, sinks: jax.Array | None, axis_name: AxisName
) -> jax.Array:
    """All devices' parts as one: each counts by its share of the softmax's denominator."""
    peak = jax.lax.pmax(lse.max(0), axis_name)
    shares = jnp.exp(lse - peak)[..., None]
    mixed, total = jax.lax.psum(((shares * out).sum(0), shares.sum(0)), axis_name)
    # A sink joins after the sum, to count once. If its share overflows, the output is rightly 0.
    return mixed / (total if sinks is None else total + jnp.exp(sinks - peak)[..., None])


@partial(jax.jit, static_argnums=0)
def _append(
    axis_name: AxisName,
    keys: jax.Array,
    values: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *rows: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    (pages, kv_heads, page_size, _), q_len = values.shape, k.shape[1]
    table, first, count, offset, _ = _sequences(axis_name, page_size, q_len, *rows)
    positions = first[:, None] + jnp.arange(q_len)
    span, place = jnp.divmod(positions, page_size * jax.lax.axis_size(axis_name))
    token = place - offset
    is_here = (jnp.arange(q_len) < count[:, None]) & (token >= 0) & (token < page_size)
    page = jnp.where(is_here, jnp.take_along_axis(table, span % table.shape[1], 1), pages)
    page, head, token = page[..., None], jnp.arange(kv_heads), token[..., None]
    # An index for each element of a key: to write one as a slice, XLA would transpose the pool.
    elements = (page[..., None], head[:, None], jnp.arange(k.shape[3]), token[..., None])
    return (
        keys.at[elements].set(k.astype(keys.dtype), mode="drop"),
        values.at[page, head, token].set(v.astype(values.dtype), mode="drop"),
    )
