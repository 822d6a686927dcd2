"""Checks a call and hands it to a back end."""

import jax
import jax.numpy as jnp

from kernels_pallas.cross_entropy import portable, reference

BACKENDS = {"portable": portable, "reference": reference}


def cross_entropy(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    *,
    vocab_size: int | None = None,
    vocab_axis: str | tuple[str, ...] = (),
    backend: str = "portable",
) -> jax.Array:
    """The float32 sum of `-weights * log softmax(hidden @ table.T)[targets]` over the tokens.

    Args:
      hidden: `[tokens, dim]`. Its dtype is that of the matmuls, which accumulate in float32.
      table: `[vocab, dim]`. Pass it in float32 to get its gradient without rounding.
      targets: int32 `[tokens]`. A target outside the vocabulary makes the result NaN, unless
        its weight is 0.
      weights: `[tokens]`.
      vocab_size: rows of the whole table from this one on are padding, and take no part.
      vocab_axis: inside `jax.shard_map(check_vma=False)`, the mesh axes that split `table`'s
        rows. The other arguments, and the result, are the same on all of those devices.
      backend: "portable" or "reference".
    """
    if weights.shape != targets.shape:
        raise ValueError(f"expected weights {targets.shape}, as targets; found {weights.shape}")
    shard = _Shard(hidden, table, targets, vocab_size, vocab_axis, backend)
    weights = weights.astype(jnp.float32)
    share = BACKENDS[backend].loss_share(
        hidden, table, shard.targets, weights, shard.is_word, shard.axes
    )
    is_stray = (shard.is_stray & (weights != 0)).any()
    return jax.lax.psum(share, shard.axes) + jnp.where(is_stray, jnp.nan, 0.0)


def token_losses(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    *,
    vocab_size: int | None = None,
    vocab_axis: str | tuple[str, ...] = (),
    backend: str = "portable",
) -> jax.Array:
    """As `cross_entropy`, but float32 `[tokens]`: each token's loss, or NaN for a stray target.

    The backward pass computes the logits again, so prefer `cross_entropy` for a weighted sum.
    """
    shard = _Shard(hidden, table, targets, vocab_size, vocab_axis, backend)
    share = BACKENDS[backend].losses_share(hidden, table, shard.targets, shard.is_word, shard.axes)
    return jnp.where(shard.is_stray, jnp.nan, jax.lax.psum(share, shard.axes))


class _Shard:
    """A checked call, as this device's rows of the table see it."""

    def __init__(
        self,
        hidden: jax.Array,
        table: jax.Array,
        targets: jax.Array,
        vocab_size: int | None,
        vocab_axis: str | tuple[str, ...],
        backend: str,
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"no cross-entropy back end is named {backend!r}; use {[*BACKENDS]}")
        if not (
            hidden.ndim == table.ndim == 2
            and hidden.shape[1] == table.shape[1]
            and targets.shape == hidden.shape[:1]
        ):
            raise ValueError(
                "expected hidden [tokens, dim], table [vocab, dim] and targets [tokens]; "
                f"found {hidden.shape}, {table.shape} and {targets.shape}"
            )
        self.axes = (vocab_axis,) if isinstance(vocab_axis, str) else vocab_axis
        rows = len(table) * jax.lax.psum(1, self.axes)
        size = rows if vocab_size is None else vocab_size
        if not 0 < size <= rows:
            raise ValueError(f"vocab_size must be from 1 to the table's {rows}; found {size}")
        first = len(table) * jax.lax.axis_index(self.axes) if self.axes else 0
        self.targets, self.is_stray = targets - first, (targets < 0) | (targets >= size)
        self.is_word = None if size == rows else first + jnp.arange(len(table)) < size
