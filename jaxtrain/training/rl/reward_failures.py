"""Finds which completions a reward fails on, reports them, and stops a run in which that lasts."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from jaxtrain.core.errors import UserError, printable
from jaxtrain.data.example_types import PICTURE, Conversation, Message, text_of
from jaxtrain.data.readers.picture_parts import TAG
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.reward_function import Outcome

log = logging.getLogger(__name__)

_PATIENCE = 4
"""In timeouts. When calls have failed for so long on end, the rest of a batch is not tried."""
_SHARE, _BATCHES = 0.1, 5
"""The run stops if a reward fails on more than this share of so many batches in a row."""
_SHOWN = 3
"""The failures of a batch and a reward that are reported, each with another prompt."""


@dataclass
class Column:
    """One reward's results for a batch."""

    scores: list[float | None]
    errors: dict[int, str] = field(default_factory=dict)
    """By row, in the order in which they were met."""
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, dict[int, str]] = field(default_factory=dict)
    retried: str | None = None
    """The error of the call for the whole batch, if it had one."""

    def add(self, rows: list[int], outcome: Outcome) -> None:
        for row, score in zip(rows, outcome.scores, strict=True):
            self.scores[row] = score
        self.metrics += outcome.metrics
        for name, values in outcome.extras.items():
            self.extras.setdefault(name, {}).update(zip(rows, values, strict=False))


def groups_of(episodes: Sequence[Episode]) -> list[list[int]]:
    """The rows of each run of episodes that have one problem."""
    runs = groupby(range(len(episodes)), key=lambda row: id(episodes[row].problem))
    return [[*rows] for _, rows in runs]


def isolate(
    column: Column,
    whole: Outcome,
    groups: list[list[int]],
    retry: Callable[[list[int]], Outcome],
    timeout: float,
) -> None:
    """Fills in a column. After a failure each group is tried, and then each of its completions.

    Groups come first, as a reward may compare a group's completions with one another.
    """
    if whole.error is None:
        column.add([row for group in groups for row in group], whole)
        return
    column.retried = last_error = whole.error
    wasted = 0.0

    def failing(parts: list[list[int]]) -> Iterator[tuple[list[int], str]]:
        nonlocal last_error, wasted
        for part in parts:
            if wasted >= _PATIENCE * timeout:
                yield part, f"it was not tried alone, after other calls failed so: {last_error}"
            elif (outcome := retry(part)).error is None:
                column.add(part, outcome)
                wasted = 0.0
            else:
                wasted += outcome.seconds
                yield part, (last_error := outcome.error)

    alone = [[row] for group, _ in failing(groups) for row in group]
    column.errors = {part[0]: error for part, error in failing(alone)}


class FailureWatch:
    """Reports each batch's failures, and raises `UserError` once they persist."""

    def __init__(self) -> None:
        self._is_first = True
        self._bad_batches: Counter[str] = Counter()
        self._unscored_batches = 0

    def check(self, episodes: Sequence[Episode], columns: dict[str, Column]) -> None:
        is_first, self._is_first = self._is_first, False
        for name, column in columns.items():
            is_bad = len(column.errors) > _SHARE * len(episodes)
            self._bad_batches[name] = self._bad_batches[name] + 1 if is_bad else 0
            failed = (
                f"the reward {name} failed on {len(column.errors)} of {len(episodes)} completions"
            )
            cases = _cases(episodes, column.errors)
            if is_first and len(column.errors) == len(episodes):
                raise UserError(f"{failed} of the first batch; correct it. {cases[0]}")
            if self._bad_batches[name] >= _BATCHES:
                raise UserError(
                    f"{failed}, and on over {_SHARE:.0%} of each of the last {_BATCHES} batches; "
                    f"correct it, and the same command goes on from the last checkpoint. {cases[0]}"
                )
            if cases:
                log.warning("%s, which it leaves unscored. %s", failed, printable("\n".join(cases)))
            elif column.retried:
                text = "the reward %s failed on a whole batch, and then scored it in parts: %s"
                log.warning(text, name, printable(column.retried))
        is_scored = any(score is not None for each in columns.values() for score in each.scores)
        self._unscored_batches = 0 if is_scored else self._unscored_batches + 1
        if self._unscored_batches >= _BATCHES:
            raise UserError(
                f"grpo.rewards gave None for every completion of {_BATCHES} batches, so there is "
                "nothing to learn from; check the rewards and the data's answers. "
                + _cases(episodes, {0: "None"})[0]
            )


def as_text(turns: str | Conversation | list[Message]) -> str:
    """A prompt or a completion for people to read. Several messages are shown with their roles."""
    if isinstance(turns, str):
        return turns.replace(PICTURE, TAG)
    given = turns.messages if isinstance(turns, Conversation) else turns
    messages = [m | {"content": text_of(m.get("content") or "", TAG)} for m in given]
    texts = [
        "\n".join(str(m[k]) for k in ("reasoning_content", "content", "tool_calls") if m.get(k))
        for m in messages
    ]
    if len(messages) == 1:
        return texts[0]
    return "\n\n".join(f"{m.get('role')}: {text}" for m, text in zip(messages, texts, strict=True))


def _cases(episodes: Sequence[Episode], errors: dict[int, str]) -> list[str]:
    cases: dict[str, str] = {}
    for row, error in errors.items():
        problem, completion = episodes[row].problem, episodes[row].completion
        if problem.where not in cases and len(cases) < _SHOWN:
            cases[problem.where] = (
                f"At {problem.where}: {error}\n  prompt: {shortened(as_text(problem.prompt))!r}"
                f"\n  completion: {shortened(as_text(completion))!r}"
            )
    return [*cases.values()]


def shortened(text: str, most: int = 300) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
