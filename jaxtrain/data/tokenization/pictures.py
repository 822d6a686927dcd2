"""Tokenises a prompt or a chat with pictures, to the ids of the family's processor.

Text is tokenised with one token for each picture, which is then repeated. That gives the same
ids, since the tokenizer splits its text at an added token.
"""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.picture_format import Grid, PictureFormat
from jaxtrain.data.example_types import IGNORE_INDEX, PICTURE, Conversation
from jaxtrain.data.tokenization.labels import Segments
from jaxtrain.data.tokenization.tokenizer import Tokenizer


class Pictured(NamedTuple):
    """Token ids, with a run of the picture token for each picture."""

    ids: list[int]
    starts: list[int]
    """The index of each picture's first token."""


def encode_pictured(
    tokenizer: Tokenizer, prompt: Conversation | str, grids: Sequence[Grid], is_prompt: bool = True
) -> Pictured:
    """The ids of a conversation with image parts, or of plain text with `PICTURE` for each.

    Args:
      grids: each picture's size. Those of a plain text that places none go before it.
      is_prompt: whether a conversation ends with the generation prompt.
    """
    if isinstance(prompt, Conversation):
        ids = tokenizer.encode_chat(prompt, is_prompt)
    elif grids:
        placed = prompt if PICTURE in prompt else PICTURE * len(grids) + prompt
        ids = tokenizer.encode(tokenizer.picture_chat().plain(placed))
    else:
        ids = tokenizer.encode(prompt)
    form = tokenizer.picture_format
    return expanded(ids, grids, form) if grids and form else Pictured(ids, [])


def expanded(ids: Sequence[int], grids: Sequence[Grid], form: PictureFormat) -> Pictured:
    """Ids that have one token for each picture, with as many as each takes."""
    if not grids:  # Text may spell the token where there is no picture.
        return Pictured([*map(int, ids)], [])
    places, repeats = np.flatnonzero(np.equal(ids, form.token or 0)), np.ones(len(ids), int)
    if len(places) != len(grids):
        raise UserError(f"the text has {len(places)} place(s) for {len(grids)} picture(s)")
    repeats[places] = [form.tokens(grid.patches) for grid in grids]
    return Pictured(np.repeat(ids, repeats).tolist(), (repeats.cumsum() - repeats)[places].tolist())


def mask_pictures(segments: Segments, shown: Sequence[Sized], picture_ids: list[int]) -> np.ndarray:
    """Takes the pictures' tokens and markers out of the labels, and gives where the tokens are.

    Args:
      shown: each segment's pictures. One with another number of tokens joins the faults.
      picture_ids: as `Tokenizer.picture_ids` gives them.
    """
    (ids, labels, offsets, faults), counts = segments, np.array([*map(len, shown)])
    has_any = np.repeat(counts > 0, np.diff(offsets))
    labels[has_any & np.isin(ids, picture_ids)] = IGNORE_INDEX
    is_picture = has_any & (ids == picture_ids[0])
    found = np.diff(np.flatnonzero(is_picture).searchsorted(offsets))
    for at in np.flatnonzero(found != counts).tolist():
        faults[at] = f"its text has {found[at]} place(s) for {counts[at]} picture(s)"
    return is_picture
