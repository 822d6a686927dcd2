"""The engine for a loss in which the examples of a batch meet (GradCache, Gao et al., 2021).

All microbatches are embedded, the loss is taken of the whole batch, and the backward pass embeds
each microbatch again.
"""

import jax

from jaxtrain.core.batch import Batch
from jaxtrain.core.types import PyTree
from jaxtrain.models.run_blocks import BlockRunner
from jaxtrain.training.loss import Pass
from jaxtrain.training.objectives.functions import JointObjective
from jaxtrain.training.spmd import SpmdEngine, joined, microbatches_of
from jaxtrain.training.state import Params

JOINT_SALT = 2**20
"""Gives the joint loss random streams other than the embedding's."""


class TwoPassEngine(SpmdEngine):
    parts = 1

    def sums(self, weights: Params, batch: Batch, keys: jax.Array | None) -> Pass:
        loss, objective = self.loss, self.loss.objective
        assert isinstance(objective, JointObjective)

        def embed(before: Params, inputs: tuple) -> tuple[Params, PyTree]:
            embedded, aux, after = loss.forward(weights | before, *inputs)
            return before if keys is None else after, (embedded, aux)

        statistics = {name: weights[name] for name in self.abstract.statistics}
        if loss.microbatches == 1:
            statistics, (embedded, aux) = embed(statistics, (batch, keys))
        else:
            parts = microbatches_of((batch, keys), loss.microbatches)
            again = jax.checkpoint(embed, prevent_cse=False)
            statistics, (embedded, aux) = jax.lax.scan(again, statistics, parts)
            embedded, aux = joined(embedded), jax.tree.map(lambda x: x.sum(0), aux)
        module = self.abstract.model(weights | statistics, keys, salt=JOINT_SALT)
        BlockRunner(loss.execution).bind(module)
        sums = loss.sums(objective.losses(module, embedded, batch), batch)
        return Pass(sums, aux, loss.statistics_of(module, weights | statistics))
