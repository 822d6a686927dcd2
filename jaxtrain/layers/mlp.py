"""The feed-forward layer."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.linear import Linear

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

ACTIVATIONS: dict[str, Any] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class MLP(nnx.Module):
    """`down(f(up(x)))` or, gated, `down(f(gate(x)) * up(x))` (Shazeer, 2020)."""

    def __init__(
        self,
        dim: int,
        mlp_dim: int,
        activation: Activation,
        *,
        is_gated: bool,
        bias: bool,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
    ) -> None:
        widen = partial(Linear, (dim, mlp_dim), ("embed", "mlp"), std, rngs, bias)
        self.gate = nnx.data(widen() if is_gated else None)
        self.up = widen()
        self.down = Linear((mlp_dim, dim), ("mlp", "embed"), out_std, rngs, bias)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        inner = ACTIVATIONS[self.activation]((self.gate or self.up)(x).astype(jnp.float32))
        if self.gate is not None:
            inner *= self.up(x)
        return self.down(inner.astype(x.dtype))
