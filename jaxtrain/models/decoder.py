"""The decoder that the families share: an embedding, its blocks and an output head."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import PADDING, TextBatch, count_tokens
from jaxtrain.core.errors import UserError
from jaxtrain.core.patterns import PROJECTOR, TEXT, TOWER, part_of
from jaxtrain.core.pictures import Pictures, pictures_of
from jaxtrain.models.block import Block, Stream, draw_blocks
from jaxtrain.models.block_execution import execute_blocks
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.decoder_context import decoder_context
from jaxtrain.models.decoder_work import mixing_flops, text_sizes, text_work
from jaxtrain.models.layers.context import Context, Execution
from jaxtrain.models.layers.dropout import dropout
from jaxtrain.models.layers.linear import dropping
from jaxtrain.models.layers.moe import MoE
from jaxtrain.models.layers.norm import Norm
from jaxtrain.models.layers.router import Aux, load_metrics
from jaxtrain.models.layers.score_head import ScoreHead, Scores
from jaxtrain.models.layers.vocabulary import Vocabulary
from jaxtrain.models.predictions import FusedHead
from jaxtrain.models.protocol import Model
from jaxtrain.models.towers.patches import Patches
from jaxtrain.models.towers.placing import FEATURES, Features, in_order, placed, sequence_keys
from jaxtrain.models.towers.projector import Projector
from jaxtrain.models.towers.tower import Tower
from jaxtrain.models.towers.work import picture_sizes, picture_work
from jaxtrain.parallel.rules import Names, constrain, shards

MakeBlock = Callable[[nnx.Rngs], Block]

_TOWER_STREAM = 2**31 - 2
"""No other weight's first value depends on having a tower, whose keys are told apart by this."""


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
        picture_scale: float = 1.0,
        fixed_token: int | None = None,
        logit_cap: float | None = None,
    ) -> None:
        def table(size: int | None) -> Vocabulary:
            return Vocabulary(*config.padded(size), config.dim, config.init_std, rngs)

        self.config, self.embedding_scale, self.fixed_token = config, embedding_scale, fixed_token
        self.blocks = nnx.List(draw_blocks(blocks, rngs))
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
        tower = projector = None
        if config.vision:
            own = nnx.Rngs(jax.random.fold_in(rngs.params.key[...], _TOWER_STREAM))
            tower, projector = Tower(config.vision, own), Projector(config.vision, config.dim, own)
        self.tower, self.projector = nnx.data(tower), nnx.data(projector)
        self.picture_scale = picture_scale

    def context(self, batch: TextBatch, keys: jax.Array | None, execution: Execution) -> Context:
        return decoder_context(self.config, batch, keys, execution)

    def embed(self, batch: TextBatch, context: Context) -> Stream:
        x = self.look_up(self.embedding, batch.tokens, context) * self.embedding_scale
        early: list[jax.Array] = []
        if pictures := pictures_of(batch):
            drops = any(dropping(part) for part in (self.tower, self.projector) if part)
            keys = sequence_keys(context) if drops else None
            features = batch.extras.get(FEATURES) or self.encode_pictures(
                pictures, context.execution, keys
            )
            seen, *early = (placed(each, pictures.sources, context) for each in features)
            is_text = in_order(pictures.sources == PADDING, context)[:, None]
            x = constrain(jnp.where(is_text, x, seen * self.picture_scale), "tokens", None)
        if self.positions is not None:
            x += self.positions.embed(in_order(batch.positions, context), x.dtype)
        x = dropout(x, self.config.embedding_dropout, context.dropout_keys, site=0)
        return Stream(x, {}, additions=tuple(early))

    def encode_pictures(
        self, pictures: Pictures, execution: Execution, keys: jax.Array | None = None
    ) -> Features:
        """Runs the tower and the projector. In training, each sequence has one of `keys`."""
        if self.tower is None or self.projector is None:
            raise UserError("the batch has pictures, and the model no tower; set model.vision")
        config, (rows, room) = self.tower.config, pictures.segments.shape
        config.check_mesh(self.config.dim)
        patches = Patches.of(pictures, config, keys)
        states = self.tower(patches, replace(execution, context_strategy="all_gather"))
        projected = self.projector(states, patches.keys)
        return tuple(patches.by_row(x, config, rows, room) for x in projected)

    def look_up(self, table: Vocabulary, tokens: jax.Array, context: Context) -> jax.Array:
        """The rows `[tokens, features]` of the ids `[batch, seq_len]`, in the blocks' order."""
        tokens = in_order(tokens, context)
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

        def with_own(
            block: nnx.Module, pair: tuple, context: Context, layer: jax.Array | int
        ) -> tuple:
            return self.run_block(block, pair[0]._replace(by_layer=pair[1]), context, layer)

        # In a scan's carry, all the layers' inputs would be saved for every layer.
        x, carried, by_layer, additions = hidden
        after = {at: partial(_added, each) for at, each in enumerate(additions)}
        inputs: Sequence[jax.Array] = ()
        if by_layer is not None:
            own = jax.lax.dynamic_slice_in_dim(by_layer, first_layer, len(blocks), axis=1)
            inputs = jnp.unstack(own, axis=1)
        run = with_own if inputs else self.run_block
        hidden, aux = execute_blocks(
            run, blocks, Stream(x, carried), context, execution, first_layer, inputs, after
        )
        return hidden._replace(by_layer=by_layer, additions=additions[len(blocks) :]), aux

    def _run_on_caches(self, hidden: Stream, context: Context) -> tuple[Stream, list[Aux]]:
        """All the blocks in generation. Each replaces its own cache's pools."""

        @jax.jit  # So that like blocks are traced once.
        def run(block: nnx.Module, hidden: Stream, context: Context) -> tuple:
            return *self.run_block(block, hidden, context, 0), context.cache

        by_layer, caches, aux = hidden.by_layer, context.caches, list[Aux]()
        additions, hidden = hidden.additions, hidden._replace(additions=())
        for layer, (block, own) in enumerate(zip(self.blocks, caches, strict=True)):
            source = block.attention.source if block.attention else None
            cache = own if source is None else caches[source]
            hidden = hidden._replace(by_layer=None if by_layer is None else by_layer[:, layer])
            hidden, routed, updated = run(block, hidden, replace(context, cache=cache, caches=()))
            aux.append(routed)
            if layer < len(additions):
                hidden = _added(additions[layer], hidden)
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
        return first | {TOWER, PROJECTOR}, {"norm", "output", "score"}

    def weight_axes(self, path: str, shape: tuple[int, ...], names: Names) -> Names:
        """The layers name every axis, and the config has checked that the mesh divides them.

        A tower's are checked only if it runs. Until then, it is whole where it does not divide.
        """
        if part_of(path) == TEXT:
            return names
        pairs = zip(names, shape, strict=True)
        return tuple(name if name and size % shards(name) == 0 else None for name, size in pairs)

    def observe(self, aux: list[Aux]) -> dict[str, jax.Array]:
        """Moves the routers' load-balancing biases, and gives the experts' loads as metrics."""
        for block, own in zip(self.blocks, aux, strict=True):
            if isinstance(block.mlp, MoE):
                block.mlp.router.rebalance(own["load"])
        return load_metrics(aux)

    def work(self, batch: TextBatch, frozen: Collection[str] = ()) -> dict[str, jax.Array]:
        """The tokens in a batch, and the matmul FLOPs of a forward and of a backward pass."""
        forward, backward = text_work(self.matrix_sizes(), self.config, frozen, batch)
        if (vision := self.config.vision) and (pictures := pictures_of(batch)):
            ahead, back = picture_work(picture_sizes(self, vision), vision, frozen, pictures)
            forward, backward = forward + ahead, backward + back
        return {"tokens": count_tokens(batch), "forward": forward, "backward": backward}

    @property
    def width(self) -> int:
        mixers = (block.attention for block in self.blocks if block.attention is not None)
        sources = {mixer.source for mixer in mixers if mixer.source is not None}
        shared = filter(None, map(self.config.attention_at, sources))
        return self.config.dim + sum(s.kv_heads * (s.key_dim + s.value_dim) for s in shared)

    def matrix_sizes(self) -> dict[str, float]:
        return text_sizes(self, self.config, self.embedding.size)

    def mixing_flops(self, layer: int, length: int) -> float:
        return mixing_flops(self.config, layer, length)


def _added(addition: jax.Array, stream: Stream) -> Stream:
    return stream._replace(x=constrain(stream.x + addition, "tokens", None))
