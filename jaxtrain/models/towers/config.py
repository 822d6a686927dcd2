"""The `model.vision` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jaxtrain.core.picture_format import PictureFormat, Resample, Resize
from jaxtrain.core.section import Count, Natural, Positive, Section, Several, Text, derived
from jaxtrain.models.layers.mlp import Activation
from jaxtrain.models.sizes import Heads, Layers, Width, check_divisor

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
    activation: Activation = "gelu_tanh"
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
    """The hidden states that are projected, -1 being the last. By default the tower's output."""
    skips_first: bool = derived()
    """Whether the tower's first token is left out. By default only CLIP's class token is."""
    deepstack_layers: Several[Natural] = ()
    """The tower's blocks whose outputs are added after the text model's first blocks."""
    projector: Literal["mlp", "merger", "pooled"] = derived()
    """LLaVA's MLP, Qwen's merger or Gemma's pooling. By default `mlp`, or Qwen's own."""
    projector_activation: Activation = "gelu"
    """The activation function of the projector."""
    projector_bias: bool = True
    """Whether the `mlp` projector has biases."""
    merge: Count = derived()
    """The side of the square of patches that makes one token. By default 2 in `qwen3_vl`, or 1."""
    two_way: bool = False
    """Whether a picture's tokens see each other both ways in the text model, as in Gemma 3."""
    token: Natural | None = None
    """The id that stands for each of a picture's tokens. By default that of `<image>`."""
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
        check_divisor("model.vision.heads", self.heads, "model.vision.dim", self.dim)
        return self

    def picture_format(self) -> PictureFormat:
        red, green, blue = (int(255 * value) for value in self.mean)
        own = {key for key in PictureFormat._fields if key in type(self).model_fields}
        return PictureFormat(
            fill=(red, green, blue),
            extra_tokens=(self.tower == "clip") - self.skips_first,
            **self.model_dump(include=own),
        )
