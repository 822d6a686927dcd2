"""Settles the token that stands for a picture, and tells the data how the model takes one."""

from jaxtrain.config import Config
from jaxtrain.config.schema import amend
from jaxtrain.core.types import Json
from jaxtrain.data.readers.options import NO_TOWER
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.pretrained import why_no_pictures
from jaxtrain.models.towers.config import TowerConfig

_TOKEN = "<image>"
_QWEN = {"before": "<|vision_start|>", "token": "<|image_pad|>", "after": "<|vision_end|>"}


def with_picture_token(config: Config) -> Config:
    """The config with `model.vision.token`, and with the picture format in its `data` section.

    A newly joined tower gets `<image>`, which joins `data.new_tokens` if the tokenizer lacks it.
    Qwen's gets its own tokens, if the tokenizer has them.
    """
    if not config.is_decoder:
        return config
    if (vision := config.decoder.vision) is None:
        reason = why_no_pictures(config.decoder) or NO_TOWER
        return config.model_copy(update={"data": config.data.with_pictures(reason)})
    if vision.token is None and (own := _qwen_tokens(config, vision)):
        config = amend(config, model={"vision": (vision := vision.model_copy(update=own))})
    elif vision.token is None:
        if (token := load_tokenizer(config.data).added_id(_TOKEN)) is None:
            config = amend(config, data={"new_tokens": (*config.data.new_tokens, _TOKEN)})
            token = load_tokenizer(config.data).added_id(_TOKEN)
            if given := config.data.new_token_ids:
                config = amend(config, data={"new_token_ids": (*given, token)})
        vision = vision.model_copy(update={"token": token})
        config = amend(config, model={"vision": vision})
    return config.model_copy(update={"data": config.data.with_pictures(vision.picture_format())})


def _qwen_tokens(config: Config, vision: TowerConfig) -> Json:
    """The keys that show a picture as Qwen does. transformers 4 finds one by the first marker."""
    if vision.tower != "qwen3_vl" or vision.placeholder or vision.before or vision.after:
        return {}
    ids = {*map(added_id := load_tokenizer(config.data).added_id, _QWEN.values())}
    own = {"token": added_id(_QWEN["token"]), "placeholder": "".join(_QWEN.values())}
    return {} if None in ids else _QWEN | own
