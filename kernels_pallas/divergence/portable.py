"""The loss in chunks of tokens, in plain XLA.

As in the cross-entropy, the gradients are computed while a chunk's logits are at hand, and the
backward pass only scales them. That is three matmuls for the student, and one for the teacher.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kernels_pallas.cross_entropy.call import Labels, without_padding
from kernels_pallas.cross_entropy.portable import chunk_tokens, logits_and_slopes, through_matmul
from kernels_pallas.cross_entropy.skipping import scan_front, split
from kernels_pallas.divergence.call import Blend, Head, Sums, Weights

Axes = tuple[str, ...]


class _Softmax(NamedTuple):
    """This device's part of a distribution over the whole vocabulary, `[tokens, rows]`."""

    values: jax.Array
    logs: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, words: jax.Array | None, axes: Axes) -> "_Softmax":
        logits = without_padding(logits, words)
        shifted = logits - jax.lax.pmax(logits.max(axis=1, keepdims=True), axes)
        exponentials = jnp.exp(shifted)
        total = jax.lax.psum(exponentials.sum(axis=1, keepdims=True), axes)
        return cls(exponentials / total, shifted - jnp.log(total))


def _divergence(q: _Softmax, p: _Softmax, beta: float, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """This device's share of each token's divergence, and the whole's gradient in `q`'s logits."""
    if beta == 0:
        return (p.values * (p.logs - q.logs)).sum(axis=1), q.values - p.values
    if beta == 1:
        dq, teachers_part = q.logs - p.logs, jnp.float32(0)
    else:
        log_m = jnp.logaddexp(p.logs + math.log(beta), q.logs + math.log1p(-beta))
        dq = (1 - beta) * (q.logs - log_m)
        teachers_part = beta * (p.values * (p.logs - log_m)).sum(axis=1)
    # `dq` is the gradient in `q` but for a constant, which a softmax does not pass on.
    mean = (q.values * dq).sum(axis=1)
    return mean + teachers_part, q.values * (dq - jax.lax.psum(mean, axes)[:, None])


def _chunk(
    blend: Blend, axes: Axes, student: Head, teacher: Head, labels: Labels, weights: Weights
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """A chunk's two sums, and the loss's gradient in the student's logits before the soft cap."""
    own, slopes = logits_and_slopes(student.hidden, student.table, student.soft_cap)
    taught, _ = logits_and_slopes(teacher.hidden, teacher.table, teacher.soft_cap)
    q, p = (_Softmax.of(x / blend.temperature, labels.words, axes) for x in (own, taught))
    divergences, dlogits = _divergence(q, p, blend.beta, axes)
    dlogits *= weights.divergence[:, None] / blend.temperature

    plain = q if blend.temperature == 1 else _Softmax.of(own, labels.words, axes)
    is_target = labels.targets[:, None] == jnp.arange(own.shape[1])
    losses = -jnp.where(is_target, plain.logs, 0).sum(axis=1)
    if blend.cross_entropy:
        scales = blend.cross_entropy * weights.cross_entropy[:, None]
        dlogits += scales * (plain.values - is_target)
    sums = jnp.sum(weights.divergence * divergences), jnp.sum(weights.cross_entropy * losses)
    return sums, dlogits * slopes


def _walk(
    blend: Blend,
    axes: Axes,
    student: Head,
    teacher: Head,
    labels: Labels,
    weights: Weights,
    *,
    with_gradients: bool = True,
) -> tuple[Sums, Head | None]:
    """The sums and, if asked for, the loss's gradients in the student's arrays."""
    cast = [replace(x, table=x.table.astype(x.hidden.dtype)) for x in (student, teacher)]

    def step(dtable: jax.Array | None, chunk: tuple) -> tuple:
        hiddens, targets, weights = chunk
        own, taught = (replace(head, hidden=x) for head, x in zip(cast, hiddens, strict=True))
        sums, dlogits = _chunk(blend, axes, own, taught, Labels(targets, labels.words), weights)
        if dtable is None:
            return None, (sums, None)
        dhidden, dtable = through_matmul(dlogits, own.hidden, own.table, dtable)
        return dtable, (sums, dhidden)

    by_token = ((student.hidden, teacher.hidden), labels.targets, weights)
    chunks = jax.tree.map(partial(split, most=chunk_tokens(2 * len(student.table))), by_token)
    zeros = jnp.zeros(student.table.shape, jnp.float32) if with_gradients else None
    dtable, (sums, dhidden) = scan_front(step, zeros, chunks, labels.wanted)
    sums = blend.sums(*map(jnp.sum, sums))
    if not with_gradients:
        return sums, None
    dhidden = dhidden.reshape(-1, dhidden.shape[2])[: len(student.hidden)]
    return sums, replace(student, hidden=dhidden, table=dtable.astype(student.table.dtype))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def share(
    blend: Blend, axes: Axes, student: Head, teacher: Head, labels: Labels, weights: Weights
) -> Sums:
    """As `reference.share`."""
    return _walk(blend, axes, student, teacher, labels, weights, with_gradients=False)[0]


def _backward(blend: Blend, axes: Axes, gradients: Head, factors: Sums) -> tuple:
    return jax.tree.map(lambda x: (factors.loss * x).astype(x.dtype), gradients), None, None, None


share.defvjp(_walk, _backward)
