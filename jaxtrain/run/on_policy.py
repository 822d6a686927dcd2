"""The batches of on-policy distillation, in which the student writes some or all of the replies."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxtrain.config import Config
from jaxtrain.config.rl_batches import rows_of
from jaxtrain.core.batch import TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.example_types import Problem
from jaxtrain.data.prompts.corpus import PromptCorpus
from jaxtrain.data.streams.feed import InData
from jaxtrain.data.user_source import Dataset
from jaxtrain.monitor.metrics import Row
from jaxtrain.run.rl_sampling import Player
from jaxtrain.training.hooks import HeldOut
from jaxtrain.training.rl.deferred import Deferred, to_devices
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.groups import sampling_metrics
from jaxtrain.training.rl.packing import pack
from jaxtrain.training.rl.rollouts import HELD_OUT, draw_of
from jaxtrain.training.rl.student_samples import is_sampled, problem_of, prompts_of, with_samples
from jaxtrain.training.state import TrainState
from jaxtrain.training.step import Step


def check_mix(config: Config, corpus: Corpus | Dataset) -> None:
    """Refuses data in which a mix would find no reply to replace."""
    if not (config.distill and config.distill.is_mixed):
        return
    sources = corpus.sources if isinstance(corpus, Corpus) else []
    parts = [part for source in sources for store in source.stores for part in store.parts]
    setting = f"distill.on_policy={config.distill.on_policy:g}"
    if all(part.labels is None for part in parts):
        raise UserError(
            f"{setting} has the student answer prompts, and the data is plain text, arrays or a "
            "stream; give files or a list of chats, or of prompts with completions, or set it to 0"
        )
    if not corpus.tokenizer:
        raise UserError(f"{setting} needs to know where a sample ends; set data.tokenizer")


class OnPolicy:
    """Each batch follows from the weights and its place in the data, so a resume needs no state.

    All processes call every method, and get the same batches.
    """

    def __init__(self, corpus: Corpus, player: Player) -> None:
        assert player.config.distill is not None
        self._config, self._section = player.config, player.config.distill
        self._corpus, self._player = corpus, player

    def batches(
        self, step: Step, examples: range, in_data: InData
    ) -> Iterator[tuple[int, Deferred]]:
        """The batches of `examples`, each after the position at which the next one starts."""
        size, end = self._config.train.batch_size, int(in_data(examples.stop))
        for start in examples[::size]:
            make = partial(self._make, step, in_data(np.arange(start, start + size)), end)
            yield min(start + size, examples.stop), Deferred(make)

    def held_out(self, step: Step, most: int | None) -> HeldOut | None:
        """A sample for each of the first `most` held-out prompts, with the same draws each time."""
        assert isinstance(self._corpus, PromptCorpus)
        problems, rows = self._corpus.held_out_problems[:most], rows_of(self._config)
        drawn = [(problem, draw_of(at, HELD_OUT, 0, 1)) for at, problem in enumerate(problems)]

        def batches(state: TrainState) -> Iterator[tuple[int, TextBatch]]:
            episodes = self._play(step, state, drawn)
            for start in range(0, len(episodes), rows.sequences):
                batch = pack(episodes[start : start + rows.sequences], rows)
                yield start, to_devices(batch, step.batch_sharding)

        return batches if drawn else None

    def _make(
        self, step: Step, indices: np.ndarray, end: int, state: TrainState
    ) -> tuple[TextBatch, Row]:
        """The batch of these examples, of which those from `end` on are padding."""
        corpus, seed, began = self._corpus, self._config.run.seed, time.perf_counter()
        draws = [draw_of(index, 0, 0, 1) for index in indices.tolist()]
        if isinstance(corpus, PromptCorpus):
            problems = corpus.problems(seed)(indices[indices < end])
            episodes = self._play(step, state, [*zip(problems, draws, strict=False)])
            batch = pack(episodes, rows_of(self._config))
        else:
            given = corpus.source(seed, end)(indices)
            chosen = np.flatnonzero(is_sampled(indices, self._section.on_policy, seed))
            prompts, form = prompts_of(given, chosen), rows_of(self._config).form
            drawn = [
                (problem_of(given, row, ids, form), draws[row]) for row, ids in prompts.items()
            ]
            episodes = self._play(step, state, drawn)
            batch = with_samples(given, dict(zip(prompts, episodes, strict=True)), form)
        metrics = sampling_metrics(episodes) if episodes else {}
        return batch, metrics | {"sampling_seconds": time.perf_counter() - began}

    def _play(
        self, step: Step, state: TrainState, drawn: list[tuple[Problem, int]]
    ) -> list[Episode]:
        sampling = self._section.max_tokens, self._section.sampling_temperature
        return self._player.play(step, state, drawn, *sampling) if drawn else []
