"""Reads the prompts and the sampling settings that `generate` is given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from jaxtrain.core.errors import UserError
from jaxtrain.core.user_code import describe
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.readers.messages import to_messages
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.config import Sampling
from jaxtrain.run.reward_scores import encode_whole
from jaxtrain.run.text_generation import Writer


def as_prompts(prompts: object, name: str = "prompts") -> list[Any]:
    """A list of prompts. A text, a list of messages and a list of ids are each one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise UserError(f"{name} must be a text or a list; found {describe(prompts):.80}")
    listed = [*map(_plain, _plain(prompts))]
    return [listed] if _are(listed, int) or _are(listed, Mapping) else listed


def encode(writer: Writer, prompt: Any, chat: bool) -> list[int]:
    """The ids of a text, of messages, or ids as they are."""
    if isinstance(prompt, str):
        return writer.encode(prompt, chat)
    if _are(parts := _parts(prompt, "a prompt"), Mapping):
        return writer.encode([*map(dict, parts)], True)
    if chat:
        raise UserError("ids go in no chat template; leave out chat=True")
    return parts


def encode_scored(tokenizer: Tokenizer | None, text: Any) -> list[int]:
    """The same for a reward model, whose text or conversation is finished."""
    if not isinstance(text, str):
        if not _are(parts := _parts(text, "each"), Mapping):
            return parts
        text = Conversation(to_messages([*map(dict, parts)], "a chat"))
    if tokenizer is None:
        raise UserError("the model has no tokenizer.json; name one with data.tokenizer=PATH")
    return encode_whole(tokenizer, text)


def _parts(given: object, what: str) -> list[Any]:
    """A list of messages, or of ids."""
    parts: list[Any] = [*map(_plain, given)] if isinstance(given, list | tuple) else [None]
    if parts and not (_are(parts, Mapping) or _are(parts, int)):
        raise UserError(
            f"{what} is a text, a list of messages or a list of ids; found {given!r:.80}"
        )
    return parts


def as_sampling(**settings: object) -> Sampling:
    """The settings, of which None is the default. An error names the argument."""
    try:
        return Sampling.model_validate({k: _plain(v) for k, v in settings.items() if v is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Input ").removeprefix("String ")
        raise UserError(f"{fault['loc'][0]} {cause}; found {fault['input']!r:.80}") from None


def adapter_numbers(adapter: Any, names: Sequence[str], count: int) -> list[int]:
    """For each of `count` prompts, its adapter's place in `names` from 1, or 0 for none."""
    chosen = adapter if isinstance(adapter, list | tuple | np.ndarray) else [adapter] * count
    if len(chosen) != count:
        raise UserError(f"there are {count} prompt(s), and adapter has {len(chosen)} name(s)")
    known = [None, *names]
    if unknown := [name for name in chosen if name not in known]:
        raise UserError(
            f"there is no adapter {unknown[0]!r:.80}; jaxtrain.load was given the adapters {names}"
        )
    return [known.index(name) for name in chosen]


def _plain(value: Any) -> Any:
    """An array or a NumPy number as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _are(items: Sequence[object], kind: type) -> bool:
    return bool(items) and all(isinstance(x, kind) and not isinstance(x, bool) for x in items)
