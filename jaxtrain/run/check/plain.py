"""The plain side of a check: one device, a few examples at a time, in a Python loop.

It shares the layers and the objective with the engines, and nothing of how they cut a batch, sum
its parts or use a mesh. Several processes each take some of the examples, on one of their devices.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain.core.batch import Batch, TextBatch
from jaxtrain.core.errors import divisors_of
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.models.run_blocks import BlockRunner
from jaxtrain.run.check.bounds import Result, norm
from jaxtrain.run.check.host_arrays import narrowed, summed
from jaxtrain.training.loss import Counts, Loss, Pass, named_terms
from jaxtrain.training.objectives import Terms
from jaxtrain.training.objectives.functions import JointObjective
from jaxtrain.training.state import Params, TrainState, noise_key
from jaxtrain.training.two_pass import JOINT_SALT

_TOKENS, _EXAMPLES = 2048, 16
"""The most tokens of text, or other examples, that are taken at once. A sequence is never cut."""
_TOTAL = " total"
"""The name, among the terms, of the sum of those that are minimised."""


class Plain:
    """A batch's terms and gradients. With a `perturbation` they are the zeroth-order estimate."""

    def __init__(self, loss: Loss, batch: Batch, perturbation: float | None) -> None:
        def prepare(batch: Batch, prepass: tuple[Terms, Terms] | None) -> tuple:
            batch = loss.prepare(batch, prepass)
            return (batch, jax.random.key_data(loss.keys(jnp.int32(0)))), loss.counts(batch)

        self._loss, self._perturbation = loss, perturbation
        self._prepare = partial(_jit(prepare), batch)
        self._prepass = _Prepass(loss.prepass, batch) if loss.prepass else None
        self._examples, self._counts = jax.device_get(self._prepare(None))
        self._is_joint = isinstance(loss.objective, JointObjective)
        self._embed, self._join = _jit(self._embedded), _jit(self._joined)

        rows, batch = np.arange(loss.batch_size), self._examples[0]
        if loss.abstract.depends_on_microbatches:
            self._slices = [rows[at :: loss.microbatches] for at in range(loss.microbatches)]
        else:
            most = _TOKENS // batch.tokens.shape[1] if isinstance(batch, TextBatch) else _EXAMPLES
            size = max(n for n in divisors_of(len(rows)) if n <= max(most, 1))
            self._slices = [*rows.reshape(-1, size)]

        shapes = loss.abstract.shapes._replace(optimizer=())
        params = {name: Shape(like.shape, jnp.float32) for name, like in shapes.params.items()}
        shapes = shapes._replace(params=params)
        self.shapes: TrainState = jax.tree.map(lambda x: Shape(x.shape, x.dtype), shapes)
        if self._prepass:  # For the shapes of its fields. Each call puts in their values.
            blank = self._prepass.blank(self.shapes)
            self._examples = jax.device_get(self._prepare(blank)[0])

    @cached_property
    def program(self) -> jax.stages.Compiled:
        """The program for one slice of the batch."""
        return self._lowered.compile()

    @property
    def has_16_bits(self) -> bool:
        """Whether it has floats of 16 bits, as a user's model may whatever the config says."""
        return bool(re.search(r"[<x]b?f16>", self._lowered.as_text()))

    def __call__(self, state: TrainState) -> Result:
        """All processes call it, with a state on the host."""
        if self._prepass:
            totals = self._prepass(self._on_device(state), self._slices)
            self._examples = jax.device_get(self._prepare(totals)[0])
        if not (size := self._perturbation):
            terms, grads = self._sums(state)
            floor = None
        else:
            keys = {name: noise_key(self._loss.seed, jnp.int32(1), name) for name in state.params}
            z = {
                k: np.asarray(jax.random.normal(keys[k], x.shape)) for k, x in state.params.items()
            }
            moved = (optax.tree.add_scale(state.params, each, z) for each in (size, -size))
            up, down = (self._sums(state._replace(params=params))[0] for params in moved)
            terms, rise = {k: (up[k] + down[k]) / 2 for k in up}, up[_TOTAL] - down[_TOTAL]
            grads = {name: np.float32(rise / (2 * size)) * each for name, each in z.items()}
            floor = float(np.spacing(np.float32(abs(terms[_TOTAL])))) / (2 * size)
        del terms[_TOTAL]
        return Result(terms | {"grad_norm": norm([*map(norm, grads.values())])}, grads, floor)

    def samples(self, state: TrainState, unit: float) -> Iterator[Result]:
        """Results with every weight moved by a random share of itself, of about `unit`.

        They come in opposite pairs. So one of each pair tips any near tie, of a router or a ReLU.
        """

        def moved(random: np.random.Generator, size: float, weight: np.ndarray) -> np.ndarray:
            if not jnp.issubdtype(weight.dtype, jnp.floating):
                return weight
            return weight * (
                1 + np.float32(size) * random.standard_normal(weight.shape, np.float32)
            )

        for seed in range(2):
            for size in (unit, -unit):
                move = partial(moved, np.random.default_rng(seed), size)
                yield self(jax.tree.map(move, state)._replace(buffers=state.buffers))

    def _on_device(self, state: TrainState) -> TrainState:
        return jax.device_put(jax.tree.map(_cast, narrowed(state, self.shapes), self.shapes))

    def _sums(self, state: TrainState) -> tuple[dict[str, float], Params]:
        state, terms = self._on_device(state), Counter[str]()
        if self._is_joint:
            own, grads, cotangents = self._meet(state)
            terms.update({name: float(term) for name, term in own.items()})
        else:
            grads, cotangents = jax.device_put(self._zeros()), None
        is_shared = not (self._is_joint or self._loss.abstract.statistics)
        is_shared &= len(self._slices) >= jax.process_count()
        share = slice(jax.process_index(), None, jax.process_count()) if is_shared else slice(None)
        for rows in self._slices[share]:
            inputs = jax.tree.map(itemgetter(rows), (self._examples, cotangents))
            grads, own, statistics = self.program(grads, state, self._counts, *inputs)
            state = state._replace(buffers=state.buffers | statistics)
            terms.update({name: float(term) for name, term in own.items()})
        sums = jax.tree.map(np.array, (dict(terms), grads))
        totals, grads = summed(sums) if is_shared else sums
        return jax.tree.map(float, totals), grads

    def _meet(self, state: TrainState) -> tuple[Terms, Params, PyTree]:
        """A `Joint` loss's terms, and its gradients by the weights and by each embedding."""
        parts = []
        for rows in self._slices:
            embedded, _, statistics = self._embed(
                state, jax.tree.map(itemgetter(rows), self._examples)
            )
            state = state._replace(buffers=state.buffers | statistics)
            parts.append(jax.device_get(embedded))
        order = np.argsort(np.concatenate(self._slices))
        embedded = jax.tree.map(lambda *each: np.concatenate(each)[order], *parts)
        (grads, cotangents), terms = self._join(state, embedded, self._examples)
        return terms, grads, jax.device_get(cotangents)

    @cached_property
    def _lowered(self) -> jax.stages.Lowered:
        examples, cotangents = jax.tree.map(itemgetter(self._slices[0]), self._examples), None
        if self._is_joint:
            cotangents = _floats(jax.eval_shape(self._embed, self.shapes, examples).outputs)
        arguments = (self._trained(self.shapes), self.shapes, self._counts, examples, cotangents)
        return _jit(self._add, donate_argnums=0).lower(*arguments)

    def _zeros(self) -> Params:
        return {k: np.zeros(x.shape, x.dtype) for k, x in self._trained(self.shapes).items()}

    def _trained(self, state: TrainState) -> Params:
        return {} if self._perturbation else state.params

    def _embedded(self, state: TrainState, examples: tuple) -> Pass:
        return self._loss.forward(state.weights, examples[0], jax.random.wrap_key_data(examples[1]))

    def _add(
        self, grads: Params, state: TrainState, counts: Counts, examples: tuple, cotangents: PyTree
    ) -> tuple[Params, Terms, Params]:
        """`grads` with one slice's added, its share of the terms, and the next statistics."""
        batch = self._loss.with_scores(state, examples[0])

        def total(params: Params) -> tuple:
            moved = state._replace(params=state.params | params)
            outputs, aux, statistics = self._embedded(moved, (batch, examples[1]))
            sums = {} if self._is_joint else self._loss.sums(outputs, batch)
            terms = self._terms(sums, aux, counts)
            pulls = map(jnp.vdot, _floats(outputs), cotangents) if self._is_joint else ()
            return sum(pulls, terms[_TOTAL]), (terms, statistics)

        own, rest = jax.grad(total, has_aux=True)(self._trained(state))
        return optax.tree.add(grads, own), *rest

    def _joined(self, state: TrainState, embedded: PyTree, examples: tuple) -> tuple:
        loss, batch, keys = self._loss, examples[0], jax.random.wrap_key_data(examples[1])

        def total(params: Params, embedded: PyTree) -> tuple[jax.Array, Terms]:
            assert isinstance(loss.objective, JointObjective)
            module = loss.abstract.model(state.weights | params, keys, salt=JOINT_SALT)
            BlockRunner(loss.execution).bind(module)
            sums = loss.sums(loss.objective.losses(module, embedded, batch), batch)
            terms = self._terms(sums, [], loss.counts(batch))
            return terms[_TOTAL], terms

        differentiate = jax.grad(total, (0, 1), has_aux=True, allow_int=True)
        (grads, cotangents), terms = differentiate(self._trained(state), embedded)
        return (grads, _floats(cotangents)), terms

    def _terms(self, sums: Terms, aux: list, counts: Counts) -> Terms:
        """The loss and the terms that are minimised. A metric, such as an accuracy, may jump."""
        names = {"loss", *self._loss.objective.minimised}
        terms = named_terms({k: x for k, x in sums.items() if k in names}, aux, counts)
        return terms | {_TOTAL: self._loss.total(terms, aux)}


class _Prepass:
    """The sums and the denominators of an objective's pre-pass, which each process takes whole."""

    def __init__(self, loss: Loss, batch: Batch) -> None:
        def sums(state: TrainState, batch: Batch) -> Terms:
            outputs = loss.forward(state.weights, batch, None).outputs
            return loss.sums(outputs, loss.with_scores(state, batch))

        self._sums, self._batch = _jit(sums), jax.device_get(_jit(loss.prepare)(batch))
        self._denominators = _jit(loss.denominators)(self._batch)

    def __call__(self, state: TrainState, slices: list[np.ndarray]) -> tuple[Terms, Terms]:
        parts = [self._sums(state, jax.tree.map(itemgetter(rows), self._batch)) for rows in slices]
        return jax.tree.map(lambda *each: np.sum(each), *parts), self._denominators

    def blank(self, shapes: TrainState) -> tuple[Terms, Terms]:
        names = jax.eval_shape(self._sums, shapes, self._batch)
        return dict.fromkeys(names, jnp.float32(0)), self._denominators


def _jit(function: Callable, donate_argnums: int | tuple[()] = ()) -> jax.stages.Wrapped:
    # Or a process would wait for the others to tune a program that is for its own device alone.
    options = {"xla_gpu_shard_autotuning": False} if jax.default_backend() == "gpu" else None
    return jax.jit(function, donate_argnums=donate_argnums, compiler_options=options)


def _cast(values: np.ndarray, like: Shape) -> np.ndarray:
    return np.asarray(values, like.dtype)


def _floats(tree: PyTree) -> list[PyTree]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
