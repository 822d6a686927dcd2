"""The padding token of an exported reward model.

transformers needs one for a batch, and reads a score at the last token that is another. So it may
not be a token with which a text ends, though many tokenizers pad with their EOS.
"""

import json
from contextlib import suppress
from pathlib import Path

from jaxtrain.core.errors import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.run.assets import write_json
from jaxtrain.run.reward_scores import encode_whole

_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_RARE_LETTERS = 8
"""A token whose spelling has this many letters beyond ASCII is spelt in no real text."""


def settle_padding(model: DecoderConfig, folder: Path) -> int | None:
    """The `pad_token_id` for `config.json`. The tokenizer in `folder` is made to pad with it."""
    if not (folder / "tokenizer.json").exists():
        return model.score_padding
    tokenizer = load_tokenizer(DataConfig(tokenizer=str(folder).replace("$", "$$")))
    spellings = tokenizer.spell(range(min(tokenizer.vocab_size, model.vocab_size or 0)))
    files = {name: json.loads((folder / name).read_bytes()) for name in _FILES}
    if (token := model.score_padding) is None:
        token = _never_last(tokenizer, spellings, files[_FILES[0]].get("pad_token"))
    # A tokenizer splits text at its padding token, so an ordinary one could change a text's ids.
    text = spellings[token] if token < len(spellings) else None
    is_safe = text and (token in tokenizer.added_ids or _rarity(text) >= _RARE_LETTERS)
    for name, settings in files.items():
        settings.pop("pad_token", None)
        write_json(folder / name, settings | ({"pad_token": text} if is_safe else {}))
    return token


def _never_last(tokenizer: Tokenizer, spellings: list[str], own: object) -> int:
    """The tokenizer's own padding if no text ends with it, or else the best token that is spare."""
    ends = {*tokenizer.stop_ids}
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    with suppress(UserError):
        ends.add(encode_whole(tokenizer, Conversation(turns))[-1])

    def merit(token: int) -> tuple:
        text, is_special = spellings[token], token in tokenizer.special_ids
        is_spare = is_special and any(word in text.lower() for word in ("pad", "unused", "reserv"))
        return text == own, is_spare, is_special, 0 if is_special else _rarity(text), -token

    return max((at for at, text in enumerate(spellings) if text and at not in ends), key=merit)


def _rarity(text: str) -> int:
    return sum(not letter.isascii() for letter in text)
