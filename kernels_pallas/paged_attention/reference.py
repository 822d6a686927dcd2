"""The definition. It reads every page of every table, so it is for checks."""

import jax
import jax.numpy as jnp

from kernels_pallas.bounded import map_rows
from kernels_pallas.paged_attention.call import Call, extent
from kernels_pallas.paged_attention.pool import Sequences


def attend(
    call: Call, q: jax.Array, keys: jax.Array, values: jax.Array, sequences: Sequences
) -> tuple[jax.Array, jax.Array]:
    """This device's keys as one part: see `api.Backend`."""
    query, width = jnp.arange(q.shape[2])[:, None, None] // call.group, sequences.table.shape[1]
    within = jnp.arange(width)[:, None] * call.span + sequences.offset + jnp.arange(call.page_size)

    def of_row(q: jax.Array, pages: jax.Array, *row: jax.Array) -> tuple:
        first, count, horizon = row
        last = first + extent(first, count, horizon) - 1
        positions = last - (last - within) % (width * call.span)  # The newest in each place.
        visible = call.sees(first + query, positions, horizon) & (positions >= 0) & (query < count)
        q, k, v = (x.astype(jnp.float32) for x in (q, keys[pages], values[pages]))
        scores = call.scores(jnp.einsum("hqd,phdt->hqpt", q, k, precision="highest"))
        lse = jax.nn.logsumexp(jnp.where(visible, scores, -jnp.inf), axis=(2, 3))
        weights = jnp.where(visible, jnp.exp(scores - lse[..., None, None]), 0)
        v = jnp.where(visible.any(0)[:, None, :, None], v, 0)
        return jnp.einsum("hqpt,phtd->hqd", weights, v, precision="highest"), lse

    each = within.size * call.kv_heads * max(q.shape[2], call.head_dim, call.value_dim)
    horizons = 0 * sequences.firsts if sequences.horizons is None else sequences.horizons
    out, lse = map_rows(jax.vmap(of_row), (q, *sequences[:3], horizons), each)
    return out[None], lse[None]
