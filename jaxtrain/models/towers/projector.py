"""The projectors, which make a token for the text model of each merged square of patches."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.models.layers.linear import Linear, with_dropout
from jaxtrain.models.layers.mlp import activated
from jaxtrain.models.layers.norm import LayerNorm, RMSNorm
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.parallel.rules import Names, constrain


class Projector(nnx.Module):
    """LLaVA's MLP, Qwen's merger, which is that after a norm, or Gemma's mean, norm and matrix.

    DeepStack has a further merger for each of its layers, whose norm spans the whole square.
    """

    def __init__(
        self, config: TowerConfig, dim: int, rngs: nnx.Rngs, is_early: bool = False
    ) -> None:
        def linear(inputs: int, outputs: int, names: Names, bias: bool) -> Linear:
            return Linear((inputs, outputs), names, (3 * inputs) ** -0.5, rngs, bias)

        self.square, self.activation = config.merge**2, config.projector_activation
        features = config.dim * (1 if is_early else len(config.states))
        merged, bias = self.square * features, config.projector_bias
        norm: RMSNorm | LayerNorm | None = None
        if config.projector == "pooled":
            norm, up = RMSNorm(features, config.norm_eps, offset=1.0), None
            self.down = linear(features, dim, (None, "embed"), bias=False)
        else:
            if is_merger := config.projector == "merger":
                norm = LayerNorm(merged if is_early else features, config.norm_eps)
            hidden = merged if is_merger else dim
            up = linear(merged, hidden, ("embed", "mlp"), bias)
            self.down = linear(hidden, dim, ("mlp", "embed"), bias)
        self.norm, self.up = nnx.data(norm), nnx.data(up)
        early = () if is_early else config.deepstack_layers
        self.deepstack = nnx.List([Projector(config, dim, rngs, is_early=True) for _ in early])

    def __call__(self, states: Sequence[jax.Array], keys: jax.Array | None) -> list[jax.Array]:
        """`[squares, dim]` for each of the tower's results. `keys` are the patches'."""
        own = with_dropout(self, None if keys is None else keys[:: self.square], -2)
        return [each._project(x) for each, x in zip((own, *own.deepstack), states, strict=True)]

    def _project(self, x: jax.Array) -> jax.Array:
        squares = len(x) // self.square
        if self.up is None:
            mean = x.reshape(squares, self.square, -1).mean(axis=1, dtype=jnp.float32)
            x = mean.astype(x.dtype)
        if self.norm is not None:
            x = self.norm(x.reshape(-1, self.norm.scale.size))
        x = constrain(x.reshape(squares, -1), "tokens", None)
        return self.down(x if self.up is None else activated(self.up(x), None, self.activation))
