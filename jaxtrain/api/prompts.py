"""Reads the prompts and the sampling settings that `generate` is given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from jaxtrain.core.errors import UserError
from jaxtrain.core.user_code import describe
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import pictures_in
from jaxtrain.data.readers.prompts import prompt_of
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.config import Sampling
from jaxtrain.run.prompt_encoding import Encoded, encode_prompt, measured, parsed
from jaxtrain.run.reward_scores import encode_with_pictures

_MESSAGE_KEYS = {"role", "from", "content", "value"}


class Given(NamedTuple):
    """A text, a record, a list of messages or a list of ids, and the pictures that go with it."""

    prompt: Any
    images: list[object]


def as_prompts(prompts: object, name: str = "prompts") -> list[Any]:
    """A list of prompts. A text, a record, a list of messages and a list of ids are each one."""
    if isinstance(prompts, str) or _is_record(prompts):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise UserError(f"{name} must be a text or a list; found {describe(prompts):.80}")
    listed = [*map(_plain, _plain(prompts))]
    is_chat = _are(listed, Mapping) and not _is_record(listed[0])
    return [listed] if _are(listed, int) or is_chat else listed


def with_images(prompts: Sequence[Any], images: object) -> list[Given]:
    """Each prompt with its pictures. One picture goes with all, and a list has each prompt's."""
    is_picture = isinstance(images, str | bytes | bytearray | Mapping | np.ndarray)
    if is_picture or not isinstance(images, Iterable):
        return [Given(prompt, _listed(images)) for prompt in prompts]
    each = [*images]
    if len(prompts) == 1 and len(each) != 1:
        each = [each]
    if len(each) != len(prompts):
        raise UserError(
            f"there are {len(prompts)} prompts, and images has {len(each)} entries; give each "
            "prompt a picture, a list of pictures or None"
        )
    return [Given(prompt, _listed(own)) for prompt, own in zip(prompts, each, strict=True)]


def encode(given: Given, tokenizer: Tokenizer | None, data: DataConfig, chat: bool) -> Encoded:
    """The ids of a text, of a record or of messages, or ids as they are."""
    if _is_record(prompt := given.prompt):
        prompt = prompt_of(dict(prompt), data.read_options(), "")
    elif not isinstance(prompt, str):
        if not _are(parts := _parts(prompt, "a prompt"), Mapping):
            if chat:
                raise UserError("ids go in no chat template; leave out chat=True")
            return encode_ids(parts, given.images, data)
        prompt = [*map(dict, parts)]
    return encode_prompt(_needed(tokenizer), parsed(prompt, data, chat, given.images), data)


def encode_ids(ids: Sequence[int], images: Sequence[object], data: DataConfig) -> Encoded:
    """Ids that already have a run of tokens for each of these pictures."""
    if not images:
        return Encoded(ids)
    pictures, form = (
        measured(pictures_in(parsed("", data, images=images)), data),
        data.picture_format,
    )
    assert form is not None
    counts = [form.tokens(each.grid.patches) for each in pictures]
    places = np.flatnonzero(np.equal(ids, form.token or 0))
    runs = np.split(places, np.cumsum(counts)[:-1])
    if len(places) != sum(counts) or any(run[-1] - run[0] >= len(run) for run in runs):
        raise UserError(
            f"the pictures take runs of {counts} tokens of id {form.token}, and the ids have "
            f"{len(places)} such tokens; make them with the model's encode(prompt, images=...)"
        )
    return Encoded(ids, pictures, [int(run[0]) for run in runs])


def encode_scored(given: Given, tokenizer: Tokenizer | None, data: DataConfig) -> Encoded:
    """The same for a reward model, whose text or conversation is finished."""
    if not isinstance(text := given.prompt, str):
        if not _are(parts := _parts(text, "each"), Mapping):
            return encode_ids(parts, given.images, data)
        text = [*map(dict, parts)]
    return encode_with_pictures(_needed(tokenizer), parsed(text, data, images=given.images), data)


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise UserError("the model has no tokenizer.json; name one with data.tokenizer=PATH")
    return tokenizer


def _is_record(given: object) -> bool:
    return isinstance(given, Mapping) and not _MESSAGE_KEYS & {str(key).lower() for key in given}


def _listed(images: object) -> list[object]:
    if isinstance(images, list | tuple):
        return [*images]
    return [] if images is None else [images]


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
