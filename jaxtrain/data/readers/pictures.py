"""Matches a record's pictures with their places in its example."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from typing import Any, TypeVar, overload

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import (
    BREAK,
    PICTURE,
    Completion,
    Conversation,
    Message,
    Preference,
    text_of,
)
from jaxtrain.data.pictures.fetching import check_allowed
from jaxtrain.data.pictures.reference import PictureRef, reference
from jaxtrain.data.readers.keys import UnreadKeys, normalized
from jaxtrain.data.readers.messages import to_messages
from jaxtrain.data.readers.options import ReadOptions
from jaxtrain.data.readers.origin import Origin, folders_of
from jaxtrain.data.readers.picture_parts import (
    PICTURE_KEYS,
    TAG,
    Illustrated,
    Slot,
    listed_pictures,
    slots_of,
    with_tags_as_slots,
)

Side = TypeVar("Side", Completion, Conversation)
Built = TypeVar("Built", bound=Completion | Conversation | Preference)

_NAMED = 3
_BETWEEN_PARTS = re.compile(f"({PICTURE})|{BREAK}")


class BadPicture(UserError):
    """A record's pictures are at fault, so that other columns would not mend it."""


def prompt_with_pictures(
    prompt: str | list[Message], images: Sequence[object], options: ReadOptions, where: str = ""
) -> str | Conversation | Completion:
    """A program's text or messages, with these pictures and those in its parts."""
    fields, origin = {"images": images}, Origin(where, None, options)
    if isinstance(prompt, str):
        return placed(prompt, fields, origin)
    turns = to_messages(prompt, "a prompt", takes_pictures=True)
    return placed(Conversation(turns), fields, origin)


@overload
def placed(example: str, fields: Mapping[str, Any], origin: Origin) -> str | Completion: ...
@overload
def placed(example: Built, fields: Mapping[str, Any], origin: Origin) -> Built: ...
def placed(example: Any, fields: Mapping[str, Any], origin: Origin) -> Any:
    """An example or a prompt with its pictures: those of its parts, and those of `images`.

    One with none comes back as it is. A text with some becomes the prompt of a `Completion`.
    """
    try:
        values = listed_pictures(fields["images"]) if "images" in fields else []
        if isinstance(example, Preference):
            return _placed_pair(example, values, origin)
        if isinstance(example, str):
            plain = _placed(Completion(example, ""), values, origin)
            return plain if plain.pictures else example
        return _placed(example, values, origin)
    except UnreadKeys:
        raise
    except UserError as error:
        raise BadPicture(*error.args) from None


def finds_tags(options: ReadOptions) -> bool:
    """Whether `<image>` is a placeholder in a record that has no picture, and not plain text."""
    is_ignored = any(normalized(key) in PICTURE_KEYS for key in options.ignore)
    return options.picture_refusal is None and not is_ignored


def _placed_pair(pair: Preference, values: list[object], origin: Origin) -> Preference:
    sides: tuple[Any, Any] = pair
    chosen, rejected = (_placed(side, values, origin) for side in sides)
    if not (chosen.pictures or rejected.pictures):
        return pair
    if isinstance(chosen, Conversation):
        turns = zip(chosen.messages, rejected.messages, strict=False)
        shared = takewhile(lambda both: both[0] == both[1], turns)
        count = sum(text_of(turn["content"], PICTURE).count(PICTURE) for turn, _ in shared)
        if chosen.pictures[:count] != rejected.pictures[:count]:
            raise UserError('"chosen" and "rejected" start with different pictures; give both one')
    return Preference(chosen, rejected)


def _placed(side: Side, values: list[object], origin: Origin) -> Side:
    # In a reply the tag is text, as in SVG: no model writes a picture.
    if isinstance(side, Completion):
        texts, first = {0: side.prompt}, 0
    else:
        turns = [*enumerate(side.messages)]
        texts = {at: turn["content"] for at, turn in turns if turn["role"] != "assistant"}
        first = next((at for at, turn in turns if turn["role"] == "user"), -1)
    has_some = values or any(map(slots_of, texts.values()))
    if not (has_some or (any(TAG in t for t in texts.values()) and finds_tags(origin.options))):
        return side
    if refusal := origin.options.picture_refusal:
        raise UserError(f"it has a picture, and {refusal}")
    is_chat = isinstance(side, Conversation)
    marked: dict[int, Illustrated] = {
        at: with_tags_as_slots(text, is_chat) for at, text in texts.items()
    }
    if first >= 0 and not any(text.slots for text in marked.values()):
        marked[first] = Illustrated(PICTURE * len(values) + marked[first], [Slot()] * len(values))
    pictures = _references([*chain(*(text.slots for text in marked.values()))], values, origin)
    if isinstance(side, Completion):
        return Completion(str(marked[0]), str(Illustrated(side.completion, ())), pictures)
    # Gemma 3's template would lose all but the first text of a system message.
    messages = [*side.messages]
    for at, text in marked.items():
        if text.slots or (BREAK in text and messages[at]["role"] == "user"):
            messages[at] = messages[at] | {"content": as_parts(text)}
    return side._replace(messages=messages, pictures=pictures)


def _references(slots: list[Slot], values: list[object], origin: Origin) -> tuple[PictureRef, ...]:
    """Each slot's picture. Every one of `values` must have a place."""
    folders = folders_of(origin.path, origin.options)

    def refer(value: object, number: int) -> PictureRef:
        ref = reference(value, "", folders, f"number {number}")
        try:
            check_allowed(ref, origin.options)
        except UserError as error:
            raise UnreadKeys(*error.args) from None
        return ref._replace(where=origin.where)

    listed = [refer(value, number) for number, value in enumerate(values, 1)]
    own = {at: refer(s.value, at + 1) for at, s in enumerate(slots) if s.value is not None}
    empty = [slot for slot in slots if slot.value is None]
    if not empty and [ref.source for ref in listed] == [ref.source for ref in own.values()]:
        return tuple(own.values())  # The list repeats the parts.
    indexed = {slot.position for slot in empty if slot.position is not None}
    rest = [ref for at, ref in enumerate(listed) if at not in indexed]
    if len(rest) != sum(s.position is None for s in empty) or any(
        i >= len(listed) for i in indexed
    ):
        raise _count_error(listed, len(empty), sorted(indexed))
    return tuple(
        own.get(at) or (rest.pop(0) if slot.position is None else listed[slot.position])
        for at, slot in enumerate(slots)
    )


def _count_error(listed: list[PictureRef], places: int, indices: list[int]) -> UserError:
    wanted = f"{places} placeholder(s), as {TAG} or as an image part with no picture of its own"
    wanted += f", and with the indices {indices}" if indices else ""
    if not listed:
        return UserError(
            f'it has {wanted}, and no picture; list them under "images", or name their key in '
            f"data.columns.images. If {TAG} is only text, add images to data.ignore"
        )
    names = ", ".join(ref.name for ref in listed[:_NAMED]) + (", ..." if listed[_NAMED:] else "")
    return UserError(
        f"it has {len(listed)} picture(s) ({names}), and {wanted}; give each picture one, in a "
        "turn that is not the assistant's"
    )


def as_parts(text: str) -> list[Json]:
    """A text with `PICTURE` in it as the content of a turn."""
    return [
        {"type": "image"} if piece == PICTURE else {"type": "text", "text": piece}
        for piece in _BETWEEN_PARTS.split(str(text))
        if piece
    ]
