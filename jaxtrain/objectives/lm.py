"""Next-token prediction."""

import jax

from jaxtrain.batch import TextBatch
from jaxtrain.models.decoder import Head


class LanguageModelling:
    """The mean cross-entropy of the targets, in nats. Under `sft`, the data weighs prompts 0."""

    def denominators(self, batch: TextBatch) -> dict[str, jax.Array]:
        return {"loss": batch.weights.sum()}

    def sums(self, head: Head, hidden: jax.Array, batch: TextBatch) -> dict[str, jax.Array]:
        return {"loss": head.cross_entropy(hidden, batch.targets, batch.weights)}
