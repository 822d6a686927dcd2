"""The one description of which keys a query sees, shared by every back end."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

PADDING = -1
"""The segment id that back ends give to the tokens that they add to fill a block."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """A query sees a key when every condition that is set holds. `Mask()` hides nothing.

    Attributes:
      causal: the key's position is at most the query's.
      window: the positions differ by less than this. With `causal`, window 4 lets position 7
        see 4 to 7.
      q_segments, kv_segments: int32 `[batch, length]`, both or neither. The ids are equal and
        not negative. A negative id marks padding. Ids need be neither sorted nor contiguous.
      q_positions, kv_positions: int32 `[batch, length]`, both or neither, in any order. They
        default to each token's index, so query 0 lines up with key 0 when the lengths differ.
    """

    causal: bool = field(default=False, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    q_segments: jax.Array | None = None
    kv_segments: jax.Array | None = None
    q_positions: jax.Array | None = None
    kv_positions: jax.Array | None = None

    def with_positions(self, batch: int, q_len: int, kv_len: int) -> "Mask":
        """The same mask with its default positions written out, so that it can be sliced."""
        if self.q_positions is not None:
            return self
        return dataclasses.replace(
            self,
            q_positions=jnp.broadcast_to(jnp.arange(q_len, dtype=jnp.int32), (batch, q_len)),
            kv_positions=jnp.broadcast_to(jnp.arange(kv_len, dtype=jnp.int32), (batch, kv_len)),
        )

    def dense(self, batch: int, q_len: int, kv_len: int) -> jax.Array:
        """bool `[batch, q_len, kv_len]`: true where the query sees the key."""
        mask = self.with_positions(batch, q_len, kv_len)
        assert mask.q_positions is not None and mask.kv_positions is not None
        behind = mask.q_positions[:, :, None] - mask.kv_positions[:, None, :]
        visible = jnp.ones((batch, q_len, kv_len), bool)
        if mask.causal:
            visible &= behind >= 0
        if mask.window is not None:
            visible &= jnp.abs(behind) < mask.window
        if mask.q_segments is not None and mask.kv_segments is not None:
            q_segments = mask.q_segments[:, :, None]
            visible &= (q_segments == mask.kv_segments[:, None, :]) & (q_segments >= 0)
        return visible
