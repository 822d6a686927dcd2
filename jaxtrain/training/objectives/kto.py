"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on replies that are labelled singly.

Each segment is an example. As in a pair, an even id marks a desirable reply and an odd one an
undesirable reply. The ids of a sequence rise, by 1 to 3 at a time.
"""

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import Batch, TextBatch, as_text, segment_sums
from jaxtrain.core.section import Positive, Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import PREPASS, REFERENCE, Terms
from jaxtrain.training.objectives.mismatch import mismatched
from jaxtrain.training.objectives.pairs import PreferenceObjective, log_probs

_MARGIN_WEIGHTS = "margin_weights"


class KtoConfig(Section):
    beta: Positive = 0.1
    """How strongly the model is held to the one that it started as."""
    desirable_weight: Positive = 1.0
    """The weight of a desirable reply's loss. Raise it if those are the fewer."""
    undesirable_weight: Positive = 1.0
    """The weight of an undesirable reply's loss. Raise it if those are the fewer."""


class _LogRatios(PreferenceObjective):
    """An objective of how far each reply's log-probability has risen above the reference's."""

    unit = "examples"
    frozen_models = (REFERENCE,)

    def score(self, predictions: Predictions, batch: TextBatch) -> jax.Array:
        return log_probs(predictions, batch)

    def log_ratios(self, predictions: Predictions, batch: TextBatch) -> jax.Array:
        gains = (self.score(predictions, batch) - batch.extras[REFERENCE]) * batch.weights
        return _by_example(gains, batch)


class ReferencePoint(_LogRatios):
    """KTO's estimate of the KL divergence: the mean log-ratio of replies to others' prompts."""

    def prepare(self, batch: Batch) -> TextBatch:
        return mismatched(as_text(batch))

    def denominators(self, batch: TextBatch) -> Terms:
        return {"loss": _is_example(batch).sum(dtype=jnp.float32)}

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        return {"loss": self.log_ratios(predictions, batch).sum()}


class KahnemanTversky(_LogRatios):
    """The mean over examples of `weight * sigmoid(-beta * lead)`.

    `lead` is how far a desirable reply's log-ratio is above the reference point, or an
    undesirable one's below it.
    """

    zero_at_start = ("accuracy",)

    def __init__(self, config: KtoConfig) -> None:
        self._config, self.prepass = config, ReferencePoint()

    def prepare(self, batch: Batch) -> TextBatch:
        # The margin is a difference of two means, and so a weighted mean of all the rewards.
        text = as_text(batch)
        counts = _is_example(text).sum((0, 1))
        weights = jnp.where(counts.all(), counts.sum() / jnp.maximum(counts, 1), 0)
        extras = {_MARGIN_WEIGHTS: jnp.broadcast_to(weights, (len(text.tokens), 1, 2))}
        return text._replace(extras={**text.extras, **extras})

    def denominators(self, batch: TextBatch) -> Terms:
        counts = _is_example(batch).sum((0, 1), dtype=jnp.float32)
        return {
            "loss": counts.sum(),
            "margin": counts.sum() * counts.all(),
            "chosen_reward": counts[0],
            "rejected_reward": counts[1],
        }

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        config, signs, is_example = self._config, jnp.array([1, -1]), _is_example(batch)
        kl = jnp.maximum(batch.extras[PREPASS]["loss"], 0)[:, None, None]
        log_ratios = self.log_ratios(predictions, batch)
        leads, rewards = signs * (log_ratios - kl), config.beta * log_ratios
        weights = jnp.array([config.desirable_weight, config.undesirable_weight])
        return {
            "loss": jnp.sum(weights * jax.nn.sigmoid(-config.beta * leads), where=is_example),
            "accuracy": jnp.sum(leads > 0, where=is_example, dtype=jnp.float32),
            "margin": jnp.sum(signs * batch.extras[_MARGIN_WEIGHTS] * rewards),
            "chosen_reward": rewards[..., 0].sum(),
            "rejected_reward": rewards[..., 1].sum(),
            "kl": jnp.sum(kl * is_example),
        }


def _by_example(values: jax.Array, batch: TextBatch) -> jax.Array:
    """Sums `[batch, seq_len]` to `[batch, seq_len, 2]`, by segment: desirable, then undesirable."""
    rows, most = values.shape
    return segment_sums(values, batch.segments, 2 * most).reshape(rows, most, 2)


def _is_example(batch: TextBatch) -> jax.Array:
    return _by_example(batch.weights, batch) > 0
