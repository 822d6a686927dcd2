"""Samples episodes with a run's present weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jaxtrain.data.example_types import Problem
from jaxtrain.models.generation.config import Sampling
from jaxtrain.run.rollout_writer import RolloutWriter
from jaxtrain.run.samples import RunWriter
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.playing import play
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step


@dataclass
class Player(RunWriter):
    """A run's sampler. Its KV cache and its weights are freed before each call returns."""

    beside: int = 0
    """The bytes that reward models take on each device."""

    def play(
        self,
        step: Step,
        state: TrainState,
        drawn: Sequence[tuple[Problem, int]],
        max_tokens: int,
        temperature: float,
    ) -> list[Episode]:
        """An episode for each problem and draw. All processes call it, and get the same."""
        config = self.config
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature, seed=config.run.seed)
        make = partial(RolloutWriter, shapes=step.shapes, beside=self.beside)
        with self.of(step.model(state), make) as writer:
            limit = config.data.seq_len
            return play(drawn, writer.replies, self.tokenizer, sampling, limit, config.grpo)
