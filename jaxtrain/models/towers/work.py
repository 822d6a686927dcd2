"""The FLOPs of a tower and its projector."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import PADDING
from jaxtrain.core.patterns import TEXT, part_of
from jaxtrain.core.pictures import Pictures
from jaxtrain.models.layers.weights import is_idle, named_weights
from jaxtrain.models.towers.config import TowerConfig


def picture_sizes(model: nnx.Module, config: TowerConfig) -> dict[str, float]:
    """How many elements of each weight that runs a patch is multiplied by. Vectors have 0."""

    def size(name: str, weight: nnx.Variable) -> float:
        is_matrix = weight.ndim > 1 and name != "tower.positions"
        return is_matrix * weight.size / (config.merge**2 if name.startswith("projector.") else 1)

    own = ((k, w) for k, w in named_weights(model).items() if part_of(k) != TEXT)
    return {name: size(name, weight) for name, weight in own if not is_idle(weight)}


def flops_per_patch(
    sizes: dict[str, float], config: TowerConfig, frozen: Collection[str], keys: jax.Array | float
) -> tuple:
    """Those of a forward and of a backward pass, for a patch that sees so many keys.

    The backward pass ends at the first layer that has a trained weight.
    """

    def layer(name: str) -> int:
        if name.startswith("tower.layers."):
            return int(name.split(".")[2])
        return config.depth if name.startswith(("projector.", "tower.norm.")) else -1

    trained = [name for name in sizes if name not in frozen]
    first = min(map(layer, trained), default=config.depth + 1)
    passed = [name for name in sizes if layer(name) >= max(first, 0)]
    every, backward = (2.0 * sum(map(sizes.__getitem__, x)) for x in (sizes, trained + passed))
    mixing, layers = config.mixing_flops(keys), max(config.depth - max(first, 0), 0)
    return every + config.depth * mixing, backward + 2 * layers * mixing


def picture_work(
    sizes: dict[str, float], config: TowerConfig, frozen: Collection[str], pictures: Pictures
) -> tuple[jax.Array, jax.Array]:
    """The FLOPs of a forward and of a backward pass on a batch's patches that are not padding."""
    patches = jnp.sum(pictures.segments != PADDING, dtype=jnp.float32)
    pairs = jnp.sum(pictures.places[..., 2] * pictures.places[..., 3], dtype=jnp.float32)
    forward, backward = flops_per_patch(sizes, config, frozen, pairs / jnp.maximum(patches, 1))
    return forward * patches, backward * patches
