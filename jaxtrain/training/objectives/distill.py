"""Distillation from a frozen teacher's logits (Hinton et al., 2015; Agarwal et al., 2024)."""

from typing import Self

from pydantic import model_validator

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Count, Fraction, NonNegative, Positive, Section, Text, derived
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import Terms, TokenObjective


class DistillConfig(Section):
    teacher: Text
    """The frozen model: a run, a checkpoint, a Hugging Face folder or a hub name."""
    on_policy: Fraction = 0.0
    """The share of the examples whose reply is the student's own sample, and not the data's."""
    beta: Fraction = derived()
    """0 is forward KL, 1 reverse KL, and between is Jensen-Shannon. By default as `on_policy`."""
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


class Distillation(TokenObjective):
    def __init__(self, config: DistillConfig) -> None:
        self._config = config

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        raise NotImplementedError
