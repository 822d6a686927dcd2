"""Finds the layers of a quantised model that can keep their published codes and scales."""

import jax
from flax import nnx

from jaxtrain.core.hub import Repository
from jaxtrain.core.patterns import by_layer
from jaxtrain.core.types import Json
from jaxtrain.models.hf.files import tensor_names
from jaxtrain.models.hf.multimodal import text_name
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.precision.formats import BLOCK
from jaxtrain.models.precision_config import linear_layers
from jaxtrain.models.pretrained import read_published


def published_packing(name: str, ignored: tuple[str, ...]) -> Json | None:
    """The value of `precision.published`, from the config and the tensors' names alone."""
    config, quantisation, *_ = read_published(name, ignored)
    if quantisation is None:
        return None
    stored = tensor_names(Repository(name))
    names = None if stored is None else {*map(text_name, stored)}
    unpacked = {each.removesuffix("_blocks") for each in names or ()}
    model = jax.eval_shape(lambda: config.build(nnx.Rngs(0)))
    tensors = config.hf.tensors(config, named_weights(model), unpacked)
    parts = {part for each in tensors if quantisation.is_packed(each, names) for part in each.parts}
    layers = linear_layers(model)
    if not (packed := [path for path in layers if f"{path}.kernel" in parts]):
        return None
    block = BLOCK if quantisation.packing == "mxfp4" else (quantisation.block or (0, None))[1]
    return {"format": quantisation.packing, "block": block, "layers": by_layer(packed, layers)}
