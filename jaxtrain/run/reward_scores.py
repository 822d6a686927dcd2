"""A reward model's scores of texts and conversations, from few compiled shapes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.config import Config
from jaxtrain.core.activity import activity
from jaxtrain.core.batch import PADDING, right_padded
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES, Pictures, Placed
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import Completion, pictures_in
from jaxtrain.data.tokenization.pictures import expanded
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.geometry import picture_room, power_at_least, round_up
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.protocol import forward
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.rules import constrain, shards
from jaxtrain.parallel.token_dispatch import MoeConfig
from jaxtrain.run.prompt_encoding import Encoded, Parsed, measured, padded_pictures

_SHORTEST = 64
_CPU_TOKENS, _ACCELERATOR_TOKENS = 256, 4096
"""The tokens in one pass on each shard of the batch, unless one sequence has more."""


def encode_whole(tokenizer: Tokenizer, example: Parsed) -> list[int]:
    """The ids of a finished text or conversation, which ends as a side of a pair does.

    A picture has one token.
    """
    if isinstance(example, Completion):
        example = tokenizer.picture_chat().plain(example.prompt + example.completion)
    if isinstance(example, str):
        return tokenizer.encode(example) + tokenizer.suffix_for(example, is_reply=True)
    if not tokenizer.has_template:
        raise UserError(
            f"{tokenizer.name} has no chat template; give it text, or name the template that it "
            "was trained with in data.chat_template"
        )
    try:
        chat = tokenizer.chat_for(example)
        text = chat.write(example, lambda _: None, adds_end=False)[1].text
    except TemplateError as error:
        raise UserError(f"the chat template {error}") from None
    return (
        tokenizer.encode(text) if chat.takes_prefix else tokenizer.encode_batch([text])[0].tolist()
    )


def encode_with_pictures(tokenizer: Tokenizer, example: Parsed, data: DataConfig) -> Encoded:
    """As `encode_whole`, with all of each picture's tokens."""
    pictures, ids = measured(pictures_in(example), data), encode_whole(tokenizer, example)
    if not (form := data.picture_format):
        return Encoded(ids)
    ids, starts = expanded(ids, [each.grid for each in pictures], form)
    return Encoded(ids, pictures, starts)


class RewardScorer:
    """The training forward pass of a reward model. All processes call it with the same ids.

    A sequence has a row to itself, in a shape that its own length and patches decide, so that its
    score does not depend on the others. There is a shape for each power of two.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._model, self._devices = config.decoder, mesh.size
        moe, dtype = MoeConfig(kernel="portable"), config.train.dtype
        execution = Execution("portable", "portable", context_strategy=None, moe=moe, dtype=dtype)
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._program = jit_on(mesh, partial(_scores, execution), everywhere)
        is_cpu = mesh.devices.flat[0].platform == "cpu"
        self._tokens = _CPU_TOKENS if is_cpu else _ACCELERATOR_TOKENS
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self._shards = shards("batch")

    def check(self, ids: Sequence[int]) -> None:
        """Refuses a sequence that the model cannot read whole."""
        limit, size = self._model.max_positions, self._model.vocab_size or 0
        if not ids:
            raise UserError("it has no token")
        if limit and len(ids) > limit:
            fix = "" if self._model.learns_positions else ", or raise its model.max_positions"
            raise UserError(
                f"it has {len(ids):,} tokens, and the reward model reads {limit:,}; shorten it{fix}"
            )
        if unknown := [token for token in (min(ids), max(ids)) if not 0 <= token < size]:
            raise UserError(f"it has the id {unknown[0]}, and the model's are 0 to {size - 1}")

    def __call__(
        self,
        module: nnx.Module,
        sequences: Sequence[Sequence[int]],
        pictures: Sequence[Sequence[Placed]] = (),
    ) -> np.ndarray:
        """The float32 score of each sequence, which has been checked."""
        by_size, parts = defaultdict[tuple[int, int], list[int]](list), nnx.split(module)
        form = self._model.vision.picture_format() if self._model.vision else None
        pictures = pictures or [()] * len(sequences)
        for at, ids in enumerate(sequences):
            width = power_at_least(max(len(ids), _SHORTEST), 2)
            patches = sum(picture.grid.patches for picture, _ in pictures[at])
            room = picture_room(form, patches) if form and patches else 0
            by_size[round_up(width, self._devices), room].append(at)
        scores = np.zeros(len(sequences), np.float32)
        for (width, _), members in sorted(by_size.items()):
            rows = self._shards * max(self._tokens // width, 1)
            for some in (members[at : at + rows] for at in range(0, len(members), rows)):
                tokens = np.full((rows, width), PADDING, np.int32)
                for row, at in enumerate(some):
                    tokens[row, : len(sequences[at])] = sequences[at]
                shown = padded_pictures(tokens, [pictures[at] for at in some], form)
                found = self._program(*parts, tokens, shown)
                with activity.waiting():
                    scores[some] = np.asarray(found)[: len(some)]
        return scores


def _scores(
    execution: Execution,
    graph: nnx.GraphDef,
    weights: nnx.State,
    ids: jax.Array,
    pictures: Pictures | None = None,
) -> jax.Array:
    model, batch = nnx.merge(graph, weights, copy=True), right_padded(constrain(ids, "rows"))
    if pictures:
        batch = batch._replace(extras={PICTURES: pictures})
    scores, _ = forward(model, batch, model.context(batch, None, execution), execution)
    return scores.at_ends(batch).sum(axis=1)
