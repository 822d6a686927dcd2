"""Grouped matmuls for Hopper GPUs, in Pallas Mosaic GPU."""

import jax

from kernels_pallas.target import Target


def why_not(k: int, n: int, dtype: str, target: Target) -> str | None:
    """Why these kernels cannot serve the call, or None if they can."""
    if not target.is_hopper:
        return f"it needs a Hopper GPU, such as an H100; found {target.kind}"
    return "it has no kernels"


def matmul(x: jax.Array, w: jax.Array, bounds: jax.Array, transposed: bool) -> jax.Array:
    raise NotImplementedError


def outer(x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
    raise NotImplementedError
