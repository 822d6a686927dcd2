"""A decoder with per-layer embeddings: every block gets a small embedding of each token."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import pictures_of
from jaxtrain.models.block import Stream
from jaxtrain.models.decoder import Decoder, MakeBlock
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.layers.context import Context
from jaxtrain.models.layers.linear import Linear
from jaxtrain.models.layers.norm import Norm, RMSNorm
from jaxtrain.models.layers.vocabulary import Vocabulary
from jaxtrain.parallel.rules import constrain


class LayerEmbeddingDecoder(Decoder):
    """Each block's input of `width` features mixes a look-up with a projection of the embedding.

    One table holds all the layers' embeddings side by side, so a token is looked up once.
    """

    def __init__(
        self,
        config: DecoderConfig,
        blocks: Sequence[MakeBlock],
        norm: Norm,
        rngs: nnx.Rngs,
        *,
        width: int,
        **options: Any,
    ) -> None:
        super().__init__(config, blocks, norm, rngs, **options)
        features, std = len(blocks) * width, config.init_std
        self.layer_embedding = Vocabulary(*config.padded(config.vocab_size), features, std, rngs)
        self.layer_projection = Linear((config.dim, features), ("embed", "mlp"), std, rngs)
        self.layer_projection_norm = RMSNorm(width, config.norm_eps)

    def embed(self, batch: TextBatch, context: Context) -> Stream:
        stream = super().embed(batch, context)
        shape = (len(stream.x), len(self.blocks), -1)
        tokens = batch.tokens
        if pictures := pictures_of(batch):  # As in transformers, theirs is the padding token's row.
            tokens = jnp.where(pictures.sources == PADDING, tokens, self.fixed_token or 0)
        rows = self.look_up(self.layer_embedding, tokens, context).reshape(shape)
        projected = constrain(self.layer_projection(stream.x), "tokens", None).reshape(shape)
        projected = self.layer_projection_norm(projected * self.config.dim**-0.5)
        by_layer = (projected + rows * rows.shape[2] ** 0.5) * 2**-0.5
        return stream._replace(by_layer=constrain(by_layer, "tokens", None, None))

    @property
    def width(self) -> int:
        return super().width + self.layer_projection.kernel.shape[1]

    def kept_to_ends(self) -> tuple[set[str], set[str]]:
        first, last = super().kept_to_ends()
        return first | {"layer_embedding", "layer_projection", "layer_projection_norm"}, last
