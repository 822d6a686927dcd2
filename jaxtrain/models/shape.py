"""The settings that every decoder has, and what follows from them."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from jaxtrain.errors import divisors
from jaxtrain.layers.attention import binding_window, spread_kv_heads
from jaxtrain.layers.rope import Rope
from jaxtrain.parallel.rules import check_divides, shards
from jaxtrain.section import BelowOne, Count, Positive, Section, Several, Text, derived
from kernels_pallas.attention import Call

Theta = Annotated[float, Field(gt=1)]


class DecoderConfig(Section):
    is_gated: ClassVar[bool] = True
    """Whether the MLP has a gate."""

    family: str
    pretrained: Text | None = None
    """A hub name, `name@revision` or a folder. It gives the weights, and the other keys."""
    ignore: Several[Text] = ()
    """Settings in its `config.json` to pass over, which would otherwise be refused."""
    layers: Count
    """Blocks in the decoder."""
    dim: Count
    """Width of the residual stream."""
    heads: Count
    """Query heads."""
    kv_heads: Count = derived()
    """Key and value heads. By default `heads`."""
    head_dim: Count = derived()
    """Width of a head. By default `dim / heads`."""
    mlp_dim: Count = derived()
    """Width inside the MLP. By default 4 × `dim` or, if gated, 8/3 × `dim` rounded up to 64s."""
    vocab_size: Count | None = None
    """By default the tokenizer's."""
    max_positions: Count | None = None
    """The longest text that the model is meant for. By default `data.seq_len`."""
    tie_embeddings: bool = False
    """Whether the output head is the embedding."""
    dropout: BelowOne = 0.0
    """Rate on the outputs of attention and of the MLP."""
    attention_dropout: BelowOne = 0.0
    """Rate on attention's weights. Above 0, training uses no kernel and holds them all."""
    embedding_dropout: BelowOne = 0.0
    """Rate on the first block's input."""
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
        mlp_dim = 64 * math.ceil(self.dim * 8 / 3 / 64) if self.is_gated else 4 * self.dim
        self.fill(kv_heads=self.heads, head_dim=self.dim // self.heads, mlp_dim=mlp_dim)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}; "
                f"use {divisors(self.heads)}"
            )
        if (rope := self.rope_at(0)) and (rope.dim % 2 or not rope.dim):
            raise ValueError(
                f"RoPE turns pairs of features, and would get {rope.dim} of "
                f"model.head_dim={self.head_dim}; make that number even"
            )
        return self

    def rope_at(self, layer: int) -> Rope | None:
        """None for a model that learns its positions."""
        return None

    def window_at(self, layer: int) -> int | None:
        return None

    def head_dims(self) -> tuple[int, int]:
        """The width of a head's queries and keys, and that of its values."""
        return self.head_dim, self.head_dim

    def has_dense_layer(self) -> bool:
        return True

    def cautions(self, has_buffers: bool) -> Iterator[str]:
        """Settings that are allowed, and will not do what a user may expect."""
        yield from ()

    def active_sizes(self, weights: dict[str, Any]) -> dict[str, float]:
        """How many elements of each weight one token meets."""
        return {name: weight.size for name, weight in weights.items()}

    def windows(self, length: int) -> list[int | None]:
        """Each layer's, in rows of this length."""
        return [binding_window(self.window_at(layer), length) for layer in range(self.layers)]

    def padded(self, rows: int | None) -> tuple[int, int]:
        """A table's rows, and their count padded to suit any mesh that divides the heads."""
        assert rows is not None, "the data has not settled the model's sizes"
        return rows, rows + -rows % math.lcm(64, self.heads)

    def check_mesh(self) -> None:
        """Refuses an ambient mesh that does not divide this model."""
        check_divides("heads", self.heads, f"model.heads={self.heads}")
        kv_dim = self.kv_heads * self.head_dim
        check_divides("heads", kv_dim, f"model.kv_heads × model.head_dim = {kv_dim}")
        if self.has_dense_layer():
            check_divides("mlp", self.mlp_dim, f"model.mlp_dim={self.mlp_dim}")
        check_divides("embed", self.dim, f"model.dim={self.dim}")

    def attention_calls(self, rows: int, seq_len: int, dtype: str) -> list[Call]:
        """What each device of the ambient mesh asks of the kernel, for a microbatch of `rows`."""
        return [
            Call(
                batch=rows // shards("batch"),
                q_len=seq_len,
                kv_len=seq_len,
                heads=self.heads // shards("heads"),
                kv_heads=spread_kv_heads(self.kv_heads) // shards("heads"),
                head_dim=self.head_dim,
                value_dim=self.head_dims()[1],
                dtype=dtype,
                causal=True,
                window=window,
                segments=True,
            )
            for window in dict.fromkeys(self.windows(seq_len))
        ]
