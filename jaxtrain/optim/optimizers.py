"""AdamW and SGD."""

from typing import Any, Literal

import jax
import optax

from jaxtrain.section import BelowOne, NonNegative, Positive, Section


def is_decayed(params: Any) -> Any:
    """Weight decay applies to matrices, and never to norms' scales or to biases."""
    return jax.tree.map(lambda p: p.ndim >= 2, params)


class BaseOptimizerConfig(Section):
    name: str
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    clip_norm: Positive | None = 1.0
    """The largest global norm of the gradients; null for no clipping."""


class AdamWConfig(BaseOptimizerConfig):
    name: Literal["adamw"] = "adamw"
    weight_decay: NonNegative = 0.1
    """Each step shrinks the matrices by this times the learning rate."""
    b1: BelowOne = 0.9
    """Decay of the gradients' mean."""
    b2: BelowOne = 0.95
    """Decay of their mean square."""
    eps: Positive = 1e-8
    """Added to the root of that."""

    def build(self) -> optax.GradientTransformation:
        return optax.adamw(
            self.lr, self.b1, self.b2, self.eps, weight_decay=self.weight_decay, mask=is_decayed
        )


class SgdConfig(BaseOptimizerConfig):
    name: Literal["sgd"] = "sgd"
    weight_decay: NonNegative = 0.0
    """Each step shrinks the matrices by this times the learning rate."""

    def build(self) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(self.weight_decay, mask=is_decayed)
        return optax.chain(decay, optax.sgd(self.lr))
