"""The `model.vision` section."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jaxtrain.core.picture_format import PictureFormat, Resample, Resize
from jaxtrain.core.section import Count, Natural, Positive, Section, Several, Text, derived
from jaxtrain.core.types import PyTree
from jaxtrain.models.layers.mlp import TowerActivation
from jaxtrain.models.sizes import Heads, Layers, Width, check_divisor
from jaxtrain.parallel.context_parallel import ContextParallel
from jaxtrain.parallel.rules import check_divides, shards
from kernels_pallas.attention import Call

_RGB = Field(min_length=3, max_length=3)


class TowerConfig(Section):
    tower: Literal["qwen3_vl", "siglip", "clip"] = "qwen3_vl"
    """The vision tower's architecture."""
    pretrained: Text | None = None
    """Another model, whose tower is joined to the text model by a new projector."""
    layers: Layers
    """The tower's transformer blocks."""
    dim: Width
    """The tower's hidden size."""
    heads: Heads
    """The tower's attention heads."""
    mlp_dim: Width = derived()
    """The intermediate size of the tower's MLP. By default 4 × `dim`."""
    activation: TowerActivation = "gelu_tanh"
    """The activation function of the tower's MLP."""
    norm_eps: Positive = 1e-6
    """The epsilon of the tower's norms."""
    patch: Width = 16
    """The side of a patch, in pixels."""
    image_size: Width = 224
    """The side, in pixels, of the square that the learned positions cover."""
    frames: Count = derived()
    """How often the patch embedding sees a still picture. By default 2 in `qwen3_vl`, or 1."""
    feature_layers: Several[int] | None = None
    """The hidden states that are projected. By default -1, the last, or the output if no `mlp`."""
    skips_first: bool = derived()
    """Whether the tower's first token is left out. By default only CLIP's class token is."""
    deepstack_layers: Several[Natural] = ()
    """The tower's blocks whose outputs are added after the text model's first blocks."""
    projector: Literal["mlp", "merger", "pooled"] = derived()
    """LLaVA's MLP, Qwen's merger or Gemma's pooling. By default `mlp`, or Qwen's own."""
    projector_activation: TowerActivation = "gelu"
    """The activation function of the projector."""
    projector_bias: bool = True
    """Whether the `mlp` projector has biases."""
    merge: Count = derived()
    """The side of the square of patches that makes one token. By default 2 in `qwen3_vl`, or 1."""
    two_way: bool = False
    """Whether a picture's tokens see each other both ways in the text model, as in Gemma 3."""
    token: Natural | None = None
    """The id that stands for each of a picture's tokens. By default `<image>`'s, or Qwen's."""
    placeholder: Text | None = None
    """What the chat template writes for a picture. By default the text of `token`."""
    before: str = ""
    """The text before a picture's tokens."""
    after: str = ""
    """The text after a picture's tokens."""
    resize: Resize = derived()
    """The picture keeps its shape, or becomes `image_size` square. By default the tower's way."""
    min_pixels: Count = 256**2
    """Under `native`, a picture of fewer pixels is enlarged."""
    max_pixels: Count = 4096**2
    """Under `native`, a picture of more pixels is shrunk."""
    resample: Resample = "bicubic"
    """The filter with which pictures are resized."""
    mean: Annotated[Several[float], _RGB] = (0.5, 0.5, 0.5)
    """It is taken from the red, green and blue values, which run from 0 to 1."""
    std: Annotated[Several[Positive], _RGB] = (0.5, 0.5, 0.5)
    """They are then divided by it."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.tower == "qwen3_vl":
            self.fill(frames=2, merge=2, projector="merger", resize="native")
        elif self.tower == "clip":
            self.fill(skips_first=True, resize="crop")
        self.fill(frames=1, merge=1, projector="mlp", resize="stretch", skips_first=False)
        self.fill(mlp_dim=4 * self.dim)
        if self.projector == "mlp":  # transformers' LLaVA cannot read after the last norm.
            self.fill(feature_layers=(-1,))
        check_divisor("model.vision.heads", self.heads, "model.vision.dim", self.dim)
        self._check_sizes()
        self._check_layers()
        self._check_effects()
        return self

    def _check_sizes(self) -> None:
        if self.tower == "qwen3_vl" and (size := self.dim // self.heads) % 4:
            raise ValueError(
                f"model.vision.dim / model.vision.heads is {size}, and RoPE by row and column "
                "needs a multiple of 4; change either"
            )
        if not self.side:
            raise ValueError(f"model.vision.image_size must be at least a patch, of {self.patch}")
        if self.resize != "native":
            check_divisor("model.vision.merge", self.merge, "(image_size / patch)", self.side)
        elif self.tower != "qwen3_vl":
            raise ValueError(
                f"model.vision.resize=native needs the tower qwen3_vl: {self.tower} has positions "
                "for one size alone; use stretch, crop or pad"
            )
        if self.min_pixels > self.max_pixels:
            raise ValueError(
                f"model.vision.min_pixels={self.min_pixels} is above model.vision.max_pixels="
                f"{self.max_pixels}; set both"
            )
        if self.skips_first and self.tower == "qwen3_vl":
            raise ValueError("model.vision.skips_first is for clip and siglip; leave it out")
        if self.merge > 1 and self.skips_first != (self.tower == "clip"):
            raise ValueError(
                f"model.vision.merge={self.merge} takes all the patches and no class token; leave "
                "model.vision.skips_first out"
            )

    def _check_layers(self) -> None:
        given, early = self.feature_layers, self.deepstack_layers
        if given == () or any(not -self.layers - 1 <= n <= self.layers for n in given or ()):
            raise ValueError(
                f"model.vision.feature_layers={[*(given or ())]} must list hidden states, from 0 "
                f"to {self.layers} or from {-self.layers - 1} to -1"
            )
        if [*early] != sorted({*early}) or max(early, default=0) >= self.layers:
            raise ValueError(
                f"model.vision.deepstack_layers={[*early]} must rise, and be below "
                f"model.vision.layers={self.layers}"
            )

    def _check_effects(self) -> None:
        needs = {
            "resize=native": (self.resize == "native", ["min_pixels", "max_pixels"]),
            "projector=mlp": (self.projector == "mlp", ["projector_bias"]),
            "projector=merger": (self.projector == "merger", ["deepstack_layers"]),
            "projector=mlp or merger": (self.projector != "pooled", ["projector_activation"]),
        }
        for needed, (is_met, keys) in needs.items():
            if not is_met and (key := self.first_set(*keys)):
                raise ValueError(f"model.vision.{key} needs model.vision.{needed}; leave it out")

    @property
    def side(self) -> int:
        """The side, in patches, of the square that the learned positions cover."""
        return self.image_size // self.patch

    @property
    def states(self) -> tuple[int, ...]:
        """For each hidden state that is projected, how many blocks come before it."""
        return tuple(layer % (self.layers + 1) for layer in self.feature_layers or (-1,))

    @property
    def depth(self) -> int:
        """How many of the blocks run."""
        return max([*self.states, *(layer + 1 for layer in self.deepstack_layers)])

    @property
    def ends_in_norm(self) -> bool:
        """Whether the last norm runs. No hidden state has it, and in CLIP only the pooled token."""
        return self.tower == "siglip" and self.feature_layers is None

    def mixing_flops(self, keys: PyTree) -> PyTree:
        """A block's forward FLOPs in attention, for a patch in a picture of so many."""
        return 4.0 * self.dim * keys

    def sequences(self, patches: int) -> tuple[int, int]:
        """How many of the tower's sequences a room for so many patches makes, and their length.

        Pictures of one size are a sequence each, and others are packed in one. The length is padded
        so that the ambient mesh parts no merged square.
        """
        own = patches if self.resize == "native" else self.side**2
        parallel = ContextParallel.of_mesh()
        unit = self.merge**2 * parallel.devices * parallel.local_chunks * shards("heads")
        return patches // own, unit * math.ceil((own + (self.tower == "clip")) / unit)

    def attention_calls(self, batch: int, patches: int, dtype: str) -> list[Call]:
        """Each device's calls of the attention kernel, for a microbatch of `batch` sequences."""
        (count, length), heads = self.sequences(patches), self.heads // shards("heads")
        rows, size = batch // shards("rows") * count, self.dim // self.heads
        lengths = length // shards("sequence"), length
        call = Call(rows, *lengths, heads, heads, size, size, dtype, segments=True)
        return [call] if self.depth else []

    def check_mesh(self, text_dim: int) -> None:
        """Refuses an ambient mesh that does not divide the tower or the projector."""
        for axis, key in (("heads", "heads"), ("mlp", "mlp_dim"), ("embed", "dim")):
            check_divides(axis, size := getattr(self, key), f"model.vision.{key}={size}")
        if self.projector == "mlp":
            check_divides("mlp", text_dim, f"the projector's width, model.dim={text_dim}")

    def picture_format(self) -> PictureFormat:
        red, green, blue = (int(255 * value) for value in self.mean)
        own = {key for key in PictureFormat._fields if key in type(self).model_fields}
        return PictureFormat(
            fill=(red, green, blue),
            extra_tokens=(self.tower == "clip") - self.skips_first,
            **self.model_dump(include=own),
        )
