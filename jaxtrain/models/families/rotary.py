"""Variants of RoPE, for a family to mix in: partial, multimodal, or absent from some layers."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from jaxtrain.core.section import Count, Natural, Several, derived
from jaxtrain.core.types import Json
from jaxtrain.models.families.base import Rotary
from jaxtrain.models.hf.settings import Unsupported
from jaxtrain.models.layers.rope import Rope, Sections

RopeFraction = Annotated[float, Field(gt=0, le=1)]


class PartialRope(Rotary):
    rope_fraction: RopeFraction = 1.0
    """Partial RoPE: the fraction of a head's features that is rotated."""

    def rope_at(self, layer: int) -> Rope:
        return super().rope_at(layer)._replace(dim=int(self.head_dim * self.rope_fraction))


class MultimodalRope(Rotary):
    """M-RoPE, for the pictures of Qwen's own tower. On text alone it is plain RoPE."""

    default_sections: ClassVar[tuple[int, ...]] = (11, 11, 10)

    mrope_section: Several[Count] | None = None
    """Multi-axis RoPE's pairs for a picture's time, height and width. By default the family's."""
    mrope_interleaved: bool | None = None
    """Whether those pairs alternate, as they do by default."""

    def rope_at(self, layer: int) -> Rope:
        rope = super().rope_at(layer)
        # With another tower it is a LLaVA, whose tokens all have one axis.
        if self.vision is None or self.vision.tower != "qwen3_vl":
            return rope
        counts = tuple(self.mrope_section or self.default_sections)
        return rope._replace(sections=Sections(counts, self.mrope_interleaved is not False))


class MultimodalSections:
    """M-RoPE's keys, for `Rotations.within`."""

    KEYS = ("mrope_section", "mrope_interleaved")

    def read(self, theirs: Json, ours: Json) -> None:
        ours |= {key: theirs.pop(key, None) for key in self.KEYS}

    def write(self, config: MultimodalRope) -> Json:
        return config.model_dump(include={*self.KEYS})


class SomeLayersWithoutRope(Rotary):
    nope_layers: Several[Natural] = derived()
    """The layers, from 0, with no RoPE (NoPE). By default every fourth."""

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        self.fill(nope_layers=tuple(range(3, self.layers, 4)))

    @model_validator(mode="after")
    def _nope_layers_exist(self) -> Self:
        self.check_layers("nope_layers")
        return self

    def rope_at(self, layer: int) -> Rope | None:  # type: ignore[override]
        return None if layer in self.nope_layers else super().rope_at(layer)


class NoRopeLayers:
    """Translates `no_rope_layers`, in which a 1 marks a layer that does have RoPE."""

    def read(self, theirs: Json, ours: Json) -> None:
        period, layers = theirs.pop("no_rope_layer_interval", 4), range(ours["layers"])
        has_rope = theirs.pop("no_rope_layers", None) or [(i + 1) % period for i in layers]
        if len(has_rope) < len(layers):
            raise Unsupported("no_rope_layers must have 0 or 1 for each layer")
        ours["nope_layers"] = [layer for layer in layers if not has_rope[layer]]

    def write(self, config: SomeLayersWithoutRope) -> Json:
        return {"no_rope_layers": [int(i not in config.nope_layers) for i in range(config.layers)]}
