"""Reads the examples that a run has kept of its data, with their thumbnails, for the page."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxtrain.monitor.metrics import Row, iter_rows

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
"""What reading a row raises if it is not as a run wrote it."""


class Thumbnail(NamedTuple):
    name: str
    caption: str
    uri: str
    """A data URI, whatever the file held, so the page loads nothing."""


class Example(NamedTuple):
    where: str
    pictures: list[Thumbnail]
    sides: list[tuple[str, list[tuple[str, bool]]]]
    """Each side's title, and its text in pieces, each with whether it is trained on."""


def read_examples(path: Path) -> list[Example]:
    """A row that is malformed is passed over."""
    found = []
    for row in iter_rows(path):
        with suppress(*MALFORMED):
            sides = [
                (str(title), [(str(text), bool(is_trained)) for text, is_trained in pieces])
                for title, pieces in row["sides"]
            ]
            found.append(Example(str(row["where"]), thumbnails(row), sides))
    return found


def thumbnails(row: Row) -> list[Thumbnail]:
    return [
        Thumbnail(str(each["name"]), str(each["caption"]), _uri(each["jpeg"]))
        for each in row.get("pictures", ())
    ]


def _uri(jpeg: str) -> str:
    base64.b64decode(jpeg, validate=True)
    return f"data:image/jpeg;base64,{jpeg}"
