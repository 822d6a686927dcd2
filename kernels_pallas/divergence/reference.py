"""The definition of the loss. It forms every logit, so it is for checks."""

import math

import jax
import jax.numpy as jnp

from kernels_pallas.bounded import map_rows
from kernels_pallas.cross_entropy import reference as cross_entropy
from kernels_pallas.cross_entropy.call import Labels, Options, without_padding
from kernels_pallas.divergence.call import Blend, Head, Sums, Weights


def of_logits(student: jax.Array, teacher: jax.Array, blend: Blend) -> jax.Array:
    """Each token's divergence, from two models' whole float32 logits `[tokens, vocab]`."""
    log_q, log_p = (jax.nn.log_softmax(x / blend.temperature) for x in (student, teacher))
    return _summands(log_q, log_p, blend.beta).sum(axis=1)


def share(
    blend: Blend,
    axes: tuple[str, ...],
    student: Head,
    teacher: Head,
    labels: Labels,
    weights: Weights,
) -> Sums:
    """The part of each sum that comes from this device's rows of the tables."""

    def log_softmax(hidden: jax.Array, head: Head) -> jax.Array:
        logits = cross_entropy.exact_logits(hidden, head.table, head.soft_cap)
        logits = without_padding(logits / blend.temperature, labels.words)
        every_logit = jax.lax.all_gather(logits, axes, axis=1, tiled=True) if axes else logits
        return logits - jax.nn.logsumexp(every_logit, axis=1, keepdims=True)

    def of_tokens(own: jax.Array, taught: jax.Array) -> jax.Array:
        return _summands(log_softmax(own, student), log_softmax(taught, teacher), blend.beta).sum(1)

    divergences = map_rows(of_tokens, (student.hidden, teacher.hidden), 4 * len(student.table))
    options = Options(student.soft_cap, 0.0, axes)
    losses = cross_entropy.losses_share(options, student.hidden, student.table, labels)
    return blend.sums(*map(jnp.sum, (divergences * weights[0], losses * weights[1])))


def _summands(log_q: jax.Array, log_p: jax.Array, beta: float) -> jax.Array:
    def kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
        return jnp.exp(log_a) * (log_a - log_b)

    if beta in (0, 1):
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = jnp.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
