"""The pictures of a store's examples. The store has one token for each, which is repeated as read.

So a store is small, and serves for any size of the pictures.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxtrain.data.store.picture_table import PictureTable

_LARGEST_GROUP = 0.05
"""Pictures that a greater share of the examples show are no reason to hold those out together."""


class Shown(NamedTuple):
    """A picture in an example or in a sequence."""

    table: PictureTable
    number: int
    starts: list[int]
    """The index of its first token, at each place where it stands."""


class PartPictures:
    """Where the pictures stand. All offsets count each picture as the tokens that it takes."""

    def __init__(self, table: PictureTable, arrays: Mapping[str, np.ndarray]) -> None:
        """`arrays` are those of `arrange`."""
        self.table = table
        own = {name: np.asarray(values) for name, values in arrays.items()}
        self._starts, self._shifts = own["starts"], own["shifts"]
        self.patches, self.groups = own["patches"], own["groups"]
        """Each example's patches, and each segment's key by which examples are held out."""
        self.is_broken = own["is_broken"]
        """Whether each example is left out for a broken picture."""

    def stored(self, index: np.ndarray) -> np.ndarray:
        """Where the store has the tokens of these offsets."""
        count = np.searchsorted(self._starts, index, "right")
        last = np.maximum(count - 1, 0)
        own = (self._starts[last] - self._shifts[last]) * (count > 0)
        return np.maximum(index - self._shifts[count], own)

    def outside(self, index: np.ndarray) -> np.ndarray:
        """These offsets, with each that is inside a picture moved back to its start."""
        last = np.maximum(np.searchsorted(self._starts, index) - 1, 0)
        start = self._starts[last]
        final = start + self._shifts[last + 1] - self._shifts[last]
        return np.where((start < index) & (index <= final), start, index)

    def of_segment(self, segment: int) -> list[tuple[int, int]]:
        """The offset and the number of each picture of a segment."""
        span = slice(*self.table.ends[segment : segment + 2])
        return [*zip(self._starts[span].tolist(), self.table.uses[span].tolist(), strict=True)]


class Repeated:
    """A store's tokens or labels, read with each picture's as often as the picture takes it."""

    def __init__(self, stored: np.ndarray, pictures: PartPictures, length: int) -> None:
        self.stored, self._pictures, self._length = stored, pictures, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        at = np.arange(*index.indices(self._length)) if isinstance(index, slice) else index
        return self.stored[self._pictures.stored(at)]


def picture_groups(table: PictureTable, sides: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """A uint32 hash of each entry's pictures, and whether that decides if it is held out."""
    sums = np.append(np.uint64(0), np.cumsum(table.hashes[table.uses]))
    sums = np.diff(sums[table.ends]).astype(np.uint32)
    _, alike, copies = np.unique(sums, return_inverse=True, return_counts=True)
    return sums, (sums != 0) & (copies[alike] <= max(_LARGEST_GROUP * len(sums), sides))


def arrange(
    table: PictureTable,
    places: np.ndarray,
    offsets: np.ndarray,
    needs: np.ndarray,
    keys: np.ndarray,
    sides: int,
) -> dict[str, np.ndarray]:
    """A part's `offsets`, `needs` and `keys` with its pictures, and the arrays of `PartPictures`.

    Args:
      places: where the store has each picture's token.
    """
    patches, hashes = table.grids[table.uses].prod(axis=1), table.hashes[table.uses]
    shifts = np.append(0, np.cumsum(np.maximum(table.form.tokens(patches), 1) - 1))
    before = shifts[table.ends]
    reached = shifts[np.searchsorted(places, offsets[:-1] + needs)]

    # An example's sides share a picture that both show, and so do its turns.
    count = (len(offsets) - 1) // sides
    examples = np.repeat(np.arange(count), np.diff(table.ends[::sides]))
    order = np.lexsort((hashes, examples))
    is_new = np.append(True, (np.diff(examples[order]) != 0) | (np.diff(hashes[order]) != 0))
    totals = np.bincount(examples[order], patches[order] * is_new, count).astype(np.int64)

    sums, is_grouped = picture_groups(table, sides)
    return {
        **{"offsets": offsets + before, "needs": needs + reached - before[:-1]},
        **{"keys": keys ^ sums, "groups": np.where(is_grouped, sums, keys ^ sums)},
        **{"starts": places + shifts[:-1], "shifts": shifts, "patches": totals},
        "is_broken": np.isin(np.arange(count), table.broken // sides),
    }
