"""Distillation from a frozen teacher's logits (Hinton et al., 2015; Agarwal et al., 2024)."""

from typing import Self

import jax
import jax.numpy as jnp
from pydantic import model_validator

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Count, Fraction, NonNegative, Positive, Section, Text, derived
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import TEACHER, Terms, TokenObjective
from kernels_pallas.divergence import Blend

SAMPLED = "sampled"
"""In a mix, the batch's extra that says which targets the student drew: bool `[batch, seq_len]`."""


class DistillConfig(Section):
    teacher: Text
    """The frozen model: a run, a checkpoint, a Hugging Face folder or a hub name."""
    on_policy: Fraction = 0.0
    """The share of the examples whose reply is the student's own sample, and not the data's."""
    beta: Fraction = derived()
    """From forward KL at 0 to reverse KL at 1. [By default](distillation.md#the-loss) 0 on text."""
    temperature: Positive = 1.0
    """It divides both models' logits in the divergence."""
    cross_entropy: NonNegative = 0.0
    """The weight of the ordinary cross-entropy of the data's own text."""
    max_tokens: Count = derived()
    """The most tokens in a sample. By default 256."""
    sampling_temperature: Positive = derived()
    """The temperature of the student's samples. By default 1."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.on_policy:
            self.fill(max_tokens=256, sampling_temperature=1.0)
        elif key := self.first_set("max_tokens", "sampling_temperature"):
            raise ValueError(
                f"distill.{key} is for the student's samples, and distill.on_policy=0 takes none; "
                "raise that, or set this to null"
            )
        if self.on_policy == 1 and self.cross_entropy:
            raise ValueError(
                "distill.cross_entropy is for the data's own text, and distill.on_policy=1 trains "
                "on none; lower that, or set this to 0"
            )
        self.fill(beta=self.on_policy if self.on_policy in (0, 1) else 0.5)
        return self

    @property
    def is_mixed(self) -> bool:
        """Whether it trains on both the data's replies and the student's."""
        return 0 < self.on_policy < 1


class Distillation(TokenObjective):
    """The mean over targets of the divergence from the teacher's distribution of the next token.

    As in GKD, no gradient goes through the sampling. The cross-entropy is of the data's own text
    alone, since that of a sample would only teach the student what it already does.
    """

    frozen_models = (TEACHER,)

    def __init__(self, config: DistillConfig) -> None:
        self._blend = Blend(config.beta, config.temperature, config.cross_entropy)
        self._has_text = config.on_policy < 1
        self.skips_padding = not self._has_text  # Samples are packed into few microbatches.

    def denominators(self, batch: TextBatch) -> Terms:
        counts = super().denominators(batch)
        return counts | {"cross_entropy": self._given(batch).sum()} if self._has_text else counts

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        by_token = batch.targets, batch.weights, self._given(batch)
        sums = predictions.divergence(batch.extras[TEACHER], *by_token, self._blend)
        terms = {"loss": sums.loss, "divergence": sums.divergence}
        return terms | {"cross_entropy": sums.cross_entropy} if self._has_text else terms

    def _given(self, batch: TextBatch) -> jax.Array:
        """The weights of the targets that are the data's."""
        return jnp.where(batch.extras.get(SAMPLED, not self._has_text), 0, batch.weights)
