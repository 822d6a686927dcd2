"""Qwen3-VL's text model (Bai et al., 2025): Qwen3 with multi-axis RoPE."""

from typing import Any, ClassVar, Literal

from jaxtrain.core.types import Json
from jaxtrain.models.families import llama
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.qwen3 import Qwen3Attention, Qwen3Config
from jaxtrain.models.families.rotary import MultimodalRope, MultimodalSections
from jaxtrain.models.hf.mapping import Mapping
from jaxtrain.models.hf.rope import Rotations
from jaxtrain.models.hf.settings import Same


class _Rotations(Rotations):
    """transformers 4 finds the sections in `rope_scaling`, even where nothing is scaled."""

    def write(self, config: Any) -> Json:
        tree = super().write(config)
        legacy = {k: v for k, v in tree["rope_parameters"].items() if k != "rope_theta"}
        return {"rope_scaling": legacy} | tree


ROPE = _Rotations(default=5e5, within=(MultimodalSections(),))


class Qwen3VlRope(MultimodalRope):
    default_sections: ClassVar[tuple[int, ...]] = (24, 20, 20)
    plain: ClassVar[type[Family]]
    """The family that this one is on text alone."""

    def without_tower(self) -> Family:
        # transformers has these text models only inside the whole.
        own = {"family", "vision", *MultimodalSections.KEYS}
        return self.plain.model_validate(self.model_dump(exclude=own))


class Qwen3VlConfig(Qwen3Attention, Qwen3VlRope):
    family: Literal["qwen3_vl"] = "qwen3_vl"

    plain: ClassVar[type[Family]] = Qwen3Config
    hf: ClassVar = Mapping(
        "qwen3_vl_text",
        "Qwen3VLTextModel",
        (
            *llama.settings(max_positions=128000, kv_heads=32, head_dim=128, rope=ROPE),
            Same("attention_bias", "attention_bias", False),
        ),
        llama.MODULES,
        multimodal_type="qwen3_vl",
    )
