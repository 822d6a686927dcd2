"""Odds ratio preference optimisation (Hong et al., 2024)."""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Positive, Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import Terms
from jaxtrain.training.objectives.pairs import (
    PairObjective,
    is_pair,
    log_probs,
    mean_by_side,
    reward_metrics,
)


class OrpoConfig(Section):
    beta: Positive = 0.1
    """The weight of the odds ratio's term beside the cross-entropy. The paper calls it lambda."""


class OddsRatio(PairObjective):
    """The mean over pairs of `-log p_chosen - beta log sigmoid(log odds ratio)`.

    `log p` is the mean log-probability of a response's tokens, and its odds are `p / (1 - p)`.
    There is no reference model.
    """

    def __init__(self, config: OrpoConfig) -> None:
        self._beta = config.beta

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        chosen, rejected = mean_by_side(log_probs(predictions, batch), batch)
        log_odds_ratio = _log_odds(chosen) - _log_odds(rejected)
        terms = {
            "loss": -chosen - self._beta * jax.nn.log_sigmoid(log_odds_ratio),
            "nll_loss": -chosen,
            "log_odds_ratio": log_odds_ratio,
        }
        sums = {name: jnp.sum(values, where=is_pair(batch)) for name, values in terms.items()}
        return sums | reward_metrics(self._beta * chosen, self._beta * rejected, batch)


def _log_odds(log_p: jax.Array) -> jax.Array:
    """`log(p / (1 - p))`, which is finite where `p` has rounded to 1."""
    # A plain minimum has no gradient, and would leave a rejected response that is certain so.
    log_p -= jax.lax.stop_gradient(jnp.maximum(log_p + jnp.finfo(jnp.float32).eps, 0))
    return log_p - jnp.log(-jnp.expm1(log_p))
