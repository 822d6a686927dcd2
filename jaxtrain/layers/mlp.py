"""The feed-forward layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.linear import Linear


class SwiGLU(nnx.Module):
    """`down(silu(gate(x)) * up(x))` (Shazeer, 2020)."""

    def __init__(
        self, dim: int, mlp_dim: int, *, std: float, out_std: float, rngs: nnx.Rngs
    ) -> None:
        self.gate = Linear((dim, mlp_dim), ("embed", "mlp"), std, rngs)
        self.up = Linear((dim, mlp_dim), ("embed", "mlp"), std, rngs)
        self.down = Linear((mlp_dim, dim), ("mlp", "embed"), out_std, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        inner = jax.nn.silu(self.gate(x).astype(jnp.float32)) * self.up(x)
        return self.down(inner.astype(x.dtype))
