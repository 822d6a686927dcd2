"""The settings that every decoder has, and what follows from them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import jax
from pydantic import Field, model_validator

from jaxtrain.core.batch import offsets_in_segments
from jaxtrain.core.section import (
    BelowOne,
    Count,
    Natural,
    Positive,
    Section,
    Several,
    Text,
    derived,
)
from jaxtrain.core.types import PyTree
from jaxtrain.models.layers.mixer import replicated_kv_heads
from jaxtrain.models.layers.rope import Rope
from jaxtrain.models.layers.self_attention import effective_window, windowed
from jaxtrain.models.linear_attention_config import LinearAttentionConfig
from jaxtrain.models.sizes import Heads, Layers, TableSize, Width, check_divisor
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.parallel.context_attention import STRATEGIES, choose_strategy
from jaxtrain.parallel.rules import check_divides, shards
from kernels_pallas.attention import Call, Mask

Theta = Annotated[float, Field(gt=1)]


class AttentionShape(NamedTuple):
    """What a softmax attention layer's kernel call and FLOPs depend on, beside the query heads."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None
    is_chunked: bool = False
    soft_cap: float | None = None
    has_sinks: bool = False

    def count_pairs(self, mask: Mask) -> jax.Array:
        """The pairs of a query and a key that it sees, under whole sequences' document mask."""
        assert mask.q_segments is not None
        offsets, (sequences, length) = offsets_in_segments(mask.q_segments), mask.q_segments.shape
        own = windowed(mask, offsets, self.window, self.is_chunked)
        return own.count_pairs(sequences, length, length)

    def mean_keys(self, length: int) -> float:
        """How many keys a token sees on average, in a document of this length."""
        window = min(self.window or length, length)
        if not self.is_chunked:
            return window - window * (window - 1) / 2 / length
        chunks, rest = divmod(length, window)
        return (chunks * window * (window + 1) + rest * (rest + 1)) / 2 / length


class DecoderConfig(Section):
    is_gated: ClassVar[bool] = True
    """Whether the MLP has a gate."""
    learns_positions: ClassVar[bool] = False
    """Whether it has learned position embeddings, and so at most `max_positions` tokens."""

    family: str
    pretrained: Text | None = None
    """A Hugging Face name, `name@revision` or a folder. It gives the weights and the other keys."""
    ignore: Several[Text] = ()
    """Keys of the pretrained `config.json` to ignore, which would otherwise be refused."""
    layers: Layers
    """Transformer blocks, at most 1,024. [Every size has a limit](models.md#limits-on-sizes)."""
    dim: Width
    """The hidden size: the width of the residual stream."""
    heads: Heads
    """The number of attention (query) heads."""
    kv_heads: Heads = derived()
    """KV heads, for grouped-query attention. By default `heads`."""
    head_dim: Width = derived()
    """The size of a head. By default `dim / heads`, or twice that in `mamba2`."""
    mlp_dim: Width = derived()
    """The MLP's intermediate size. By default 4 × `dim`; gated, 8/3 × `dim` rounded up to 64s."""
    vocab_size: TableSize | None = None
    """The vocabulary size. By default the tokenizer's."""
    max_positions: Count | None = None
    """The model's context length, or maximum sequence length. By default `data.seq_len`."""
    tie_embeddings: bool = False
    """Whether the output head shares the embedding's weights (weight tying)."""
    head: Literal["score"] | None = None
    """`score` in a [reward model](reward-models.md). `train.objective=reward` sets it."""
    score_padding: Natural | None = None
    """A score is read before any of this token at a text's end: a classifier's `pad_token_id`."""
    dropout: BelowOne = 0.0
    """The dropout rate on the outputs of attention and of the MLP."""
    attention_dropout: BelowOne = 0.0
    """The dropout rate on attention's probabilities. Above 0, training has no flash attention."""
    embedding_dropout: BelowOne = 0.0
    """The dropout rate on the embeddings."""
    norm_eps: Positive = 1e-5
    """The epsilon of RMSNorm or LayerNorm."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    vision: TowerConfig | None = None
    """The vision tower and its projector, through which the model takes [pictures](pictures.md)."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.head_dim is None:
            fix = ", or set model.head_dim"
            check_divisor("model.heads", self.heads, "model.dim", self.dim, fix)
        self.fill(kv_heads=self.heads, head_dim=self.dim // self.heads)
        self.fill(mlp_dim=self.default_mlp_dim())
        check_divisor("model.kv_heads", self.kv_heads, "model.heads", self.heads)
        self.check_ropes()
        if self.vision and (count := len(self.vision.deepstack_layers)) > self.layers:
            raise ValueError(
                f"model.vision.deepstack_layers has {count} layers, each of which is added after "
                f"one of model.layers={self.layers}; list fewer, or raise model.layers"
            )
        if self.score_padding is not None and not self.head:
            raise ValueError("model.score_padding is for model.head=score; set that, or null")
        return self

    @property
    def has_tied_head(self) -> bool:
        """Whether the embedding is the output head too. A reward model has no such head."""
        return self.tie_embeddings and not self.head

    def check_ropes(self) -> None:
        for rope in self.ropes():
            rope.check(self.head_dim)

    def check_layers(self, key: str) -> None:
        """For a validator: refuses a key that lists a layer which the model does not have."""
        if max(getattr(self, key), default=0) >= self.layers:
            raise ValueError(f"model.{key} must be below model.layers={self.layers}")

    def default_mlp_dim(self) -> int | None:
        return 64 * math.ceil(self.dim * 8 / 3 / 64) if self.is_gated else 4 * self.dim

    def rope_at(self, layer: int) -> Rope | None:
        return None

    def ropes(self) -> tuple[Rope, ...]:
        """The layers' distinct kinds of RoPE."""
        return tuple(dict.fromkeys(filter(None, map(self.rope_at, range(self.layers)))))

    @property
    def has_multi_axis_rope(self) -> bool:
        """Whether a picture's tokens have rows and columns, so that the text after it lags."""
        return any(rope.sections for rope in self.ropes())

    @property
    def has_two_way_pictures(self) -> bool:
        """Whether a picture's tokens also see the later ones of that picture."""
        return self.vision is not None and self.vision.two_way

    def window_at(self, layer: int) -> int | None:
        return None

    def linear_attention_at(self, layer: int) -> LinearAttentionConfig | None:
        """The linear attention layer that takes softmax attention's place, if any."""
        return None

    def linear_layers(self) -> list[LinearAttentionConfig]:
        return list(filter(None, map(self.linear_attention_at, range(self.layers))))

    def attention_at(self, layer: int) -> AttentionShape | None:
        """The layer's softmax attention, if it has any."""
        if self.linear_attention_at(layer):
            return None
        return AttentionShape(self.kv_heads, *self.head_dims(), self.window_at(layer))

    def attention_layers(self, length: int) -> list[AttentionShape]:
        """Every softmax attention layer, without any window that covers this sequence length."""
        shapes = filter(None, map(self.attention_at, range(self.layers)))
        return [each._replace(window=effective_window(each.window, length)) for each in shapes]

    def head_dims(self) -> tuple[int, int]:
        """The width of a head's queries and keys, and that of its values."""
        return self.head_dim, self.head_dim

    def has_dense_layer(self) -> bool:
        return True

    def config_warnings(self, has_buffers: bool) -> Iterator[str]:
        """Warnings about settings that are valid, but will not do what a user may expect."""
        yield from ()

    def active_sizes(self, weights: dict[str, PyTree]) -> dict[str, float]:
        """Each weight's active parameters: those that one token is multiplied by."""
        return {name: weight.size for name, weight in weights.items()}

    def padded(self, size: int | None) -> tuple[int, int]:
        """An embedding table's size, and that padded to suit any mesh that divides the heads."""
        assert size is not None, "the data has not settled the model's sizes"
        return size, size + -size % math.lcm(64, self.heads)

    def local_vocab_size(self) -> int:
        """The output head's size on each device, or a stand-in until the tokenizer gives it."""
        return self.padded(self.vocab_size or 1024)[1] // shards("vocab")

    def check_mesh(self) -> None:
        """Refuses an ambient mesh that does not divide this model."""
        check_divides("heads", self.heads, f"model.heads={self.heads}")
        for name, size in self.tensor_sizes().items():
            check_divides("heads", size, name)
        check_divides("embed", self.dim, f"model.dim={self.dim}")

    def tensor_sizes(self) -> dict[str, int]:
        """The sizes beside the heads that tensor parallelism shards, by their names in an error."""
        kv_dim = self.kv_heads * self.head_dim
        mlp = {f"model.mlp_dim={self.mlp_dim}": self.mlp_dim} if self.has_dense_layer() else {}
        return {f"model.kv_heads × model.head_dim = {kv_dim}": kv_dim} | mlp

    def context_strategy(self, name: str, backend: str) -> str:
        """The context-parallel strategy on the ambient mesh, for `mesh.context_strategy=name`."""
        kv_heads = min((each.kv_heads for each in self.attention_layers(1)), default=self.kv_heads)
        heads = self._local_heads(kv_heads)
        return choose_strategy(name, *heads, backend, self.attention_dropout > 0)

    def attention_calls(
        self, batch: int, seq_len: int, dtype: str, strategy: str, patches: int | None = None
    ) -> list[Call]:
        """Each device's calls of the attention kernel, for a microbatch of `batch` sequences.

        `patches` is the room for pictures in a sequence, if the data has any. A tower's call
        comes last, and is the only one that is not causal.
        """
        devices, ahead = shards("sequence"), bool(patches) and self.has_two_way_pictures
        sizes = (batch // shards("rows"), seq_len // devices, seq_len // devices)

        def call(layer: AttentionShape) -> Call:
            heads = (*self._local_heads(layer.kv_heads), layer.key_dim, layer.value_dim)
            local = Call(*sizes, *heads, dtype, causal=True, segments=True, ahead=ahead)
            if devices > 1:
                local = STRATEGIES[strategy].call(replace(local, positions=True), devices)
            return replace(
                local, window=layer.window, soft_cap=layer.soft_cap, has_sinks=layer.has_sinks
            )

        calls = [*dict.fromkeys(map(call, self.attention_layers(seq_len)))]
        if self.vision and patches:
            calls += self.vision.attention_calls(batch, patches, dtype)
        return calls

    def _local_heads(self, kv_heads: int) -> tuple[int, int]:
        """The query and KV heads on one tensor-parallel device."""
        return self.heads // shards("heads"), replicated_kv_heads(kv_heads) // shards("heads")
