"""A reward model's head, which gives one number for a whole sequence."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import PADDING, TextBatch, offsets_in_segments
from jaxtrain.models.layers.weights import Float32Param, weight

SCORE = "score.table"
"""The path of the head's weight, `[1, dim]`: an output layer with one row."""


class ScoreHead(nnx.Module):
    """A projection to one number, with no bias. It is too small to shard, or to round."""

    def __init__(self, dim: int, std: float, rngs: nnx.Rngs) -> None:
        values = std * jax.random.normal(rngs.params(), (1, dim))
        self.table = weight(values, None, None, kind=Float32Param)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        """The float32 scores `[tokens]` of the hidden states `[tokens, dim]`."""
        return jnp.sum(hidden.astype(jnp.float32) * self.table[...], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scores:
    """A reward model's outputs."""

    by_token: jax.Array
    """float32 `[batch, seq_len]`: the score of the text up to and with each token."""
    padding_token: int | None = field(metadata={"static": True})

    def at_ends(self, batch: TextBatch) -> jax.Array:
        """`[batch, seq_len]`, in which each segment has its score in one place, and else 0.

        As in transformers, that is its last token that is not `padding_token`, or else its first.
        """
        may_end = batch.segments != PADDING
        if self.padding_token is not None:
            is_first = offsets_in_segments(batch.segments) == 0
            may_end &= (batch.tokens != self.padding_token) | is_first
        # Counted from the right, a segment's first such token has none since the segment began.
        flipped = may_end[:, ::-1]
        before = jnp.cumsum(flipped, axis=1) - flipped
        begins = offsets_in_segments(batch.segments[:, ::-1]) == 0
        is_last = before == jax.lax.cummax(jnp.where(begins, before, 0), axis=1)
        return jnp.where(may_end & is_last[:, ::-1], self.by_token, 0)
