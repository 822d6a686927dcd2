"""The transformer block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.core.stacks import unstack
from jaxtrain.core.types import PyTree
from jaxtrain.models.layers.context import Context
from jaxtrain.models.layers.dropout import dropout
from jaxtrain.models.layers.epilogue import Epilogue
from jaxtrain.models.layers.linear import OUTPUTS, with_dropout
from jaxtrain.models.layers.mixer import Carried, SequenceMixer
from jaxtrain.models.layers.mlp import MLP
from jaxtrain.models.layers.moe import MoE
from jaxtrain.models.layers.norm import Norm
from jaxtrain.models.layers.rng_streams import GroupedRngs
from jaxtrain.models.layers.rope import Rotation
from jaxtrain.models.layers.router import Aux, in_layer
from jaxtrain.parallel.rules import constrain

Keys = jax.Array | None


class Stream(NamedTuple):
    """What goes from block to block, and between a pipeline's stages: floats `[tokens, ...]`."""

    x: jax.Array
    """The residual stream, `[tokens, dim]`."""
    carried: Carried
    """What was left for a later block or for the head. Other blocks pass it on untouched.

    A scan's carry keeps its structure, so a block that adds a key must differ from its neighbours.
    """
    by_layer: jax.Array | None = None
    """`[tokens, layers, features]`: an input for each block, which is given its own slice alone."""
    additions: tuple[jax.Array, ...] = ()
    """What is still to be added to `x`, one after each of the next blocks (DeepStack)."""


class Block(nnx.Module):
    """Attention and then the MLP, each with a residual connection. Any part may be absent.

    With `is_parallel`, both read the block's input. What is added goes through the `_out_norm`,
    and is multiplied by `residual_scale`. An `epilogue` comes last, and takes `Stream.by_layer`.
    """

    def __init__(
        self,
        attention_norm: Norm | None,
        attention: SequenceMixer | None,
        mlp_norm: Norm | None,
        mlp: MLP | MoE | None,
        dropout: float,
        *,
        attention_out_norm: Norm | None = None,
        mlp_out_norm: Norm | None = None,
        is_parallel: bool = False,
        residual_scale: float = 1.0,
        epilogue: Epilogue | None = None,
    ) -> None:
        self.attention_norm, self.attention = nnx.data(attention_norm), nnx.data(attention)
        self.mlp_norm, self.mlp = nnx.data(mlp_norm), nnx.data(mlp)
        self.attention_out_norm = nnx.data(attention_out_norm)
        self.mlp_out_norm, self.epilogue = nnx.data(mlp_out_norm), nnx.data(epilogue)
        self.dropout, self.is_parallel, self.residual_scale = dropout, is_parallel, residual_scale

    def __call__(
        self, stream: Stream, context: Context, layer: jax.Array | int
    ) -> tuple[Stream, Aux]:
        """The next block's input, and the router's auxiliary outputs."""
        chex.assert_shape(stream.x, (context.distinct.count(context.offsets.size), None))
        attention, mlp, epilogue = self.attention, self.mlp, self.epilogue
        chunked, distinct = context.execution.map_chunks, context.distinct

        def project(x: jax.Array, rotation: Rotation | None, keys: Keys) -> PyTree:
            assert attention is not None
            x = self.attention_norm(x) if self.attention_norm else x
            return with_dropout(attention, keys, 2 * layer).project(x, rotation)

        def add(x: jax.Array, y: jax.Array, norm: Norm | None, keys: Keys, site: int) -> jax.Array:
            y = dropout(norm(y) if norm else y, self.dropout, keys, 3 * layer + site)
            if self.residual_scale != 1:  # A factor rounded to bfloat16 would bias every layer.
                y = (y.astype(jnp.float32) * self.residual_scale).astype(y.dtype)
            return constrain(x + y, "tokens", None)

        def attend(x: jax.Array, mixed: PyTree, keys: Keys) -> tuple[jax.Array, jax.Array]:
            """The residual stream after attention, and the MLP's input."""
            after = x
            if attention is not None:
                y = with_dropout(attention, keys, 2 * layer).output(mixed)
                after = add(x, y, self.attention_out_norm, keys, 2)
                if not self.attention_out_norm:
                    # It is saved in place of `y`, so the matmul can add and `y` is never stored.
                    after = checkpoint_name(after, OUTPUTS)
            mlp_in = x if self.is_parallel else after
            return after, self.mlp_norm(mlp_in) if self.mlp_norm else mlp_in

        def apply_mlp(x: jax.Array, mlp_in: jax.Array, keys: Keys, *route: jax.Array) -> jax.Array:
            if mlp is None:
                return x
            own = with_dropout(mlp, keys, 2 * layer + 1)
            backend = context.execution.mlp
            y = own(mlp_in, route, context) if isinstance(own, MoE) else own(mlp_in, backend)
            return add(x, y, self.mlp_out_norm, keys, 3)

        def finish(x: jax.Array, own: jax.Array | None, keys: Keys) -> jax.Array:
            assert epilogue is not None
            return with_dropout(epilogue, keys, -1 - layer)(x, own)

        x, keys, mixed = constrain(stream.x, "tokens", None), context.dropout_keys, None
        carried, aux = stream.carried, Aux()
        if attention is not None:
            projected = chunked(project, x, context.rotation(attention.rope), keys)
            projected, carried = attention.share(projected, carried)
            mixed = distinct.select(
                attention.mix(distinct.repeat(projected), context, 3 * layer + 1)
            )
        if isinstance(mlp, MoE):
            # A router's losses and capacity are those of whole sequences: it cannot run in chunks.
            x, mlp_in = chunked(attend, x, mixed, keys)
            *route, aux = mlp.router(distinct.repeat(mlp_in), in_layer(context, layer))
            x = chunked(apply_mlp, x, mlp_in, keys, *distinct.select(route))
        else:
            x = chunked(lambda x, y, k: apply_mlp(*attend(x, y, k), k), x, mixed, keys)
        if epilogue is not None:
            x = chunked(finish, x, stream.by_layer, keys)
        return Stream(x, carried), aux


def draw_blocks(makers: Sequence[Callable[[nnx.Rngs], Block]], rngs: nnx.Rngs) -> list[Block]:
    """Builds the blocks, with identical ones under one `vmap`: apart, they compile for minutes."""
    keys = jax.random.split(rngs.params(), len(makers))
    blocks: dict[int, Block] = {}
    own_groups = rngs.groups if isinstance(rngs, GroupedRngs) else ()
    groups = {layer: at for at, group in enumerate(own_groups) for layer in group}
    kinds = [(make, groups.get(layer)) for layer, make in enumerate(makers)]
    for make, group in dict.fromkeys(kinds):
        layers = [layer for layer, kind in enumerate(kinds) if kind == (make, group)]
        stacked = jax.vmap(lambda key, make=make: make(nnx.Rngs(key)))(keys[jnp.array(layers)])
        blocks.update(zip(layers, unstack(stacked, len(layers)), strict=True))
    return [blocks[layer] for layer in range(len(makers))]
