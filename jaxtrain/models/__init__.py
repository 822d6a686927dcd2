"""One decoder, and one file for each family of models."""

from typing import Annotated

from pydantic import Field

from jaxtrain.models.llama import LlamaConfig

ModelConfig = Annotated[LlamaConfig, Field(discriminator="family")]
