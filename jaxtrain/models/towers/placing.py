"""Puts the pictures' features among the text's tokens."""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import PADDING
from jaxtrain.models.layers.context import Context
from jaxtrain.parallel.rules import per_device, shards, spec

FEATURES = "picture_features"
"""The extra in which a decoder finds `Features` that are ready, and so does not run its tower."""

Features = tuple[jax.Array, ...]
"""`[batch, picture tokens, dim]`: their embeddings, and what DeepStack adds after each block."""


def placed(features: jax.Array, sources: jax.Array, context: Context) -> jax.Array:
    """Each token's features, `[tokens, dim]` in the blocks' order. Text has zeros."""
    rows, room, _ = features.shape
    firsts = jnp.arange(rows)[:, None] % (rows // shards("rows")) * room
    index = jnp.where(sources == PADDING, PADDING, firsts + sources)
    return take(features, in_order(index, context), "rows")


def in_order(x: jax.Array, context: Context) -> jax.Array:
    """`[batch, seq_len]` to `[tokens]`, in the blocks' order."""
    return context.distinct.select(context.execution.context_parallel.split(x).ravel())


def sequence_keys(context: Context) -> jax.Array | None:
    """A key for each of the batch's sequences, in training: that of its first token."""
    if (keys := context.dropout_keys) is None:
        return None
    devices = shards("rows"), context.execution.context_parallel.devices
    return keys.reshape(*devices, -1, context.shape[1])[:, 0, :, 0].ravel()


def take(table: jax.Array, index: jax.Array, axis: str | None = None) -> jax.Array:
    """The rows `[tokens, dim]` of a device's own part of a table, whose first axis is `axis`.

    `PADDING` gives zeros. The gradients of a row that is taken several times sum in float32.
    """

    def own(table: jax.Array, index: jax.Array) -> jax.Array:
        rows = table.reshape(-1, table.shape[-1]).at[index]
        return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)

    sharded = per_device(own, (spec(axis), spec("tokens")), spec("tokens", None))
    return sharded(table.astype(jnp.float32), index).astype(table.dtype)
