"""The files by which transformers prepares pictures as `model.vision` does."""

import json
from contextlib import suppress
from pathlib import Path

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.export.source import Source
from jaxtrain.models.hf.settings import Unsupported
from jaxtrain.models.hf.wrappers import (
    CONFIG,
    PIXELS,
    PROCESSOR,
    TOKENIZER,
    Files,
    read_vision,
    write_vision,
)
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.run.assets import write_json

_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")


def settle_processor(source: Source, folder: Path) -> Json | None:
    """Makes the processor's files in `folder` the model's, and gives the wrapper's `config.json`.

    Those of a pretrained model stay as they are, unless the model now takes pictures otherwise.
    """
    model, wrapper = source.model, source.packaging.wrapper
    if (vision := model.vision) is None or wrapper is None:
        return wrapper
    paths = (folder / name for name in (PIXELS, PROCESSOR, TOKENIZER))
    had = {path.name: json.loads(path.read_bytes()) for path in paths if path.exists()}
    files = write_vision(model, model.hf)
    if _describe(had | {CONFIG: wrapper}, vision):
        return wrapper | {"architectures": files[CONFIG]["architectures"]}
    if vision.token is None:
        raise UserError(
            f"{source.saved.name} had no tokenizer to give model.vision.token; export the text "
            "model alone with model.ignore=vision_config"
        )
    if TOKENIZER in had:
        _name_tokens(files, had[TOKENIZER], vision, folder)
        write_json(folder / TOKENIZER, had[TOKENIZER] | files[TOKENIZER])
    others = {key: x for key, x in had.get(PROCESSOR, {}).items() if key != "image_processor"}
    write_json(folder / PROCESSOR, others | files[PROCESSOR])
    write_json(folder / PIXELS, files[PIXELS])
    tower = (wrapper.get("vision_config") or {}) | files[CONFIG]["vision_config"]
    kept = {key: value for key, value in wrapper.items() if key != "image_token_id"}
    return kept | files[CONFIG] | {"vision_config": tower}


def _describe(files: Files, vision: TowerConfig) -> bool:
    with suppress(Unsupported, ValueError):
        return TowerConfig.model_validate(read_vision(files)).model_dump() == vision.model_dump()
    return False


def _name_tokens(files: Files, settings: Json, vision: TowerConfig, folder: Path) -> None:
    """Adds a picture's tokens to `files`, and has the templates write what the processor seeks."""
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    ids = {token["content"]: token["id"] for token in added}
    if not (token := next((text for text, at in ids.items() if at == vision.token), None)):
        raise UserError(f"model.vision.token={vision.token} is no added token of the tokenizer")
    named = {key: text for key, text in files[TOKENIZER].items() if key.endswith("_token")}
    for key, text in named.items():
        if text not in ids:  # transformers would make it one, and so change the ids.
            raise UserError(
                f"Gemma's processor needs {text!r} to be one token, and the run's tokenizer spelt "
                "it; train with it in data.new_tokens"
            )
        files[CONFIG][f"{key}_index"] = ids[text]
    if vision.tower == "qwen3_vl":
        files[CONFIG] |= {key: ids[text] for key, text in _QWEN_TOKENS.items() if text in ids}
    files[TOKENIZER] |= (named := named | {"image_token": token})
    if isinstance(extra := settings.get("extra_special_tokens") or {}, dict):
        files[TOKENIZER]["extra_special_tokens"] = extra | named
    # Gemma's processor writes the markers itself, and the others only repeat the token.
    sought = named.get("boi_token", vision.before + token + vision.after)
    if (written := vision.placeholder or token) != sought:
        texts = ", ".join(json.dumps(each, ensure_ascii=False) for each in (written, sought))
        for path in filter(Path.exists, (folder / name for name in _TEMPLATES)):
            template = path.read_text("utf-8").removesuffix("\n")
            path.write_text(
                f"{{% filter replace({texts}) %}}\n{template}{{% endfilter %}}", "utf-8"
            )
