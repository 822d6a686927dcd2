"""Exports a whole model in the Hugging Face format, with any adapters merged into it."""

import logging
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxtrain.core.patterns import TEXT, part_of
from jaxtrain.core.types import Json
from jaxtrain.export.assets import copy_assets
from jaxtrain.export.copied import Copied, other_tensors, quantised_tensors, unquantised_dtype
from jaxtrain.export.files import cast, check_destination, new_folder, save_tensors
from jaxtrain.export.processor import settle_processor
from jaxtrain.export.source import Source
from jaxtrain.models.hf.files import INDEX, SINGLE
from jaxtrain.models.hf.packaging import whole_config
from jaxtrain.models.hf.tensor import Tensor
from jaxtrain.run import assets
from jaxtrain.run.load_model import SavedModel

log = logging.getLogger(__name__)

SHARD_WEIGHTS = 2**29
"""The most elements in one file, unless a tensor has more. The host holds one file at a time."""

Shard = list[Tensor | Copied]


def export_model(saved: SavedModel, out: str, dtype: str | None) -> str:
    """Writes the model's folder, and returns its dtype. By default no weight is rounded."""
    check_destination(out, assets.CONFIG)
    source = Source(saved)
    others = other_tensors(source)
    quantisation, as_stored = (None, []) if dtype else quantised_tensors(source)
    with new_folder(out, last=assets.CONFIG) as folder:
        carried = copy_assets(source, folder)
        wrapper = settle_processor(source, folder)
        shards = _shards([*(as_stored or source.tensors), *others])
        # A tower that no picture has reached is not widened along with the text model.
        idle_dtype = None if dtype or saved.config.data.trains_on_pictures else carried["dtype"]
        if quantisation:
            dtype = unquantised_dtype(as_stored)
        if not dtype:
            dtype = _lossless(carried["dtype"], source, shards)
            _suggest_bfloat16(source, dtype)
        places: dict[str, str] = {}
        size = 0
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
            tensors = _converted(source, shard, dtype, idle_dtype)
            for each in (each for each in shard if isinstance(each, Copied)):
                tensors |= each.as_stored() if quantisation else each.widened(dtype)
            tensors = {source.packaging.stored_name(name): x for name, x in tensors.items()}
            save_tensors(folder / file, tensors)
            size += sum(values.nbytes for values in tensors.values())
            places |= dict.fromkeys(tensors, file)
            tensors.clear()
        if shards[1:]:
            index = {"metadata": {"total_size": size}, "weight_map": places}
            assets.write_json(folder / INDEX, index)
        text = (
            carried | source.model.hf.write(source.model) | {"dtype": dtype, "torch_dtype": dtype}
        )
        if source.model.head:  # It takes the place of the family's own.
            text["pad_token_id"] = carried["pad_token_id"]
        config: Json = text if wrapper is None else whole_config(wrapper, text)
        is_siglip = (vision := source.model.vision) and vision.tower == "siglip"
        if is_siglip and not any(".head." in each.name for each in others):
            config["vision_config"] = config.get("vision_config", {}) | {"vision_use_head": False}
        if quantisation:
            config["quantization_config"] = quantisation.section
        assets.write_json(folder / assets.CONFIG, config)
    return quantisation.packing if quantisation else dtype


def _shards(tensors: Sequence[Tensor | Copied]) -> list[Shard]:
    shards: list[Shard] = []
    room = 0
    for tensor in tensors:
        if (size := math.prod(tensor.shape)) > room:
            shards.append([])
            room = SHARD_WEIGHTS
        shards[-1].append(tensor)
        room -= size
    return shards


def _lossless(dtype: str, source: Source, shards: list[Shard]) -> str:
    """The pretrained model's dtype while it still holds every weight, and float32 from then on."""
    if dtype == "float32" or source.published:
        return dtype

    def is_usual(tensor: Tensor) -> bool:
        return not (tensor.is_exact or tensor.name in source.packaging.float32)

    usual = (
        [each for each in shard if isinstance(each, Tensor) and is_usual(each)] for shard in shards
    )
    weights = (values for shard in usual for values in source.merged(shard).values())
    return dtype if all(_holds(dtype, values) for values in weights) else "float32"


def _suggest_bfloat16(source: Source, dtype: str) -> None:
    """Gives a large export's size before it is written, since most bases are half that or less."""
    size = 4 * sum(math.prod(tensor.shape) for tensor in source.tensors) / 2**30
    if dtype == "float32" and size > 1 and source.model.pretrained:
        log.info("Writing %.0f GiB in float32, to round nothing; --dtype bfloat16 halves it", size)


def _holds(dtype: str, values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(jnp.dtype(dtype)), values)


def _converted(
    source: Source, shard: Shard, dtype: str, idle_dtype: str | None
) -> dict[str, np.ndarray]:
    """A shard's tensors that are made of the model's weights."""
    own, packaging = [each for each in shard if isinstance(each, Tensor)], source.packaging
    weights, tensors = source.merged(own), dict[str, np.ndarray]()
    for tensor in own:
        values = tensor.join({name: weights.pop(name) for name in tensor.parts})
        is_wide = tensor.name in packaging.float32
        if tensor.is_exact and not is_wide:
            is_wide = tensor.name not in packaging.names or not _holds(dtype, values)
        is_tower = part_of(tensor.parts[0]) != TEXT
        usual = idle_dtype if is_tower and idle_dtype and _holds(idle_dtype, values) else dtype
        tensors |= tensor.unstack(cast(tensor.name, values, "float32" if is_wide else usual))
    return tensors | {name: tensors[k] for name, k in source.copies().items() if k in tensors}
