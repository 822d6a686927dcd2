"""The definition of attention. It forms every score, so it is for checks and short inputs."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from kernels_pallas.attention.mask import Mask
from kernels_pallas.bounded import map_rows
from kernels_pallas.softmax import capped


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[batch, q_len, heads, value_dim]` and lse `[batch, heads, q_len]`.

    A query that sees no key gets an output of 0 and a log-sum-exp of -inf, and passes no
    gradient. With sinks, its log-sum-exp is its head's sink.
    """
    batch, q_len, heads, _ = q.shape
    dtype, wide = q.dtype, jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x.astype(wide), heads // x.shape[2], axis=2) for x in (k, v))
    mask = mask.with_positions(batch, q_len, k.shape[1])
    if sinks is not None:
        v = jnp.pad(v, ((0, 0), (0, 1), (0, 0), (0, 0)))

    def of_queries(*by_query: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, positions, segments, ahead = jax.tree.map(lambda x: x.swapaxes(0, 1), by_query)
        own = replace(mask, q_positions=positions, q_segments=segments, q_ahead=ahead)
        visible = own.dense(batch, q.shape[1], k.shape[1])[:, None]
        scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q.astype(wide), k, precision="highest")
        scores = capped(scores, soft_cap)
        if sinks is not None:
            column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
            scores = jnp.concatenate([scores, column], axis=-1)
            visible = jnp.pad(visible, ((0, 0), (0, 0), (0, 0), (0, 1)), constant_values=True)

        sees_any = visible.any(-1, keepdims=True)
        scores = jnp.where(sees_any, jnp.where(visible, scores, -jnp.inf), 0.0)
        lse = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        weights = jnp.where(visible, jnp.exp(scores - lse), 0.0)
        out = jnp.einsum("bhqk,bkhd->qbhd", weights, v, precision="highest")
        return out.astype(dtype), jnp.where(sees_any, lse, -jnp.inf)[..., 0].transpose(2, 0, 1)

    by_query = (q, mask.q_positions, mask.q_segments, mask.q_ahead)
    by_query = jax.tree.map(lambda x: x.swapaxes(0, 1), by_query)
    out, lse = map_rows(of_queries, by_query, batch * heads * k.shape[1])
    return out.swapaxes(0, 1), lse.transpose(1, 2, 0)
