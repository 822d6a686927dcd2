"""What is minimised."""

from typing import Any, Protocol

import jax

from jaxtrain.objectives.lm import LanguageModelling

Terms = dict[str, jax.Array]
"""float32 scalars by name. "loss" is the objective itself, and any other is added to it."""


class Objective(Protocol):
    """Each term is a sum over the batch, divided once by a count that the batch alone gives.

    So a batch can be cut anywhere, among microbatches or devices, without changing the result.
    """

    def denominators(self, batch: Any) -> Terms:
        """What each term is divided by, for the whole batch."""

    def sums(self, head: Any, hidden: jax.Array, batch: Any) -> Terms:
        """Each term's sum over part of the batch, from the model's last part and its input."""


OBJECTIVES: dict[str, Objective] = {"lm": LanguageModelling()}
