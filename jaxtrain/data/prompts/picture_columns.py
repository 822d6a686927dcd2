"""Keeps a record's pictures out of the columns that are stored as JSON for the rewards."""

from collections.abc import Sequence
from typing import Any

from jaxtrain.data.pictures.reference import PictureRef, reference
from jaxtrain.data.readers.origin import Origin, folders_of
from jaxtrain.data.readers.picture_parts import (
    PICTURE_KEYS,
    PICTURE_PARTS,
    is_absent,
    listed_pictures,
)

TURNS = ("messages", "prompt", "chosen", "rejected")
"""The standard columns that may hold turns."""


def without_pictures(turns: Any) -> Any:
    """Turns as a record has them, but with no picture's path or content."""
    if isinstance(turns, list):
        return [*map(without_pictures, turns)]
    if not isinstance(turns, dict):
        return turns
    if str(turns.get("type")).lower() in PICTURE_PARTS:
        return {"type": "image"}
    return {
        key: without_pictures(value) if key in ("content", "value") else value
        for key, value in turns.items()
        if key not in PICTURE_KEYS or is_absent(value) or not listed_pictures(value)
    }


def as_numbers(column: object, pictures: Sequence[PictureRef], origin: Origin) -> int | list[int]:
    """A column of pictures, with each as its index among the prompt's."""
    sources, values = [ref.source for ref in pictures], listed_pictures(column)
    folders = folders_of(origin.path, origin.options)
    numbers = [sources.index(reference(each, "", folders).source) for each in values]
    is_list = isinstance(column, list | tuple) or (
        isinstance(column, str) and column.lstrip()[:1] == "["
    )
    return numbers if is_list else numbers[0]
