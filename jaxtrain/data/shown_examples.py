"""A few examples with their pictures, as `jaxtrain prepare` prints them and a run keeps them."""

import base64
import io
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jaxtrain.core.errors import as_known
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import PromptPicture
from jaxtrain.data.tokenization.tokenizer import Tokenizer

SAMPLE_TOKENS = 200
"""How many tokens are shown of a document, and at each end of a long span of an example."""

_EXAMPLES = 4
_THUMBNAIL, _PICTURES = 160, 8
"""The longer side of a thumbnail in pixels, and the most that an example has."""

Pieces = list[tuple[str, bool]]
"""A text in pieces, each with whether it is trained on."""


class ShownExample(NamedTuple):
    where: str
    sides: list[tuple[str, Pieces]]
    """Each side's title, which may be empty, and its text."""
    pictures: Sequence[PromptPicture] = ()
    form: PictureFormat | None = None

    def lines(self, heading: str) -> list[str]:
        """For the terminal, with what is trained on between [[ and ]]."""
        lines = [f"{self.where}, {heading}:"]
        lines += ["  {}: {}".format(*_described(each, self.form)) for each in self.pictures]
        for title, pieces in self.sides:
            lines += [*filter(None, [title]), marked(pieces)]
        return lines

    def row(self) -> Json:
        """For the report."""
        pictures = thumbnails(self.pictures, self.form)
        return {"where": as_known(self.where), "sides": self.sides, "pictures": pictures}


def spread(parts: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """A few of the parts' examples, from the first to the last, each after its part's index."""
    edges = np.cumsum([0, *map(len, parts)])
    picked = np.linspace(0, edges[-1] - 1, min(edges[-1], _EXAMPLES)).astype(int)
    owners = (np.searchsorted(edges, picked, "right") - 1).tolist()
    return [(at, int(parts[at][n - edges[at]])) for at, n in zip(owners, picked, strict=True)]


def marked(pieces: Pieces) -> str:
    return "".join(f"[[{text}]]" if is_trained else text for text, is_trained in pieces).rstrip(
        "\n"
    )


def pieces_of(
    ids: np.ndarray, is_trained: np.ndarray, tokenizer: Tokenizer | None, has_pictures: bool = False
) -> Pieces:
    """The text of `ids`. A long span keeps its ends, and a picture's tokens are counted."""
    form = tokenizer.picture_format if tokenizer and has_pictures else None
    is_picture = ids == (form.token if form else -1)

    def show(start: int, end: int) -> str:
        if end - start > 2 * SAMPLE_TOKENS:
            return f"{show(start, start + SAMPLE_TOKENS)} [...] {show(end - SAMPLE_TOKENS, end)}"
        if not tokenizer:
            return "".join(f" {index}" for index in ids[start:end]) + " "
        # A decoder may drop the space that starts a text, so give it the token before.
        before = tokenizer.decode(ids[max(start - 1, 0) : start])
        text = tokenizer.decode(ids[max(start - 1, 0) : end])
        return text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[start:end])

    pieces, start = [], 0
    for (is_marked, is_run), run in groupby(zip(is_trained, is_picture, strict=True)):
        end = start + len([*run])
        text = f"{show(start, start + 1)}[×{end - start:,}]" if is_run else show(start, end)
        pieces.append((text, bool(is_marked)))
        start = end
    return pieces


def thumbnails(pictures: Sequence[PromptPicture], form: PictureFormat | None) -> list[Json]:
    """Each picture's name and sizes, and a small JPEG, in base64, of what the model is given."""
    from PIL import Image  # It is slow to import.

    found = []
    for picture in pictures[:_PICTURES]:
        assert form
        (rows, columns), patch, merge = picture.grid, form.patch, form.merge
        squares = picture.read().pixels.reshape(
            -1, columns // merge, merge, merge, patch, patch * 3
        )
        image = Image.fromarray(squares.transpose(0, 2, 4, 1, 3, 5).reshape(rows * patch, -1, 3))
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.save(content := io.BytesIO(), "JPEG", quality=80)
        name, caption = _described(picture, form)
        jpeg = base64.b64encode(content.getvalue()).decode()
        found.append({"name": name, "caption": caption, "jpeg": jpeg})
    return found


def _described(picture: PromptPicture, form: PictureFormat | None) -> tuple[str, str]:
    """A picture's name, and its sizes as width × height."""
    assert form and picture.ref
    (height, width), grid = picture.size, picture.grid
    return picture.ref().name, (
        f"{width:,} × {height:,} pixels, as {grid.columns * form.patch:,} × "
        f"{grid.rows * form.patch:,} in {form.tokens(grid.patches):,} token(s)"
    )
