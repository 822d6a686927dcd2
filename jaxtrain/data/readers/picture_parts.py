"""Parses the pictures in a turn: parts of its content, `<image>` in its text, and its `images`."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import BREAK, PICTURE
from jaxtrain.data.pictures.reference import embedded
from jaxtrain.data.readers import json_text
from jaxtrain.data.readers.metadata import is_metadata

TAG = "<image>"
PICTURE_KEYS = ("image", "images")
PICTURE_PARTS = ("image", "image_url", "input_image")
RESIZING_KEYS = ("resized_height", "resized_width", "min_pixels", "max_pixels")

_ENCODED = ("base64", "data")
_SOURCES = ("image", "image_url", "url", "path", "bytes", "source", "value", "content", *_ENCODED)
# LLaVA's files set the tag off with a line end. Templates write their own, or none.
_TAG_IN_A_CHAT = re.compile(rf"(\r?\n{TAG}\s*\Z|{TAG}(?:\r?\n)?|{PICTURE})")
_TAG_IN_TEXT = re.compile(f"({TAG}|{PICTURE})")


class Slot(NamedTuple):
    """The place of a picture. One with no `value` is filled from the record's list."""

    value: object = None
    position: int | None = None
    """Which of that list, if the part has an `index`."""


class Joined(str):
    """The text of a content's parts. Only a chat with pictures takes it apart again."""

    parts: Sequence[str] = ()


class Illustrated(Joined):
    """A text with `PICTURE` at each of its slots. It is text to all that builds an example."""

    slots: Sequence[Slot]

    def __new__(cls, text: str, slots: Sequence[Slot]) -> Self:
        if text.count(PICTURE) != len(slots):
            raise UserError(f"the text has {PICTURE!r}, which is reserved for pictures; remove it")
        made = super().__new__(cls, text)
        made.slots = slots
        return made


def joined(parts: list[str], slots: Sequence[Slot]) -> str:
    """A content's texts, with `PICTURE` for each of the `slots`, as one."""
    if not (slots or parts[1:]):
        return "".join(parts)
    text = Illustrated("".join(parts), slots) if slots else Joined("".join(parts))
    text.parts = parts
    return text


def slots_of(text: str) -> Sequence[Slot]:
    return text.slots if isinstance(text, Illustrated) else ()


def with_tags_as_slots(text: str, is_chat: bool) -> Illustrated:
    """The text with `PICTURE` for each `<image>`, and with `BREAK` between its parts."""
    own = iter(Illustrated(text, slots_of(text)).slots)
    if isinstance(text, Joined) and text.parts:
        text = BREAK.join(filter(None, text.parts))
    pieces = (_TAG_IN_A_CHAT if is_chat else _TAG_IN_TEXT).split(text)
    slots = [next(own) if mark == PICTURE else Slot() for mark in pieces[1::2]]
    return Illustrated(PICTURE.join(pieces[::2]), slots)


def with_own_pictures(text: str, values: list[object]) -> Illustrated:
    """A turn's text with the pictures that the turn itself lists, as Ollama's do."""
    text = with_tags_as_slots(text, is_chat=True)
    if not text.slots:
        return Illustrated(PICTURE * len(values) + text, [*map(Slot, values)])
    if len(text.slots) != len(values) or any(slot.value is not None for slot in text.slots):
        raise UserError(
            f"it lists {len(values)} picture(s), and its content has {len(text.slots)} image "
            f"part(s) or {TAG}; give each picture once, with one placeholder"
        )
    return Illustrated(text, [*map(Slot, values)])


def listed_pictures(value: object) -> list[object]:
    """The pictures of an `image` or `images` field, which a table may hold as JSON text."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        value = json_text.parse(value, "the list of pictures")
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if not is_absent(item)]


def is_absent(value: object) -> bool:
    """Whether a value is one of the ways in which files say that there is no picture."""
    if isinstance(value, dict):
        return all(map(is_absent, value.values()))
    if isinstance(value, float):
        return bool(np.isnan(value))
    return value is None or (isinstance(value, str) and not value.strip())


def slot_of(part: Json, ignored: Collection[str]) -> Slot:
    """The picture of a content part, in the spelling of transformers, OpenAI or Anthropic."""
    fields = {k: v for k, v in part.items() if k != "type" and not is_absent(v)}
    position = fields.pop("index", None)
    # A table may have made it a float, or text.
    if position is not None and not re.fullmatch(r"\d{1,9}(\.0)?", str(position)):
        raise UserError(f'a picture\'s "index" must be 0 or more; found {position!r:.40}')
    given = {key: fields.pop(key) for key in _SOURCES if key in fields}
    for key, value in fields.items():
        is_default = key == "detail" and value in ("auto", "high", "original")
        if key in ignored or is_default or key == "format":
            continue
        if key in RESIZING_KEYS or not is_metadata(key, value):
            raise UserError(
                f"a picture has {key!r:.40}, which would not be followed; sizes are set for all "
                "pictures in model.vision. Remove it, or add it to data.ignore"
            )
    if given.keys() == {"bytes", "path"}:
        return Slot(given)
    if len(given) > 1:
        raise UserError(f"a part gives its picture under each of {[*given]}; keep one")
    if not given:
        return Slot(None, None if position is None else int(float(position)))
    ((key, value),) = given.items()
    if isinstance(value, dict):
        return slot_of(value, ignored)
    return Slot(
        embedded(value) if key in (*_ENCODED, "bytes") and isinstance(value, str) else value
    )
