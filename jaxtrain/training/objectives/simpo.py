"""Simple preference optimisation (Meng et al., 2024)."""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import NonNegative, Positive, Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import Terms
from jaxtrain.training.objectives.pairs import (
    PairObjective,
    is_pair,
    log_probs,
    mean_by_side,
    reward_metrics,
)


class SimpoConfig(Section):
    beta: Positive = 2.0
    """Scales a response's mean log-probability to its reward."""
    gamma: NonNegative = 0.5
    """The margin by which the chosen reward should lead. TRL calls it `simpo_gamma`."""


class SimplePreference(PairObjective):
    """The mean over pairs of `-log sigmoid(margin - gamma)`, with no reference model.

    A response's reward is `beta` times the mean log-probability of its tokens.
    """

    def __init__(self, config: SimpoConfig) -> None:
        self._config = config

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        chosen, rejected = mean_by_side(self._config.beta * log_probs(predictions, batch), batch)
        losses = -jax.nn.log_sigmoid(chosen - rejected - self._config.gamma)
        metrics = reward_metrics(chosen, rejected, batch)
        return {"loss": jnp.sum(losses, where=is_pair(batch)), **metrics}
