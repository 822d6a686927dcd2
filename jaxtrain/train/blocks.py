"""Ways to execute a model's blocks. None of them changes the result."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import linear
from jaxtrain.train.config import TrainConfig
from kernels_pallas import attention

_SAVED = {"selective": (linear.OUTPUTS, attention.RESIDUALS), "full": ()}


def run_blocks(
    blocks: Sequence[nnx.Module], hidden: jax.Array, context: Any, config: TrainConfig
) -> jax.Array:
    """Applies `block(hidden, context, layer)` for each block in turn."""

    def apply(block: Any, hidden: jax.Array, context: Any, layer: Any) -> jax.Array:
        return block(hidden, context, layer)

    if config.remat != "none":
        policy = jax.checkpoint_policies.save_only_these_names(*_SAVED[config.remat])
        apply = jax.checkpoint(apply, policy=policy, prevent_cse=not config.scan)

    if not config.scan:
        apply = jax.jit(apply)  # Like blocks are then traced once.
        for layer, block in enumerate(blocks):
            hidden = apply(block, hidden, context, layer)
        return hidden

    def stack(*weights: jax.Array) -> jax.Array:
        # Matrices are cast before every use, so their stacked copy need be no wider.
        return jnp.stack([w.astype(hidden.dtype) if w.ndim > 1 else w for w in weights])

    def body(hidden: jax.Array, inputs: tuple[Any, jax.Array]) -> tuple[jax.Array, None]:
        return apply(inputs[0], hidden, context, inputs[1]), None

    return jax.lax.scan(body, hidden, (jax.tree.map(stack, *blocks), jnp.arange(len(blocks))))[0]
