"""Grouped-query self-attention."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.linear import Linear
from jaxtrain.layers.rope import Rotation
from jaxtrain.parallel.rules import constrain, per_device, shards, spec
from kernels_pallas.attention import Mask, attention


def spread_kv_heads(kv_heads: int) -> int:
    """The key heads once they are repeated so that each device holds whole ones."""
    return math.lcm(kv_heads, shards("heads"))


class Attention(nnx.Module):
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
    ) -> None:
        self.q = Linear((dim, heads * head_dim), ("embed", "heads"), std, rngs)
        self.k = Linear((dim, kv_heads * head_dim), ("embed", "heads"), std, rngs)
        self.v = Linear((dim, kv_heads * head_dim), ("embed", "heads"), std, rngs)
        self.out = Linear((heads * head_dim, dim), ("heads", "embed"), out_std, rngs)
        self.heads, self.kv_heads = heads, kv_heads

    def __call__(self, x: jax.Array, rotate: Rotation, mask: Mask, backend: str) -> jax.Array:
        """`[tokens, dim]` to the same."""
        rows_and_length = rotate.cos.shape[:2]

        def by_head(y: jax.Array, heads: int) -> jax.Array:
            if (copies := spread_kv_heads(heads) // heads) == 1:
                return y.reshape(*rows_and_length, heads, -1)
            whole = constrain(y, "batch", None).reshape(*rows_and_length, heads, -1)
            return constrain(jnp.repeat(whole, copies, axis=2), "batch", None, "heads", None)

        q = rotate(by_head(self.q(x), self.heads))
        k = rotate(by_head(self.k(x), self.kv_heads))
        v = by_head(self.v(x), self.kv_heads)
        heads = spec("batch", None, "heads", None)
        attend = per_device(
            partial(attention, backend=backend), (heads, heads, heads, spec("batch", None)), heads
        )
        return self.out(attend(q, k, v, mask).reshape(len(x), -1))
