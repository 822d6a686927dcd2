"""Qwen3.5-MoE's text model: Qwen3.5 with Qwen3-Next's experts, in every layer."""

from typing import ClassVar, Literal

from jaxtrain.models.families import delta_hybrid, llama, qwen3_5
from jaxtrain.models.families.delta_hybrid import SparseDeltaHybrid
from jaxtrain.models.families.rotary import MultimodalRope
from jaxtrain.models.hf import mtp
from jaxtrain.models.hf.mapping import STACKED_EXPERTS, Mapping
from jaxtrain.models.hf.settings import Fixed, Only, Same

_LLAMA = llama.settings(32768, kv_heads=2, head_dim=256, rope=qwen3_5.ROPE)


class Qwen35MoeConfig(SparseDeltaHybrid, MultimodalRope):  # type: ignore[misc]
    family: Literal["qwen3_5_moe"] = "qwen3_5_moe"

    hf: ClassVar = Mapping(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        (
            *(each for each in _LLAMA if each != Same("mlp_dim", "intermediate_size")),
            *delta_hybrid.SETTINGS,
            *delta_hybrid.expert_settings(experts=256, top_k=8),
            Only("norm_topk_prob", True),
            Only("decoder_sparse_step", 1),
            Fixed(normalize_gates=True, dense_layers=()),
        ),
        delta_hybrid.SPARSE_MODULES,
        inert=(*delta_hybrid.INERT, "intermediate_size"),
        linear_modules=qwen3_5.LINEAR_MODULES,
        alternatives=STACKED_EXPERTS,
        forced_pretokenizer=qwen3_5.PRETOKENIZER,
        multimodal_type="qwen3_5_moe",
    )
    hf = mtp.QWEN.added_to(hf)
