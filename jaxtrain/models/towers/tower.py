"""The vision tower: Qwen3-VL's, SigLIP or CLIP, which differ in how they give positions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import call

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.models.block import Block, Stream, draw_blocks
from jaxtrain.models.block_execution import execute_blocks
from jaxtrain.models.layers.context import Context, Execution
from jaxtrain.models.layers.linear import Linear, with_dropout
from jaxtrain.models.layers.matmuls import matmul
from jaxtrain.models.layers.norm import LayerNorm
from jaxtrain.models.layers.rope import Rope, Rotation
from jaxtrain.models.layers.weights import make_idle, names_of, weight
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.models.towers.patches import Patches
from jaxtrain.models.towers.placing import take
from jaxtrain.models.vision.encoder import encoder_parts, positions
from jaxtrain.parallel.rules import constrain
from kernels_pallas.attention import Mask

_THETA = 10_000.0


class Tower(nnx.Module):
    """A vision transformer. It has all the published layers, and those past the last read idle."""

    def __init__(self, config: TowerConfig, rngs: nnx.Rngs) -> None:
        dim, std, is_clip = config.dim, (3 * config.dim) ** -0.5, config.tower == "clip"
        norm, inputs = partial(LayerNorm, dim, config.norm_eps), 3 * config.frames * config.patch**2
        rope = Rope(dim // config.heads // 2, _THETA) if config.tower == "qwen3_vl" else None

        def block(rngs: nnx.Rngs) -> Block:
            sizes = (config.layers, dim, config.heads, config.mlp_dim)
            attention, mlp = encoder_parts(sizes, std, rngs, config.activation, bias=True)
            attention.rope = rope
            return Block(norm(), attention, norm(), mlp, dropout=0.0)

        self.config, self.rope = config, nnx.static(rope)
        self.patches = Linear((inputs, dim), (None, "embed"), inputs**-0.5, rngs, not is_clip)
        self.positions = positions(config.side**2 + is_clip, dim, rngs)
        drawn = std * jax.random.normal(rngs.params(), (dim,))
        self.class_token = nnx.data(weight(drawn, None) if is_clip else None)
        self.pre_norm = nnx.data(norm() if is_clip else None)
        self.layers = nnx.List(draw_blocks([block] * config.layers, rngs))
        self.norm = nnx.data(None if rope else norm())
        for layer in self.layers[config.depth :]:
            make_idle(layer)
        if self.norm and not config.ends_in_norm:
            make_idle(self.norm)

    def __call__(self, patches: Patches, execution: Execution) -> list[jax.Array]:
        """The features `[tokens, features]` for the projector, and then DeepStack's."""
        config, context = self.config, self._context(patches, execution)
        states = {0: self._embed(patches, jnp.dtype(execution.dtype))}

        def keep(count: int, stream: Stream) -> Stream:
            states[count] = stream.x
            return stream

        early = [layer + 1 for layer in config.deepstack_layers]
        after: dict[int, Callable] = {
            n - 1: partial(keep, n) for n in (*config.states, *early) if n
        }
        if layers := [*self.layers[: config.depth]]:
            execute_blocks(call, layers, Stream(states[0], {}), context, execution, after=after)
        x = jnp.hstack([states[count] for count in config.states])
        x = self.norm(x) if self.norm and config.ends_in_norm else x
        return [x, *(states[count] for count in early)]

    def _embed(self, patches: Patches, dtype: jnp.dtype) -> jax.Array:
        """The first block's input."""
        config, pixels = self.config, patches.by_token(patches.pixels)
        mean, std = (jnp.tile(jnp.array(x), config.patch**2) for x in (config.mean, config.std))
        layer = with_dropout(self.patches, patches.keys, -1)
        x = _projected(layer, ((pixels / 255 - mean) / std).astype(dtype), config.frames)
        table, places = self.positions[...].astype(jnp.float32), patches.by_token(patches.places)
        if config.resize == "native":
            return constrain(x + _resampled(table, places), "tokens", None).astype(dtype)
        index = places[:, 0] * config.side + places[:, 1]
        if self.class_token is not None:
            is_patch = places[:, 2] > 0
            table = table.at[0].add(self.class_token[...])
            x, index = jnp.where(is_patch[:, None], x, 0), jnp.where(is_patch, index + 1, 0)
        x = constrain(x + take(table, index), "tokens", None).astype(dtype)
        return self.pre_norm(x) if self.pre_norm else x

    def _context(self, patches: Patches, execution: Execution) -> Context:
        """Each patch sees its own picture. Half of RoPE's pairs turn by row, and half by column."""
        ids = execution.context_parallel.split(patches.segments)
        mask = Mask(q_segments=ids, kv_segments=ids)
        context = Context((), (), mask, jnp.zeros_like(ids), patches.keys, execution)
        if self.rope is None:
            return context
        places = patches.by_token(patches.places)
        axes = (self.rope.at(places[:, axis]) for axis in range(2))
        rotation: Rotation = jax.tree.map(lambda *each: jnp.concatenate(each, axis=-1), *axes)
        return replace(context, ropes=(self.rope,), rotations=(rotation,))


def _projected(layer: Linear, pixels: jax.Array, frames: int) -> jax.Array:
    """Multiplies `[tokens, pixels × 3]` by a kernel whose rows go by channel, frame and pixel."""
    kernel = layer.kernel.get_value()
    if isinstance(kernel, jax.Array) and layer.adapter is layer.recipe is None:
        # The frames are all alike, and a kernel is less to reorder than a batch of pictures.
        summed = kernel.reshape(3, frames, -1, kernel.shape[1]).sum(axis=1, dtype=jnp.float32)
        by_pixel = summed.swapaxes(0, 1).reshape(-1, kernel.shape[1])
        return layer.finish(pixels, matmul(pixels, by_pixel, names_of(layer.kernel), None))
    channels = pixels.reshape(len(pixels), 1, -1, 3).transpose(0, 3, 1, 2)
    return layer(channels.repeat(frames, axis=2).reshape(len(pixels), -1))


def _resampled(table: jax.Array, places: jax.Array) -> jax.Array:
    """A square table of positions, stretched bilinearly from corner to corner of each picture."""
    side = round(len(table) ** 0.5)
    at = places[:, :2].astype(jnp.float32) * (side - 1) / jnp.maximum(places[:, 2:] - 1, 1)
    low, part = jnp.floor(at).astype(jnp.int32), at - jnp.floor(at)
    ends = [(low, 1 - part), (jnp.minimum(low + 1, side - 1), part)]
    return sum(  # type: ignore[return-value]
        take(table, rows[:, 0] * side + columns[:, 1]) * (down[:, :1] * across[:, 1:])
        for rows, down in ends
        for columns, across in ends
    )
