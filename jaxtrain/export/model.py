"""A whole model, with any adapters merged into it."""

import json
import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxtrain import assets
from jaxtrain.data.tokenizers import load_tokenizer
from jaxtrain.export.files import cast, new_folder, save_tensors
from jaxtrain.export.source import Source
from jaxtrain.models.family import Family
from jaxtrain.models.hf.mapping import Tensor
from jaxtrain.models.hf.weights import INDEX, SINGLE
from jaxtrain.saved import SavedModel

log = logging.getLogger(__name__)

SHARD_WEIGHTS = 2**29
"""The most in one file, unless one tensor has more. The host holds one file at a time."""


def export_model(saved: SavedModel, out: str, dtype: str | None) -> str:
    """Returns the dtype that was written. By default no weight is rounded."""
    source, model = Source(saved), saved.config.decoder
    with new_folder(out, last=assets.CONFIG) as folder:
        carried = copy_assets(source, folder)
        shards = _shards(source.tensors)
        dtype = dtype or _lossless(carried["dtype"], source, shards)
        places: dict[str, str] = {}
        size = 0
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
            size += _write_shard(folder / file, source, shard, dtype)
            places |= {name: file for tensor in shard for name in tensor.names()}
        if shards[1:]:
            index = {"metadata": {"total_size": size}, "weight_map": places}
            assets.write_json(folder / INDEX, index)
        dtypes = {"dtype": dtype, "torch_dtype": dtype}
        assets.write_json(folder / assets.CONFIG, carried | model.hf.write(model) | dtypes)
    return dtype


def copy_assets(source: Source, folder: Path) -> dict:
    """Writes the tokenizer and the generation config, and returns what `config.json` carries."""
    saved = source.saved
    if saved.run:
        shutil.copytree(saved.run.assets, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    else:
        assert source.published is not None
        data = saved.config.data
        if tokenizer := load_tokenizer(data) if data.tokenizer else None:
            tokenizer.save(folder)
        assets.write_settings(folder, saved.config.decoder, tokenizer, source.published.dtype)
    _check_splitting(saved.config.decoder, folder / "tokenizer.json")
    carried = json.loads((folder / assets.CONFIG).read_bytes())
    (folder / assets.CONFIG).unlink()
    return dict(carried)


def _check_splitting(model: Family, path: Path) -> None:
    if (forced := model.hf.forced_splitting) and path.exists():
        steps = json.dumps(json.loads(path.read_bytes()).get("pre_tokenizer"))
        if json.dumps(forced)[1:-1] not in steps:
            log.warning(
                "AutoTokenizer splits text for any %s model as that family does, and so gives "
                "other ids than in training; load the tokenizer with PreTrainedTokenizerFast",
                model.family,
            )


def _shards(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if (size := math.prod(tensor.shape)) > room:
            shards.append([])
            room = SHARD_WEIGHTS
        shards[-1].append(tensor)
        room -= size
    return shards


def _lossless(dtype: str, source: Source, shards: list[list[Tensor]]) -> str:
    """The pretrained model's dtype while it still holds every weight, and float32 from then on."""
    if dtype == "float32" or source.published:
        return dtype
    usual = ([tensor for tensor in shard if not tensor.is_exact] for shard in shards)
    weights = (values for shard in usual for values in source.merged(shard).values())
    with np.errstate(over="ignore"):
        is_held = all(np.array_equal(w.astype(jnp.dtype(dtype)), w) for w in weights)
    return dtype if is_held else "float32"


def _write_shard(path: Path, source: Source, shard: Sequence[Tensor], dtype: str) -> int:
    """Returns the bytes of its tensors."""
    weights = source.merged(shard)
    tensors: dict[str, np.ndarray] = {}
    for tensor in shard:
        values = tensor.join({name: weights.pop(name) for name in tensor.parts})
        kind = values.dtype.name if tensor.is_exact else dtype
        tensors |= tensor.unstack(cast(tensor.name, values, kind))
    save_tensors(path, tensors)
    return sum(values.nbytes for values in tensors.values())
