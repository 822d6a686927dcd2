"""Cuts a token store into rows. Every token but a document's first is a target exactly once."""

import numpy as np

from jaxtrain.batch import PADDING, TextBatch
from jaxtrain.data.store import TokenStore


class Rows:
    """Packed, row `r` is tokens `r * seq_len` onwards, whatever documents they belong to.

    Unpacked, each document starts a row, and a long one goes on in further rows.
    """

    def __init__(self, store: TokenStore, seq_len: int, pack: bool) -> None:
        self.store, self._seq_len = store, seq_len
        lengths = np.array([len(store.tokens)]) if pack else np.diff(store.offsets)
        self._bounds = np.array([0, len(store.tokens)]) if pack else store.offsets
        rows = -(-np.maximum(lengths - 1, 0) // seq_len)
        self._first_rows = np.concatenate([[0], np.cumsum(rows)])

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __call__(self, rows: np.ndarray) -> TextBatch:
        """Reads the rows with these int64 numbers. A negative one is a row of padding."""
        is_row, rows = rows[:, None] >= 0, np.maximum(rows, 0)[:, None]
        run = np.searchsorted(self._first_rows, rows, "right") - 1
        start = self._bounds[run] + (rows - self._first_rows[run]) * self._seq_len
        index, last = start + np.arange(self._seq_len + 1), self._bounds[run + 1] - 1
        is_real = (is_row & (index < last))[:, :-1]
        index = np.minimum(index, last)

        ids = self.store.tokens[index]
        documents = np.searchsorted(self.store.offsets, index, "right") - 1
        positions = index - np.maximum(self.store.offsets[documents], start)

        def real(values: np.ndarray, fill: int = 0) -> np.ndarray:
            return np.where(is_real, values.astype(np.int32), np.int32(fill))

        return TextBatch(
            tokens=real(ids[:, :-1]),
            targets=real(ids[:, 1:]),
            positions=real(positions[:, :-1]),
            segments=real(documents[:, :-1] - documents[:, :1], PADDING),
            weights=real(documents[:, :-1] == documents[:, 1:]).astype(np.float32),
        )
