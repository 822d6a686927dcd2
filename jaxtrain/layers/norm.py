"""Normalisation, computed in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.weights import weight


class RMSNorm(nnx.Module):
    """`x / sqrt(mean(x²) + eps) * (offset + scale)`. The last factor starts at 1."""

    def __init__(self, dim: int, eps: float, offset: float = 0.0) -> None:
        self.scale = weight(jnp.full(dim, 1.0 - offset, jnp.float32), None)
        self.eps, self.offset = eps, offset

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.scale[...] + self.offset if self.offset else self.scale[...]
        return (_to_unit_rms(x.astype(jnp.float32), self.eps) * scale).astype(x.dtype)


class LayerNorm(nnx.Module):
    """`(x - mean(x)) / sqrt(variance(x) + eps) * scale + bias`."""

    def __init__(self, dim: int, eps: float) -> None:
        self.scale = weight(jnp.ones(dim), None)
        self.bias = weight(jnp.zeros(dim), None)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        unit = _to_unit_rms(wide - wide.mean(axis=-1, keepdims=True), self.eps)
        return (unit * self.scale[...] + self.bias[...]).astype(x.dtype)


Norm = RMSNorm | LayerNorm


def _to_unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
