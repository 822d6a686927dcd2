"""Derives the sequence length from the examples, and refuses one that too many of them exceed."""

from typing import NamedTuple

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.store.token_store import StorePart, derived_arrays

MAX_OVERLONG = 0.05
MULTIPLE = 128
"""A derived length is a multiple of the attention kernels' block."""
# One outlier must not make every sequence so long that an epoch is a few steps, or cannot fit.
_USUAL_QUANTILE, _OUTLIER_FACTOR, _MIN_OUTLIER = 0.99, 4, 1024


class _Histogram(NamedTuple):
    lengths: np.ndarray
    """The distinct lengths, sorted. A pair's is the sum of its sides'."""
    counts: np.ndarray

    def quantile(self, share: float) -> int:
        """The least length that holds this share of the examples whole."""
        totals = np.cumsum(self.counts)
        return int(self.lengths[np.searchsorted(totals, share * totals[-1])])

    def longest_inlier(self) -> int:
        most = max(_OUTLIER_FACTOR * self.quantile(_USUAL_QUANTILE), _MIN_OUTLIER)
        return int(self.lengths[self.lengths <= most][-1])


def with_seq_len(
    config: DataConfig, named: list[tuple[str, list[StorePart]]], limit: int | None
) -> DataConfig:
    """`config`, with a `seq_len` that holds the examples if it gives none.

    Args:
      named: the name and the stores of each source, and of the evaluation files.
      limit: the model's context length.
    """
    histograms = [(name, found) for name, parts in named if (found := _histogram(parts))]
    if histograms and not config.has_seq_len:
        lengths = [_rounded(histogram.longest_inlier(), limit) for _, histogram in histograms]
        if any(part.labels is None for _, parts in named for part in parts):
            lengths.append(config.seq_len)
        config = config.model_copy(update={"seq_len": max(lengths)})
    if config.overlong is None:
        longest = max((histogram.quantile(1) for _, histogram in histograms), default=0)
        pictured = {name for name, parts in named if any(part.pictures for part in parts)}
        for name, histogram in histograms:
            smaller = smaller_pictures(config) if name in pictured else ""
            _check(name, histogram, config.seq_len, longest, limit, smaller)
    return config


def smaller_pictures(config: DataConfig) -> str:
    """The start of a list of fixes, if the model can take its pictures in fewer tokens."""
    if not (form := config.picture_format) or form.resize != "native":
        return ""
    return f"model.vision.max_pixels below {form.max_pixels} for smaller pictures, or "


def _check(
    name: str, own: _Histogram, seq_len: int, longest: int, limit: int | None, smaller: str
) -> None:
    overlong, count = int(own.counts[own.lengths > seq_len].sum()), int(own.counts.sum())
    if overlong <= MAX_OVERLONG * count:
        return
    whole, most = _rounded(longest, limit), _rounded(own.quantile(1 - MAX_OVERLONG), limit)
    fixes = []
    if whole >= longest:
        fixes.append(f"data.seq_len={whole}, which holds them all")
    if own.quantile(1 - MAX_OVERLONG) <= most and (most < whole or not fixes):
        fixes.append(f"data.seq_len={most}, which holds {1 - MAX_OVERLONG:.0%}")
    beyond = "" if whole >= longest else f", and the model has {limit} positions"
    raise UserError(
        f"data.seq_len={seq_len} would cut or drop {overlong:,} of the {count:,} examples of "
        f"{name}; the longest needs {longest}{beyond}. Set "
        + ", or ".join(
            [*fixes, f"{smaller}data.overlong=cut or data.overlong=drop to accept the loss"]
        )
    )


def _rounded(length: int, limit: int | None) -> int:
    length += -length % MULTIPLE
    return min(length, limit or length)


def _histogram(parts: list[StorePart]) -> _Histogram | None:
    """The examples' lengths, or None if there are only documents, which are never cut."""
    if not (examples := [part for part in parts if part.labels is not None]):
        return None

    def compute() -> dict[str, np.ndarray]:
        lengths = [np.diff(part.offsets[:: part.sides]) - part.sides for part in examples]
        found = np.unique(np.concatenate(lengths), return_counts=True)
        return dict(zip(_Histogram._fields, found, strict=True))

    key = [(part.digest, part.sides) for part in examples]
    lengths, counts = _Histogram(**derived_arrays("lengths", key, compute, examples))
    return _Histogram(lengths + examples[0].sides * examples[0].inputs_last_token, counts)
