"""The loss in chunks of tokens: all that the portable and the Mosaic back end have in common.

The result is one sum, so its gradients are known up to a factor while a chunk's exponentials are
still at hand. They are computed then, and the backward pass only scales them: three matmuls in
all, as with whole logits, where recomputing the logits would take four. Each token's own loss
does take four, since its weight is not known until the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kernels_pallas.cross_entropy.call import Labels, Options
from kernels_pallas.cross_entropy.skipping import scan_front, split
from kernels_pallas.target import Target


class Projection(NamedTuple):
    """What is left of a chunk's logits, which a back end cuts into tiles along the vocabulary.

    Attributes:
      peaks: `[tiles, tokens]`: the greatest logit in each tile.
      totals: `[tiles, tokens]`: each tile's sum of `exp(logit - peak)`.
      picked: `[tiles, tokens]`: the target's logit in its tile, and 0 in the others.
      exponentials: `[tokens, rows or more]`: `exp(logit - peak)` times the soft cap's slope.
        None if they were not asked for.
    """

    peaks: jax.Array
    totals: jax.Array
    picked: jax.Array
    exponentials: jax.Array | None


class Dlogits(NamedTuple):
    """The gradient of a chunk's logits before the soft cap, not yet multiplied out.

    It is `exponentials` times their tile's `scales`, but `at_targets` at each token's target. There
    it is a difference, which would cancel all the digits of a rounded exponential.
    """

    exponentials: jax.Array
    scales: jax.Array
    targets: jax.Array
    at_targets: jax.Array


class Chunked(NamedTuple):
    """A back end, from what it does with one chunk.

    Attributes:
      project: from the hidden states, the table, the labels, the soft cap and whether to keep the
        exponentials.
      pull_back: from `Dlogits`, the hidden states, the table and its float32 gradient so far, the
        hidden states' gradient and the table's with this chunk's added.
      chunk_tokens: the most tokens in a chunk, for a table of so many rows.
      multiple: a chunk's tokens and the table's rows are padded to a multiple of this.
      why_not: why it cannot serve a dim, a number of rows and a dtype there, or None if it can.
    """

    project: Callable[[jax.Array, jax.Array, Labels, float | None, bool], Projection]
    pull_back: Callable[[Dlogits, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    chunk_tokens: Callable[[int], int]
    multiple: int = 1
    why_not: Callable[[int, int, str, Target], str | None] = lambda dim, rows, dtype, target: None

    def sum_share(
        self,
        options: Options,
        hidden: jax.Array,
        table: jax.Array,
        labels: Labels,
        weights: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """As `reference.sum_share`. The second sum has no gradient."""
        operands = self._arrange(hidden, table, labels)
        return _summed(self, options, *operands, self._split(weights, len(table)))

    def losses_share(
        self, options: Options, hidden: jax.Array, table: jax.Array, labels: Labels
    ) -> jax.Array:
        """As `reference.losses_share`."""
        losses = _by_token(self, options, *self._arrange(hidden, table, labels))
        return losses.ravel()[: len(hidden)]

    def _arrange(
        self, hidden: jax.Array, table: jax.Array, labels: Labels
    ) -> tuple[jax.Array, jax.Array, Labels]:
        rows, words = len(table), labels.words
        if padding := -rows % self.multiple:
            table = jnp.pad(table, ((0, padding), (0, 0)))
            words = jnp.int32(rows) if words is None else words
        targets = self._split(labels.targets, rows, fill=-1)
        return self._split(hidden, rows), table, Labels(targets, words, labels.wanted)

    def _split(self, x: jax.Array, rows: int, fill: int = 0) -> jax.Array:
        return split(x, self.chunk_tokens(rows), self.multiple, fill)


class _Softmax(NamedTuple):
    """For each token, over the whole vocabulary. `picked` is 0 where the target is not here."""

    peak: jax.Array
    total: jax.Array
    picked: jax.Array

    @classmethod
    def of(cls, tiles: Projection, axes: tuple[str, ...]) -> "_Softmax":
        peak = jax.lax.pmax(tiles.peaks.max(axis=0), axes)
        total = jax.lax.psum((tiles.totals * jnp.exp(tiles.peaks - peak)).sum(axis=0), axes)
        return cls(peak, total, tiles.picked.sum(axis=0))

    @property
    def lse(self) -> jax.Array:
        return self.peak + jnp.log(self.total)

    @property
    def loss(self) -> jax.Array:
        """Large logits cancel before the logarithm is added, so it keeps its digits."""
        return jnp.log(self.total) + (self.peak - self.picked)

    def terms(self, targets: jax.Array, z_loss: float) -> tuple[jax.Array, jax.Array]:
        """This device's share of each loss with the z-loss, and of the z-loss alone."""
        losses = jnp.where(targets >= 0, self.loss, 0.0)
        if not z_loss:
            return losses, jnp.zeros_like(losses)
        z_terms = jnp.where(targets >= 0, z_loss * self.lse**2, 0.0)
        return losses + z_terms, z_terms

    def dlogits(
        self, tiles: Projection, targets: jax.Array, weights: jax.Array, options: Options
    ) -> Dlogits:
        assert tiles.exponentials is not None
        dlse = weights * (1 + 2 * options.z_loss * self.lse) if options.z_loss else weights
        scales = dlse / self.total * jnp.exp(tiles.peaks - self.peak)
        at_targets = dlse * jnp.exp(-self.loss) - weights
        if options.soft_cap is not None:
            at_targets *= 1 - (self.picked / options.soft_cap) ** 2
        return Dlogits(tiles.exponentials, scales, targets, at_targets)


def _evaluate(
    backend: Chunked, options: Options, hidden: jax.Array, table: jax.Array, labels: Labels
) -> tuple[jax.Array, jax.Array]:
    cast = table.astype(hidden.dtype)

    def chunk(_: None, inputs: tuple[jax.Array, jax.Array]) -> tuple:
        hidden, targets = inputs
        own = Labels(targets, labels.words)
        tiles = backend.project(hidden, cast, own, options.soft_cap, False)
        return None, _Softmax.of(tiles, options.axes).terms(targets, options.z_loss)

    return scan_front(chunk, None, (hidden, labels.targets), labels.wanted)[1]


def _forward(
    backend: Chunked,
    options: Options,
    hidden: jax.Array,
    table: jax.Array,
    labels: Labels,
    weights: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, ...]]:
    cast = table.astype(hidden.dtype)

    def chunk(dtable: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple]:
        hidden, targets, weights = inputs
        own = Labels(targets, labels.words)
        tiles = backend.project(hidden, cast, own, options.soft_cap, True)
        softmax = _Softmax.of(tiles, options.axes)
        dlogits = softmax.dlogits(tiles, targets, weights, options)
        dhidden, dtable = backend.pull_back(dlogits, hidden, cast, dtable)
        return dtable, (softmax.terms(targets, options.z_loss), dhidden)

    zeros = jnp.zeros(table.shape, jnp.float32)
    chunks = (hidden, labels.targets, weights)
    dtable, (terms, dhidden) = scan_front(chunk, zeros, chunks, labels.wanted)
    return _weigh(terms, weights), (dhidden, dtable.astype(table.dtype), terms[0])


def _weigh(terms: tuple[jax.Array, jax.Array], weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.sum(weights * terms[0]), jnp.sum(weights * terms[1])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _summed(
    backend: Chunked,
    options: Options,
    hidden: jax.Array,
    table: jax.Array,
    labels: Labels,
    weights: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    return _weigh(_evaluate(backend, options, hidden, table, labels), weights)


def _backward(backend: Chunked, options: Options, gradients: tuple, factors: tuple) -> tuple:
    dhidden, dtable, dweights = ((factors[0] * x).astype(x.dtype) for x in gradients)
    return dhidden, dtable, None, dweights


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _by_token(
    backend: Chunked, options: Options, hidden: jax.Array, table: jax.Array, labels: Labels
) -> jax.Array:
    return _evaluate(backend, options, hidden, table, labels)[0]


def _by_token_backward(
    backend: Chunked, options: Options, operands: tuple, weights: jax.Array
) -> tuple:
    hidden, table, labels = operands
    _, (dhidden, dtable, _) = _forward(backend, options, hidden, table, labels, weights)
    return dhidden, dtable, None


_summed.defvjp(_forward, _backward)
_by_token.defvjp(lambda *inputs: (_by_token(*inputs), inputs[2:]), _by_token_backward)
