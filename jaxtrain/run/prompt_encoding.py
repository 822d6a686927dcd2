"""Turns a prompt into the ids that training would give it, and reads its pictures when needed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxtrain.core.activity import activity
from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.picture_format import Grid, PictureFormat
from jaxtrain.core.pictures import Picture, Pictures, Placed, pictures_of, with_pictures
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import (
    PICTURE,
    Completion,
    Conversation,
    Message,
    pictures_in,
    text_of,
)
from jaxtrain.data.pictures.decoding import decode, measure
from jaxtrain.data.pictures.fetching import read_bytes
from jaxtrain.data.pictures.preprocessing import grid_of, preprocess
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.readers.decoding import first_surrogate
from jaxtrain.data.readers.options import ReadOptions
from jaxtrain.data.readers.picture_parts import TAG
from jaxtrain.data.readers.pictures import prompt_with_pictures
from jaxtrain.data.tokenization.pictures import encode_pictured
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.geometry import picture_room
from jaxtrain.models.generation.shown import digest
from jaxtrain.parallel.hosts import check_same

Parsed: TypeAlias = str | Conversation | Completion
"""A prompt as the readers give it. A text with pictures is the prompt of a `Completion`."""
Prompt: TypeAlias = Parsed | list[Message]

SLICE_BYTES = 2**29
"""About the most that pictures hold of the host's memory, however many prompts there are."""
_THREADS = 16


class Measured(NamedTuple):
    """A picture whose header has been read."""

    ref: PictureRef
    grid: Grid


@dataclass(frozen=True)
class Encoded:
    """A prompt's ids, and its pictures, which are not decoded yet."""

    ids: Sequence[int]
    pictures: Sequence[Measured] = ()
    starts: Sequence[int] = ()
    """The index of each picture's first token."""
    error: str | None = None
    """Why the prompt is refused."""


def parsed(
    prompt: Prompt, data: DataConfig, chat: bool = False, images: Sequence[object] = ()
) -> Parsed:
    """The prompt with these pictures. With `chat`, a text becomes a user's turn."""
    where = ""
    if isinstance(prompt, Conversation | Completion):
        if images:
            raise UserError("a record lists its own pictures; give it no others")
        if isinstance(prompt, Conversation) or not chat:
            return prompt
        images, where = prompt.pictures, prompt.pictures[0].where
        prompt = prompt.prompt.replace(PICTURE, TAG)
    if isinstance(prompt, str) and chat:
        _check_text(prompt)
        prompt = [{"role": "user", "content": prompt}]
    try:
        return prompt_with_pictures(prompt, images, data.read_options(), where)
    except UserError as error:
        if str(error).startswith("it "):
            raise UserError(f"a prompt {str(error).removeprefix('it ')}") from None
        raise


def encode_prompt(tokenizer: Tokenizer, prompt: Parsed, data: DataConfig) -> Encoded:
    """A conversation takes the chat template, and a text does not."""
    given = prompt.prompt if isinstance(prompt, Completion) else prompt
    texts = [given] if isinstance(given, str) else [text_of(m["content"]) for m in given.messages]
    _check_text("".join(texts))
    pictures = measured(pictures_in(prompt), data)
    ids, starts = encode_pictured(tokenizer, given, [each.grid for each in pictures])
    return Encoded(ids, pictures, starts)


def _check_text(text: str) -> None:
    if first_surrogate(text) is not None:
        raise UserError("a prompt is not UTF-8 text; check the terminal's encoding")


def measured(refs: Iterable[PictureRef], data: DataConfig) -> list[Measured]:
    """The pictures with their sizes. One at a URL is fetched now, and only now."""

    def one(ref: PictureRef) -> Measured:
        options = data.read_options()
        if (form := data.picture_format) is None:
            raise ref.error(f"is refused: {options.picture_refusal}")
        if isinstance(ref.source, str):
            ref = ref._replace(source=read_bytes(ref, options))
        return Measured(ref, grid_of(ref, measure(ref, options), form))

    return [*map(one, refs)]


def in_slices(
    prompts: Iterable[Encoded], data: DataConfig
) -> Iterator[list[tuple[Encoded, list[Placed]]]]:
    """The prompts with their decoded pictures, `SLICE_BYTES` at a time. Text is all one slice.

    A prompt whose picture is broken comes with an `error`, and no ids.
    """
    form, options = data.picture_format, data.read_options()
    some, sources, size = list[Encoded](), set[object](), 0
    for prompt in prompts:
        some.append(prompt)
        for (source, *_), grid in prompt.pictures:
            assert form is not None
            size += len(source) if isinstance(source, bytes) else 0
            size += 0 if source in sources else grid.patches * form.features
            sources.add(source)
        if size >= SLICE_BYTES:
            yield _read(some, form, options)
            some, sources, size = [], set(), 0
    if some:
        yield _read(some, form, options)


def decoded(
    prompts: Iterable[Encoded], data: DataConfig
) -> Iterator[tuple[list[Sequence[int]], list[list[Placed]]]]:
    """As `in_slices`, with each slice's ids and pictures apart. A broken picture raises."""
    for some in in_slices(prompts, data):
        if error := next((prompt.error for prompt, _ in some if prompt.error), None):
            raise UserError(error)
        yield [prompt.ids for prompt, _ in some], [pictures for _, pictures in some]


def padded_pictures(
    ids: np.ndarray, placed: Sequence[Sequence[Placed]], form: PictureFormat | None
) -> Pictures | None:
    """The pictures of `right_padded(ids)`, if its rows have any."""
    if form is None or not any(placed):
        return None
    text = TextBatch(
        ids, None, np.indices(ids.shape)[1] * (ids != PADDING), np.minimum(ids, 0), None
    )
    return pictures_of(with_any_pictures(text, placed, form))


def with_any_pictures(
    batch: TextBatch, placed: Sequence[Sequence[Placed]], form: PictureFormat
) -> TextBatch:
    """As `with_pictures`, in a room that follows from them and is one of few sizes."""
    most = max(sum(picture.grid.patches for picture, _ in own) for own in placed)
    return with_pictures(batch, placed, picture_room(form, most), form)


def _read(
    prompts: Sequence[Encoded], form: PictureFormat | None, options: ReadOptions
) -> list[tuple[Encoded, list[Placed]]]:
    def read(each: Measured) -> Picture | UserError:
        assert form is not None
        activity.beat()
        try:
            picture = preprocess(decode(each.ref, options), form)
        except UserError as error:
            return error
        is_same = picture.grid == each.grid
        return picture if is_same else each.ref.error("changed while it was read; try again")

    def placed(prompt: Encoded) -> tuple[Encoded, list[Placed]]:
        own = []
        for each, start in zip(prompt.pictures, prompt.starts, strict=True):
            if isinstance(picture := found[each.ref.source, each.grid], UserError):
                return Encoded([], error=str(picture)), []
            own.append(Placed(picture, [start]))
        return prompt, own

    distinct = {(p.ref.source, p.grid): p for each in reversed(prompts) for p in each.pictures}
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        found = dict(zip(distinct, pool.map(read, distinct.values()), strict=True))
    results = [*map(placed, prompts)]
    if form and jax.process_count() > 1:  # Each has read the pictures for itself.
        check_same("prompts' pictures", [[digest(p) for p, _ in own] for _, own in results])
    return results
