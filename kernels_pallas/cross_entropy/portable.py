"""The loss in chunks of tokens, in plain XLA.

The result is one sum, so its gradients are known up to a factor while a chunk's logits are
still at hand. They are computed then, and the backward pass only scales them: three matmuls in
all, as with whole logits, where recomputing the logits would take four. Each token's own loss
does take four, since its weight is not known until the backward pass.
"""

from functools import partial

import jax
import jax.numpy as jnp

from kernels_pallas.target import Target

# Logits in a chunk. A CPU wants them in its cache; a GPU wants few passes over the gradient.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**22, 2**28
_MIN_TOKENS = 256


def chunk_tokens(rows: int) -> int:
    """The most tokens in a chunk, for a table of this many rows."""
    logits = _CPU_LOGITS if Target.current().platform == "cpu" else _ACCELERATOR_LOGITS
    return max(_MIN_TOKENS, 1 << (logits // rows).bit_length() >> 1)


def loss_share(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    """As `reference.loss_share`."""
    hidden, targets, weights = (_split(x, len(table)) for x in (hidden, targets, weights))
    return _chunked(hidden, table, targets, weights, is_word, axes)


def losses_share(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    """As `reference.losses_share`."""
    losses = _by_token(
        _split(hidden, len(table)), table, _split(targets, len(table)), is_word, axes
    )
    return losses.ravel()[: len(hidden)]


def _split(x: jax.Array, rows: int) -> jax.Array:
    chunks = -(-len(x) // chunk_tokens(rows))
    padding = [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(chunks, -1, *x.shape[1:])


def _softmax(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One chunk's losses, the numerators of its softmax, and their sum over the vocabulary."""
    logits = jnp.einsum("td,vd->tv", hidden, table, preferred_element_type=jnp.float32)
    if is_word is not None:
        logits = jnp.where(is_word, logits, jnp.finfo(jnp.float32).min)
    peak = jax.lax.pmax(logits.max(axis=1), axes)
    numerators = jnp.exp(logits - peak[:, None])
    total = jax.lax.psum(numerators.sum(axis=1), axes)
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    is_here = (targets >= 0) & (targets < len(table))
    return jnp.where(is_here, jnp.log(total) + (peak - picked), 0.0), numerators, total


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _chunked(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    return jnp.sum(weights * _by_token(hidden, table, targets, is_word, axes))


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _by_token(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    table = table.astype(hidden.dtype)
    return jax.lax.map(lambda x: _softmax(x[0], table, x[1], is_word, axes)[0], (hidden, targets))


def _forward(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    cast = table.astype(hidden.dtype)

    def chunk(dtable: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple]:
        hidden, targets, weights = inputs
        losses, numerators, total = _softmax(hidden, cast, targets, is_word, axes)
        is_target = targets[:, None] == jnp.arange(len(table))
        dlogits = numerators * (weights / total)[:, None]
        dlogits = (dlogits - jnp.where(is_target, weights[:, None], 0.0)).astype(hidden.dtype)
        dtable += jnp.einsum("tv,td->vd", dlogits, hidden, preferred_element_type=jnp.float32)
        return dtable, (losses, dlogits @ cast)

    zeros = jnp.zeros(table.shape, jnp.float32)
    dtable, (losses, dhidden) = jax.lax.scan(chunk, zeros, (hidden, targets, weights))
    return jnp.sum(weights * losses), (dhidden, dtable.astype(table.dtype), losses)


def _backward(axes: tuple[str, ...], gradients: tuple[jax.Array, ...], factor: jax.Array) -> tuple:
    dhidden, dtable, dweights = ((factor * x).astype(x.dtype) for x in gradients)
    return dhidden, dtable, None, dweights, None


def _by_token_backward(axes: tuple[str, ...], operands: tuple, weights: jax.Array) -> tuple:
    hidden, table, targets, is_word = operands
    _, (dhidden, dtable, _) = _forward(hidden, table, targets, weights, is_word, axes)
    return dhidden, dtable, None, None


_chunked.defvjp(_forward, _backward)
_by_token.defvjp(lambda *inputs: (_by_token(*inputs), inputs[:-1]), _by_token_backward)
