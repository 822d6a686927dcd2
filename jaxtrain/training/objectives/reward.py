"""The objective `reward`."""

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import Terms, TokenObjective


class RewardModelConfig(Section):
    pass


class BradleyTerry(TokenObjective):
    def __init__(self, config: RewardModelConfig) -> None:
        self._config = config

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        raise NotImplementedError
