"""The whole config, and how it is read."""

from jaxtrain.config.load import load_config
from jaxtrain.config.schema import Config

__all__ = ["Config", "load_config"]
