"""One decoder, and one file for each family of models."""

from typing import Annotated, get_args

from pydantic import Field

from jaxtrain.models.family import Family
from jaxtrain.models.gemma3 import Gemma3Config
from jaxtrain.models.gpt2 import Gpt2Config
from jaxtrain.models.gpt_neox import GptNeoxConfig
from jaxtrain.models.llama import LlamaConfig
from jaxtrain.models.mistral import MistralConfig
from jaxtrain.models.qwen2 import Qwen2Config
from jaxtrain.models.qwen3 import Qwen3Config

_Families = (
    LlamaConfig
    | MistralConfig
    | Qwen2Config
    | Qwen3Config
    | Gemma3Config
    | Gpt2Config
    | GptNeoxConfig
)
FAMILIES: tuple[type[Family], ...] = get_args(_Families)
ModelConfig = Annotated[_Families, Field(discriminator="family")]
