"""The definition of the loss. It forms every logit, so it is for checks."""

import jax
import jax.numpy as jnp

from kernels_pallas.bounded import map_rows
from kernels_pallas.cross_entropy.call import Labels, Options, without_padding


def why_not(*call: object) -> None:
    """It serves every call."""


def sum_share(
    options: Options, hidden: jax.Array, table: jax.Array, labels: Labels, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted sums of `losses_share` with the z-loss, and of the z-loss alone."""
    losses, lse = _losses_and_lse(options, hidden, table, labels)
    z_part = jnp.sum(weights * options.z_loss * lse**2)
    return jnp.sum(weights * losses) + z_part, z_part


def losses_share(
    options: Options, hidden: jax.Array, table: jax.Array, labels: Labels
) -> jax.Array:
    """The loss of each token whose target is among this device's rows of the table, or else 0."""
    return _losses_and_lse(options, hidden, table, labels)[0]


def exact_logits(hidden: jax.Array, table: jax.Array, soft_cap: float | None) -> jax.Array:
    """The float32 logits. The table is rounded to the matmul's dtype, and its gradient is not."""
    table = table.astype(jnp.float32)
    table += jax.lax.stop_gradient(table.astype(hidden.dtype) - table)
    logits = jnp.dot(hidden.astype(jnp.float32), table.T, precision="highest")
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def _losses_and_lse(
    options: Options, hidden: jax.Array, table: jax.Array, labels: Labels
) -> tuple[jax.Array, jax.Array]:
    rows, axes = jnp.arange(len(table)), options.axes

    def of_tokens(hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = without_padding(exact_logits(hidden, table, options.soft_cap), labels.words)
        every_logit = jax.lax.all_gather(logits, axes, axis=1, tiled=True) if axes else logits
        lse = jax.nn.logsumexp(every_logit, axis=1, keepdims=True)
        is_target = targets[:, None] == rows
        losses = jnp.where(is_target, lse - logits, 0.0).sum(1)
        return losses, jnp.where(is_target, lse, 0.0).sum(1)

    return map_rows(of_tokens, (hidden, labels.targets), len(table))
