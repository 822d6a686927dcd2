"""Two-way translations between a tower's keys of `model.vision` and a `vision_config`.

transformers' towers read only the keys that are named here, so any other is passed over.
"""

import math

from jaxtrain.core.errors import either
from jaxtrain.core.types import Json
from jaxtrain.models.hf.settings import Assumed, Nonlinearity, Only, Same, Setting, Unsupported
from jaxtrain.models.towers.config import TowerConfig


class _Positions:
    """Qwen counts its learned positions, which cover a square of patches."""

    def read(self, theirs: Json, ours: Json) -> None:
        count = theirs.pop("num_position_embeddings", 2304)
        if (side := math.isqrt(count)) ** 2 != count:
            raise Unsupported(f"num_position_embeddings={count} is no square")
        ours["image_size"] = side * ours["patch"]

    def write(self, config: TowerConfig) -> Json:
        return {"num_position_embeddings": config.side**2}


class _Rotations:
    """The RoPE of Qwen's tower has one base here, which is the one that all published ones have."""

    def read(self, theirs: Json, ours: Json) -> None:
        for tree in (theirs, dict(theirs.get("rope_parameters") or {})):
            Only("rope_theta", 10000.0).read(tree, ours)
        Only("head_dim", ours["dim"] // ours["heads"]).read(theirs, ours)

    def write(self, config: TowerConfig) -> Json:
        return {}


def _encoder(tower: str, patch: int, activation: str, norm_eps: float) -> tuple[Setting, ...]:
    return (
        Assumed(tower=tower),
        Same("layers", "num_hidden_layers", 12),
        Same("dim", "hidden_size", 768),
        Same("heads", "num_attention_heads", 12),
        Same("mlp_dim", "intermediate_size", 3072),
        Same("patch", "patch_size", patch),
        Same("image_size", "image_size", 224),
        Same("norm_eps", "layer_norm_eps", norm_eps),
        Nonlinearity("hidden_act", activation),
        Only("num_channels", 3),
        Only("attention_dropout", 0.0),
    )


_SETTINGS: dict[str, tuple[Setting, ...]] = {
    "siglip": _encoder("siglip", 16, "gelu_pytorch_tanh", 1e-6),
    "clip": _encoder("clip", 32, "quick_gelu", 1e-5),
    "qwen3_vl": (
        Assumed(tower="qwen3_vl"),
        Same("layers", "depth", 27),
        Same("dim", "hidden_size", 1152),
        Same("heads", "num_heads", 16),
        Same("mlp_dim", "intermediate_size", 4304),
        Same("patch", "patch_size", 16),
        Same("frames", "temporal_patch_size", 2),
        Same("merge", "spatial_merge_size", 2),
        Nonlinearity("hidden_act", "gelu_pytorch_tanh"),
        Only("in_channels", 3),
        _Positions(),
        _Rotations(),
    ),
}
ENCODERS = {f"{tower}_vision_model": tower for tower in ("siglip", "clip")}
"""The towers that transformers has as models of their own, by their `model_type`."""


def read_tower(tower: str, theirs: Json) -> Json:
    """The keys of `model.vision` that a `vision_config` gives."""
    theirs, ours = dict(theirs), dict[str, object]()
    for setting in _SETTINGS[tower]:
        setting.read(theirs, ours)
    return ours


def read_encoder(theirs: Json, default: str) -> Json:
    """As `read_tower`, where the `vision_config` says which tower it is."""
    if (kind := theirs.get("model_type", default)) not in ENCODERS:
        raise Unsupported(
            f"a tower of the type {kind!r:.80} is not supported, only {either(ENCODERS)}"
        )
    return read_tower(ENCODERS[kind], theirs)


def write_tower(vision: TowerConfig) -> Json:
    """The `vision_config` of a tower. That of Qwen's lacks its type and its merger's keys."""
    tree: Json = (
        {} if vision.tower == "qwen3_vl" else {"model_type": f"{vision.tower}_vision_model"}
    )
    for setting in _SETTINGS[vision.tower]:
        tree |= setting.write(vision)
    return tree
