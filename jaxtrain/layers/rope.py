"""Rotary position embeddings (Su et al., 2021), pairing feature i with feature i + dim / 2."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rotation(NamedTuple):
    """float32 `[rows, seq_len, 1, head_dim / 2]`: 16 bits cannot tell position 256 from 257."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, head_dim: int, theta: float) -> "Rotation":
        frequencies = (theta ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
        angles = positions.astype(jnp.float32)[..., None, None] * frequencies
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotates `[rows, seq_len, heads, head_dim]`."""
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        halves = (a * self.cos - b * self.sin, b * self.cos + a * self.sin)
        return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)
