"""Rollouts as a source: it samples groups of episodes, scores them, and packs a step's batch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxtrain.core.batch import TextBatch
from jaxtrain.data.example_types import Problem
from jaxtrain.data.streams.feed import InData
from jaxtrain.data.streams.snapshot import Arrays
from jaxtrain.monitor.metrics import Row
from jaxtrain.training.grpo_config import MOST_REFILLS, GrpoConfig
from jaxtrain.training.objectives.grpo import OLD_LOGPROBS
from jaxtrain.training.rl.advantages import has_signal
from jaxtrain.training.rl.deferred import Deferred, to_devices
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.groups import Groups, group_metrics
from jaxtrain.training.rl.packing import Rows
from jaxtrain.training.rl.pending import Held, Sampled, from_arrays, to_arrays
from jaxtrain.training.rl.rewards import Pending, Rewards, Scores
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step

Play = Callable[[Step, TrainState, Sequence[tuple[Problem, int]]], list[Episode]]
"""Samples an episode for each problem and draw, with a state's weights."""

HELD_OUT = MOST_REFILLS + 1
"""In place of a shuffle's number, for the draws of held-out prompts."""

_PHASES = ("sampling_seconds", "reward_seconds", "training_seconds")


def draw_of(index: int, shuffle: int, member: int, group_size: int) -> int:
    """What tells an episode's random draws from all others': its prompt's place, and its own."""
    return (index * (HELD_OUT + 1) + shuffle) * group_size + member


@dataclass
class Rollouts:
    """A run's batches under `grpo`. All processes call every method, and get the same results.

    A batch's last step is a multiple of `grpo.updates`, and the position in the data moves on
    after it. A group that is refilled takes the prompt at its own index in another shuffle. So the
    step and the position say which prompts come next, and the state only spares their sampling.
    """

    config: GrpoConfig
    rows: Rows
    problems: Callable[[int, Sequence[int]], list[Problem]]
    """The problems at some indices of a shuffle. Shuffle 0 is the run's, and the rest refill it."""
    play: Play
    rewards: Rewards
    show: Callable[[int, Sequence[Episode], Scores], None]
    """Is given the first step on each batch, and its episodes with their scores."""
    identity: str
    """Differs whenever the same indices and weights would give another batch."""
    _step: Step = field(init=False)
    _held: Held | None = None
    _ahead: Sampled | None = None
    _seconds: dict[str, float] = field(default_factory=dict)

    def batches(
        self, step: Step, steps: range, examples: range, in_data: InData
    ) -> Iterator[tuple[int, Deferred]]:
        """The batch of each step, numbered from 1, after the position that it leaves."""
        self._step, size = step, self.rows.sequences // self.config.group_size
        for number in steps:
            own, following = (
                in_data(np.array(part, np.int64)).tolist()
                for part in (examples[:size], examples[size : 2 * size])
            )
            if number % self.config.updates == 0:
                examples = range(examples.start + len(own), examples.stop)
            yield examples.start, Deferred(partial(self._make, number, own, following))

    def arrays(self) -> Arrays:
        """What is pending after the last step, for a checkpoint."""
        return to_arrays(self._held, self._ahead, self.identity)

    def restore(self, arrays: Arrays) -> None:
        self._held, self._ahead = from_arrays(arrays, self.identity, partial(self.problems, 0))

    def _make(
        self, number: int, indices: list[int], following: list[int], state: TrainState
    ) -> tuple[TextBatch, Row]:
        held, self._seconds = self._held, dict.fromkeys(_PHASES, 0.0)
        if not (held and held.indices == indices):
            held = self._new_batch(state, number, indices, following)
        self._held = held if number % self.config.updates else None
        return held.batch, held.metrics | self._seconds

    def _new_batch(
        self, state: TrainState, number: int, indices: list[int], following: list[int]
    ) -> Held:
        config, sampled, self._ahead = self.config, self._ahead, None
        if not (sampled and sampled.indices == indices):
            sampled = Sampled(indices, self._sample(state, 0, indices))
        pending = sampled.scores or self._submit(sampled.episodes, number)
        if config.lag and following:
            episodes, due = self._sample(state, 0, following), number + -number % config.updates + 1
            self._ahead = Sampled(following, episodes, self._submit(episodes, due))
        scores = self._result(pending)
        groups = Groups.of(sampled.episodes, scores.total, config)
        metrics = group_metrics(groups, scores, has_turns=config.environment is not None)
        self.show(number, sampled.episodes, scores)
        if config.refill:
            metrics["refilled"] = self._refill(groups, state, number, np.array(indices))
        batch = groups.batch(config, self.rows)
        return Held(indices, self._with_old(state, batch) if config.updates > 1 else batch, metrics)

    def _sample(self, state: TrainState, shuffle: int, indices: list[int]) -> list[Episode]:
        size = self.config.group_size
        drawn = [
            (problem, draw_of(index, shuffle, member, size))
            for index, problem in zip(indices, self.problems(shuffle, indices), strict=True)
            for member in range(size)
        ]
        with self._timed("sampling_seconds"):
            return self.play(self._step, state, drawn)

    def _submit(self, episodes: list[Episode], number: int) -> Pending:
        with self._timed("reward_seconds"):
            return self.rewards.submit(episodes, number - 1)

    def _result(self, pending: Pending) -> Scores:
        with self._timed("reward_seconds"):
            return pending.result()

    def _refill(self, groups: Groups, state: TrainState, number: int, indices: np.ndarray) -> int:
        """Replaces the groups that have no signal, in place, and gives how many it sampled."""
        count = 0
        for shuffle in range(1, self.config.refill + 1):
            if not (is_idle := ~has_signal(groups.rewards)).any():
                break
            episodes = self._sample(state, shuffle, indices[is_idle].tolist())
            totals = self._result(self._submit(episodes, number)).total
            others = Groups.of(episodes, totals, self.config)
            groups.episodes[is_idle], groups.rewards[is_idle] = others
            count += int(is_idle.sum())
        return count

    def _with_old(self, state: TrainState, batch: TextBatch) -> TextBatch:
        """The batch with the trainer's log-probs from before its first step."""
        with self._timed("training_seconds"):
            old = self._step.score(state, to_devices(batch, self._step.batch_sharding))
            if isinstance(old, jax.Array) and not old.is_fully_addressable:
                old = multihost_utils.process_allgather(old, tiled=True)
            # What a skipped microbatch or padding gives depends on the layout.
            old = np.where(batch.weights > 0, np.asarray(old), np.float32(0))
        return batch._replace(extras={**batch.extras, OLD_LOGPROBS: old})

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - began
