"""Ways to execute a model's blocks. None of them changes the result."""

from collections.abc import Iterator, Sequence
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

    def rematerialised(prevent_cse: bool) -> Any:
        if config.remat == "none":
            return apply
        policy = jax.checkpoint_policies.save_only_these_names(*_SAVED[config.remat])
        return jax.checkpoint(apply, policy=policy, prevent_cse=prevent_cse)

    # Under `jit`, like blocks are traced once. A loop by itself keeps XLA from undoing the remat.
    alone, in_loop = (jax.jit(rematerialised(prevent_cse)) for prevent_cse in (True, False))

    def stack(*weights: jax.Array) -> jax.Array:
        # Matrices are cast before every use, so their stacked copy need be no wider.
        return jnp.stack([w.astype(hidden.dtype) if w.ndim > 1 else w for w in weights])

    def body(hidden: jax.Array, inputs: tuple[list, jax.Array]) -> tuple[jax.Array, None]:
        for offset, block in enumerate(inputs[0]):
            hidden = in_loop(block, hidden, context, inputs[1] + offset)
        return hidden, None

    for first, period, repeats in _cycles(blocks, config.scan):
        if repeats == 1:
            hidden = alone(blocks[first], hidden, context, first)
        else:
            starts = range(first, first + period * repeats, period)
            stacked = jax.tree.map(
                stack, *([blocks[at + i] for i in range(period)] for at in starts)
            )
            hidden = jax.lax.scan(body, hidden, (stacked, jnp.array(starts)))[0]
    return hidden


def _cycles(blocks: Sequence[nnx.Module], scan: bool) -> Iterator[tuple[int, int, int]]:
    """Cuts the blocks into patterns that repeat, each as its first block, period and repeats."""
    structures = [jax.tree.structure(block) for block in blocks]
    kinds, first = [structures.index(structure) for structure in structures], 0
    while rest := kinds[first:]:
        period, repeats = 1, 1
        for length in range(1, len(rest) // 2 + 1) if scan else ():
            count = 1
            while rest[count * length : (count + 1) * length] == rest[:length]:
                count += 1
            if count > 1 and count * length > period * repeats:
                period, repeats = length, count
        yield first, period, repeats
        first += period * repeats
