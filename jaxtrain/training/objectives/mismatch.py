"""Pairs the replies of a packed batch with other examples' prompts, for KTO's reference point.

One of the two stays in its place, and the other must fit there. The examples are therefore put in
the order of the lengths of what moves, and each takes that of one a little before it.
"""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import PADDING, TextBatch, offsets_in_segments, segment_sums
from jaxtrain.core.pictures import PICTURES, Pictures, pictures_of


def mismatched(batch: TextBatch) -> TextBatch:
    """The batch with whole replies after prompts that are not their own.

    A prompt is the tokens before a segment's first target. An example has the weight 0 if it finds
    no partner with another prompt, or has no room for what that gives it.
    """
    pictures = pictures_of(batch)
    return _with_other_replies(batch, pictures) if pictures else _with_other_prompts(batch)


class _Examples:
    """Positions are numbered through the batch, and an example is known by its first one's number.

    Each attribute has a value for each position. The padding after an example is its room to grow.
    """

    def __init__(self, batch: TextBatch) -> None:
        seq_len, is_token = batch.tokens.shape[1], batch.segments != PADDING
        place = jnp.arange(batch.tokens.size).reshape(batch.tokens.shape)
        is_first = is_token & (offsets_in_segments(batch.segments) == 0)
        self.start = start = jax.lax.cummax(jnp.where(is_first, place, place[:, :1]), 1).ravel()
        self.offset = place.ravel() - start
        targets = jnp.where(batch.weights.ravel() > 0, self.offset, seq_len)
        self.prompt = jnp.minimum(jax.ops.segment_min(targets, start, len(start)), seq_len) + 1
        """The length of the prompt that starts here, or more than a sequence's."""
        self.size, self.room = self.count(is_token.ravel()), self.count(jnp.ones_like(start))

    def sums(self, values: jax.Array) -> jax.Array:
        """Each example's sum, at its first position."""
        return jax.ops.segment_sum(values, self.start, len(self.start))

    def count(self, is_counted: jax.Array) -> jax.Array:
        """Each example's count, at all its positions."""
        return self.sums(is_counted.astype(jnp.int32))[self.start]

    def partners(self, marks: jax.Array, lengths: jax.Array, longest: int) -> jax.Array:
        """Each example's partner. One of more than the `longest` length is its own."""
        in_prompt = self.offset < self.prompt[self.start]
        digest = self.sums(jnp.where(in_prompt, _mixed(marks, self.offset), 0))
        return _partners(lengths, digest, is_example=lengths <= longest)[self.start]

    def differ(self, marks: jax.Array, partner: jax.Array) -> jax.Array:
        """Whether the partner has another prompt.

        The tokens decide, and not the digests. One prompt may be the other less a token that has
        merged with the reply's first.
        """
        shorter = jnp.minimum(self.prompt[self.start], self.prompt[partner])
        others = marks.at[partner + self.offset].get(mode="clip")
        return self.count((others != marks) & (self.offset < shorter)) > 0


def _with_other_prompts(batch: TextBatch) -> TextBatch:
    """Each reply stays in its example's place."""
    examples, seq_len = _Examples(batch), batch.tokens.shape[1]
    tokens, targets, positions, segments, weights = map(jnp.ravel, batch[:5])
    start, offset = examples.start, examples.offset
    partner = examples.partners(tokens, examples.prompt, seq_len)
    own, new = examples.prompt[start], examples.prompt[partner]
    size = examples.size + new - own
    is_used = examples.differ(tokens, partner) & (own <= seq_len)
    is_used &= (size <= examples.room) & (offset < size)
    others = tokens.at[partner + offset].get(mode="clip")

    def moved(values: jax.Array) -> jax.Array:
        return values.at[start + jnp.maximum(offset + own - new, 0)].get(mode="clip")

    arrays = (
        jnp.where(is_used, jnp.where(offset < new, others, moved(tokens)), tokens),
        jnp.where(is_used, moved(targets), targets),
        jnp.where(is_used, offset, positions),
        jnp.where(is_used, segments[start], segments),
        jnp.where(is_used & (offset >= new - 1), moved(weights), 0),
    )
    return TextBatch._make([*(x.reshape(batch.tokens.shape) for x in arrays), batch.extras])


def _with_other_replies(batch: TextBatch, pictures: Pictures) -> TextBatch:
    """Each prompt stays, since its pictures belong to its sequence.

    So an example that has a picture after its first target is left out.
    """
    examples, (rows, seq_len) = _Examples(batch), batch.tokens.shape
    tokens, targets, positions, segments, weights = map(jnp.ravel, batch[:5])
    start, offset, sources = examples.start, examples.offset, pictures.sources.ravel()
    own = examples.prompt[start]
    is_movable = (own <= seq_len) & (examples.count((sources != PADDING) & (offset >= own)) == 0)
    replies = jnp.where(is_movable & (offset == 0), examples.size - own, seq_len + 1)
    marks = tokens.astype(jnp.uint32) + _picture_digests(pictures).ravel()
    partner = examples.partners(marks, replies, seq_len)
    size = own + replies[partner]
    is_used = examples.differ(marks, partner) & (size <= examples.room) & (offset < size)
    is_new, is_target = is_used & (offset >= own), is_used & (offset >= own - 1)

    def moved(values: jax.Array) -> jax.Array:
        return values.at[partner + examples.prompt[partner] + offset - own].get(mode="clip")

    def by_row(values: jax.Array) -> jax.Array:
        return values.reshape(rows, seq_len, *values.shape[1:])

    arrays = (
        jnp.where(is_new, moved(tokens), tokens),
        jnp.where(is_target, moved(targets), targets),
        jnp.where(is_used, offset, positions),
        jnp.where(is_used, segments[start], segments),
        jnp.where(is_target, moved(weights), 0),
    )
    axes = pictures.positions.reshape(rows * seq_len, -1)
    onwards = axes.max(axis=1).at[start + own - 1].get(mode="clip") + offset - own + 1
    pictures = pictures._replace(
        positions=by_row(jnp.where(is_new[:, None], onwards[:, None], axes))
    )
    return TextBatch._make([*map(by_row, arrays), {**batch.extras, PICTURES: pictures}])


def _picture_digests(pictures: Pictures) -> jax.Array:
    """uint32 `[batch, seq_len]`: a hash of the picture that each token stands for, or 0."""
    pixels, sources = pictures.pixels, pictures.sources
    patches = _mixed(pixels, jnp.arange(pixels.shape[2])).sum(axis=2, dtype=jnp.uint32)
    patches = _mixed(patches, offsets_in_segments(pictures.segments))
    digests = segment_sums(patches, pictures.segments, pixels.shape[1])
    # A token's picture is the number of pictures that end before its source.
    ends = segment_sums(jnp.int32(pictures.spans == 0), sources, sources.shape[1]) > 0
    numbers = jnp.take_along_axis(ends.cumsum(axis=1) - ends, jnp.maximum(sources, 0), axis=1)
    return jnp.where(sources == PADDING, 0, jnp.take_along_axis(digests, numbers, axis=1))


def _partners(length: jax.Array, digest: jax.Array, is_example: jax.Array) -> jax.Array:
    """For each example, the one from which it takes. Any other place takes from itself.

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
