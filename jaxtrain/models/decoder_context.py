"""What a decoder's layers share, made from a batch: the mask, RoPE's angles and dropout's keys."""

import chex
import jax

from jaxtrain.core.batch import TextBatch, offsets_in_segments
from jaxtrain.core.pictures import pictures_of
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.layers.context import Context, Execution
from jaxtrain.models.layers.distinct_tokens import DISTINCT, DistinctTokens
from jaxtrain.models.layers.rope import document_lengths
from jaxtrain.models.layers.router import replayed
from jaxtrain.parallel.rules import constrain
from kernels_pallas.attention import Mask


def decoder_context(
    config: DecoderConfig, batch: TextBatch, keys: jax.Array | None, execution: Execution
) -> Context:
    """The context of a batch of `[batch, seq_len]` arrays. `keys` has one for each sequence."""
    chex.assert_rank(batch.tokens, 2)
    chex.assert_equal_shape([batch.tokens, batch.positions, batch.segments])
    (sequences, length), parallel = batch.tokens.shape, execution.context_parallel
    ropes, distinct = config.ropes(), batch.extras.get(DISTINCT, DistinctTokens())
    pictures = pictures_of(batch)
    by_axis = pictures.positions if pictures and config.has_multi_axis_rope else None
    places = jax.tree.map(
        lambda x: jax.lax.collapse(parallel.split(x), 0, 2),
        (batch.positions, document_lengths(batch), by_axis),
    )
    rotations = tuple(rope.at(*distinct.select(places)) for rope in ropes)
    if keys is not None:
        chex.assert_shape(keys, (sequences,))
        keys = jax.vmap(lambda key: jax.random.split(key, length))(keys)
        keys = constrain(distinct.select(parallel.split(keys).ravel()), "tokens")
    mask = document_mask(config, batch)
    if parallel.devices > 1:
        mask = mask.with_positions(sequences, length, length)
    mask, offsets = jax.tree.map(parallel.split, (mask, offsets_in_segments(batch.segments)))
    routes = replayed(batch, parallel)
    return Context(ropes, rotations, mask, offsets, keys, execution, routes, distinct=distinct)


def document_mask(config: DecoderConfig, batch: TextBatch) -> Mask:
    """The mask of whole sequences, before a layer adds its window."""
    pictures = pictures_of(batch)
    ahead = pictures.spans if pictures and config.has_two_way_pictures else None
    return Mask(causal=True, q_segments=batch.segments, kv_segments=batch.segments, q_ahead=ahead)
