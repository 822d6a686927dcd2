"""The log-likelihood of continuations, by the training forward pass on packed sequences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxtrain.core.activity import activity
from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.core.pictures import Placed
from jaxtrain.core.user_code import blamed_on
from jaxtrain.data.packing.best_fit import best_fit
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.predictions import Predictions, as_predictions
from jaxtrain.models.protocol import Model, forward
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.rules import shards, spec
from jaxtrain.run.prompt_encoding import with_any_pictures

_ACCELERATOR_TOKENS = 4096
"""The tokens that keep one accelerator busy. A CPU takes one sequence at a time."""
_CHUNK = 256
"""How many targets' logits a device holds at once."""

Pair: TypeAlias = tuple[Sequence[int], Sequence[int]]
"""The ids of a context and of its continuation. Neither is empty."""
Target: TypeAlias = tuple[int, int]
"""A position in an input, and the token whose probability is asked after it."""


class _Input(NamedTuple):
    """The tokens that the model reads, once for all the pairs that differ only in their last."""

    tokens: tuple[int, ...]
    targets: dict[Target, tuple[float, bool]]
    """Each target's log-probability and whether it is the likeliest, once they are known."""
    pictures: Sequence[Placed] = ()


class Scorer:
    """Scores on the mesh as training does. All processes call it with the same pairs.

    Sequences have the length `seq_len`, or that times a power of two for longer inputs, and each
    length is one compiled shape. Logits are computed only where there is a target.
    """

    def __init__(self, mesh: Mesh, execution: Execution, seq_len: int) -> None:
        self._execution, self._seq_len = execution, seq_len
        self._busy_tokens = 0 if mesh.devices.flat[0].platform == "cpu" else _ACCELERATOR_TOKENS
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self._shards, self._by_rows = shards("rows"), NamedSharding(mesh, spec("rows"))
        self._program = jit_on(mesh, self._score, NamedSharding(mesh, spec()))

    def __call__(
        self, module: nnx.Module, pairs: Sequence[Pair], pictures: Sequence[Sequence[Placed]] = ()
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it.

        `pictures` has those of each context. Contexts share what is the same `Picture` object.
        """
        inputs: dict[tuple, _Input] = {}
        asked: list[tuple[_Input, list[Target]]] = []
        for (context, continuation), shown in zip(
            pairs, pictures or [()] * len(pairs), strict=True
        ):
            tokens = (*context, *continuation[:-1])
            key = tokens, *((id(picture), *starts) for picture, starts in shown)
            own = inputs.setdefault(key, _Input(tokens, {}, shown))
            asked.append((own, list(enumerate(continuation, len(context) - 1))))
            own.targets.update(dict.fromkeys(asked[-1][1], (0.0, False)))

        parts, pending = nnx.split(module), None
        vision = module.config.vision if isinstance(module, Decoder) else None
        form = vision.picture_format() if vision else None
        # A user's model may not keep the documents of a sequence apart.
        for rows, length in self._batches([*inputs.values()], isinstance(module, Decoder)):
            results = self._dispatch(parts, rows, length, form)
            if pending:  # The devices run this batch while the host reads the one before.
                _collect(*pending)
            pending = rows, results
        if pending:
            _collect(*pending)
        found = ([own.targets[target] for target in targets] for own, targets in asked)
        return [(sum(p for p, _ in each), all(top for _, top in each)) for each in found]

    def _batches(
        self, inputs: list[_Input], is_packed: bool
    ) -> Iterator[tuple[list[list[_Input]], int]]:
        """Each batch's sequences, as the inputs that they hold, and their length."""
        by_length = defaultdict[tuple[int, bool], list[_Input]](list)
        for each in inputs:
            doublings = ((len(each.tokens) - 1) // self._seq_len).bit_length()
            by_length[self._seq_len << doublings, bool(each.pictures)].append(each)
        for (length, _), group in by_length.items():
            rows = _packed(group, length) if is_packed else [[each] for each in group]
            size = self._shards * max(1, self._busy_tokens // length)
            rows += [[]] * (-len(rows) % size)
            yield from ((rows[at : at + size], length) for at in range(0, len(rows), size))

    def _dispatch(
        self, parts: tuple, rows: list[list[_Input]], length: int, form: PictureFormat | None
    ) -> tuple:
        tokens, positions = np.zeros((2, len(rows), length), np.int32)
        segments = np.full(tokens.shape, PADDING, np.int32)
        count = max(sum(len(each.targets) for each in row) for row in rows)
        index, ids = np.zeros((2, len(rows), count + -count % length), np.int32)
        for at, row in enumerate(rows):
            start = first = 0
            for segment, each in enumerate(row):
                span = at, slice(start, start + len(each.tokens))
                tokens[span], segments[span] = each.tokens, segment
                positions[span] = np.arange(len(each.tokens))
                own = at, slice(first, first + len(each.targets))
                index[own], ids[own] = zip(*each.targets, strict=True)
                index[own] += start
                start, first = span[1].stop, own[1].stop
        batch = TextBatch(tokens, 0 * tokens, positions, segments, np.zeros_like(tokens, "float32"))
        if form and any(placed := [*map(_pictures_of, rows)]):
            batch = with_any_pictures(batch, placed, form)
        arrays = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self._by_rows, x.__getitem__),
            (batch, index, ids),
        )
        return tuple(self._program(*parts, *arrays, np.int32(count)))

    def _score(
        self,
        graph: nnx.GraphDef,
        weights: nnx.State,
        batch: TextBatch,
        index: jax.Array,
        ids: jax.Array,
        count: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The log-probability of each sequence's first `count` targets, and which are greedy.

        The last result says whether all the ids are in the model's vocabulary.
        """
        predictions = self._predict(nnx.merge(graph, weights, copy=True), batch)
        size = min(max(1, _CHUNK * self._shards // len(ids)), ids.shape[1])

        def chunk(number: jax.Array, results: tuple) -> tuple:
            # A slice that would run past the end starts earlier, and so does its update.
            cut = partial(jax.lax.dynamic_slice_in_dim, start_index=number * size, slice_size=size)
            logits = predictions.logits_at(cut(index, axis=1))
            is_target = jnp.arange(logits.shape[2]) == (wanted := cut(ids, axis=1))[:, :, None]
            log_p = jnp.sum(logits, axis=2, where=is_target) - jax.nn.logsumexp(logits, axis=2)
            put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=number * size, axis=1)
            return jax.tree.map(put, results, (log_p, logits.argmax(axis=2) == wanted))

        empty = jnp.zeros(ids.shape), jnp.zeros(ids.shape, bool)
        vocab_size = jax.eval_shape(predictions.logits_at, index).shape[2]
        is_known = jnp.maximum(batch.tokens.max(), ids.max()) < vocab_size
        return *jax.lax.fori_loop(0, (count + size - 1) // size, chunk, empty), is_known

    def _predict(self, module: nnx.Module, batch: TextBatch) -> Predictions:
        if isinstance(module, Model):
            context = module.context(batch, None, self._execution)
            return as_predictions(forward(module, batch, context, self._execution)[0], batch.tokens)
        with blamed_on("the model"):
            return as_predictions(module(batch), batch.tokens)


def _packed(inputs: list[_Input], length: int) -> list[list[_Input]]:
    order, offsets = best_fit(np.array([len(each.tokens) for each in inputs]), length)
    return [[inputs[at] for at in row] for row in np.split(order, offsets[1:-1])]


def _pictures_of(row: list[_Input]) -> list[Placed]:
    """A sequence's pictures, each once."""
    placed, first = dict[int, Placed](), 0
    for each in row:
        for picture, starts in each.pictures:
            known = placed.get(id(picture), Placed(picture, ())).starts
            placed[id(picture)] = Placed(picture, [*known, *(first + at for at in starts)])
        first += len(each.tokens)
    return [*placed.values()]


def _collect(rows: list[list[_Input]], results: tuple) -> None:
    """Waits for a batch's results, and gives each to its target."""
    with activity.waiting():
        log_p, is_top, is_known = jax.device_get(results)
    if not is_known:
        raise UserError("a task's text has a token that the model lacks; check data.tokenizer")
    if np.isnan(log_p).any():
        raise RunError("the model's logits are not finite; its weights may have diverged")
    for at, row in enumerate(rows):
        answers = zip(log_p[at].tolist(), is_top[at].tolist(), strict=True)
        for each in row:
            each.targets.update({target: next(answers) for target in each.targets})
