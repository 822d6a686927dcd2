"""The objective `orpo`."""

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import Terms, TokenObjective


class OrpoConfig(Section):
    pass


class OddsRatio(TokenObjective):
    def __init__(self, config: OrpoConfig) -> None:
        self._config = config

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        raise NotImplementedError
