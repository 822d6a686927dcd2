"""Scores episodes with the entries of `grpo.rewards`, and gives every process the same scores."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from jaxtrain.core.activity import activity
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.core.user_code import is_in_program
from jaxtrain.data.example_types import Conversation
from jaxtrain.parallel.hosts import from_primary, is_primary
from jaxtrain.training.reward_config import ENVIRONMENT, RewardConfig
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.reward_failures import Column, FailureWatch, groups_of, isolate
from jaxtrain.training.rl.reward_function import Call, Outcome, as_scores
from jaxtrain.training.rl.reward_pictures import picture_files
from jaxtrain.training.rl.reward_worker import ProcessWorker, Worker

T = TypeVar("T")
RewardModel = Callable[..., Sequence[float | Exception | None]]
"""A function with TRL's signature that all processes call together.

If the data has pictures, they are in `prompt_pictures`. It gives an exception in place of a
score that it fails on.
"""


@dataclass(frozen=True)
class Scores:
    each: dict[str, np.ndarray]
    """Each reward's float64 `[episodes]`, unweighted, with NaN for None or a failure."""
    total: np.ndarray
    """The weighted sum. It is NaN where a reward with a weight failed, or none gave a score."""
    failed: np.ndarray
    """Whether any reward failed on the episode."""
    logged: dict[str, float]
    """The means of what the functions gave to `log_metric`."""
    extras: dict[str, list[str | None]]
    """What they gave to `log_extra`, for each episode."""

    def metrics(self) -> dict[str, float]:
        """The means of the scores, where there are any, and the counts of the missing ones."""
        scored = {"reward": self.total} | {f"rewards/{k}": v for k, v in self.each.items()}
        means = {k: float(np.nanmean(v)) for k, v in scored.items() if not np.isnan(v).all()}
        counts = {"reward_failures": self.failed.sum(), "unscored": np.isnan(self.total).sum()}
        logged = {f"reward_metrics/{name}": value for name, value in self.logged.items()}
        return means | {name: int(count) for name, count in counts.items()} | logged


class Pending(NamedTuple):
    result: Callable[[], Scores]
    """Waits for the scores. All processes call it, and all raise if a reward keeps failing."""


class Rewards:
    """A run's rewards. All processes make it and call it alike, from the main thread.

    Functions run in the background, for the primary process alone.
    """

    def __init__(
        self,
        entries: Sequence[RewardConfig],
        columns: Collection[str] = (),
        *,
        has_environment: bool = False,
        has_pictures: bool = False,
        open_model: Callable[[RewardConfig], RewardModel] | None = None,
        steps: int = 0,
        steps_per_epoch: float | None = None,
    ) -> None:
        """Imports the functions, and refuses one that needs more than the data's `columns`."""
        is_listed = any(entry.name == ENVIRONMENT for entry in entries)
        if is_listed and not has_environment:
            raise UserError("grpo.rewards has environment; set grpo.environment, or remove that")
        if has_environment and not is_listed:
            entries = [*entries, RewardConfig(name=ENVIRONMENT)]
        self.names = _names(entries)
        self._entries = dict(zip(self.names, entries, strict=True))
        self._functions = [name for name, entry in self._entries.items() if entry.path]
        self._columns, self._steps, self._steps_per_epoch = {*columns}, steps, steps_per_epoch
        self._watch, self._has_pictures = FailureWatch(), has_pictures
        self._workers: list[Worker] = []
        self._background = ThreadPoolExecutor(1, "rewards")
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            from_primary(self._start)
            self._models = {
                name: open_model(entry)
                for name, entry in self._entries.items()
                if entry.model and open_model
            }
            on_failure.pop_all()

    def submit(self, episodes: Sequence[Episode], step: int) -> Pending:
        """Begins to score. `step` counts the steps so far. A group's episodes lie together."""
        episodes, call = [*episodes], self._call(episodes, step)
        started = self._background.submit(self._run, episodes, call) if is_primary() else None
        columns, shown = {}, [episode.problem.pictures for episode in episodes]
        for_models = call.columns | ({"prompt_pictures": shown} if self._has_pictures else {})
        for name, entry in self._entries.items():
            if entry.model:
                columns[name] = _checked(self._models[name](**for_models), episodes)
            elif entry.name == ENVIRONMENT:
                columns[name] = _checked([episode.reward for episode in episodes], episodes)
                columns[name].errors |= {r: e.failure for r, e in enumerate(episodes) if e.failure}
        finish = partial(self._finish, episodes, started, columns)
        return Pending(cache(lambda: self._scores(from_primary(finish))))

    def close(self) -> None:
        """Ends the functions, even those that are running."""
        for worker in self._workers:
            worker.close()
        self._background.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> None:
        by_kind: dict[type[Worker], dict[str, RewardConfig]] = defaultdict(dict)
        for name in self._functions:
            entry = self._entries[name]
            by_kind[Worker if is_in_program(entry.path) else ProcessWorker][name] = entry
        self._workers = [kind(entries, self._columns) for kind, entries in by_kind.items()]
        for worker in self._workers:
            _awaited(self._background.submit(worker.start))

    def _call(self, episodes: Sequence[Episode], step: int) -> Call:
        problems = [episode.problem for episode in episodes]
        names = sorted(self._columns.union(*(problem.columns for problem in problems)))
        columns = {name: [problem.columns.get(name) for problem in problems] for name in names}
        columns["prompts"] = [
            p.prompt.messages if isinstance(p.prompt, Conversation) else p.prompt for p in problems
        ]
        columns["completions"] = [episode.completion for episode in episodes]
        columns["completion_ids"] = [[*episode.ids] for episode in episodes]
        columns["begins_thinking"] = [episode.begins_thinking for episode in episodes]
        epoch = step / self._steps_per_epoch if self._steps_per_epoch else None
        return Call(columns, {"global_step": step, "max_steps": self._steps, "epoch": epoch})

    def _run(self, episodes: list[Episode], call: Call) -> dict[str, Column]:
        """The functions' results. Plain ones go in turn, and async ones at once."""
        columns = {name: Column([None] * len(episodes)) for name in self._functions}
        if self._has_pictures:
            problems = {str(id(each.problem)): each.problem for each in episodes}
            files = {key: picture_files(problem) for key, problem in problems.items()}
            keys = [str(id(each.problem)) for each in episodes]
            call = Call(call.columns, call.trainer_state, keys, files)
        played = ([r for r in rows if episodes[r].failure is None] for rows in groups_of(episodes))
        groups = [*filter(None, played)]
        whole = call.of([row for group in groups for row in group])

        def retry(worker: Worker, name: str, rows: list[int]) -> Outcome:
            return worker.run([name], call.of(rows))[0]

        rounds = [(worker, names) for worker in self._workers for names in worker.rounds]
        for worker, names in rounds if groups else []:
            for name, outcome in zip(names, worker.run(names, whole), strict=True):
                timeout = self._entries[name].timeout
                isolate(columns[name], outcome, groups, partial(retry, worker, name), timeout)
        return columns

    def _finish(
        self,
        episodes: list[Episode],
        started: Future[dict[str, Column]] | None,
        at_hand: dict[str, Column],
    ) -> Json:
        """The primary's part of `Pending.result`."""
        assert started
        computed = _awaited(started)
        columns = {name: (at_hand | computed)[name] for name in self.names}
        if episodes:
            self._watch.check(episodes, columns)
        logged = defaultdict(list)
        extras: Json = {}
        for column in columns.values():
            for name, value in column.metrics:
                logged[name].append(value)
            extras |= {k: [*map(v.get, range(len(episodes)))] for k, v in column.extras.items()}
        return {
            "scores": [column.scores for column in columns.values()],
            "failed": [[*column.errors] for column in columns.values()],
            "logged": {name: sum(values) / len(values) for name, values in logged.items()},
            "extras": extras,
        }

    def _scores(self, sent: Json) -> Scores:
        each = np.array(sent["scores"], np.float64)
        failed = np.zeros(each.shape, bool)
        for reward, rows in enumerate(sent["failed"]):
            failed[reward, rows] = True
        weights = np.array([entry.weight for entry in self._entries.values()])
        counts = weights != 0 if weights.any() else np.ones(len(weights), bool)
        total = np.nansum(weights[:, None] * each, axis=0)
        total[failed[counts].any(axis=0) | np.isnan(each[counts]).all(axis=0)] = np.nan
        by_name = dict(zip(self.names, each, strict=True))
        return Scores(by_name, total, failed.any(0), sent["logged"], sent["extras"])


def check_functions(entries: Sequence[RewardConfig], columns: Collection[str]) -> None:
    """Refuses a function that a run could not import or call. It needs no device."""
    named = zip(_names(entries), entries, strict=True)
    if functions := {name: entry for name, entry in named if entry.path}:
        with closing(ProcessWorker(functions, columns)) as worker:
            worker.start()


def _awaited(work: Future[T]) -> T:
    """Waits, and tells the watchdog that this is no hang: the rewards have their own timeouts."""
    while not wait([work], timeout=0.1).done:
        activity.beat()
    return work.result()


def _checked(values: Sequence[float | Exception | None], episodes: list[Episode]) -> Column:
    """The scores of a model or an environment, of which each may be faulty."""
    column = Column([None] * len(episodes))
    for row, (value, episode) in enumerate(zip(values, episodes, strict=True)):
        if isinstance(value, Exception):
            column.errors[row] = str(value)
        elif episode.failure is None:
            try:
                (column.scores[row],) = as_scores([value], 1)
            except UserError as error:
                column.errors[row] = str(error)
    return column


def _names(entries: Sequence[RewardConfig]) -> list[str]:
    """The names in the metrics: each function's or model's own, with a number if it repeats."""
    seen: Counter[str] = Counter()
    names: list[str] = []
    for entry in entries:
        name = base = re.split(r"[:/]", entry.source.rstrip("/"))[-1]
        while name in names:
            seen[base] += 1
            name = f"{base}_{seen[base] + 1}"
        names.append(name)
    return names
