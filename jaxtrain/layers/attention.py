"""Self-attention, and its usual form with grouped queries."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.context import Context
from jaxtrain.layers.dropout import dropout
from jaxtrain.layers.linear import Linear
from jaxtrain.layers.norm import Norm
from jaxtrain.layers.rope import Rope
from jaxtrain.parallel.rules import constrain, per_device, shards, spec
from kernels_pallas.attention import Mask, attention


def spread_kv_heads(kv_heads: int) -> int:
    """The key heads once they are repeated so that each device holds whole ones."""
    return math.lcm(kv_heads, shards("heads"))


def binding_window(window: int | None, length: int) -> int | None:
    """None for a window that hides nothing, which spares the kernels some work."""
    return window if window and window < length else None


class SelfAttention(nnx.Module):
    """`window` and `rope` may differ between layers, and are set once the layer is built."""

    out: Linear

    def __init__(self, scale: float, dropout: float) -> None:
        self.scale, self.dropout = scale, dropout
        self.window: int | None = None
        self.rope: Rope | None = nnx.static(None)

    def project(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values, `[rows, seq_len, heads, features]`."""
        raise NotImplementedError

    def rotate(self, y: jax.Array, context: Context) -> jax.Array:
        return context.rotations[context.ropes.index(self.rope)](y) if self.rope else y

    def __call__(self, x: jax.Array, context: Context, site: jax.Array | int) -> jax.Array:
        """`[tokens, dim]` to the same. `site` is dropout's."""
        q, k, v = self.project(x, context)
        if context.cache:
            k, v = context.cache.extend(k, v)

        mask = replace(context.mask, window=binding_window(self.window, k.shape[1]))
        if self.dropout and context.dropout_keys is not None:
            drop = partial(dropout, rate=self.dropout, keys=context.dropout_keys, site=site)
            mixed = _attend_with_dropout(q, k, v, mask, self.scale, drop)
        else:
            kernel = partial(attention, scale=self.scale, backend=context.attention_backend)
            heads = spec("batch", None, "heads", None)
            in_specs = (heads, heads, heads, spec("batch", None))
            mixed = per_device(kernel, in_specs, heads)(q, k, v, mask)
        return self.out(mixed.reshape(len(x), -1))


class Attention(SelfAttention):
    """Several query heads may share a key and value head."""

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
        bias: bool = False,
        out_bias: bool = False,
        qk_norm: Callable[[int], Norm] | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(scale or head_dim**-0.5, dropout)
        self.q = Linear((dim, heads * head_dim), ("embed", "heads"), std, rngs, bias)
        self.k = Linear((dim, kv_heads * head_dim), ("embed", "heads"), std, rngs, bias)
        self.v = Linear((dim, kv_heads * head_dim), ("embed", "heads"), std, rngs, bias)
        self.out = Linear((heads * head_dim, dim), ("heads", "embed"), out_std, rngs, out_bias)
        self.q_norm = nnx.data(qk_norm and qk_norm(head_dim))
        self.k_norm = nnx.data(qk_norm and qk_norm(head_dim))
        self.heads, self.kv_heads = heads, kv_heads

    def project(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        def by_head(y: jax.Array, heads: int) -> jax.Array:
            if (copies := spread_kv_heads(heads) // heads) == 1:
                return y.reshape(*context.shape, heads, -1)
            whole = constrain(y, "batch", None).reshape(*context.shape, heads, -1)
            return constrain(jnp.repeat(whole, copies, axis=2), "batch", None, "heads", None)

        q = by_head(self.q(x), self.heads)
        k, v = by_head(self.k(x), self.kv_heads), by_head(self.v(x), self.kv_heads)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.rotate(q, context), self.rotate(k, context), v


def _attend_with_dropout(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scale: float, drop: Callable
) -> jax.Array:
    """No kernel drops attention's weights, so this holds them all."""
    rows, length, heads, _ = q.shape
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    scores = scale * jnp.einsum("bqhd,bkhd->bqhk", q, k, preferred_element_type=jnp.float32)
    visible = mask.dense(rows, length, length)[:, :, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
    kept = constrain(drop(weights.reshape(-1, heads, length)), "batch", "heads", None)
    return jnp.einsum("bqhk,bkhd->bqhd", kept.reshape(weights.shape).astype(v.dtype), v)
