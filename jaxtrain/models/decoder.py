"""The pre-norm decoder that the families share: a first part, its blocks and a last part."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.batch import PADDING, TextBatch
from jaxtrain.layers.attention import Attention
from jaxtrain.layers.dropout import dropout
from jaxtrain.layers.mlp import SwiGLU
from jaxtrain.layers.norm import RMSNorm
from jaxtrain.layers.rope import Rotation
from jaxtrain.layers.vocabulary import Vocabulary
from jaxtrain.models.shape import DecoderConfig
from jaxtrain.parallel.rules import constrain
from kernels_pallas.attention import Mask


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """What every block needs to know about a batch, beside its hidden states."""

    rotation: Rotation
    mask: Mask
    dropout_keys: jax.Array | None
    attention_backend: str = field(metadata={"static": True})


class Block(nnx.Module):
    def __init__(
        self,
        attention_norm: RMSNorm,
        attention: Attention,
        mlp_norm: RMSNorm,
        mlp: SwiGLU,
        dropout: float,
    ) -> None:
        self.attention_norm, self.attention = attention_norm, attention
        self.mlp_norm, self.mlp = mlp_norm, mlp
        self.dropout = dropout

    def __call__(self, x: jax.Array, context: Context, layer: jax.Array | int) -> jax.Array:
        """`[tokens, dim]` to the same."""
        x = constrain(x, "tokens", None)
        mixed = self.attention(
            self.attention_norm(x), context.rotation, context.mask, context.attention_backend
        )
        x += dropout(mixed, self.dropout, context.dropout_keys, 2 * layer)
        x += dropout(self.mlp(self.mlp_norm(x)), self.dropout, context.dropout_keys, 2 * layer + 1)
        return constrain(x, "tokens", None)


def like_blocks(make: Callable[[nnx.Rngs], Block], count: int, rngs: nnx.Rngs) -> list[Block]:
    """Blocks with independent weights, drawn together: apart, they take minutes to compile."""
    stacked = jax.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
    stacked = jax.lax.optimization_barrier(stacked)  # Or XLA repeats the drawing in every slice.
    return [jax.tree.map(itemgetter(layer), stacked) for layer in range(count)]


class Head(NamedTuple):
    """The last part. It takes the last block's output, `[tokens, dim]`."""

    norm: RMSNorm
    vocabulary: Vocabulary

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.vocabulary.logits(self.norm(hidden))

    def cross_entropy(self, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        return self.vocabulary.cross_entropy(self.norm(hidden), targets.ravel(), weights.ravel())


class Decoder(nnx.Module):
    def __init__(
        self, config: DecoderConfig, blocks: list[Block], norm: RMSNorm, rngs: nnx.Rngs
    ) -> None:
        table = (*config.vocab_rows, config.dim, config.init_std, rngs)
        self.config = config
        self.embedding = Vocabulary(*table)
        self.blocks = nnx.List(blocks)
        self.norm = norm
        self.output = nnx.data(None if config.tie_embeddings else Vocabulary(*table))

    def first(self, batch: TextBatch, dtype: DTypeLike) -> jax.Array:
        return self.embedding.embed(batch.tokens.ravel(), dtype)

    def context(self, batch: TextBatch, keys: jax.Array | None, attention_backend: str) -> Context:
        """`keys` holds one key for each row, or is None to turn dropout off."""
        rotation = Rotation.at(batch.positions, self.config.head_dim, self.config.rope_theta)
        if keys is not None:
            keys = jax.vmap(lambda key: jax.random.split(key, batch.tokens.shape[1]))(keys)
            keys = constrain(keys.ravel(), "tokens")
        return Context(rotation, _mask(batch), keys, attention_backend)

    def last(self) -> Head:
        return Head(self.norm, self.output or self.embedding)

    def work(self, batch: TextBatch) -> dict[str, jax.Array]:
        """The tokens in a batch, and the FLOPs of training on them."""
        rows, seq_len = batch.tokens.shape
        tokens = jnp.sum(batch.segments != PADDING)
        pairs = _mask(batch).count_pairs(rows, seq_len, seq_len)
        return {"tokens": tokens, "flops": self.config.training_flops(tokens, pairs)}

    def __call__(self, batch: TextBatch, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """float32 logits `[rows, seq_len, vocab_size]`, with no dropout."""
        hidden, context = self.first(batch, dtype), self.context(batch, None, "auto")
        for layer, block in enumerate(self.blocks):
            hidden = block(hidden, context, layer)
        return self.last().logits(hidden).reshape(*batch.tokens.shape, -1)


def _mask(batch: TextBatch) -> Mask:
    return Mask(causal=True, q_segments=batch.segments, kv_segments=batch.segments)
