"""The mixture-of-experts layer, which takes the MLP's place."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers.context import Context
from jaxtrain.layers.experts import Weights, mix_experts
from jaxtrain.layers.linear import LowRank
from jaxtrain.layers.mlp import MLP, Activation
from jaxtrain.layers.router import Router, Tally
from jaxtrain.layers.weights import names_of, weight
from jaxtrain.parallel.rules import Names, constrain, mesh_axes, per_device, spec

_WIDE = ("experts", "expert_embed", "expert_mlp")
_DOWN = ("experts", "expert_mlp", "expert_embed")


class Kernels(nnx.Module):
    """One matrix for each expert, `[experts, inputs, outputs]`."""

    def __init__(self, shape: tuple[int, ...], names: Names, std: float, rngs: nnx.Rngs) -> None:
        self.kernel = weight(std * jax.random.normal(rngs.params(), shape), *names)
        self.adapter: LowRank | None = nnx.data(None)

    def adapted(self) -> jax.Array:
        """In float32. An adapter is added to the weights, so that tokens meet one matmul."""
        kernel = self.kernel[...].astype(jnp.float32)
        if (adapter := self.adapter) is None:
            return kernel
        change = jnp.matmul(adapter.a[...], adapter.b[...], preferred_element_type=jnp.float32)
        return constrain(kernel + adapter.scale * change, *names_of(self.kernel))


class Experts(nnx.Module):
    """Gated MLPs."""

    def __init__(
        self,
        count: int,
        dim: int,
        expert_dim: int,
        activation: Activation,
        *,
        std: float,
        out_std: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.gate = Kernels((count, dim, expert_dim), _WIDE, std, rngs)
        self.up = Kernels((count, dim, expert_dim), _WIDE, std, rngs)
        self.down = Kernels((count, expert_dim, dim), _DOWN, out_std, rngs)
        self.activation = activation

    def __call__(
        self, x: jax.Array, chosen: jax.Array, gates: jax.Array, context: Context
    ) -> jax.Array:
        def mix(routed: tuple, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
            if axes := mesh_axes("expert_mlp"):
                routed = jax.lax.all_gather(routed, axes, tiled=True)
            weights = Weights(jnp.concatenate([gate, up], axis=2), down)
            y = mix_experts(*routed, weights, self.activation, context.moe)
            return jax.lax.psum_scatter(y, axes, tiled=True) if axes else y

        by_token = spec("tokens", None)
        in_specs = (by_token, spec(*_WIDE), spec(*_WIDE), spec(*_DOWN))
        kernels = (part.adapted() for part in (self.gate, self.up, self.down))
        return per_device(mix, in_specs, by_token)((x, chosen, gates), *kernels)


class MoE(nnx.Module):
    """The sum of each token's chosen experts, by their gates, and of an MLP that all share."""

    def __init__(self, router: Router, experts: Experts, shared: MLP | None) -> None:
        self.router, self.experts, self.shared = router, experts, nnx.data(shared)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Tally]:
        chosen, gates, tally = self.router(x, context)
        y = self.experts(x, chosen, gates, context)
        return (y if self.shared is None else y + self.shared(x)), tally
