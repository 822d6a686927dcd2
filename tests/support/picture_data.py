"""The `data` section for the tiny vision-language models' pictures, with no model built."""

from jaxtrain.data.config import DataConfig
from jaxtrain.models.towers.config import TowerConfig
from tests.support import vlm

MARKUP = {
    "qwen3_vl": {"before": "<|vision_start|>", "after": "<|vision_end|>"}
    | {"placeholder": "<|vision_start|><|image_pad|><|vision_end|>"},
    "gemma3": {"before": "\n\n<start_of_image>", "after": "<end_of_image>\n\n"}
    | {"placeholder": "<start_of_image>"},
}


def picture_config(folder, name="qwen3_vl", vision=None, tower="qwen3_vl", **keys):
    """With the tokenizer of one of `vlm.NAMES`, or `bytes`, and for one of `vlm.TOWERS`."""
    if name == "bytes":
        token, keys = 256, keys | {"new_tokens": ("<image>",)}
    else:
        token, keys = vlm.IMAGE_TOKEN, keys | {"tokenizer": str(folder / name)}
        if not (folder / name).exists():
            vlm.write(name, folder / name)
    section = vlm.TOWERS[tower] | {"token": token} | MARKUP.get(name, {}) | (vision or {})
    return DataConfig(**keys).with_pictures(TowerConfig(**section).picture_format())
