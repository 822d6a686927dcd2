"""Decodes the pictures of a batch's sequences into their room."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.core.pictures import Picture, Placed, with_pictures
from jaxtrain.data.store.part_pictures import Shown
from jaxtrain.data.store.picture_table import read_pictures


class Room(NamedTuple):
    """The room for pictures that every sequence of a run has."""

    patches: int
    form: PictureFormat

    def without_pixels(self) -> "Room":
        """A room whose patches have no bytes, for batches of which only the layout is wanted."""
        return self._replace(form=self.form._replace(patch=0))

    def filled(self, batch: TextBatch, rows: list[list[Shown]]) -> TextBatch:
        """The batch with the pictures of each of its rows."""
        wanted = [(table, number) for table, number, _ in chain(*rows)]
        if self.form.features:
            read = iter(read_pictures(wanted))
        else:
            grids = (table.grid(number) for table, number in wanted)
            read = iter([Picture(np.empty((g.patches, 0), np.uint8), g) for g in grids])
        placed = [[Placed(next(read), each.starts) for each in row] for row in rows]
        # Text and token ids with no picture may have the token too, and no model is to write it.
        batch = batch._replace(weights=batch.weights * (batch.targets != self.form.token))
        return with_pictures(batch, placed, self.patches, self.form)
