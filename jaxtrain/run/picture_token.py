"""Tells the data how the model takes a picture, and the config whether the data has any."""

import logging

from jaxtrain.config import Config
from jaxtrain.config.schema import amend
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.readers.options import NO_TOWER
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.pretrained import why_no_pictures
from jaxtrain.models.towers.config import TowerConfig

log = logging.getLogger(__name__)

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


def with_found_pictures(config: Config, corpus: Corpus, asked: DataConfig) -> Config:
    """The config with `data.eval_only_pictures`. Refuses keys for pictures that no record has."""
    is_eval_only = bool(config.data.patches) and not corpus.trains_on_pictures
    if asked.eval_only_pictures and not is_eval_only:
        raise UserError("data.eval_only_pictures is not so of this data; leave it out")
    if is_eval_only:
        log.info("Only the held-out data has pictures, so the tower and the projector are frozen")
        return amend(config, data={"eval_only_pictures": True})
    if config.data.patches:
        return config
    refusal = corpus.config.read_options().picture_refusal
    reading = () if config.sample and config.sample.images else ("image_folder", "image_urls")
    if key := "patches" if asked.patches else asked.first_set(*reading):
        cause = refusal or (
            'no record has one; list them under "images", or name their key in data.columns.images'
            + (", and see that data.ignore does not have it" if asked.ignore else "")
        )
        default = "false" if key == "image_urls" else "null"
        raise UserError(
            f"data.{key} is for pictures, and {cause}. For text alone, set data.{key}={default}"
        )
    if not refusal:
        log.info("The data has no picture, so the tower and the projector are frozen, and not run")
    return config
