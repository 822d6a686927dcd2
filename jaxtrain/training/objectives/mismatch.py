"""Gives each reply of a packed batch another example's prompt, for KTO's reference point.

A reply stays in its own place, so the new prompt must fit there. The examples are therefore put
in the order of their prompts' lengths, and each takes the prompt of one a little before it.
"""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import PADDING, TextBatch, offsets_in_segments


def with_other_prompts(batch: TextBatch) -> TextBatch:
    """The batch with each reply, whole, after a prompt that is not its own.

    A prompt is the tokens before a segment's first target. A reply has the weight 0 if it finds
    no other prompt, or has no room after the one that it finds.
    """
    shape, is_token = batch.tokens.shape, batch.segments != PADDING
    # Positions are numbered through the batch, and an example is known by its first one's number.
    # The padding that follows an example is its room to grow.
    place = jnp.arange(batch.tokens.size).reshape(shape)
    is_first = is_token & (offsets_in_segments(batch.segments) == 0)
    start = jax.lax.cummax(jnp.where(is_first, place, place[:, :1]), axis=1).ravel()
    offset = place.ravel() - start
    tokens, targets, _, segments, weights = map(jnp.ravel, batch[:5])

    def by_example(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, start, len(start))

    first_target = jax.ops.segment_min(jnp.where(weights > 0, offset, shape[1]), start, len(start))
    prompt = jnp.minimum(first_target, shape[1]) + 1
    digest = by_example(jnp.where(offset < prompt[start], _mixed(tokens, offset), 0))
    partner = _partners(prompt, digest, is_example=prompt <= shape[1])[start]
    own, new = prompt[start], prompt[partner]

    in_reply = start + jnp.maximum(offset + own - new, 0)
    size = by_example(is_token.ravel().astype(jnp.int32))[start] + new - own
    room = by_example(jnp.ones_like(start))[start]
    others = tokens.at[partner + offset].get(mode="clip")
    # Tokens decide, and not the digests. One prompt may be the other less a token that has merged
    # with the reply's first.
    differences = by_example(((others != tokens) & (offset < jnp.minimum(own, new))).astype(int))
    is_used = (differences[start] > 0) & (own <= shape[1]) & (size <= room) & (offset < size)

    def moved(values: jax.Array) -> jax.Array:
        return values.at[in_reply].get(mode="clip")

    arrays = (
        jnp.where(is_used, jnp.where(offset < new, others, moved(tokens)), tokens),
        jnp.where(is_used, moved(targets), targets),
        jnp.where(is_used, offset, batch.positions.ravel()),
        jnp.where(is_used, segments[start], segments),
        jnp.where(is_used & (offset >= new - 1), moved(weights), 0),
    )
    return TextBatch._make([*(array.reshape(shape) for array in arrays), batch.extras])


def _partners(length: jax.Array, digest: jax.Array, is_example: jax.Array) -> jax.Array:
    """For each example, the one whose prompt it takes. Any other place takes its own.

    Sorting makes neighbours of equal prompts, and the order is rotated by the most that are equal.
    """
    order, rank = jnp.lexsort((digest, length)), jnp.arange(len(length))
    length, digest, is_example = length[order], digest[order], is_example[order]
    is_new = (length != jnp.roll(length, 1)) | (digest != jnp.roll(digest, 1))
    alike = rank - jax.lax.cummax(jnp.where(is_new, rank, 0)) + 1
    before = (rank - jnp.max(alike * is_example)) % jnp.maximum(is_example.sum(), 1)
    return jnp.zeros_like(order).at[order].set(jnp.where(is_example, order[before], order))


def _mixed(tokens: jax.Array, offsets: jax.Array) -> jax.Array:
    """A uint32 hash of each token with its offset, by MurmurHash3's finaliser."""
    x = tokens.astype(jnp.uint32) + offsets.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16
