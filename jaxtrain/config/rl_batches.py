"""The shape of a batch of rollouts, for what needs one and has no model to sample from."""

import jax
import numpy as np
from jax.sharding import Sharding

from jaxtrain.config import Config
from jaxtrain.core.batch import TextBatch
from jaxtrain.core.types import Shape
from jaxtrain.data.example_types import Problem
from jaxtrain.training.objectives.grpo import ADVANTAGES, OLD_LOGPROBS, OMITTED, SAMPLER_LOGPROBS
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.packing import Rows, pack


def steps_per_batch(config: Config) -> int:
    """The position in the data moves on after each step that is a multiple of this."""
    return config.grpo.updates if config.grpo else 1


def rows_of(config: Config) -> Rows:
    train, model = config.train, dict(config.model)
    is_replayed = config.grpo and config.grpo.replay_routing
    # Nothing says that a user's own model keeps the segments of a sequence apart.
    is_packed = config.data.pack and config.is_decoder
    routes = (model["layers"], model["top_k"]) if is_replayed else None
    rows = Rows(train.sequences, config.data.seq_len, train.microbatch_count, is_packed, routes)
    if not (config.data.patches and (vision := model.get("vision"))):
        return rows
    return rows._replace(patches=config.data.patches, form=vision.picture_format())


def abstract_rollouts(config: Config, size: int, sharding: Sharding | None = None) -> TextBatch:
    """The shapes of a batch of `size` sequences under `grpo`, with the objective's extras."""
    assert config.grpo is not None
    names = [ADVANTAGES, SAMPLER_LOGPROBS, *([OLD_LOGPROBS] if config.grpo.updates > 1 else [])]
    one = pack([], rows_of(config)._replace(sequences=1, microbatches=1), dict.fromkeys(names, ()))
    one = one._replace(extras={**one.extras, OMITTED: np.zeros(1, np.float32)})
    return jax.tree.map(lambda x: Shape((size, *x.shape[1:]), x.dtype, sharding=sharding), one)


def made_up_rollouts(config: Config, problems: list[Problem], vocab_size: int) -> TextBatch:
    """A batch on the host, in which random ids follow the prompts, with random advantages."""
    rows, random, episodes = rows_of(config), np.random.default_rng(config.run.seed), []
    for draw in range(rows.sequences):
        problem = problems[draw % len(problems)]
        count = random.integers(rows.seq_len + 1 - len(problem.ids)) + 1
        ids = random.integers(vocab_size, size=count).tolist()
        episodes.append(Episode(problem, draw, problem.ids, ids, [True] * count))
    return pack(episodes, rows, {ADVANTAGES: random.normal(size=rows.sequences).tolist()})
