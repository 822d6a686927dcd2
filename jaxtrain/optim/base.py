"""The base classes of the optimizers' config sections."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import jax
import optax
from pydantic import ConfigDict, Field

from jaxtrain.core.section import BelowOne, NonNegative, Positive, Section, Several, Text
from jaxtrain.core.types import PyTree, Shape

_VECTORS = {"bias", "scale"}
"""Weights that count as vectors even with several axes, such as a bias for each head."""
_NOT_LINEAR = {"table", "embedding", "convolution", *_VECTORS}
_TOWER_POSITIONS, _TOWER_PATCHES = "tower.positions", "tower.patches.kernel"
"""A vision tower's embeddings: a table, and a convolution that is kept as a matrix."""


def is_decayed(params: optax.Params) -> PyTree:
    """The weight decay mask: matrices, and never norms' scales, biases or a tower's positions."""

    def decays(path: tuple, weight: jax.Array | Shape) -> bool:
        is_exempt = (name := _name(path)) == _TOWER_POSITIONS or name.split(".")[-1] in _VECTORS
        return weight.ndim >= 2 and not is_exempt

    return jax.tree.map_with_path(decays, params)


def is_linear_map(path: str, weight: jax.Array | Shape) -> bool:
    """Whether a weight is a layer's matrix or the experts' stack: no table or convolution."""
    parts = path.split(".")
    ranks = (2, 3) if "experts" in parts else (2,)
    is_embedding = path in (_TOWER_POSITIONS, _TOWER_PATCHES)
    return weight.ndim in ranks and _NOT_LINEAR.isdisjoint(parts) and not is_embedding


def distributed(init: optax.TransformInitFn, update: Callable) -> optax.GradientTransformation:
    """A transformation from `update(grads, state, placement)`, which divides work among devices."""

    def wrapped(grads: PyTree, state: PyTree, params: object = None, **extra: object) -> tuple:
        return update(grads, state, extra.get("placement"))

    return optax.GradientTransformationExtraArgs(init, wrapped)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


class Layerwise(optax.GradientTransformationExtraArgs):
    """An optimizer that updates each weight by itself, and in the same way in every layer.

    The step may then update like layers' weights together, under `jax.vmap`.
    """


class Group(Section):
    """A parameter group. Its other keys are an optimizer's, with defaults by `groups.settings`."""

    model_config = ConfigDict(extra="allow")
    match: Several[Text] = Field(min_length=1)


class BaseOptimizerConfig(Section):
    is_layerwise: ClassVar[bool] = False
    """Whether `build` gives what `Layerwise` describes."""
    name: str
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay: each step shrinks the matrices by this times the learning rate."""
    clip_norm: Positive | None = 1.0
    """Gradient clipping: the largest global norm; null for none."""
    groups: Several[Group] = ()
    """[Parameter groups](optimizers.md#groups), as `{match: embedding, lr: 1e-3}`."""

    def build(self) -> optax.GradientTransformation:
        """The optimizer of the weights that are in no group."""
        decay = optax.add_decayed_weights(self.weight_decay, mask=is_decayed)
        return optax.chain(self.direction(), decay, optax.scale_by_learning_rate(self.lr))

    def direction(self) -> optax.GradientTransformation:
        """The transformation of the gradients, before weight decay and the learning rate."""
        raise NotImplementedError


class AdamLikeConfig(BaseOptimizerConfig):
    b1: BelowOne = 0.9
    """Decay of the first moment."""
    b2: BelowOne = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the square root of the second moment."""

    def direction(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.b1, self.b2, self.eps)


class MatrixConfig(AdamLikeConfig):
    """An optimizer for the layers' matrices, with AdamW for the other weights."""

    def direction(self) -> optax.GradientTransformation:
        def label(path: tuple, weight: jax.Array | Shape) -> str:
            return "matrices" if is_linear_map(_name(path), weight) else "others"

        rules = {"matrices": self.for_matrices(), "others": super().direction()}
        return optax.partition(rules, partial(jax.tree.map_with_path, label))

    def for_matrices(self) -> optax.GradientTransformation:
        raise NotImplementedError
