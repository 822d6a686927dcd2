"""What a back end is told of a call."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

PADDING_LOGIT = float(jnp.finfo(jnp.float32).min)
"""Finite, so that a device or a tile with nothing but padding makes no NaN."""


class Options(NamedTuple):
    """What is fixed when a call is traced. `axes` are the mesh axes that split the table."""

    soft_cap: float | None
    z_loss: float
    axes: tuple[str, ...]


class Labels(NamedTuple):
    """The targets and the vocabulary, as this device's rows of the table see them.

    Attributes:
      targets: int32 `[tokens]`: the row here that is each token's target, or -1 if none is.
      words: int32 scalar: how many rows come before the padding. None if there is no padding.
      wanted: int32 scalar: the tokens from this one on may be skipped. None if none may.
    """

    targets: jax.Array
    words: jax.Array | None
    wanted: jax.Array | None = None


class Shard:
    """This device's `rows` of a table that mesh axes split, and whose last rows may be padding."""

    def __init__(self, rows: int, vocab_size: int | None, axis: str | tuple[str, ...]) -> None:
        self.axes = (axis,) if isinstance(axis, str) else tuple(axis)
        self._rows, self._all_rows = rows, rows * jax.lax.psum(1, self.axes)
        self._size = self._all_rows if vocab_size is None else vocab_size
        if not 0 < self._size <= self._all_rows:
            raise ValueError(
                f"vocab_size must be from 1 to the table's {self._all_rows}; found {self._size}"
            )

    def labels(self, targets: jax.Array) -> Labels:
        targets = jnp.asarray(targets, jnp.int32)
        first = self._rows * jax.lax.axis_index(self.axes) if self.axes else 0
        words = jnp.clip(jnp.int32(self._size) - first, 0, self._rows)
        own = jnp.where((first <= targets) & (targets < first + words), targets - first, -1)
        return Labels(own, None if self._size == self._all_rows else words)

    def is_stray(self, targets: jax.Array) -> jax.Array:
        """Which targets are outside the vocabulary."""
        return (targets < 0) | (targets >= self._size)


def without_padding(logits: jax.Array, words: jax.Array | None) -> jax.Array:
    """The logits `[tokens, rows]`, in which those from `words` on have the probability 0."""
    if words is None:
        return logits
    return jnp.where(jnp.arange(logits.shape[1]) < words, logits, PADDING_LOGIT)


def check_head(
    hidden: jax.Array, table: jax.Array, soft_cap: float | None, targets: jax.Array
) -> None:
    """Raises unless these make logits, and there is one target for each token."""
    if not (
        hidden.ndim == table.ndim == 2
        and hidden.shape[1] == table.shape[1]
        and targets.shape == hidden.shape[:1]
        and hidden.size
    ):
        raise ValueError(
            "expected hidden [tokens, dim], table [vocab, dim] and targets [tokens], "
            f"none of them empty; found {hidden.shape}, {table.shape} and {targets.shape}"
        )
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise ValueError(f"expected targets of integers; found {targets.dtype}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive and finite, or None; found {soft_cap}")
