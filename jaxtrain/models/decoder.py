"""The decoder that the families share: an embedding, its blocks and an output head."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import LOGIT_COUNTS, TextBatch, count_tokens
from jaxtrain.core.stacks import unstack
from jaxtrain.models.block import Block, Stream
from jaxtrain.models.block_execution import execute_blocks
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.decoder_context import decoder_context, document_mask
from jaxtrain.models.layers.context import Context, Execution
from jaxtrain.models.layers.distinct_tokens import DISTINCT_COUNTS
from jaxtrain.models.layers.dropout import dropout
from jaxtrain.models.layers.moe import MoE
from jaxtrain.models.layers.norm import Norm
from jaxtrain.models.layers.rng_streams import GroupedRngs
from jaxtrain.models.layers.router import Aux, load_metrics
from jaxtrain.models.layers.score_head import SCORE, ScoreHead, Scores
from jaxtrain.models.layers.vocabulary import Vocabulary
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.predictions import FusedHead
from jaxtrain.models.protocol import Model
from jaxtrain.parallel.rules import Names

MakeBlock = Callable[[nnx.Rngs], Block]


class Decoder(Model):
    """A decoder-only language model, or a reward model. Its blocks pass a `Stream`."""

    blocks: Sequence[Block]
    hidden_axes = ("tokens", None)
    is_built_in = True

    def __init__(
        self,
        config: DecoderConfig,
        blocks: Sequence[MakeBlock],
        norm: Norm,
        rngs: nnx.Rngs,
        *,
        embedding_scale: float = 1.0,
        fixed_token: int | None = None,
        logit_cap: float | None = None,
    ) -> None:
        def table(size: int | None) -> Vocabulary:
            return Vocabulary(*config.padded(size), config.dim, config.init_std, rngs)

        self.config, self.embedding_scale, self.fixed_token = config, embedding_scale, fixed_token
        self.blocks = nnx.List(_draw_blocks(blocks, rngs))
        for layer, built in enumerate(self.blocks):
            if built.attention is not None:
                built.attention.window = config.window_at(layer)
                built.attention.rope = config.rope_at(layer)
        self.embedding = table(config.vocab_size)
        self.positions = nnx.data(table(config.max_positions) if config.learns_positions else None)
        self.norm, self.logit_cap = norm, logit_cap
        has_output = not (config.tie_embeddings or config.head)
        self.output = nnx.data(table(config.vocab_size) if has_output else None)
        self.score = nnx.data(ScoreHead(config.dim, config.init_std, rngs) if config.head else None)

    def context(self, batch: TextBatch, keys: jax.Array | None, execution: Execution) -> Context:
        return decoder_context(self.config, batch, keys, execution)

    def embed(self, batch: TextBatch, context: Context) -> Stream:
        split, dtype = context.execution.context_parallel.split, jnp.dtype(context.execution.dtype)
        x = self.look_up(self.embedding, batch.tokens, context) * self.embedding_scale
        if self.positions is not None:
            x += self.positions.embed(
                context.distinct.select(split(batch.positions).ravel()), dtype
            )
        return Stream(dropout(x, self.config.embedding_dropout, context.dropout_keys, site=0), {})

    def look_up(self, table: Vocabulary, tokens: jax.Array, context: Context) -> jax.Array:
        """The rows `[tokens, features]` of the ids `[batch, seq_len]`, in the blocks' order."""
        tokens = context.distinct.select(context.execution.context_parallel.split(tokens).ravel())
        x = table.embed(tokens, jnp.dtype(context.execution.dtype))
        if self.fixed_token is None:
            return x
        return jnp.where(tokens[:, None] == self.fixed_token, jax.lax.stop_gradient(x), x)

    def run_block(
        self, block: nnx.Module, hidden: Stream, context: Context, layer: jax.Array | int
    ) -> tuple[Stream, Aux]:
        return block(hidden, context, layer)

    def run_blocks(
        self,
        blocks: Sequence[nnx.Module],
        hidden: Stream,
        context: Context,
        execution: Execution,
        first_layer: jax.Array | int,
    ) -> tuple[Stream, list[Aux]]:
        if context.caches:
            return self._run_on_caches(hidden, context)
        if (by_layer := hidden.by_layer) is None:
            return super().run_blocks(blocks, hidden, context, execution, first_layer)

        def run(block: nnx.Module, pair: tuple, context: Context, layer: jax.Array | int) -> tuple:
            return self.run_block(block, pair[0]._replace(by_layer=pair[1]), context, layer)

        # In a scan's carry, all the layers' inputs would be saved for every layer.
        own = jax.lax.dynamic_slice_in_dim(by_layer, first_layer, len(blocks), axis=1)
        hidden, inputs = hidden._replace(by_layer=None), jnp.unstack(own, axis=1)
        hidden, aux = execute_blocks(run, blocks, hidden, context, execution, first_layer, inputs)
        return hidden._replace(by_layer=by_layer), aux

    def _run_on_caches(self, hidden: Stream, context: Context) -> tuple[Stream, list[Aux]]:
        """All the blocks in generation. Each replaces its own cache's pools."""

        @jax.jit  # So that like blocks are traced once.
        def run(block: nnx.Module, hidden: Stream, context: Context) -> tuple:
            return *self.run_block(block, hidden, context, 0), context.cache

        by_layer, caches, aux = hidden.by_layer, context.caches, list[Aux]()
        for layer, (block, own) in enumerate(zip(self.blocks, caches, strict=True)):
            source = block.attention.source if block.attention else None
            cache = own if source is None else caches[source]
            hidden = hidden._replace(by_layer=None if by_layer is None else by_layer[:, layer])
            hidden, routed, updated = run(block, hidden, replace(context, cache=cache, caches=()))
            aux.append(routed)
            if source is None:
                own.pools = updated.pools
        return hidden, aux

    def head(self, hidden: Stream, context: Context) -> FusedHead | Scores:
        if (score := self.score) is None:
            return self.predictions(hidden, context)
        execution, pieces = context.execution, context.shape[0]
        scores = execution.map_chunks(lambda x: score(self.norm(x)), hidden.x)
        scores = execution.context_parallel.unsplit(
            context.distinct.repeat(scores)[:, None], pieces
        )
        rows = pieces // execution.context_parallel.devices
        return Scores(scores.reshape(rows, -1), self.config.score_padding)

    def predictions(self, hidden: Stream, context: Context) -> FusedHead:
        """A language model's head."""
        execution, pieces = context.execution, context.shape[0]
        x = execution.context_parallel.unsplit(context.distinct.repeat(hidden.x), pieces=pieces)
        size, table = pieces // execution.context_parallel.devices, self.output or self.embedding
        return FusedHead(x, size, self.norm, table, self.logit_cap, execution)

    def kept_to_ends(self) -> tuple[set[str], set[str]]:
        first = {"positions"} if self.config.has_tied_head else {"positions", "embedding"}
        return first, {"norm", "output", "score"}

    def weight_axes(self, path: str, shape: tuple[int, ...], names: Names) -> Names:
        """The layers name every axis, and the config has checked that the mesh divides them."""
        return names

    def observe(self, aux: list[Aux]) -> dict[str, jax.Array]:
        """Moves the routers' load-balancing biases, and gives the experts' loads as metrics."""
        for block, own in zip(self.blocks, aux, strict=True):
            if isinstance(block.mlp, MoE):
                block.mlp.router.rebalance(own["load"])
        return load_metrics(aux)

    def work(self, batch: TextBatch, frozen: Collection[str] = ()) -> dict[str, jax.Array]:
        """The tokens in a batch, and the matmul FLOPs of a forward and of a backward pass.

        These are model FLOPs, as MFU needs: neither recomputation nor inactive experts count,
        and a shared prefix counts once.
        """
        config, length = self.config, batch.tokens.shape[1]
        sizes, tokens = self.matrix_sizes(), count_tokens(batch)
        computed = batch.extras.get(DISTINCT_COUNTS, tokens).sum()
        scored = batch.extras.get(LOGIT_COUNTS, computed).sum()

        def products(names: Collection[str]) -> jax.Array:
            head = sum(sizes[name] for name in names if name.endswith(".table"))
            return (
                2.0 * (sum(sizes[name] for name in names) - head) * computed + 2.0 * head * scored
            )

        total, trained = products(sizes), products(sizes.keys() - {*frozen})
        attention = jnp.float32(0)
        for each, layers in Counter(config.attention_layers(length)).items():
            pairs = each.count_pairs(document_mask(config, batch))
            attention += 2.0 * layers * config.heads * (each.key_dim + each.value_dim) * pairs
        attention += sum(each.flops for each in config.linear_layers()) * tokens
        return {
            "tokens": tokens,
            "forward": total + attention,
            "backward": total + trained + 2 * attention,
        }

    @property
    def width(self) -> int:
        mixers = (block.attention for block in self.blocks if block.attention is not None)
        sources = {mixer.source for mixer in mixers if mixer.source is not None}
        shared = filter(None, map(self.config.attention_at, sources))
        return self.config.dim + sum(s.kv_heads * (s.key_dim + s.value_dim) for s in shared)

    def matrix_sizes(self) -> dict[str, float]:
        weights = named_weights(self).items()
        head = "embedding" if self.config.has_tied_head else "output"
        tables = {name for name, each in vars(self).items() if isinstance(each, Vocabulary)}
        looked_up = (".table", *(f"{name}.adapter.b" for name in tables - {head}))
        matrices = {name: w for name, w in weights if w.ndim > 1 and not name.endswith(looked_up)}
        logits = {f"{head}.table": self.embedding.size * self.config.dim}
        scores = {SCORE: self.config.dim}
        return self.config.active_sizes(matrices) | (scores if self.score else logits)

    def mixing_flops(self, layer: int, length: int) -> float:
        if recurrence := self.config.linear_attention_at(layer):
            return recurrence.flops
        if not (each := self.config.attention_at(layer)):
            return 0.0
        pairs = each.mean_keys(length)
        return 2.0 * self.config.heads * (each.key_dim + each.value_dim) * pairs


def _draw_blocks(makers: Sequence[MakeBlock], rngs: nnx.Rngs) -> list[Block]:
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
