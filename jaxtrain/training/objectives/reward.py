"""Trains a reward model on preference pairs, by the Bradley-Terry loss (Ouyang et al., 2022)."""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import NonNegative, Section
from jaxtrain.core.types import PyTree
from jaxtrain.models.layers.score_head import Scores
from jaxtrain.training.objectives import Terms
from jaxtrain.training.objectives.pairs import PairObjective, by_side, is_pair, reward_metrics


class RewardModelConfig(Section):
    center_rewards_coefficient: NonNegative = 0.0
    """The weight of the squared sum of a pair's scores, which keeps the scores' mean near 0."""


class BradleyTerry(PairObjective):
    """The mean over pairs of `-log sigmoid(chosen - rejected)`, where those are the two scores.

    The loss leaves the scores' offset free, and `(chosen + rejected)²` settles it (Eisenstein et
    al., 2023).
    """

    def __init__(self, config: RewardModelConfig) -> None:
        self._centring = config.center_rewards_coefficient

    def read(self, outputs: PyTree, batch: TextBatch, keys: jax.Array | None) -> PyTree:
        return outputs

    def sums(self, scores: Scores, batch: TextBatch) -> Terms:
        chosen, rejected = by_side(scores.at_ends(batch), batch)
        losses = -jax.nn.log_sigmoid(chosen - rejected) + self._centring * (chosen + rejected) ** 2
        loss = jnp.sum(losses, where=is_pair(batch))
        return {"loss": loss, **reward_metrics(chosen, rejected, batch)}
