"""The transformer encoder of the vision models: the decoder's layers, with no attention mask."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from pydantic import model_validator

from jaxtrain.core.errors import UserError, divisors
from jaxtrain.core.section import Positive, derived
from jaxtrain.models.block import Block, Stream
from jaxtrain.models.layers.attention import Attention
from jaxtrain.models.layers.context import Context
from jaxtrain.models.layers.linear import Linear
from jaxtrain.models.layers.mlp import MLP, TowerActivation
from jaxtrain.models.layers.norm import LayerNorm
from jaxtrain.models.layers.weights import weight
from jaxtrain.models.linear_attention_config import Init
from jaxtrain.models.run_blocks import Blocks, execution_of, run_blocks
from jaxtrain.models.sizes import Heads, Layers, Width, check_divisor
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.parallel.rules import check_divides, constrain, shards
from kernels_pallas.attention import Call, Mask

NORM_EPS = 1e-6


class PatchesConfig(VisionConfig):
    layers: Layers
    """The number of transformer blocks."""
    dim: Width
    """The hidden size: the width of the residual stream."""
    heads: Heads
    """The number of attention heads."""
    mlp_dim: Width = derived()
    """The MLP's intermediate size. By default 4 × `dim`."""
    patch: Width = 4
    """The patch size: the side of the squares that an image is cut into."""
    init_std: Positive = derived()
    """Standard deviation of the initial weights. By default `1 / sqrt(3 × dim)`."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        self.fill(mlp_dim=4 * self.dim, init_std=(3 * self.dim) ** -0.5)
        check_divisor("model.heads", self.heads, "model.dim", self.dim)
        return self

    def patches(self) -> int:
        height, width, *_ = self.sizes()
        if height % self.patch or width % self.patch:
            raise UserError(
                f"model.patch={self.patch} does not divide images of {height} × {width}; use "
                f"{divisors(int(jnp.gcd(height, width)))}, or set data.image_size"
            )
        return height * width // self.patch**2

    def lengths(self) -> list[int]:
        """The sequence lengths that attention sees."""
        return [self.patches()]

    def attention_calls(self, batch: int, dtype: str) -> list[Call]:
        check_divides("heads", self.heads, f"model.heads={self.heads}")
        heads, size = self.heads // shards("heads"), self.dim // self.heads
        shapes = ((n, n, heads, heads, size, size) for n in self.lengths())
        return [Call(batch // shards("rows"), *shape, dtype) for shape in shapes]

    def parts(self, rngs: nnx.Rngs) -> tuple[Attention, MLP]:
        sizes = (self.layers, self.dim, self.heads, self.mlp_dim)
        return encoder_parts(sizes, self.init_std, rngs, "gelu_tanh", bias=False)


def encoder_parts(
    sizes: tuple[int, int, int, int],
    std: float,
    rngs: nnx.Rngs,
    activation: TowerActivation,
    bias: bool,
) -> tuple[Attention, MLP]:
    """A block's layers, of the `sizes` layers, dim, heads and MLP dim.

    `bias` is for the queries, keys and values. The other matrices always have one.
    """
    layers, dim, heads, mlp_dim = sizes
    init = Init(std=std, out_std=std / (2 * layers) ** 0.5, rngs=rngs)
    shape = (dim, heads, heads, dim // heads)
    mlp = MLP(dim, mlp_dim, activation, is_gated=False, bias=True, **init)
    return Attention(*shape, bias=bias, out_bias=True, **init), mlp


class Patches(nnx.Module):
    """The patch embedding, from images to `[batch, patches, dim]`, with learned positions."""

    def __init__(self, config: PatchesConfig, rngs: nnx.Rngs) -> None:
        inputs, self.side = config.patch**2 * config.sizes()[2], config.patch
        self.projection = Linear((inputs, config.dim), (None, "embed"), inputs**-0.5, rngs, True)
        self.table = positions(config.patches(), config.dim, rngs)
        self.dtype: DTypeLike | None = None

    def __call__(self, images: jax.Array) -> jax.Array:
        (batch, height, width, channels), side = images.shape, self.side
        patches = images.reshape(batch, height // side, side, width // side, side, channels)
        flat = patches.swapaxes(2, 3).reshape(-1, side * side * channels)
        x = self.projection(flat.astype(self.dtype or jnp.float32))
        return (by_example(x, batch) + constrain(self.table[...])).astype(x.dtype)


class EncoderBlock(Block):
    def __init__(self, config: PatchesConfig, rngs: nnx.Rngs) -> None:
        attention, mlp = config.parts(rngs)
        norms = [LayerNorm(config.dim, NORM_EPS) for _ in range(2)]
        super().__init__(norms[0], attention, norms[1], mlp, dropout=0.0)

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        """`[batch, length, dim]` to the same."""
        stream, _ = super().__call__(Stream(by_token(x), {}), bidirectional(self, x), 0)
        return by_example(stream.x, len(x))


def by_token(x: jax.Array) -> jax.Array:
    """`[batch, length, dim]` to the layers' `[tokens, dim]`."""
    return constrain(constrain(x, "rows").reshape(-1, x.shape[2]), "rows")


def by_example(x: jax.Array, batch: int) -> jax.Array:
    return constrain(constrain(x, "rows").reshape(batch, -1, x.shape[1]), "rows")


def positions(length: int, dim: int, rngs: nnx.Rngs) -> nnx.Param:
    return weight(0.2 * jax.random.normal(rngs.params(), (length, dim)), None, "embed")


def bidirectional(block: nnx.Module, x: jax.Array) -> Context:
    return Context((), (), Mask(), jnp.zeros(x.shape[:2], jnp.int32), None, execution_of(block))


def encode(blocks: Blocks, x: jax.Array, *extra: jax.Array) -> jax.Array:
    """`run_blocks`, with the batch padded if the devices cannot share it evenly."""
    if not (missing := -len(x) % shards("rows")):
        return run_blocks(blocks, x, *extra)
    padded = (jnp.pad(each, [(0, missing)] + [(0, 0)] * (each.ndim - 1)) for each in (x, *extra))
    return run_blocks(blocks, *padded)[: len(x)]
