"""Finds the tokens of packed sequences that repeat how the document before them begins.

A causal model gives such a token the same activations as the one that it repeats. So it is with a
pair's second prompt, and with a system prompt that every example has.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import pictures_of
from jaxtrain.core.types import PyTree


def is_distinct(batch: TextBatch) -> PyTree:
    """bool `[batch, seq_len]`: the tokens that are no repeats. NumPy's arrays stay on the host."""
    return (batch.segments != PADDING) & (_repeated(batch) == np.arange(batch.tokens.shape[1]))


def first_copies(batch: TextBatch) -> jax.Array:
    """int32 `[batch, seq_len]`: where in its sequence each token's prefix first ends."""

    def leap(_: jax.Array, places: jax.Array) -> jax.Array:
        return jnp.take_along_axis(places, places, axis=1)

    # Each leap halves a chain of repeats of repeats.
    return jax.lax.fori_loop(0, batch.tokens.shape[1].bit_length(), leap, _repeated(batch))


def _repeated(batch: TextBatch) -> PyTree:
    """The index of the token that each repeats in the document before, or else its own."""
    is_on_host = isinstance(batch.tokens, np.ndarray)
    xp: PyTree = np if is_on_host else jnp
    running_max: PyTree = np.maximum.accumulate if is_on_host else jax.lax.cummax
    segments, index = batch.segments, xp.arange(batch.tokens.shape[1], dtype="int32")

    def latest(is_marked: PyTree, default: int) -> PyTree:
        return running_max(xp.where(is_marked, index, default), axis=1)

    start = latest(segments != xp.roll(segments, 1, axis=1), 0)
    twin = xp.take_along_axis(start, xp.maximum(start - 1, 0), axis=1) + index - start
    is_same = (twin < start) & (xp.take_along_axis(segments, twin, axis=1) != PADDING)
    pictures = pictures_of(batch)  # Any two have the same ids.
    for values in (batch.tokens, batch.positions, *([pictures.sources] if pictures else [])):
        is_same &= xp.take_along_axis(values, twin, axis=1) == values
    return xp.where(latest(~is_same, -1) < start, twin, index)
