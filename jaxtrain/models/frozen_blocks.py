"""Tells blocks which of their weights are frozen, so that running them spends nothing on those."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.types import PyTree
from jaxtrain.models.precision.quantised import cast


def mark_frozen(blocks: Sequence[nnx.Module], frozen: Iterable[str], name: str = "blocks") -> None:
    """Makes the names of each block's frozen weights a part of its structure.

    A scan stacks the weights of like blocks, and differentiates a stack as a whole. So frozen
    blocks need a loop of their own, or they would have gradients computed and thrown away.
    `name` is the path of their list.
    """
    names = defaultdict[str, set[str]](set)
    for path in frozen:
        if path.startswith(f"{name}."):
            layer, _, rest = path.removeprefix(f"{name}.").partition(".")
            names[layer].add(rest)
    # A user's `blocks` may be any module, and not a list of them.
    for at, block in enumerate(blocks if any(map(str.isdigit, names)) else ()):
        if isinstance(block, nnx.Module):
            block._frozen_weights = frozenset(names[str(at)])  # type: ignore[attr-defined]


def widened(block: nnx.Module) -> nnx.Module:
    """The block with float32 weights, but for those that are marked as frozen."""
    frozen = getattr(block, "_frozen_weights", ())

    def widen(path: tuple, weight: PyTree) -> PyTree:
        is_frozen = jax.tree_util.keystr(path, simple=True, separator=".") in frozen
        return weight if is_frozen else cast(weight, jnp.float32)

    return jax.tree.map_with_path(widen, block, is_leaf=lambda x: isinstance(x, nnx.Variable))
