"""Checks a call and hands it to a back end."""

import jax
import jax.numpy as jnp

from kernels_pallas.cross_entropy import portable, reference

BACKENDS = {"portable": portable.loss_share, "reference": reference.loss_share}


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
    if backend not in BACKENDS:
        raise ValueError(f"no cross-entropy back end is named {backend!r}; use {list(BACKENDS)}")
    if not (
        hidden.ndim == table.ndim == 2
        and hidden.shape[1] == table.shape[1]
        and targets.shape == weights.shape == hidden.shape[:1]
    ):
        raise ValueError(
            "expected hidden [tokens, dim], table [vocab, dim], targets and weights [tokens]; "
            f"found {hidden.shape}, {table.shape}, {targets.shape} and {weights.shape}"
        )
    axes = (vocab_axis,) if isinstance(vocab_axis, str) else vocab_axis
    rows = len(table) * jax.lax.psum(1, axes)
    vocab_size = rows if vocab_size is None else vocab_size
    if not 0 < vocab_size <= rows:
        raise ValueError(f"vocab_size must be from 1 to the table's {rows}; found {vocab_size}")

    first = len(table) * jax.lax.axis_index(axes) if axes else 0
    is_word = None if vocab_size == rows else first + jnp.arange(len(table)) < vocab_size
    weights = weights.astype(jnp.float32)
    share = BACKENDS[backend](hidden, table, targets - first, weights, is_word, axes)
    stray = (weights != 0) & ((targets < 0) | (targets >= vocab_size))
    return jax.lax.psum(share, axes) + jnp.where(stray.any(), jnp.nan, 0.0)
