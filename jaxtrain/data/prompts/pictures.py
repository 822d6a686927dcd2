"""The pictures of a prompt store, whose ids have one token for each."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.data.example_types import PromptPicture
from jaxtrain.data.store.picture_table import PictureTable
from jaxtrain.data.tokenization.pictures import expanded


class PromptPictures:
    """What each prompt's pictures add to it."""

    def __init__(self, table: PictureTable) -> None:
        self.table, patches = table, table.grids[table.uses].prod(axis=1, dtype=np.int64)
        self.patches = self._by_prompt(patches)
        self.tokens = self._by_prompt(np.maximum(table.form.tokens(patches), 1) - 1)
        """The tokens beyond the one that the store has for each picture."""
        places = np.arange(len(patches)) - np.repeat(table.ends[:-1], np.diff(table.ends))
        hashes = table.hashes[table.uses] * (2 * places + 1).astype(np.uint64)
        self.keys = (self._by_prompt(hashes) >> np.uint64(1)).astype(np.int64)
        """A hash of the pictures in their order, or 0 where there are none."""

    def shown(self, at: int, ids: Sequence[int]) -> tuple[list[int], tuple[PromptPicture, ...]]:
        """A prompt's ids with all its pictures' tokens, and those pictures."""
        table, numbers = self.table, self.table.numbers(at).tolist()
        whole, starts = expanded(ids, [*map(table.grid, numbers)], table.form)
        return whole, tuple(map(table.standing, numbers, starts))

    def _by_prompt(self, values: np.ndarray) -> np.ndarray:
        return np.diff(np.append(values.dtype.type(0), values.cumsum())[self.table.ends])
