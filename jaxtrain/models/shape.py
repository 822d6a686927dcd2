"""The sizes that every decoder has, and what follows from them."""

import math
from typing import Any, Self

from pydantic import Field, model_validator

from jaxtrain.errors import divisors
from jaxtrain.layers.attention import spread_kv_heads
from jaxtrain.parallel.rules import check_divides, shards
from jaxtrain.section import BelowOne, Count, Positive, Section
from kernels_pallas.attention import Call


def _follows_from_others() -> Any:
    """A key that may be left out, and that a validator then fills in."""
    return Field(default=None)


class DecoderConfig(Section):
    family: str
    layers: Count
    """Blocks in the decoder."""
    dim: Count
    """Width of the residual stream."""
    heads: Count
    """Query heads."""
    kv_heads: Count = _follows_from_others()
    """Key and value heads. By default `heads`."""
    head_dim: Count = _follows_from_others()
    """Width of a head. By default `dim / heads`."""
    mlp_dim: Count = _follows_from_others()
    """Width inside the MLP. By default 8/3 of `dim`, rounded up to a multiple of 64."""
    vocab_size: Count | None = None
    """By default the tokenizer's."""
    tie_embeddings: bool = False
    """Whether the output head is the embedding."""
    dropout: BelowOne = 0.0
    """Rate on the outputs of attention and of the MLP."""
    rope_theta: Positive = 10000.0
    """Base of RoPE's wavelengths."""
    norm_eps: Positive = 1e-5
    """Added to the mean square in each norm."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.head_dim is None and self.dim % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.dim={self.dim}; "
                f"use {divisors(self.dim)}, or set model.head_dim"
            )
        mlp_dim = 64 * math.ceil(self.dim * 8 / 3 / 64)
        self.fill(kv_heads=self.heads, head_dim=self.dim // self.heads, mlp_dim=mlp_dim)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}; "
                f"use {divisors(self.heads)}"
            )
        if self.head_dim % 2:
            raise ValueError(f"RoPE needs an even model.head_dim; found {self.head_dim}")
        return self

    @property
    def vocab_rows(self) -> tuple[int, int]:
        """The vocabulary's size, and that size padded to suit any mesh that divides the heads."""
        assert self.vocab_size is not None, "the tokenizer has not given the vocabulary's size"
        return self.vocab_size, self.vocab_size + -self.vocab_size % math.lcm(64, self.heads)

    def check_mesh(self) -> None:
        """Refuses an ambient mesh that does not divide this model."""
        check_divides("heads", self.heads, f"model.heads={self.heads}")
        kv_dim = self.kv_heads * self.head_dim
        check_divides("heads", kv_dim, f"model.kv_heads × model.head_dim = {kv_dim}")
        check_divides("mlp", self.mlp_dim, f"model.mlp_dim={self.mlp_dim}")
        check_divides("embed", self.dim, f"model.dim={self.dim}")

    def attention_call(self, rows: int, seq_len: int, dtype: str) -> Call:
        """What each device of the ambient mesh asks of the kernel, for a microbatch of `rows`."""
        return Call(
            batch=rows // shards("batch"),
            q_len=seq_len,
            kv_len=seq_len,
            heads=self.heads // shards("heads"),
            kv_heads=spread_kv_heads(self.kv_heads) // shards("heads"),
            head_dim=self.head_dim,
            value_dim=self.head_dim,
            dtype=dtype,
            causal=True,
            segments=True,
        )

    def training_flops(self, tokens: Any, pairs: Any) -> Any:
        """Matmul FLOPs, forward and backward, given the query-key pairs that the mask shows.

        Work that is repeated to save memory is not counted.
        """
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        weights = self.dim * (self.layers * (attention + 3 * self.mlp_dim) + self.vocab_rows[0])
        return 6.0 * weights * tokens + 12.0 * self.layers * self.heads * self.head_dim * pairs
