"""What layers need to know about a batch, beside its hidden states."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxtrain.batch import PADDING
from jaxtrain.layers.rope import Rope, Rotation
from jaxtrain.parallel.dispatch import MoeConfig
from kernels_pallas.attention import Mask


@dataclass
class KVCache:
    """One layer's keys and values so far, `[rows, slots, kv_heads, head_dim]`, within one trace."""

    keys: jax.Array
    values: jax.Array
    slot: jax.Array
    """Where the next ones go."""

    def extend(self, keys: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        self.keys = jax.lax.dynamic_update_slice_in_dim(self.keys, keys, self.slot, 1)
        self.values = jax.lax.dynamic_update_slice_in_dim(self.values, values, self.slot, 1)
        return self.keys, self.values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    shape: tuple[int, int] = field(metadata={"static": True})
    """The rows, and their length."""
    ropes: tuple[Rope, ...] = field(metadata={"static": True})
    rotations: tuple[Rotation, ...]
    """One for each of `ropes`, computed once for all the layers that use it."""
    mask: Mask
    """With no window, which is each layer's own."""
    dropout_keys: jax.Array | None
    attention_backend: str = field(metadata={"static": True})
    moe: MoeConfig = field(metadata={"static": True})
    cache: KVCache | None = None
    """In generation, that of the layer which is called."""

    @property
    def is_training(self) -> bool:
        return self.dropout_keys is not None

    @property
    def is_real(self) -> jax.Array:
        """`[rows, seq_len]`: where there is a token, and not padding."""
        return jnp.not_equal(self.mask.q_segments, PADDING)  # type: ignore[arg-type]
