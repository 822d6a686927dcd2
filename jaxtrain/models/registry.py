"""The variants of the `model` section: decoder families, vision models and a user's own."""

from typing import Annotated, get_args

from pydantic import Field

from jaxtrain.models.custom import CustomConfig
from jaxtrain.models.families.base import Family
from jaxtrain.models.families.deepseek_v3 import DeepseekV3Config
from jaxtrain.models.families.gemma2 import Gemma2Config
from jaxtrain.models.families.gemma3 import Gemma3Config
from jaxtrain.models.families.gemma4 import Gemma4Config
from jaxtrain.models.families.gemma4_moe import Gemma4MoeConfig
from jaxtrain.models.families.gla import GlaConfig
from jaxtrain.models.families.glm4 import Glm4Config
from jaxtrain.models.families.glm4_moe import Glm4MoeConfig
from jaxtrain.models.families.glm4_moe_lite import Glm4MoeLiteConfig
from jaxtrain.models.families.gpt2 import Gpt2Config
from jaxtrain.models.families.gpt_neox import GptNeoxConfig
from jaxtrain.models.families.gpt_oss import GptOssConfig
from jaxtrain.models.families.granite import GraniteConfig
from jaxtrain.models.families.hybrid import HybridConfig
from jaxtrain.models.families.lfm2 import Lfm2Config
from jaxtrain.models.families.llama import LlamaConfig
from jaxtrain.models.families.llama4 import Llama4Config
from jaxtrain.models.families.mamba2 import Mamba2Config
from jaxtrain.models.families.minimax_m2 import MiniMaxM2Config
from jaxtrain.models.families.ministral import MinistralConfig
from jaxtrain.models.families.ministral3 import Ministral3Config
from jaxtrain.models.families.mistral import MistralConfig
from jaxtrain.models.families.mixtral import MixtralConfig
from jaxtrain.models.families.nemotron_h import NemotronHConfig
from jaxtrain.models.families.nemotron_h_moe import NemotronHMoeConfig
from jaxtrain.models.families.olmo2 import Olmo2Config
from jaxtrain.models.families.olmo3 import Olmo3Config
from jaxtrain.models.families.phi3 import Phi3Config
from jaxtrain.models.families.qwen2 import Qwen2Config
from jaxtrain.models.families.qwen3 import Qwen3Config
from jaxtrain.models.families.qwen3_5 import Qwen35Config
from jaxtrain.models.families.qwen3_5_moe import Qwen35MoeConfig
from jaxtrain.models.families.qwen3_moe import Qwen3MoeConfig
from jaxtrain.models.families.qwen3_next import Qwen3NextConfig
from jaxtrain.models.families.qwen3_vl import Qwen3VlConfig
from jaxtrain.models.families.qwen3_vl_moe import Qwen3VlMoeConfig
from jaxtrain.models.families.smollm3 import SmolLM3Config
from jaxtrain.models.vision.dit import DitConfig
from jaxtrain.models.vision.resnet import ResNetConfig
from jaxtrain.models.vision.vit import TwoTowersConfig, VitConfig

_Families = (
    LlamaConfig
    | MistralConfig
    | Qwen2Config
    | Qwen3Config
    | Gemma3Config
    | Gpt2Config
    | GptNeoxConfig
    | MixtralConfig
    | Qwen3MoeConfig
    | DeepseekV3Config
    | Gemma2Config
    | Gemma4Config
    | Gemma4MoeConfig
    | Phi3Config
    | Olmo2Config
    | Olmo3Config
    | SmolLM3Config
    | GraniteConfig
    | Glm4Config
    | MinistralConfig
    | Ministral3Config
    | Qwen3VlConfig
    | Qwen3VlMoeConfig
    | Qwen35Config
    | Qwen35MoeConfig
    | Qwen3NextConfig
    | GptOssConfig
    | Glm4MoeConfig
    | Glm4MoeLiteConfig
    | Llama4Config
    | MiniMaxM2Config
    | Lfm2Config
    | NemotronHConfig
    | NemotronHMoeConfig
    | GlaConfig
    | Mamba2Config
    | HybridConfig
)
FAMILIES: tuple[type[Family], ...] = get_args(_Families)
_Others = VitConfig | ResNetConfig | TwoTowersConfig | DitConfig | CustomConfig
ModelConfig = Annotated[_Families | _Others, Field(discriminator="family")]
