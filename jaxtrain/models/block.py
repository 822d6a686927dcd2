"""One layer of a decoder."""

import jax
from flax import nnx

from jaxtrain.layers.attention import SelfAttention
from jaxtrain.layers.context import Context
from jaxtrain.layers.dropout import dropout
from jaxtrain.layers.mlp import MLP
from jaxtrain.layers.moe import MoE
from jaxtrain.layers.norm import Norm
from jaxtrain.layers.router import Tally
from jaxtrain.parallel.rules import constrain


class Block(nnx.Module):
    """Attention and then the MLP each read the normalised residual stream, and add to it.

    With `is_parallel`, both read it as it came in. An `_out_norm` normalises what is added.
    """

    def __init__(
        self,
        attention_norm: Norm,
        attention: SelfAttention,
        mlp_norm: Norm,
        mlp: MLP | MoE,
        dropout: float,
        *,
        attention_out_norm: Norm | None = None,
        mlp_out_norm: Norm | None = None,
        is_parallel: bool = False,
    ) -> None:
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp
        self.attention_out_norm = nnx.data(attention_out_norm)
        self.mlp_out_norm = nnx.data(mlp_out_norm)
        self.dropout, self.is_parallel = dropout, is_parallel

    def __call__(
        self, x: jax.Array, context: Context, layer: jax.Array | int
    ) -> tuple[jax.Array, Tally]:
        """`[tokens, dim]` to the same, and the router's sums."""

        def added(y: jax.Array, norm: Norm | None, site: jax.Array | int) -> jax.Array:
            return dropout(norm(y) if norm else y, self.dropout, context.dropout_keys, site)

        x = constrain(x, "tokens", None)
        attended = self.attention(self.attention_norm(x), context, 3 * layer + 1)
        mixed = x + added(attended, self.attention_out_norm, 3 * layer + 2)
        fed = self.mlp_norm(x if self.is_parallel else mixed)
        fed, tally = self.mlp(fed, context) if isinstance(self.mlp, MoE) else (self.mlp(fed), {})
        x = mixed + added(fed, self.mlp_out_norm, 3 * layer + 3)
        return constrain(x, "tokens", None), tally
