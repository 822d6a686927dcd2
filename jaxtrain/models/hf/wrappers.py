"""transformers' vision-language architectures, each of which wraps a tower and a text model.

`model.vision` is spread over several of such a model's files, which are given here by name.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from pydantic import ValidationError

from jaxtrain.core.types import Json
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.hf.classifier import classifier_keys
from jaxtrain.models.hf.image_processors import read_processor, write_processor
from jaxtrain.models.hf.mapping import Mapping
from jaxtrain.models.hf.settings import Nonlinearity, Unsupported, first_fault
from jaxtrain.models.hf.tower_settings import ENCODERS, read_encoder, read_tower, write_tower
from jaxtrain.models.towers.config import TowerConfig

Files: TypeAlias = dict[str, Json]
CONFIG, TOKENIZER = "config.json", "tokenizer_config.json"
PIXELS, PROCESSOR = "preprocessor_config.json", "processor_config.json"

_CHOICES = (
    "Its choices are llava (any text model, a siglip or clip tower and model.vision.projector=mlp)"
    ", gemma3 (with siglip and pooled), and qwen3_vl or qwen3_5 (with qwen3_vl and merger)"
)
_PROJECTOR_ACTIVATION = Nonlinearity("projector_hidden_act", "gelu", "projector_activation")
_LLAVA_TOWER = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}
_LLAVA_TOWER |= {"num_attention_heads": 16, "patch_size": 14, "image_size": 336}
_NEWLINES = "\n\n"


def _read_qwen(files: Files) -> Json:
    config = files[CONFIG]
    theirs, is_deep = config.get("vision_config") or {}, "_vl" in config["model_type"]
    layers = theirs.get("deepstack_visual_indexes", [8, 16, 24]) if is_deep else []
    token = config.get("image_token_id", 151655 if is_deep else 248056)
    return read_tower("qwen3_vl", theirs) | {"deepstack_layers": layers, "token": token}


def _write_qwen(kind: str, vision: TowerConfig, dim: int) -> Files:
    theirs = write_tower(vision) | {"model_type": kind, "out_hidden_size": dim}
    theirs["deepstack_visual_indexes"] = [*vision.deepstack_layers]
    config = {"vision_config": theirs, "image_token_id": vision.token}
    return {CONFIG: config, PIXELS: write_processor(vision, "Qwen2VL")}


def _read_gemma(files: Files) -> Json:
    config, tokenizer = files[CONFIG], files.get(TOKENIZER, {})
    ours = read_encoder(config.get("vision_config") or {}, "siglip_vision_model")
    count, grid = config.get("mm_tokens_per_image", 256), ours["image_size"] // ours["patch"]
    if (side := math.isqrt(count)) ** 2 != count or grid % side:
        raise Unsupported(f"mm_tokens_per_image={count} does not pool {grid} × {grid} patches")
    if isinstance(extra := tokenizer.get("extra_special_tokens"), dict):
        tokenizer = tokenizer | extra
    first, last = (
        found["content"] if isinstance(found := tokenizer.get(key) or usual, dict) else found
        for key, usual in (("boi_token", "<start_of_image>"), ("eoi_token", "<end_of_image>"))
    )
    ours |= {"placeholder": first, "before": _NEWLINES + first, "after": last + _NEWLINES}
    ours |= {"projector": "pooled", "merge": grid // side, "two_way": True}
    return ours | {"token": config.get("image_token_id", config.get("image_token_index", 262144))}


def _write_gemma(kind: str, vision: TowerConfig, dim: int) -> Files:
    first, last = vision.before.removeprefix(_NEWLINES), vision.after.removesuffix(_NEWLINES)
    if not (
        first and last and (vision.before, vision.after) == (_NEWLINES + first, last + _NEWLINES)
    ):
        raise Unsupported(
            "a picture without Gemma's markers, which its processor always writes: set "
            r'model.vision.before="\n\n<start_of_image>" and after="<end_of_image>\n\n", with '
            "those two in data.new_tokens if the tokenizer lacks them"
        )
    count = (vision.side // vision.merge) ** 2
    config = {"vision_config": write_tower(vision), "image_token_index": vision.token}
    return {
        CONFIG: config | {"mm_tokens_per_image": count},
        PIXELS: write_processor(vision, "Gemma3"),
        PROCESSOR: {"image_seq_length": count},
        TOKENIZER: {"boi_token": first, "eoi_token": last},
    }


def _read_llava(files: Files) -> Json:
    config = dict(files[CONFIG])
    ours = read_encoder(config.get("vision_config") or _LLAVA_TOWER, "clip_vision_model")
    strategy = config.get("vision_feature_select_strategy", "default")
    if strategy not in ("default", "full"):
        raise Unsupported(f"vision_feature_select_strategy={strategy!r:.80} is not default or full")
    _PROJECTOR_ACTIVATION.read(config, ours)
    return ours | {
        "feature_layers": config.get("vision_feature_layer", -2),
        "skips_first": strategy == "default",
        "projector_bias": config.get("multimodal_projector_bias", True),
        "token": config.get("image_token_id", config.get("image_token_index", 32000)),
    }


def _write_llava(kind: str, vision: TowerConfig, dim: int) -> Files:
    form, layers = vision.picture_format(), [*(vision.feature_layers or [-1])]
    strategy = {"vision_feature_select_strategy": "default" if vision.skips_first else "full"}
    config = (
        strategy
        | _PROJECTOR_ACTIVATION.write(vision)
        | {
            "vision_config": write_tower(vision),
            "vision_feature_layer": layers if layers[1:] else layers[0],
            "multimodal_projector_bias": vision.projector_bias,
            "image_token_index": vision.token,
            "image_seq_length": form.tokens(vision.side**2),
        }
    )
    counts = {
        "patch_size": vision.patch,
        "num_additional_image_tokens": int(vision.tower == "clip"),
    }
    return {CONFIG: config, PIXELS: write_processor(vision), PROCESSOR: strategy | counts}


class Wrapper(NamedTuple):
    name: str
    """How the name of its model's class begins."""
    processor: str
    """How the name of its processor's class begins."""
    prefix: str
    """How the names of its text model's tensors begin, as transformers saves them."""
    read: Callable[[Files], Json]
    write: Callable[[str, TowerConfig, int], Files]


_QWEN = ("Qwen3VL", "model.language_model.", _read_qwen, _write_qwen)
WRAPPERS = {
    "qwen3_vl": Wrapper("Qwen3VL", *_QWEN),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoe", *_QWEN),
    "qwen3_5": Wrapper("Qwen3_5", *_QWEN),
    "qwen3_5_moe": Wrapper("Qwen3_5Moe", *_QWEN),
    "gemma3": Wrapper("Gemma3", "Gemma3", "language_model.model.", _read_gemma, _write_gemma),
    "llava": Wrapper("Llava", "Llava", "language_model.model.", _read_llava, _write_llava),
}
"""By `model_type`."""


def read_vision(files: Files, ignored: Sequence[str] = ()) -> Json:
    """`model.vision`, from the files of one of `WRAPPERS`, or of SigLIP or CLIP."""

    def kept(tree: object) -> Json:
        if not isinstance(tree := tree or {}, dict):
            raise Unsupported(f"{tree!r:.80} stands where an object must")
        return {key: value for key, value in tree.items() if key not in ignored}

    config = kept(files[CONFIG])
    # The first CLIP models have a second object, which transformers prefers.
    inner = kept(config.get("vision_config")) | kept(config.get("vision_config_dict"))
    if (kind := str(config.get("model_type"))) in WRAPPERS:
        ours = WRAPPERS[kind].read(files | {CONFIG: config | {"vision_config": inner}})
    elif kind in ENCODERS.values():
        ours = read_tower(kind, inner)
    elif kind in ENCODERS:
        ours = read_tower(ENCODERS[kind], config)
    else:
        known = ", ".join([*WRAPPERS, *ENCODERS.values()])
        raise Unsupported(f"the tower of {kind:.80} is not supported, only those of {known}")
    # Since transformers 5, the image processor's settings are among the processor's.
    if (theirs := files.get(PROCESSOR, {}).get("image_processor") or files.get(PIXELS)) is None:
        raise Unsupported(f"it has no {PIXELS}, which says how a picture is prepared; add one")
    usual = {"qwen3_vl": "Qwen2VL", "siglip": "Siglip", "clip": "CLIP"}[ours["tower"]]
    return ours | read_processor(kept(theirs), ours, "Gemma3" if kind == "gemma3" else usual)


def wrapper_type(model: DecoderConfig, mapping: Mapping) -> str:
    """The `model_type` of the architecture that has this text model, tower and projector."""
    vision = model.vision
    assert vision is not None
    parts, own = (vision.tower, vision.projector), mapping.multimodal_type or ""
    if parts in (("siglip", "mlp"), ("clip", "mlp")):
        return "llava"
    usual = ("siglip", "pooled") if own == "gemma3" else ("qwen3_vl", "merger")
    if own not in WRAPPERS or parts != usual:
        raise Unsupported(
            f"transformers has no architecture with a {model.family} text model, a {parts[0]} "
            f"tower and a {parts[1]} projector. {_CHOICES}"
        )
    return own


def write_vision(model: DecoderConfig, mapping: Mapping) -> Files:
    """The files' keys for a model's tower. Raises `Unsupported` unless they read back the same."""
    vision = model.vision
    assert vision is not None
    wrapper = WRAPPERS[kind := wrapper_type(model, mapping)]
    try:
        check_text_model(kind, model, mapping)
        files = wrapper.write(kind, vision, model.dim)
        name = f"{wrapper.name}ForConditionalGeneration"
        files[CONFIG] |= {"model_type": kind, "architectures": [name]}
        files[CONFIG] |= classifier_keys(kind) if model.head else {}
        for key, value in _differences(vision, files).items():
            found = json.dumps(getattr(vision, key))
            raise Unsupported(f"model.vision.{key}={found}, only {json.dumps(value)}")
    except Unsupported as error:
        raise Unsupported(f"transformers' {kind} cannot have {error}") from None
    named = {"processor_class": f"{wrapper.processor}Processor"}
    return files | {name: files.get(name, {}) | named for name in (PIXELS, PROCESSOR, TOKENIZER)}


def _differences(vision: TowerConfig, files: Files) -> Json:
    """What these files give for each key that `vision` sets otherwise.

    The text around a picture is left out, since a chat template can write it.
    """
    ours = vision.model_dump(exclude={"pretrained", "placeholder", "before", "after"})
    try:
        theirs = TowerConfig.model_validate(read_vision(files)).model_dump()
    except ValidationError as error:
        raise Unsupported(first_fault(error, "model.vision")) from None
    return {key: theirs[key] for key in ours if ours[key] != theirs[key]}


def check_text_model(kind: str, model: DecoderConfig, mapping: Mapping) -> None:
    """Raises `Unsupported` for a text model that would compute otherwise inside this wrapper."""
    keys = dict(model)
    if kind not in WRAPPERS:
        return
    if kind.startswith("qwen") and keys["mrope_interleaved"] is False:
        raise Unsupported("model.mrope_interleaved=false")
    if kind == "llava" and not mapping.modules["embedding"].startswith("model."):
        raise Unsupported(f"a {model.family} text model, whose tensors it does not name")
    # These wrappers have a plain head of their own.
    for key, value in {"logit_cap": None, "logits_scaling": 1.0}.items():
        if keys.get(key, value) != value:
            raise Unsupported(f"model.{key}={keys[key]}, only {json.dumps(value)}")
