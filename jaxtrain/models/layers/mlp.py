"""The feed-forward layer."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.models.layers.fused_mlp import fused_mlp, is_plain, local_call
from jaxtrain.models.layers.linear import Linear, apply_together
from jaxtrain.parallel.rules import shards
from kernels_pallas import swiglu
from kernels_pallas.target import Target

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
TowerActivation = Literal[Activation, "quick_gelu"]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


class MLP(nnx.Module):
    """`down(f(up(x)))` or, gated, `down(f(gate(x)) * up(x))` (Shazeer, 2020)."""

    def __init__(
        self,
        dim: int,
        mlp_dim: int,
        activation: TowerActivation,
        *,
        is_gated: bool,
        bias: bool,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
    ) -> None:
        column_parallel = partial(Linear, (dim, mlp_dim), ("embed", "mlp"), std, rngs, bias)
        self.gate = nnx.data(column_parallel() if is_gated else None)
        self.up = column_parallel()
        self.down = Linear((mlp_dim, dim), ("mlp", "embed"), out_std, rngs, bias)
        self.mlp_dim, self.dim, self.activation = mlp_dim, dim, activation

    def __call__(self, x: jax.Array, backend: str = "reference") -> jax.Array:
        """With "reference", or "auto" where `mosaic` cannot serve, the layers run one by one."""
        call = None if backend == "reference" else self.fused_call(len(x), x.dtype.name)
        if (
            call
            and self.gate
            and (backend != "auto" or swiglu.resolve_backend(backend, call) == "mosaic")
        ):
            return fused_mlp(x, (self.gate, self.up, self.down), backend)
        hidden, factor = (
            (self.up(x), None) if self.gate is None else apply_together(x, self.gate, self.up)
        )
        return self.down(activated(hidden, factor, self.activation))

    def fused_call(self, tokens: int, dtype: str) -> swiglu.Call | None:
        """A device's call of the fused kernel, or None if that would not compute this MLP."""
        is_swiglu = self.activation == "silu" and all(
            map(is_plain, (self.gate, self.up, self.down))
        )
        if not is_swiglu or tokens % shards("batch"):
            return None
        return local_call(tokens, self.dim, self.mlp_dim, dtype)


def activated(x: jax.Array, factor: jax.Array | None, activation: TowerActivation) -> jax.Array:
    """`f(x) * factor`, computed in float32. The backward pass saves the inputs alone."""
    # A loop over layers, or a pipeline's stage, would save each float32 intermediate. On a CPU
    # any step would, since XLA there merges what is recomputed with what it was computed from.
    is_cpu = Target.current().platform == "cpu"
    return jax.checkpoint(_activate, prevent_cse=is_cpu, static_argnums=2)(x, factor, activation)


def _activate(x: jax.Array, factor: jax.Array | None, activation: TowerActivation) -> jax.Array:
    y = ACTIVATIONS[activation](x.astype(jnp.float32))
    return (y if factor is None else y * factor).astype(x.dtype)
