"""Llama (Touvron et al., 2023): RMSNorm, RoPE, grouped-query attention and SwiGLU."""

from typing import Literal

from flax import nnx

from jaxtrain.layers.attention import Attention
from jaxtrain.layers.mlp import SwiGLU
from jaxtrain.layers.norm import RMSNorm
from jaxtrain.models.decoder import Block, Decoder, like_blocks
from jaxtrain.models.shape import DecoderConfig


class LlamaConfig(DecoderConfig):
    family: Literal["llama"] = "llama"

    def build(self, rngs: nnx.Rngs) -> Decoder:
        # Each block adds twice to the residual stream; this keeps its variance free of the depth.
        std, out_std = self.init_std, self.init_std / (2 * self.layers) ** 0.5
        heads = (self.heads, self.kv_heads, self.head_dim)

        def block(rngs: nnx.Rngs) -> Block:
            return Block(
                attention_norm=RMSNorm(self.dim, self.norm_eps),
                attention=Attention(self.dim, *heads, std=std, out_std=out_std, rngs=rngs),
                mlp_norm=RMSNorm(self.dim, self.norm_eps),
                mlp=SwiGLU(self.dim, self.mlp_dim, std=std, out_std=out_std, rngs=rngs),
                dropout=self.dropout,
            )

        blocks = like_blocks(block, self.layers, rngs)
        return Decoder(self, blocks, RMSNorm(self.dim, self.norm_eps), rngs)
