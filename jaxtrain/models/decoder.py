"""The decoder that the families share: a first part, its blocks and a last part."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.batch import PADDING, TextBatch
from jaxtrain.layers.context import Context
from jaxtrain.layers.dropout import dropout
from jaxtrain.layers.moe import MoE
from jaxtrain.layers.norm import Norm
from jaxtrain.layers.router import Tally, load_metrics
from jaxtrain.layers.vocabulary import Vocabulary
from jaxtrain.layers.weights import named_weights
from jaxtrain.models.block import Block
from jaxtrain.models.shape import DecoderConfig
from jaxtrain.parallel.dispatch import MoeConfig
from jaxtrain.parallel.rules import constrain
from kernels_pallas.attention import Mask

MakeBlock = Callable[[nnx.Rngs], Block]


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
        blocks: Sequence[MakeBlock],
        norm: Norm,
        rngs: nnx.Rngs,
        *,
        embedding_scale: float = 1.0,
        fixed_token: int | None = None,
    ) -> None:
        def table(rows: int | None) -> Vocabulary:
            return Vocabulary(*config.padded(rows), config.dim, config.init_std, rngs)

        self.config, self.embedding_scale, self.fixed_token = config, embedding_scale, fixed_token
        self.blocks = nnx.List(_draw_blocks(blocks, rngs))
        for layer, built in enumerate(self.blocks):
            built.attention.window = config.window_at(layer)
            built.attention.rope = config.rope_at(layer)
        self.embedding = table(config.vocab_size)
        self.positions = nnx.data(None if config.rope_at(0) else table(config.max_positions))
        self.norm = norm
        self.output = nnx.data(None if config.tie_embeddings else table(config.vocab_size))

    def context(
        self, batch: TextBatch, keys: jax.Array | None, attention_backend: str, moe: MoeConfig
    ) -> Context:
        """`keys` holds one key for each row, or is None for no dropout and no dropped tokens."""
        ropes = tuple(
            dict.fromkeys(filter(None, map(self.config.rope_at, range(len(self.blocks)))))
        )
        rotations = tuple(rope.at(batch.positions) for rope in ropes)
        if keys is not None:
            keys = jax.vmap(lambda key: jax.random.split(key, batch.tokens.shape[1]))(keys)
            keys = constrain(keys.ravel(), "tokens")
        shape, mask = batch.tokens.shape, _mask(batch)
        return Context(shape, ropes, rotations, mask, keys, attention_backend, moe)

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

    def observe(self, tallies: list[Tally]) -> dict[str, Any]:
        """Moves the buffers by each block's sums over a step's batch, and gives its metrics."""
        for block, tally in zip(self.blocks, tallies, strict=True):
            if isinstance(block.mlp, MoE):
                block.mlp.router.rebalance(tally["load"])
        return load_metrics(tallies)

    def work(self, batch: TextBatch, frozen: Collection[str] = ()) -> dict[str, jax.Array]:
        """The tokens in a batch, and the matmul FLOPs of a forward and of a backward pass.

        Work that is repeated to save memory is not counted, nor are experts that a token skips.
        """
        config, (rows, length) = self.config, batch.tokens.shape
        weights = named_weights(self).items()
        matrices = {name: w for name, w in weights if w.ndim > 1 and not name.endswith(".table")}
        sizes = config.active_sizes(matrices)
        sizes["output.table" if self.output else "embedding.table"] = (
            self.embedding.size * config.dim
        )
        every, trained = sum(sizes.values()), sum(sizes[name] for name in sizes.keys() - {*frozen})
        tokens = jnp.sum(batch.segments != PADDING)
        pairs = sum(
            layers * replace(_mask(batch), window=window).count_pairs(rows, length, length)
            for window, layers in Counter(config.windows(length)).items()
        )
        attention = 2.0 * config.heads * sum(config.head_dims()) * pairs
        return {
            "tokens": tokens,
            "forward": 2.0 * every * tokens + attention,
            "backward": 2.0 * (every + trained) * tokens + 2 * attention,
        }

    def __call__(self, batch: TextBatch, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """float32 logits `[rows, seq_len, vocab_size]`, with no dropout."""
        context = self.context(batch, None, "auto", MoeConfig())
        hidden = self.first(batch, context, dtype)
        for layer, block in enumerate(self.blocks):
            hidden, _ = block(hidden, context, layer)
        return self.last().logits(hidden).reshape(*batch.tokens.shape, -1)


def _draw_blocks(makers: Sequence[MakeBlock], rngs: nnx.Rngs) -> list[Block]:
    """Like blocks have their weights drawn together: apart, they take minutes to compile."""
    keys = jax.random.split(rngs.params(), len(makers))
    blocks: dict[int, Block] = {}
    for make in dict.fromkeys(makers):
        layers = [layer for layer, other in enumerate(makers) if other == make]
        stacked = jax.vmap(lambda key, make=make: make(nnx.Rngs(key)))(keys[jnp.array(layers)])
        stacked = jax.lax.optimization_barrier(stacked)  # Or XLA draws again for every slice.
        blocks |= {at: jax.tree.map(itemgetter(i), stacked) for i, at in enumerate(layers)}
    return [blocks[layer] for layer in range(len(makers))]


def _mask(batch: TextBatch) -> Mask:
    return Mask(causal=True, q_segments=batch.segments, kv_segments=batch.segments)
