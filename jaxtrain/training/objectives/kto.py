"""The objective `kto`."""

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.section import Section
from jaxtrain.models.predictions import Predictions
from jaxtrain.training.objectives import Terms, TokenObjective


class KtoConfig(Section):
    pass


class KahnemanTversky(TokenObjective):
    def __init__(self, config: KtoConfig) -> None:
        self._config = config

    def sums(self, predictions: Predictions, batch: TextBatch) -> Terms:
        raise NotImplementedError
