"""A language model's logits for any batch of token ids, from few compiled shapes."""

from functools import partial

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from jaxtrain.api.prompts import encode_ids, with_images
from jaxtrain.config import Config
from jaxtrain.core.batch import PADDING, right_padded
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES, Pictures
from jaxtrain.core.user_code import blamed_on, describe
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.geometry import power_at_least, round_up
from jaxtrain.models.generation.request import check_prompt, token_budget
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.plain_module import methods_of
from jaxtrain.models.predictions import as_predictions
from jaxtrain.models.protocol import forward
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.rules import constrain, shards
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.run.prompt_encoding import decoded, padded_pictures

_SHORTEST, _LENGTH_STEP = 16, 1024
"""Lengths are rounded up to a power of two from the first, and to a multiple from the second."""
_TOKENS = 2048
"""The most in one pass on each shard of the batch, unless one sequence has more."""


class LogitsProgram:
    """The training forward pass, on sequences that are padded on the right, a few at a time."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._config, self._mesh = config, mesh
        moe, dtype = MoeConfig(kernel="portable"), config.train.dtype
        execution = Execution("portable", "portable", context_strategy=None, moe=moe, dtype=dtype)
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._program = jit_on(mesh, partial(_logits, execution), everywhere)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self._shards = shards("batch")

    def __call__(self, module: nnx.Module, given: ArrayLike, images: object = None) -> np.ndarray:
        count, length = (ids := _as_ids(given)).shape
        width, data = self._width(module, ids), self._config.data
        most = min(-(-count // self._shards), max(_TOKENS // width, 1))
        rows, parts = self._shards * power_at_least(most, 2), nnx.split(module)
        logits, listed = None, with_images([*ids], images)
        for first in range(0, count, rows):
            some, tokens = ids[first : first + rows], np.full((rows, width), PADDING, np.int32)
            tokens[: len(some), :length] = some
            encoded = (encode_ids(*each, data) for each in listed[first : first + rows])
            placed = [own for _, pictures in decoded(encoded, data) for own in pictures]
            pictures = padded_pictures(tokens, placed, data.picture_format)
            found = np.asarray(self._program(*parts, tokens, pictures))[: len(some), :length]
            if logits is None:
                logits = np.empty((count, *found.shape[1:]), np.float32)
            logits[first : first + rows] = found
        assert logits is not None
        return logits

    def _width(self, module: nnx.Module, ids: np.ndarray) -> int:
        """The length to pad to. Refuses ids that the model lacks, and more than its positions."""
        config, length = self._config, ids.shape[1]
        extremes = ids.min(axis=0).tolist(), ids.max(axis=0).tolist()
        if config.is_decoder:
            for sequence in extremes:
                token_budget(config.decoder, sequence, Sampling())
            width = min(power_at_least(max(length, _SHORTEST), 2), round_up(length, _LENGTH_STEP))
            return round_up(width, self._mesh.size)
        # A user's model sees sequences of the length that it was trained on.
        like = jax.ShapeDtypeStruct((self._shards, config.data.seq_len), np.int32)
        vocab_size = jax.eval_shape(self._program, *nnx.split(module), like).shape[2]
        for sequence in extremes:
            check_prompt(sequence, vocab_size, config.data.seq_len)
        return config.data.seq_len


def _as_ids(given: ArrayLike) -> np.ndarray:
    try:
        ids = np.asarray(given)
    except ValueError:
        raise UserError("the sequences of ids differ in length; pad them on the right") from None
    if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
        raise UserError(f"ids must be integers of [batch, length]; found {describe(ids)}")
    return ids


def _logits(
    execution: Execution,
    graph: nnx.GraphDef,
    weights: nnx.State,
    ids: jax.Array,
    pictures: Pictures | None = None,
) -> jax.Array:
    model, batch = nnx.merge(graph, weights, copy=True), right_padded(constrain(ids, "rows"))
    if pictures:
        batch = batch._replace(extras={PICTURES: pictures})
    if methods_of(model).is_built_in:
        return forward(model, batch, model.context(batch, None, execution), execution)[0].logits()
    with blamed_on("the model", lambda: f" on a batch of {describe(batch)}"):
        return as_predictions(model(batch), batch.tokens).logits()
