"""A model under an objective: the parts from which every gradient engine is made."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import LOGIT_COUNTS, Batch, as_text, count_tokens, data_of, is_real
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES
from jaxtrain.core.types import PyTree
from jaxtrain.core.user_code import BUILTIN_METRICS, blamed_on, describe
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.router import ROUTES, Aux
from jaxtrain.models.layers.weights import check_arrays_unchanged, named_weights
from jaxtrain.models.plain_module import CutModule, WholeModule, methods_of
from jaxtrain.models.protocol import Model, Part, blame_of, forward
from jaxtrain.training.abstract_state import AbstractState
from jaxtrain.training.objectives import (
    PREPASS,
    REFERENCE,
    TEACHER,
    Objective,
    Terms,
    TokenObjective,
)
from jaxtrain.training.state import Params, TrainState, dropout_keys

_RESERVED = {*BUILTIN_METRICS, "balance_loss", "router_z_loss", "count", "average_loss"} - {"loss"}


class Counts(NamedTuple):
    """The global batch's denominators."""

    terms: Terms
    """The denominators of the objective's terms."""
    tokens: jax.Array
    """The denominator of the model's auxiliary losses, but for those that the objective names."""


class Pass(NamedTuple):
    """The results of a forward pass."""

    outputs: PyTree
    aux: list[Aux]
    """Each block's auxiliary outputs."""
    statistics: Params
    """The buffers that the pass has changed, such as batch statistics."""


@dataclass(frozen=True)
class Loss:
    abstract: AbstractState
    objective: Objective
    execution: Execution
    batch_size: int
    microbatches: int
    seed: int
    teacher: "Loss | None" = None
    """The teacher under the same objective, of which only the forward pass is used."""

    @property
    def prepass(self) -> "Loss | None":
        """The same model under the objective's `prepass`."""
        objective = self.objective.prepass
        return replace(self, objective=objective, teacher=None) if objective else None

    def prepare(self, batch: Batch, prepass: tuple[Terms, Terms] | None = None) -> Batch:
        """The batch with the objective's own fields, and the means of the pre-pass's sums."""
        has_pictures = PICTURES in batch.extras
        with self._blamed("prepare"):
            batch = self.objective.prepare(batch)
        if has_pictures and PICTURES not in batch.extras:
            raise UserError(
                f"{self._name}.prepare() left out the batch's pictures; keep the extras that it "
                "has, as in batch._replace(extras={**batch.extras, ...})"
            )
        rows = len(is_real(batch))
        if any(jnp.shape(leaf)[:1] != (rows,) for leaf in jax.tree.leaves(batch.extras)):
            raise UserError(
                f"{self._name}.prepare() gave the extras {describe(batch.extras)}; each must "
                f"begin with the batch's axis of {rows}"
            )
        if prepass is None:
            return batch
        terms = named_terms(prepass[0], [], _nonzero(Counts(prepass[1], jnp.int32(1))))
        means = {name: jnp.full(rows, term) for name, term in terms.items()}
        return batch._replace(extras={**batch.extras, PREPASS: means})

    def keys(self, steps_taken: jax.Array) -> jax.Array:
        """Each example's random key in the next step."""
        return dropout_keys(self.seed, steps_taken + 1, self.batch_size)

    def forward(
        self, weights: Params, batch: Batch, keys: jax.Array | None, part: Part | None = None
    ) -> Pass:
        """The outputs that the objective takes, or with a `part` of the model, that part's."""
        shift = part.first_layer - part.layers.start if part else 0
        if self.teacher:  # Its predictions are no array, and a user's model may trace its batch.
            batch = _without(batch, TEACHER)
        module, data = self.abstract.model(weights, keys, shift), data_of(batch)
        model = self._as_model(module, batch, keys, is_cut=part is not None)
        with blame_of(model, data):
            context = model.context(data, keys, self.execution)
        outputs, aux = forward(model, data, context, self.execution, part)
        if model is module and (part is None or part.has_head):
            outputs = self.objective.read(outputs, batch, keys)
        aux = [self._summable(own) for own in aux]
        return Pass(outputs, aux, {} if part else self.statistics_of(module, weights))

    def with_scores(self, state: TrainState, batch: Batch) -> Batch:
        """A microbatch with each frozen model's score of it."""
        scores, own = {}, unrouted(batch)
        if self.has_reference:
            outputs = self.forward(state.frozen | state.reference, own, None).outputs
            scores[REFERENCE] = self.score(outputs, own)
        if self.teacher:
            scores[TEACHER] = self.teacher.forward(state.teacher or {}, own, None).outputs
        return batch._replace(extras={**batch.extras, **scores})

    @property
    def has_reference(self) -> bool:
        return REFERENCE in self.objective.frozen_models

    def score(self, outputs: PyTree, batch: Batch) -> PyTree:
        with self._blamed("score"):
            return self.objective.score(outputs, batch)

    def sums(self, outputs: PyTree, batch: Batch) -> Terms:
        """The objective's sums over a microbatch."""
        with self._blamed("sums"):
            sums = self.objective.sums(outputs, batch)
        wanted = sorted({"loss", *self.objective.minimised})
        if not isinstance(sums, dict) or {*wanted} - {*sums} or any(map(jnp.ndim, sums.values())):
            raise UserError(
                f"{self._name}.sums() gave {describe(sums)}; give a dict of scalars, with "
                f"{' and '.join(wanted)} among them"
            )
        for name in sums:
            if name in _RESERVED or not isinstance(name, str) or name.startswith("eval_"):
                raise UserError(
                    f"the objective gave a metric {name!r}, a name that the run uses; rename it"
                )
        minimised, sums = self.objective.minimised, {k: jnp.float32(x) for k, x in sums.items()}
        return {k: x if k in minimised else jax.lax.stop_gradient(x) for k, x in sums.items()}

    def denominators(self, batch: Batch) -> Terms:
        with self._blamed("denominators"):
            counts = self.objective.denominators(batch)
            return {"loss": counts["loss"], **counts}

    def counts(self, batch: Batch) -> Counts:
        """The denominators, with 1 for 0, so that a batch with no targets has a loss of 0."""
        return _nonzero(Counts(self.denominators(batch), count_tokens(batch)))

    def total(self, terms: Terms, aux: list[Aux]) -> jax.Array:
        """The sum of the terms that are minimised: the objective's, and the auxiliary losses."""
        names = {*self.objective.minimised, *(k for own in aux for k in own.get("losses", ()))}
        return sum((term for name, term in terms.items() if name in names), jnp.float32(0))

    def reported(self, steps_taken: jax.Array | None, terms: Terms) -> Terms:
        """The terms, with 0 for the metrics that are known to be 0 before the first update."""
        if steps_taken is None:
            return terms
        names = self.objective.zero_at_start
        return terms | {name: jnp.where(steps_taken == 0, 0, terms[name]) for name in names}

    def observe(self, state: TrainState, aux: list[Aux], grads: Params) -> tuple[Params, Terms]:
        """The next buffers and the model's own metrics, from the sums over a whole batch."""
        module = self.abstract.model(state.weights)
        metrics, weights = methods_of(module).observe(aux), named_weights(module)
        for name in self.abstract.gradient_buffers:
            weights[name].advance(grads[name])
        return {name: weights[name][...] for name in state.buffers}, metrics

    def work(self, batch: Batch, passes: int | None = None) -> Terms:
        """The batch's tokens and, if known, the FLOPs of a step or of so many forward passes.

        A pre-pass is counted as if its sequences were the batch's.
        """
        model, tokens = methods_of(self.abstract.model()), {"tokens": count_tokens(batch)}
        if isinstance(self.objective, TokenObjective) and self.objective.skips_logits:
            batch = as_text(batch)
            counts = {LOGIT_COUNTS: (batch.weights != 0).sum(axis=1)}
            batch = batch._replace(extras={**batch.extras, **counts})
        if not (flops := model.work(data_of(batch), self.abstract.shapes.frozen)):
            return tokens
        one = flops["forward"] * (1 + self.has_reference)
        if self.teacher:
            one += self.teacher.abstract.model().work(batch)["forward"]
        total = passes * one if passes else one + flops["backward"]
        if prepass := self.prepass:
            total += flops["forward"] * (1 + prepass.has_reference)
        return tokens | {"flops": total}

    def statistics_of(self, module: nnx.Module, before: Params) -> Params:
        """The buffers that a forward pass may change, as they are in a module after one."""
        variables, after = named_weights(module), {}
        check_arrays_unchanged(before, variables)
        for name in self.abstract.statistics:
            old, new = before[name], jnp.asarray(variables[name].get_value())
            if new.shape != old.shape or jnp.result_type(new, old) != old.dtype:
                raise UserError(
                    f"the model's variable {name} is {describe(old)}, and it set it to "
                    f"{describe(new)}; keep its shape and its type"
                )
            after[name] = jax.lax.stop_gradient(new.astype(old.dtype))
        return after

    def _summable(self, aux: Aux) -> Aux:
        """A block's auxiliary outputs, checked, in float32 or, for counts, int32."""
        losses = aux.get("losses", {}) if isinstance(aux, dict) else None
        taken = {*BUILTIN_METRICS, *self.objective.minimised}
        if not isinstance(losses, dict) or taken & {*losses} or any(map(jnp.ndim, losses.values())):
            raise UserError(
                f"run_block() gave the auxiliary outputs {describe(aux)}; give a dict whose "
                '"losses" are scalars, under names that the run and the objective do not use'
            )
        return jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(jnp.float32), aux)

    def _as_model(
        self, module: nnx.Module, batch: Batch, keys: jax.Array | None, is_cut: bool
    ) -> Model:
        if isinstance(module, Model):
            return module
        call, shapes = partial(self.objective.call, batch=batch, keys=keys), self.abstract.shapes
        if not is_cut:
            return WholeModule(module, call, self.execution)

        def rebuild(weights: Params) -> nnx.Module:
            return self.abstract.model(shapes.weights | weights, keys)

        outer = {k: like for k, like in shapes.weights.items() if not k.startswith("blocks.")}
        return CutModule(module, call, self.execution, outer, rebuild)

    @property
    def _name(self) -> str:
        return type(self.objective).__name__

    def _blamed(self, method: str) -> AbstractContextManager[None]:
        return blamed_on(f"{self._name}.{method}()")


def unrouted(batch: Batch) -> Batch:
    """The batch for a frozen model, which chooses its own experts."""
    return _without(batch, ROUTES)


def _without(batch: Batch, name: str) -> Batch:
    return batch._replace(extras={k: x for k, x in batch.extras.items() if k != name})


def _nonzero(counts: Counts) -> Counts:
    return jax.tree.map(lambda count: jnp.where(count == 0, 1, count), counts)


def named_terms(sums: Terms, aux: list[Aux], counts: Counts) -> Terms:
    """The share of a batch's terms that some of its examples, or some of the layers, give."""
    default = counts.terms["loss"]
    terms = {name: value / counts.terms.get(name, default) for name, value in sums.items()}
    for own in aux:
        for name, value in own.get("losses", {}).items():
            terms[name] = terms.get(name, 0) + value / counts.terms.get(name, counts.tokens)
    return terms
