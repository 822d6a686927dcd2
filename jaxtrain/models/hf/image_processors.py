"""Two-way translations between `model.vision` and the settings of an image processor."""

import re
from typing import get_args

from jaxtrain.core.errors import either
from jaxtrain.core.picture_format import Resample
from jaxtrain.core.types import Json
from jaxtrain.models.hf.settings import Unsupported
from jaxtrain.models.towers.config import TowerConfig

_FILTERS: tuple[str, ...] = get_args(Resample)
_CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_SIGLIP: Json = {"image_mean": 0.5, "image_std": 0.5, "size": {"height": 224, "width": 224}}
_CLIP: Json = _CLIP_COLOURS | {"size": 224, "do_center_crop": True, "crop_size": 224}
_QWEN: Json = _CLIP_COLOURS | {"size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280}}
_DEFAULTS: dict[str, Json] = {
    "Qwen2VL": _QWEN | {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2},
    "Gemma3": _SIGLIP | {"resample": 2},
    "Siglip": _SIGLIP,
    "CLIP": _CLIP,
    "Llava": _CLIP,
}
"""What each of transformers' classes assumes, by how its name begins."""
_BY_RESIZE = {"native": "Qwen2VL", "stretch": "Siglip", "crop": "CLIP", "pad": "Llava"}
_PATCH_KEYS = {"patch": "patch_size", "frames": "temporal_patch_size", "merge": "merge_size"}
_ONLY: Json = {"do_resize": True, "do_rescale": True, "do_pan_and_scan": False}
_ONLY |= {"use_square_size": False, "pad_size": None}
"""Their keys of which we support only the default."""


def read_processor(theirs: Json, tower: Json, usual: str) -> Json:
    """The keys of `model.vision` that say how a picture is resized and normalised.

    Args:
      tower: the keys that the tower's own config has given.
      usual: how the name of the processor's class begins, if `theirs` does not name it.
    """
    name = theirs.get("image_processor_type") or theirs.get("feature_extractor_type") or usual
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    kinds = [each for each in _DEFAULTS if (each == "Qwen2VL") == (tower["tower"] == "qwen3_vl")]
    if kind not in kinds:
        known = either(f"{each}ImageProcessor" for each in kinds)
        raise Unsupported(f"image_processor_type={name!r:.80} is not supported, only {known}")
    theirs = _DEFAULTS[kind] | {key: value for key, value in theirs.items() if value is not None}
    for key, usual_value in _ONLY.items():
        if theirs.get(key, usual_value) != usual_value:
            raise Unsupported(
                f"{key}={theirs[key]!r:.80} is not supported; to train and export without it, set "
                f"model.ignore={key}"
            )
    if abs(255 * (factor := theirs.get("rescale_factor", 1 / 255)) - 1) > 1e-6:
        raise Unsupported(f"rescale_factor={factor} is not supported, only 1/255")
    if (resample := theirs.get("resample", 3)) not in range(len(_FILTERS)):
        raise Unsupported(f"resample={resample!r:.80} is none of Pillow's filters")
    ours = _native(theirs, tower) if kind == "Qwen2VL" else _square(kind, theirs, tower)
    colours = theirs["image_mean"], theirs["image_std"]
    if not theirs.get("do_normalize", True):
        if ours["resize"] == "pad":  # The margin would still have the mean's colour.
            raise Unsupported("do_normalize=False is not supported with do_pad")
        colours = 0.0, 1.0
    mean, std = (each if isinstance(each, list) else [each] * 3 for each in colours)
    return ours | {"resample": _FILTERS[resample], "mean": mean, "std": std}


def write_processor(vision: TowerConfig, kind: str | None = None) -> Json:
    """A `preprocessor_config.json`, for the class that `kind` begins or else one that suits."""
    kind = kind or _BY_RESIZE[vision.resize]
    square = dict.fromkeys(("height", "width"), vision.image_size)
    tree: Json = {"image_processor_type": f"{kind}ImageProcessor", "size": square}
    tree |= {"image_mean": [*vision.mean], "image_std": [*vision.std]}
    tree |= {"resample": _FILTERS.index(vision.resample), "rescale_factor": 1 / 255}
    tree |= dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_convert_rgb"), True)
    if kind == "Qwen2VL":
        # Releases of transformers differ in which of the two spellings they prefer.
        tree["size"] = {"shortest_edge": vision.min_pixels, "longest_edge": vision.max_pixels}
        tree |= vision.model_dump(include={"min_pixels", "max_pixels"})
        tree |= {theirs: getattr(vision, ours) for ours, theirs in _PATCH_KEYS.items()}
    elif kind in ("CLIP", "Llava"):
        tree |= {"size": {"shortest_edge": vision.image_size}, "crop_size": square}
        tree |= {"do_center_crop": True, "do_pad": vision.resize == "pad"}
    return tree


def _native(theirs: Json, tower: Json) -> Json:
    for own, key in _PATCH_KEYS.items():
        if theirs[key] != tower[own]:
            raise Unsupported(f"{key}={theirs[key]!r:.80}, and the tower has {tower[own]}")
    ours: Json = {"resize": "native"}
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        ours[key] = theirs[key] if key in theirs else dict(theirs["size"]).get(edge)
        if ours[key] is None:
            raise Unsupported(f"it has neither {key} nor a size with {edge}")
    return ours


def _square(kind: str, theirs: Json, tower: Json) -> Json:
    """How a picture becomes the tower's square."""
    side, size = tower["image_size"], theirs["size"]
    square, shorter = {"height": side, "width": side}, {"shortest_edge": side}
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
    elif size == side:
        size = square if theirs.get("default_to_square", kind == "Gemma3") else shorter
    is_cropped = kind != "Gemma3" and theirs.get("do_center_crop")
    if is_cropped and (crop := theirs.get("crop_size")) not in (side, square, [side, side]):
        raise Unsupported(f"crop_size={crop!r:.80} is not the tower's image_size, {side}")
    is_padded = kind == "Llava" and theirs.get("do_pad")
    if size in (square, [side, side]):
        return {"resize": "pad" if is_padded else "stretch"}
    if size != shorter or not (is_cropped or is_padded):
        raise Unsupported(
            f"size={theirs['size']!r:.80} is not supported, only the tower's {side} as height and "
            "width, or as shortest_edge with do_center_crop"
        )
    return {"resize": "pad" if is_padded else "crop"}
