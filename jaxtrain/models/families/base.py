"""The base classes of the families. The default is a pre-norm transformer with a gated MLP."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, TypedDict

from flax import nnx

from jaxtrain.models.block import Block
from jaxtrain.models.decoder import Decoder, MakeBlock
from jaxtrain.models.decoder_config import AttentionShape, DecoderConfig, Theta
from jaxtrain.models.hf.mapping import Mapping
from jaxtrain.models.hf.multimodal import TEXT_ONLY
from jaxtrain.models.hf.settings import Unsupported
from jaxtrain.models.hf.wrappers import write_vision
from jaxtrain.models.layers.attention import Attention
from jaxtrain.models.layers.mixer import SequenceMixer
from jaxtrain.models.layers.mlp import MLP, Activation
from jaxtrain.models.layers.moe import MoE
from jaxtrain.models.layers.norm import Norm, RMSNorm
from jaxtrain.models.layers.rope import Rope, RopeScaling
from jaxtrain.models.layers.self_attention import SelfAttention
from jaxtrain.models.linear_attention_config import Init, LinearAttentionConfig


class DecoderOptions(TypedDict, total=False):
    embedding_scale: float
    picture_scale: float
    fixed_token: int | None
    logit_cap: float | None


class BlockOptions(TypedDict, total=False):
    attention_out_norm: Norm
    mlp_out_norm: Norm
    is_parallel: bool
    residual_scale: float


class AttentionOptions(TypedDict, total=False):
    bias: bool
    out_bias: bool
    qk_norm: Callable[[int], Norm]
    qk_norm_spans_heads: bool
    scale: float
    soft_cap: float | None
    has_sinks: bool
    is_chunked: bool


class Family(DecoderConfig):
    """A family overrides the options in which it differs, or a method that builds a layer."""

    hf: ClassVar[Mapping]
    """The mapping to the Hugging Face format, if transformers has the architecture."""

    decoder: ClassVar[type[Decoder]] = Decoder
    """The class of the model that `build` makes."""

    has_input_norms: ClassVar[bool] = True
    """Whether attention and the MLP each normalise their input."""

    activation: Activation = "silu"
    """The activation function of the MLP or, in `mamba2`, of the convolution."""

    def decoder_options(self) -> DecoderOptions:
        return {}

    def block_options(self) -> BlockOptions:
        return {}

    def attention_options(self) -> AttentionOptions:
        return {}

    def attention_class(self) -> Callable[..., Attention]:
        """What `attention` builds: `Attention`, or a subclass that takes its arguments."""
        return Attention

    def has_mlp_bias(self) -> bool:
        return False

    def attention_at(self, layer: int) -> AttentionShape | None:
        shape, options = super().attention_at(layer), self.attention_options()
        return shape and shape._replace(
            is_chunked=options.get("is_chunked", False),
            soft_cap=options.get("soft_cap"),
            has_sinks=options.get("has_sinks", False),
        )

    def build(self, rngs: nnx.Rngs) -> Decoder:
        linear = {each: partial(self.linear_block, each) for each in self.linear_layers()}
        blocks = [
            linear[each] if (each := self.linear_attention_at(layer)) else self.block_at(layer)
            for layer in range(self.layers)
        ]
        return self.decoder(self, blocks, self.norm(self.dim), rngs, **self.decoder_options())

    def block_at(self, layer: int) -> MakeBlock:
        return self.block

    def block(
        self, rngs: nnx.Rngs, mixer: SequenceMixer | None = None, moe: MoE | None = None
    ) -> Block:
        """One block, with `mixer` in place of attention and `moe` in place of the MLP if given."""
        options = self.block_options()
        first, second = (self.norm(self.dim) if self.has_input_norms else None for _ in range(2))
        attention, mlp = mixer or self.attention(rngs), moe or self.mlp(rngs)
        return Block(first, attention, second, mlp, self.dropout, **options)

    def linear_block(self, layer: LinearAttentionConfig, rngs: nnx.Rngs) -> Block:
        return self.block(rngs, mixer=layer.mixer(self.dim, self.norm_eps, self._init(rngs)))

    def norm(self, dim: int) -> Norm:
        return RMSNorm(dim, self.norm_eps)

    def attention(self, rngs: nnx.Rngs) -> SelfAttention:
        sizes = (self.dim, self.heads, self.kv_heads, self.head_dim)
        make, options = self.attention_class(), self.attention_options()
        return make(*sizes, dropout=self.attention_dropout, **options, **self._init(rngs))

    def mlp(self, rngs: nnx.Rngs) -> MLP:
        shape = (self.dim, self.mlp_dim, self.activation)
        return MLP(*shape, is_gated=self.is_gated, bias=self.has_mlp_bias(), **self._init(rngs))

    def why_not_exported(self) -> str | None:
        if not hasattr(self, "hf"):
            return f"transformers has no architecture like {self.family}"
        try:
            self.hf.write(self)
        except Unsupported as error:
            return f"transformers' {self.hf.model_type} cannot have {error}"
        try:
            if self.vision:
                write_vision(self, self.hf)
        except Unsupported as error:
            return f"{error}. With model.ignore={TEXT_ONLY}, the text model is exported alone"
        return None

    def without_tower(self) -> "Family":
        """The text model, as it is exported alone."""
        return self.model_copy(update={"vision": None})

    def export_cautions(self) -> Iterator[str]:
        """Warnings about libraries that are known to load a correct export wrongly."""
        yield from ()

    def _init(self, rngs: nnx.Rngs) -> Init:
        # Each block adds twice to the residual stream; this keeps its variance free of the depth.
        out_std = self.init_std / (2 * self.layers) ** 0.5
        return {"std": self.init_std, "out_std": out_std, "rngs": rngs}


class Rotary(Family):
    rope_theta: Theta = 10000.0
    """The base of RoPE's frequencies."""
    rope_scaling: RopeScaling | None = None
    """`rope_type` (`linear`, `llama3`, `yarn` or `longrope`) and the rest, as in transformers."""

    def rope_at(self, layer: int) -> Rope:
        return Rope(self.head_dim, self.rope_theta, self.rope_scaling)


class AttentionFree(Family):
    """Every layer is one kind of linear attention, whose keys are the family's own."""

    layer: ClassVar[type[LinearAttentionConfig]]

    def model_post_init(self, context: object) -> None:
        if self.kv_heads not in (None, self.heads) or self.attention_dropout:
            keys = "model.kv_heads and model.attention_dropout"
            raise ValueError(f"{self.family} has no attention; leave out {keys}")
        self.fill(**self.linear_attention_at(0).model_dump())

    def linear_attention_at(self, layer: int) -> LinearAttentionConfig:
        keys = {key: getattr(self, key) for key in self.layer.model_fields}
        return self.layer(**keys).resolve(self.dim, self.heads, "model")
