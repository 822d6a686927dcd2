"""Direct preference optimisation (Rafailov et al., 2023)."""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Positive, Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import REFERENCE, Terms
from jaxtrain.training.objectives.pairs import PairObjective, by_pair, is_pair


class DpoConfig(Section):
    beta: Positive = 0.1
    """How strongly the model is held to the one that it started as."""


class DirectPreference(PairObjective):
    """The mean over pairs of `-log sigmoid(margin)`.

    `margin` is `beta` times how much more the model has come to favour the chosen response over
    the rejected one, in log-probability. Pair `k` of a sequence is its segments `2k` and `2k + 1`.
    """

    frozen_models = (REFERENCE,)
    zero_at_start = ("accuracy",)

    def __init__(self, config: DpoConfig) -> None:
        self._beta = config.beta

    def denominators(self, batch: TextBatch) -> Terms:
        pairs = is_pair(batch).sum(dtype=jnp.float32)
        return {"loss": pairs, "accuracy": pairs, "margin": pairs}

    def score(self, predictions: Predictions, batch: TextBatch) -> jax.Array:
        """Each target's log-probability."""
        return -predictions.token_losses(batch.targets)

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        # Subtracted token by token, since the sums of long responses would lose the digits.
        gains = (self.score(predictions, batch) - batch.extras[REFERENCE]) * batch.weights
        margins = self._beta * by_pair(jnp.where(batch.segments % 2, -gains, gains), batch)
        return {
            "loss": jnp.sum(-jax.nn.log_sigmoid(margins), where=is_pair(batch)),
            "accuracy": jnp.sum(margins > 0, dtype=jnp.float32),
            "margin": margins.sum(),
        }
