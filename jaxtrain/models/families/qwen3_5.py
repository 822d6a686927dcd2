"""Qwen3.5's text model: Qwen3-Next's layers with a dense MLP. Qwen3.6 has the same `model_type`."""

from typing import ClassVar, Literal

from jaxtrain.models.families import delta_hybrid, llama
from jaxtrain.models.families.delta_hybrid import DeltaHybrid
from jaxtrain.models.families.rotary import MultimodalRope, MultimodalSections
from jaxtrain.models.hf import mtp
from jaxtrain.models.hf.mapping import Mapping
from jaxtrain.models.hf.rope import Rotations

ROPE = Rotations(fraction=0.25, within=(MultimodalSections(),))
LINEAR_MODULES = delta_hybrid.delta_net_modules(
    **dict.fromkeys("qkv", "in_proj_qkv"), gate="in_proj_z", beta="in_proj_b", step="in_proj_a"
)
PRETOKENIZER = r"[\p{L}\p{M}]+|\p{N}| ?"


class Qwen35Config(DeltaHybrid, MultimodalRope):  # type: ignore[misc]
    family: Literal["qwen3_5"] = "qwen3_5"

    hf: ClassVar = Mapping(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        (*llama.settings(32768, kv_heads=4, head_dim=256, rope=ROPE), *delta_hybrid.SETTINGS),
        llama.MODULES,
        inert=delta_hybrid.INERT,
        linear_modules=LINEAR_MODULES,
        forced_pretokenizer=PRETOKENIZER,
        multimodal_type="qwen3_5",
    )
    hf = mtp.QWEN.added_to(hf)
