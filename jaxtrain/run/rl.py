"""The parts of a run under `grpo`: its rewards, its rollouts, and their hooks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
from jax.sharding import Mesh

from jaxtrain.config import Config
from jaxtrain.config.rl_batches import rows_of
from jaxtrain.core.types import Json
from jaxtrain.data.cache import hash_of
from jaxtrain.data.example_types import Problem
from jaxtrain.data.prompts.corpus import PromptCorpus
from jaxtrain.data.streams.feed import InData
from jaxtrain.data.streams.snapshot import Arrays
from jaxtrain.monitor.metrics import MetricsFile
from jaxtrain.parallel.hosts import from_primary, is_primary, together
from jaxtrain.parallel.offload import fullest_device_bytes
from jaxtrain.run.reward_model import RewardModel
from jaxtrain.run.rl_sampling import Player
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.training.loop import Hook
from jaxtrain.training.reward_config import RewardConfig
from jaxtrain.training.rl.deferred import Deferred
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.hooks import EvaluateRewards, WarnOfIdleSteps
from jaxtrain.training.rl.rewards import Rewards, Scores
from jaxtrain.training.rl.rollouts import HELD_OUT, Rollouts, draw_of
from jaxtrain.training.rl.shown_rollouts import glimpse, rollouts_row
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)

_SHOWN_BATCHES = 100
"""About so many of a run's batches have completions on file, and a tenth of those on screen."""


class Reinforcement:
    """Opens the rewards, and refuses any that cannot work. All processes call every method.

    Args:
      saved: the checkpoint's arrays under `source/`.
    """

    def __init__(
        self, config: Config, mesh: Mesh, corpus: PromptCorpus, folder: RunFolder, saved: Arrays
    ) -> None:
        assert config.grpo is not None and corpus.tokenizer is not None
        section, player = config.grpo, Player(config, mesh, corpus.tokenizer, folder)
        self._config, self._section, self._player, self._corpus = config, section, player, corpus
        self._shuffle = cache(lambda number: corpus.problems(_seed_of(config.run.seed, number)))
        self._shown: MetricsFile | None = None
        self._rewards = _open_rewards(config, corpus, self._open_model)
        play = partial(player.play, max_tokens=section.max_tokens, temperature=section.temperature)
        parts = self._problems, play, self._rewards, self._show
        self.rollouts = Rollouts(section, rows_of(config), *parts, _identity(config, corpus))
        self.rollouts.restore(saved)

    def batches(
        self, step: Step, taken: int, examples: range, in_data: InData
    ) -> Iterator[tuple[int, Deferred]]:
        steps = range(taken + 1, (self._config.train.steps or 0) + 1)
        return self.rollouts.batches(step, steps, examples, in_data)

    def hooks(
        self, step: Step, taken: int, metrics: MetricsFile | None, check: Callable[[Json], None]
    ) -> list[Hook]:
        """`check` is given a row with the names of an evaluation's metrics."""
        config, section, folder = self._config, self._section, self._player.folder

        def open_file() -> MetricsFile:
            folder.check_free(folder.rollouts)
            return MetricsFile(folder.rollouts, taken)

        self._shown = together(lambda: open_file() if is_primary() else None)
        hooks: list[Hook] = [WarnOfIdleSteps()] if is_primary() else []
        if not (problems := self._corpus.held_out_problems[: config.eval.max_rows]):
            return hooks
        drawn = [(p, draw_of(at, HELD_OUT, 0, section.group_size)) for at, p in enumerate(problems)]

        def play(state: TrainState) -> list[Episode]:
            sampling = section.max_tokens, section.eval_temperature
            return self._player.play(step, state, drawn, *sampling)

        done = from_primary(lambda: metrics and metrics.last_step("eval_reward")) or 0
        when = config.eval.every, config.train.steps or 0, done, config.eval.at_start
        evaluation = EvaluateRewards(*when, play, self._rewards)
        check(dict.fromkeys(evaluation.names(has_average=config.averaging is not None)))
        return [*hooks, evaluation]

    def close(self) -> None:
        self._rewards.close()

    def _open_model(self, entry: RewardConfig) -> RewardModel:
        model = RewardModel(
            entry, self._player.mesh, self._config.train.dtype, self._corpus.has_pictures
        )
        self._player.beside += fullest_device_bytes(model.weights)
        return model

    def _problems(self, shuffle: int, indices: Sequence[int]) -> list[Problem]:
        return self._shuffle(shuffle)(np.array(indices, np.int64))

    def _show(self, step: int, episodes: Sequence[Episode], scores: Scores) -> None:
        updates = self._section.updates
        batch, last = (step - 1) // updates, ((self._config.train.steps or 0) - 1) // updates
        every = max(1, last // _SHOWN_BATCHES)
        if self._shown and (batch % every == 0 or batch == last):
            self._shown.append(row := rollouts_row(step, episodes, scores, self.rollouts.rows.form))
            self._shown.sync()
            if batch % (10 * every) == 0:
                log.info("%s", glimpse(row))


def _open_rewards(
    config: Config, corpus: PromptCorpus, open_model: Callable[[RewardConfig], RewardModel]
) -> Rewards:
    section, train = config.grpo, config.train
    assert section is not None
    return Rewards(
        section.rewards,
        corpus.columns,
        has_environment=section.environment is not None,
        has_pictures=corpus.has_pictures,
        open_model=open_model,
        steps=train.steps or 0,
        steps_per_epoch=corpus.epoch_size / train.batch_size * section.updates,
    )


def _seed_of(seed: int, shuffle: int) -> int:
    """The run's seed for its own shuffle, and an unrelated one for each that refills it."""
    return int(np.random.default_rng([seed, shuffle]).integers(2**31)) if shuffle else seed


def _identity(config: Config, corpus: PromptCorpus) -> str:
    """A hash of what pending rollouts depend on. New rewards apply from the next batch on."""
    assert config.grpo is not None
    section = config.grpo.model_dump(mode="json", exclude={"rewards", "eval_temperature"})
    sizes = [config.train.batch_size, config.data.seq_len, *filter(None, [config.data.patches])]
    return hash_of([section, sizes, config.run.seed, corpus.digest])
