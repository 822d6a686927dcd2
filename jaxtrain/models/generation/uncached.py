"""Decoding for a user's language model, which has no KV cache: a whole pass for each token."""

from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxtrain.core.activity import activity
from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.user_code import blamed_on
from jaxtrain.models.generation.geometry import round_up
from jaxtrain.models.generation.request import Reply, Request, check_prompt, open_replies
from jaxtrain.models.generation.sampling import Sampler, settings_in_use
from jaxtrain.models.predictions import as_predictions
from jaxtrain.parallel.rules import constrain, shards, spec

_BATCH_SIZE = 16


class UncachedEngine:
    """As `Engine`. The model sees sequences of the length that it was trained on.

    They are padded on the right. Once one is full, its earliest tokens leave it.
    """

    def __init__(
        self, model: nnx.Module, mesh: Mesh, seq_len: int, sampler: type[Sampler] = Sampler
    ) -> None:
        self._sampler = sampler
        (self._graph, self._weights), self._mesh, self._seq_len = nnx.split(model), mesh, seq_len
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self._batch_step, everywhere = shards("rows"), NamedSharding(mesh, spec())
        empty = np.zeros((self._batch_step, seq_len), np.int32)
        self._vocab_size = jax.eval_shape(self._logits, self._weights, empty, empty[:, 0]).shape[1]
        self._advance = jax.jit(self._next_tokens, out_shardings=everywhere)

    def update(self, model: nnx.Module) -> None:
        self._weights = nnx.state(model)

    def release(self) -> None:
        self._weights = nnx.State({})

    def generate(
        self,
        requests: Sequence[Request],
        stop_ids: Collection[int] = (),
        batch_size: int | None = None,
    ) -> Iterator[Reply]:
        replies, slots = open_replies(requests, self._budget), batch_size or _BATCH_SIZE
        yield from (reply for reply in replies if reply.finish_reason)
        size = round_up(min(len(replies), slots), self._batch_step)
        in_use = settings_in_use([request.sampling for request in requests])
        while replies := [reply for reply in replies if not reply.finish_reason]:
            running = dict(enumerate(replies[:slots]))
            tokens, positions = np.zeros((size, self._seq_len), np.int32), np.zeros(size, np.int32)
            for row, reply in running.items():
                tokens[row, : reply.length] = reply.tokens[-self._seq_len :]
                positions[row] = reply.length - 1
            sampler = self._sampler.of(running, size, in_use, self._vocab_size)
            drawn = self._advance(self._weights, tokens, positions, sampler)
            with activity.waiting():
                results = jax.device_get(drawn)
            for row, reply in running.items():
                reply.extend([each[row : row + 1] for each in results], stop_ids)
                yield reply

    def _budget(self, request: Request) -> int:
        check_prompt(request.prompt, self._vocab_size, self._seq_len)
        return request.sampling.max_tokens

    def _next_tokens(
        self, weights: nnx.State, tokens: jax.Array, positions: jax.Array, sampler: Sampler
    ) -> tuple[jax.Array, ...]:
        last = jnp.minimum(positions, self._seq_len - 1)
        return sampler(self._logits(weights, tokens, last), positions)

    def _logits(self, weights: nnx.State, tokens: jax.Array, last: jax.Array) -> jax.Array:
        """The logits at each sequence's index `last`."""
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh), blamed_on("the model"):
            tokens = constrain(tokens, "rows")
            index = jnp.broadcast_to(jnp.arange(self._seq_len), tokens.shape)
            is_real = index <= last[:, None]
            segments, positions = jnp.where(is_real, 0, PADDING), jnp.where(is_real, index, 0)
            batch = TextBatch(tokens, 0 * tokens, positions, segments, jnp.zeros(tokens.shape))
            outputs = nnx.merge(self._graph, weights, copy=True)(batch)
            logits = as_predictions(outputs, tokens).logits()
            return jnp.take_along_axis(logits, last[:, None, None], axis=1)[:, 0]
