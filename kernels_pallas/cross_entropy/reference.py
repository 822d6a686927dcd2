"""The definition of the loss. It holds every logit, so it is for checks."""

import jax
import jax.numpy as jnp


def loss_share(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    """The weighted sum of `losses_share`."""
    return jnp.sum(weights * losses_share(hidden, table, targets, is_word, axes))


def losses_share(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    is_word: jax.Array | None,
    axes: tuple[str, ...],
) -> jax.Array:
    """The loss of each token whose target is among this device's rows of the table, or else 0.

    `targets` count from this device's first row. `is_word`, bool `[rows]`, is false for padding.
    """
    logits = jnp.dot(hidden.astype(jnp.float32), table.astype(jnp.float32).T, precision="highest")
    if is_word is not None:
        logits = jnp.where(is_word, logits, jnp.finfo(jnp.float32).min)
    every_logit = jax.lax.all_gather(logits, axes, axis=1, tiled=True) if axes else logits
    losses = jax.nn.logsumexp(every_logit, axis=1, keepdims=True) - logits
    is_target = targets[:, None] == jnp.arange(len(table))
    return jnp.where(is_target, losses, 0.0).sum(axis=1)
