"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.weights import weight


class RMSNorm(nnx.Module):
    """`x / sqrt(mean(x²) + eps) * scale`, computed in float32."""

    def __init__(self, dim: int, eps: float) -> None:
        self.scale = weight(jnp.ones(dim), None)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        inverse_rms = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * inverse_rms * self.scale[...]).astype(x.dtype)
