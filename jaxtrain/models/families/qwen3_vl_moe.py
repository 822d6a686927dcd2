"""Qwen3-VL-MoE's text model: Qwen3-MoE with multi-axis RoPE."""

from typing import ClassVar, Literal

from jaxtrain.core.types import Json
from jaxtrain.models.families import llama
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.moe import MOE_MODULES, SOFTMAX, AuxLoss, ExpertCount, MoeFamily
from jaxtrain.models.families.qwen3 import Qwen3Attention
from jaxtrain.models.families.qwen3_moe import DenseLayers, Qwen3MoeConfig
from jaxtrain.models.families.qwen3_vl import ROPE, Qwen3VlRope
from jaxtrain.models.hf.mapping import STACKED_EXPERTS, Layout, Mapping
from jaxtrain.models.hf.settings import Fixed, Only, Same, Unsupported


class _ExpertWidth(Same):
    """transformers tells by their shapes which way round the experts' matrices are stored."""

    def write(self, config: MoeFamily) -> Json:  # type: ignore[override]
        if config.dim in (config.expert_dim, 2 * config.expert_dim):
            raise Unsupported("a model.expert_dim that is model.dim or half of it")
        return super().write(config)


class Qwen3VlMoeConfig(Qwen3Attention, Qwen3VlRope, MoeFamily):
    family: Literal["qwen3_vl_moe"] = "qwen3_vl_moe"

    plain: ClassVar[type[Family]] = Qwen3MoeConfig
    hf: ClassVar = Mapping(
        "qwen3_vl_moe_text",
        "Qwen3VLMoeTextModel",
        (
            *llama.settings(max_positions=128000, kv_heads=16, rope=ROPE, is_tied=True),
            Same("attention_bias", "attention_bias", False),
            ExpertCount(("num_experts", "num_local_experts"), 60),
            Same("top_k", "num_experts_per_tok", 4),
            _ExpertWidth("expert_dim", "moe_intermediate_size", 1408),
            Only("norm_topk_prob", True),
            Fixed(normalize_gates=True),
            DenseLayers(),
            AuxLoss(),
            SOFTMAX,
        ),
        MOE_MODULES | STACKED_EXPERTS,
        layouts={"experts": Layout(is_transposed=False)},
        has_experts_either_way=True,
        multimodal_type="qwen3_vl_moe",
    )
