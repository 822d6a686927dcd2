"""A batch's pictures. Each belongs to a sequence, so it goes wherever the batch is cut."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.picture_format import Grid, PictureFormat
from jaxtrain.core.types import PyTree

PICTURES = "pictures"
"""The extra of a text batch that holds its `Pictures`."""


class Picture(NamedTuple):
    """A picture that has been resized and cut into patches."""

    pixels: np.ndarray
    """uint8 `[patches, patch × patch × 3]`. The patches of each merged square are neighbours."""
    grid: Grid


class Placed(NamedTuple):
    """A picture in a sequence."""

    picture: Picture
    starts: Sequence[int]
    """The index of its first token in each segment that shows it, such as a pair's two sides."""


class Pictures(NamedTuple):
    """The patches of each sequence's pictures, end to end, and the tokens that stand for them."""

    pixels: PyTree
    """uint8 `[batch, patches, patch × patch × 3]`. The model normalises them."""
    segments: PyTree
    """int32 `[batch, patches]`: each patch's picture, from 0 in its sequence, or `PADDING`."""
    places: PyTree
    """int32 `[batch, patches, 4]`: a patch's row and column, and its picture's rows and columns."""
    sources: PyTree
    """int32 `[batch, seq_len]`: which of the sequence's picture tokens stands here, or `PADDING`.

    They are counted in the order of the patches.
    """
    spans: PyTree
    """int32 `[batch, seq_len]`: how many of the same picture's tokens follow this one."""
    positions: PyTree
    """int32 `[batch, seq_len, 3]`: the time, row and column of multi-axis RoPE."""

    @classmethod
    def abstract(
        cls, rows: int, seq_len: int, patches: int, features: int, sharding: Sharding | None = None
    ) -> "Pictures":
        def like(*shape: int, dtype: type = np.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *shape), dtype, sharding=sharding)

        by_patch = like(patches, features, dtype=np.uint8), like(patches), like(patches, 4)
        return cls(*by_patch, like(seq_len), like(seq_len), like(seq_len, 3))


def pictures_of(batch: TextBatch) -> Pictures | None:
    return batch.extras.get(PICTURES)


def with_pictures(
    batch: TextBatch, placed: Sequence[Sequence[Placed]], patches: int, form: PictureFormat
) -> TextBatch:
    """A batch of NumPy arrays with each sequence's pictures, in room for so many patches."""
    rows, seq_len = batch.tokens.shape
    like = Pictures.abstract(rows, seq_len, patches, form.features)
    new = Pictures(*(np.zeros(each.shape, each.dtype) for each in like))
    new.segments[:], new.sources[:] = PADDING, PADDING
    new.positions[:] = batch.positions[:, :, None]
    for row, own in enumerate(placed):
        patch = source = 0
        for number, ((pixels, grid), starts) in enumerate(own):
            at, count = (row, slice(patch, patch + grid.patches)), form.tokens(grid.patches)
            new.pixels[at], new.segments[at] = pixels, number
            new.places[at] = _places(grid, form.merge)
            for start in starts:
                new.sources[row, start : start + count] = source + np.arange(count)
                new.spans[row, start : start + count] = np.arange(count)[::-1]
            patch, source = patch + grid.patches, source + count
        if not form.extra_tokens:
            for start, grid in sorted((at, p.grid) for p, starts in own for at in starts):
                _spread(new.positions[row, start:], batch.segments[row, start:], grid, form.merge)
    return batch._replace(extras={**batch.extras, PICTURES: new})


def _places(grid: Grid, merge: int) -> np.ndarray:
    squares = np.indices(grid).reshape(2, grid.rows // merge, merge, -1, merge)
    at = squares.swapaxes(2, 3).reshape(2, -1).T
    return np.hstack([at, np.broadcast_to(grid, at.shape)])


def _spread(positions: np.ndarray, segments: np.ndarray, grid: Grid, merge: int) -> None:
    """Lays the first tokens out as a picture. The segment's text goes on from its longer side."""
    rows, columns = grid.rows // merge, grid.columns // merge
    count, first = rows * columns, positions[0, 0]
    positions[:count] = first + np.indices((1, rows, columns)).reshape(3, -1).T
    positions[count:][segments[count:] == segments[0]] -= count - max(rows, columns)
