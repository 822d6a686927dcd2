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
      q_ahead: int32 `[batch, length]`, not negative, with `causal`. A query also sees this many
        positions after its own, as in a picture or a prefix that attends both ways. The window
        then hides only earlier keys.
    """

    causal: bool = field(default=False, metadata={"static": True})
    window: int | None = field(default=None, metadata={"static": True})
    q_segments: jax.Array | None = None
    kv_segments: jax.Array | None = None
    q_positions: jax.Array | None = None
    kv_positions: jax.Array | None = None
    q_ahead: jax.Array | None = None

    def with_positions(self, batch: int, q_len: int, kv_len: int) -> "Mask":
        """The same mask with its default positions written out, so that it can be sliced."""
        if self.q_positions is not None:
            return self
        return dataclasses.replace(
            self,
            q_positions=jnp.broadcast_to(jnp.arange(q_len, dtype=jnp.int32), (batch, q_len)),
            kv_positions=jnp.broadcast_to(jnp.arange(kv_len, dtype=jnp.int32), (batch, kv_len)),
        )

    @property
    def q_last(self) -> jax.Array:
        """The last position that `causal` lets each query see. Positions must be written out."""
        assert self.q_positions is not None
        return self.q_positions if self.q_ahead is None else self.q_positions + self.q_ahead

    def dense(self, batch: int, q_len: int, kv_len: int) -> jax.Array:
        """bool `[batch, q_len, kv_len]`: true where the query sees the key."""
        mask = self.with_positions(batch, q_len, kv_len)
        assert mask.q_positions is not None and mask.kv_positions is not None
        behind = mask.q_positions[:, :, None] - mask.kv_positions[:, None, :]
        visible = jnp.ones((batch, q_len, kv_len), bool)
        if mask.causal:
            visible &= behind >= (0 if mask.q_ahead is None else -mask.q_ahead[:, :, None])
        if mask.window is not None:
            visible &= (behind if mask.causal else jnp.abs(behind)) < mask.window
        if mask.q_segments is not None and mask.kv_segments is not None:
            q_segments = mask.q_segments[:, :, None]
            visible &= (q_segments == mask.kv_segments[:, None, :]) & (q_segments >= 0)
        return visible

    def count_pairs(self, batch: int, q_len: int, kv_len: int) -> jax.Array:
        """The number of visible pairs, in float32, for FLOP counts. It builds no dense mask.

        Sorted by segment and position, the keys that a query sees are one run. Markers for the
        two ends of each run are sorted in among the keys, and the keys between them counted.
        """
        mask = self.with_positions(batch, q_len, kv_len)
        q_at, kv_at, q_ids, kv_ids = (
            mask.q_positions,
            mask.kv_positions,
            mask.q_segments,
            mask.kv_segments,
        )
        assert q_at is not None and kv_at is not None
        if q_ids is None or kv_ids is None:
            q_ids, kv_ids = jnp.zeros_like(q_at), jnp.zeros_like(kv_at)
        reach = mask.window or 2**30
        ends = [q_at - reach, mask.q_last if mask.causal else q_at + reach - 1]
        is_real = (q_ids >= 0).astype(jnp.int32)
        columns = (
            [kv_ids, q_ids, q_ids],
            [kv_at, *ends],
            [jnp.ones_like(kv_at), jnp.zeros_like(q_at), jnp.zeros_like(q_at)],
            [jnp.zeros_like(kv_at), -is_real, is_real],
        )
        # The sort is stable, so a key comes before a marker at its own position.
        _, _, is_key, sign = jax.lax.sort([jnp.concatenate(c, 1) for c in columns], num_keys=2)
        return jnp.sum(is_key * -jnp.cumsum(sign, axis=1), dtype=jnp.float32)
