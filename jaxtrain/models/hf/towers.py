"""The tensors of vision towers and projectors, as published models name them."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from jaxtrain.core.patterns import PROJECTOR, TOWER, layers_in, of_any_layer
from jaxtrain.core.types import PyTree
from jaxtrain.models.hf.tensor import LEAVES, Tensor
from jaxtrain.models.towers.config import TowerConfig

_QWEN = {
    "patches": "patch_embed.proj",
    "positions": "pos_embed.weight",
    "layers.*.attention_norm": "blocks.*.norm1",
    **{f"layers.*.attention.{part}": "blocks.*.attn.qkv" for part in "qkv"},
    "layers.*.attention.out": "blocks.*.attn.proj",
    "layers.*.mlp_norm": "blocks.*.norm2",
    "layers.*.mlp.up": "blocks.*.mlp.linear_fc1",
    "layers.*.mlp.down": "blocks.*.mlp.linear_fc2",
}
_ENCODER = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding.weight",
    "class_token": "embeddings.class_embedding",
    "pre_norm": "pre_layrnorm",
    "layers.*.attention_norm": "encoder.layers.*.layer_norm1",
    **{
        f"layers.*.attention.{part}": f"encoder.layers.*.self_attn.{part}_proj"
        for part in ("q", "k", "v", "out")
    },
    "layers.*.mlp_norm": "encoder.layers.*.layer_norm2",
    "layers.*.mlp.up": "encoder.layers.*.mlp.fc1",
    "layers.*.mlp.down": "encoder.layers.*.mlp.fc2",
    "norm": "post_layernorm",
}
_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
_PROJECTORS = {
    "mlp": {"up": "linear_1", "down": "linear_2"},
    "pooled": {"norm": "mm_soft_emb_norm", "down.kernel": "mm_input_projection_weight"},
    "merger": {ours: f"merger.{theirs}" for ours, theirs in _MERGER.items()}
    | {f"deepstack.*.{k}": f"deepstack_merger_list.*.{v}" for k, v in _MERGER.items()},
}
_START = re.compile(r"(?:model\.)?(visual|vision_tower|multi_modal_projector)\.(vision_model\.)?")


class Convolution(Tensor):
    """A patch embedding, which is a convolution there and a matrix here."""

    def split(self, tensor: np.ndarray) -> dict[str, np.ndarray]:
        return {self.parts[0]: tensor.reshape(len(tensor), -1).T}

    def join(self, weights: dict[str, np.ndarray]) -> np.ndarray:
        return weights[self.parts[0]].T.reshape(self.shape)


def tower_prefix(vision: TowerConfig, stored: Collection[str]) -> str | None:
    """How the tower's names begin among these, or None if they hold no such tower."""
    mark = f"{_tower_modules(vision)['patches']}.weight"
    return min((name.removesuffix(mark) for name in stored if name.endswith(mark)), default=None)


def module_name(name: str) -> str:
    """A tower's or a projector's name from any files, as transformers 5 spells its modules."""
    return f"model.{found[1]}.{name[found.end() :]}" if (found := _START.match(name)) else name


def tower_tensors(
    vision: TowerConfig, shapes: dict[str, PyTree], stored: Collection[str] = ()
) -> list[Tensor]:
    """The tensors for these weights of a tower and a projector, prefixed as `stored` are."""
    if (prefix := tower_prefix(vision, stored)) is None:
        prefix = "model.visual." if vision.tower == "qwen3_vl" else "vision_tower.vision_model."
    beside = prefix
    if vision.projector != "merger":
        beside = f"{'model.' if prefix.startswith('model.') else ''}multi_modal_projector."
    modules = {f"{TOWER}.{k}": prefix + v for k, v in _tower_modules(vision).items()}
    modules |= {f"{PROJECTOR}.{k}": beside + v for k, v in _PROJECTORS[vision.projector].items()}
    found: dict[str, list[tuple[int, str]]] = {}
    for name in shapes:
        module, _, leaf = (key := of_any_layer(name)).rpartition(".")
        theirs = modules.get(key) or f"{modules[module]}.{LEAVES[leaf]}"
        theirs = theirs.replace("*", "{}").format(*layers_in(name))
        order = [*modules].index(key if key in modules else module)
        found.setdefault(theirs, []).append((order, name))
    return [
        _tensor(vision, theirs, {name: shapes[name].shape for _, name in sorted(named)})
        for theirs, named in sorted(found.items())
    ]


def _tower_modules(vision: TowerConfig) -> dict[str, str]:
    return _QWEN if vision.tower == "qwen3_vl" else _ENCODER


def _tensor(vision: TowerConfig, name: str, parts: dict[str, tuple[int, ...]]) -> Tensor:
    first, (*inputs, _) = next(iter(parts.items()))
    widths = tuple(shape[-1] for shape in parts.values())
    if first == f"{TOWER}.patches.kernel":
        frames = (vision.frames,) if vision.tower == "qwen3_vl" else ()
        shape = (vision.dim, 3, *frames, vision.patch, vision.patch)
        return Convolution(name, shape, (first,), widths, True, 1, False)
    tensor = Tensor(name, (*inputs, sum(widths)), (*parts,), widths, False, 1, False)
    # Gemma's projection is a bare matrix, which is stored as ours are.
    is_linear = first.endswith(".kernel") and name.endswith(".weight")
    return replace(tensor, shape=tensor.shape[::-1], is_transposed=True) if is_linear else tensor
