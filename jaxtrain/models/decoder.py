"""The decoder that the families share: a first part, its blocks and a last part."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.batch import PADDING, TextBatch
from jaxtrain.layers.context import Context
from jaxtrain.layers.dropout import dropout
from jaxtrain.layers.norm import Norm
from jaxtrain.layers.vocabulary import Vocabulary
from jaxtrain.layers.weights import named_weights
from jaxtrain.models.block import Block
from jaxtrain.models.shape import DecoderConfig
from jaxtrain.parallel.rules import constrain
from kernels_pallas.attention import Mask


class Head(NamedTuple):
    """The last part. It takes the last block's output, `[tokens, dim]`."""

    norm: Norm
    vocabulary: Vocabulary

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.vocabulary.logits(self.norm(hidden))

    def cross_entropy(self, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        return self.vocabulary.cross_entropy(self.norm(hidden), targets.ravel(), weights.ravel())

    def token_losses(self, hidden: jax.Array, targets: jax.Array) -> jax.Array:
        losses = self.vocabulary.token_losses(self.norm(hidden), targets.ravel())
        return losses.reshape(targets.shape)


class Decoder(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        block: Callable[[nnx.Rngs], Block],
        norm: Norm,
        rngs: nnx.Rngs,
        *,
        embedding_scale: float = 1.0,
        fixed_token: int | None = None,
    ) -> None:
        def table(rows: int | None) -> Vocabulary:
            return Vocabulary(*config.padded(rows), config.dim, config.init_std, rngs)

        self.config, self.embedding_scale, self.fixed_token = config, embedding_scale, fixed_token
        self.blocks = nnx.List(_like_blocks(block, config.layers, rngs))
        for layer, built in enumerate(self.blocks):
            built.attention.window = config.window_at(layer)
            built.attention.rope = config.rope_at(layer)
        self.embedding = table(config.vocab_size)
        self.positions = nnx.data(None if config.rope_at(0) else table(config.max_positions))
        self.norm = norm
        self.output = nnx.data(None if config.tie_embeddings else table(config.vocab_size))

    def context(self, batch: TextBatch, keys: jax.Array | None, attention_backend: str) -> Context:
        """`keys` holds one key for each row, or is None to turn dropout off."""
        ropes = tuple(
            dict.fromkeys(filter(None, map(self.config.rope_at, range(len(self.blocks)))))
        )
        rotations = tuple(rope.at(batch.positions) for rope in ropes)
        if keys is not None:
            keys = jax.vmap(lambda key: jax.random.split(key, batch.tokens.shape[1]))(keys)
            keys = constrain(keys.ravel(), "tokens")
        return Context(batch.tokens.shape, ropes, rotations, _mask(batch), keys, attention_backend)

    def first(self, batch: TextBatch, context: Context, dtype: DTypeLike) -> jax.Array:
        tokens = batch.tokens.ravel()
        x = self.embedding.embed(tokens, dtype) * self.embedding_scale
        if self.fixed_token is not None:
            x = jnp.where(tokens[:, None] == self.fixed_token, jax.lax.stop_gradient(x), x)
        if self.positions is not None:
            x += self.positions.embed(batch.positions.ravel(), dtype)
        return dropout(x, self.config.embedding_dropout, context.dropout_keys, site=0)

    def last(self) -> Head:
        return Head(self.norm, self.output or self.embedding)

    def work(self, batch: TextBatch, frozen: Collection[str] = ()) -> dict[str, jax.Array]:
        """The tokens in a batch, and the matmul FLOPs of a forward and of a backward pass.

        Work that is repeated to save memory is not counted.
        """
        config, (rows, length) = self.config, batch.tokens.shape
        weights = named_weights(self).items()
        sizes = {name: w.size for name, w in weights if w.ndim > 1 and not name.endswith(".table")}
        sizes["output.table" if self.output else "embedding.table"] = (
            self.embedding.size * config.dim
        )
        every, trained = sum(sizes.values()), sum(sizes[name] for name in sizes.keys() - {*frozen})
        tokens = jnp.sum(batch.segments != PADDING)
        pairs = sum(
            layers * replace(_mask(batch), window=window).count_pairs(rows, length, length)
            for window, layers in Counter(config.windows(length)).items()
        )
        attention = 4.0 * config.heads * config.head_dim * pairs
        return {
            "tokens": tokens,
            "forward": 2.0 * every * tokens + attention,
            "backward": 2.0 * (every + trained) * tokens + 2 * attention,
        }

    def __call__(self, batch: TextBatch, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """float32 logits `[rows, seq_len, vocab_size]`, with no dropout."""
        context = self.context(batch, None, "auto")
        hidden = self.first(batch, context, dtype)
        for layer, block in enumerate(self.blocks):
            hidden = block(hidden, context, layer)
        return self.last().logits(hidden).reshape(*batch.tokens.shape, -1)


def _like_blocks(make: Callable[[nnx.Rngs], Block], count: int, rngs: nnx.Rngs) -> list[Block]:
    """Blocks with independent weights, drawn together: apart, they take minutes to compile."""
    stacked = jax.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
    stacked = jax.lax.optimization_barrier(stacked)  # Or XLA repeats the drawing in every slice.
    return [jax.tree.map(itemgetter(layer), stacked) for layer in range(count)]


def _mask(batch: TextBatch) -> Mask:
    return Mask(causal=True, q_segments=batch.segments, kv_segments=batch.segments)
