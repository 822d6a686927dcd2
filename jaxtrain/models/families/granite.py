"""Granite (IBM, 2024): Llama with the four multipliers of the maximal update parametrisation."""

from typing import ClassVar, Literal

from flax import nnx

from jaxtrain.core.section import Positive, derived
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.families import llama
from jaxtrain.models.families.base import AttentionOptions, BlockOptions, DecoderOptions
from jaxtrain.models.hf.mapping import Mapping
from jaxtrain.models.hf.settings import Same
from jaxtrain.models.layers.norm import RMSNorm

_SCALES = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


class GraniteConfig(llama.OptionalBiases):
    family: Literal["granite"] = "granite"
    embedding_multiplier: Positive = 1.0
    """The factor on the embeddings."""
    residual_multiplier: Positive = 1.0
    """The factor on what attention and the MLP add to the residual stream."""
    attention_multiplier: Positive = derived()
    """The factor on attention's scores. By default 1 / √`head_dim`."""
    logits_scaling: Positive = 1.0
    """The divisor of the logits."""

    hf: ClassVar = Mapping(
        "granite",
        "GraniteForCausalLM",
        (
            *llama.settings(max_positions=2048, kv_heads=None),
            *llama.BIASES,
            *(Same(key, key, 1.0) for key in _SCALES),
        ),
        llama.MODULES,
    )

    def model_post_init(self, context: object) -> None:
        self.fill(attention_multiplier=(self.head_dim or self.dim / self.heads) ** -0.5)

    def build(self, rngs: nnx.Rngs) -> Decoder:
        decoder = super().build(rngs)
        # The head is linear, so this scales the logits on every path, the fused losses included.
        decoder.norm = RMSNorm(self.dim, self.norm_eps, gain=1 / self.logits_scaling)
        return decoder

    def decoder_options(self) -> DecoderOptions:
        scale = self.embedding_multiplier
        return {**super().decoder_options(), "embedding_scale": scale, "picture_scale": scale}

    def block_options(self) -> BlockOptions:
        return {"residual_scale": self.residual_multiplier}

    def attention_options(self) -> AttentionOptions:
        return {**super().attention_options(), "scale": self.attention_multiplier}
