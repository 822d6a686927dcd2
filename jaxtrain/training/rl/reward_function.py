"""A reward function with TRL's signature: how it is made, called and held to its contract."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.core.user_code import describe, explained, takes
from jaxtrain.training.rl.reward_pictures import with_images

_SAMPLED = ("prompts", "completions", "completion_ids")
_OFFERED = (*_SAMPLED, "begins_thinking", "trainer_state", "log_metric", "log_extra")


@dataclass
class Call:
    """What a reward is asked to score."""

    columns: dict[str, list[Any]]
    """`prompts`, `completions`, `completion_ids` and the data's columns, all of one length."""
    trainer_state: Json
    problems: list[str] = field(default_factory=list)
    """If the data has pictures, each completion's key in `pictures`."""
    pictures: dict[str, Json] = field(default_factory=dict)
    """The `picture_files` of each problem."""

    def __len__(self) -> int:
        return len(self.columns["completions"])

    def of(self, rows: list[int]) -> "Call":
        """The call for only these completions."""
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        problems = [self.problems[row] for row in rows if self.problems]
        pictures = {key: self.pictures[key] for key in problems}
        return Call(columns, self.trainer_state, problems, pictures)

    def copied_columns(self) -> Json:
        """The columns with their pictures. Each value is copied alone, as a group shares them."""
        given = {name: [*map(copy.deepcopy, each)] for name, each in self.columns.items()}
        for row, key in enumerate(self.problems):
            own = {name: values[row] for name, values in given.items()}
            for name, value in with_images(own, "prompts", self.pictures[key]).items():
                given[name][row] = value
        return given


@dataclass
class Outcome:
    """What a call gave: a score or None for each completion, or else an error."""

    scores: list[float | None] = field(default_factory=list)
    error: str | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    """What the function gave to `log_metric`."""
    extras: dict[str, list[str]] = field(default_factory=dict)
    """What it gave to `log_extra`."""
    seconds: float = 0.0
    """The time of the call, without that of starting its process."""

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: list[object]) -> None:
        self.extras.setdefault(str(column), []).extend(map(str, values))


class RewardFunction:
    """Calls a function with those arguments that it takes, and with its own copies of them."""

    def __init__(self, found: Any, args: Json, columns: Collection[str]) -> None:
        """`found` is the reward, or a class or a factory that makes it from `args`."""
        if callable(found) and _is_factory(found):
            offered = {"data_columns": [*columns]} if takes(found, "data_columns") else {}
            found, args = _made(found, offered | args), {}
        if not callable(found):
            raise UserError(f"it is {describe(found)}; name a function(prompts, completions, ...)")
        self._function, self._args = found, args
        self._named, self._required, self._takes_all = _parameters(found)
        self.is_async = any(map(inspect.iscoroutinefunction, (found, type(found).__call__)))
        if unknown := [name for name in args if not (self._takes_all or name in self._named)]:
            raise UserError(f"it has no parameter {unknown[0]}; remove that from its args")
        if missing := [name for name in self._required if name not in (*_OFFERED, *columns, *args)]:
            raise UserError(
                f"it needs {missing[0]}, and the data's columns beside the prompt are "
                f"{sorted(columns)}; rename the parameter or the column, or give it in args"
            )

    def begin(self, call: Call, outcome: Outcome) -> object:
        """Calls the function. The result of an async one has still to be awaited."""
        given = call.copied_columns() | {"trainer_state": SimpleNamespace(**call.trainer_state)}
        given |= {"log_metric": outcome.log_metric, "log_extra": outcome.log_extra}
        given |= copy.deepcopy(self._args)
        wanted = {k: v for k, v in given.items() if self._takes_all or k in self._named}
        return self._function(**wanted)

    def run(self, call: Call, runner: asyncio.Runner) -> Outcome:
        """Scores outside the event loop, so that a plain function may start a loop of its own."""
        outcome = Outcome()
        try:
            result = self.begin(call, outcome)
            if inspect.iscoroutine(result):  # As from a plain decorator around an async function.
                result = runner.run(result)
            outcome.scores = as_scores(result, len(call))
        except BaseException as error:  # Libraries' time limits and `exit` are no `Exception`s.
            outcome.error = _explained(error)
        return outcome

    async def run_async(self, call: Call, seconds: float) -> Outcome:
        outcome, limit = Outcome(), asyncio.timeout(seconds)
        try:
            async with limit:
                result = await self.begin(call, outcome)  # type: ignore[misc]
            outcome.scores = as_scores(result, len(call))
        except BaseException as error:
            outcome.error = timed_out(seconds) if limit.expired() else _explained(error)
        return outcome


def timed_out(seconds: float) -> str:
    return f"it took more than its timeout of {seconds:g} s"


def as_scores(result: Any, count: int) -> list[float | None]:
    """A reward's result as a list. It may be any sequence, a NumPy array or a torch tensor."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__iter__"):
        raise UserError(f"it returned {describe(result)}; return a list, with a score for each")
    scores = [*map(_as_score, values)]
    if len(scores) != count:
        raise UserError(f"it returned {len(scores)} scores for {count} completions")
    return scores


def _as_score(value: Any) -> float | None:
    if value is None:
        return None
    while isinstance(value, list) and len(value) == 1:  # A classifier's logits are [rows, 1].
        (value,) = value
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise UserError(f"it returned {value!r:.60} as a score; return a number or None")
    if not math.isfinite(score := float(value)):
        raise UserError(f"it returned {score}; return a finite number, or None for no score")
    return score


def _explained(error: BaseException) -> str:
    text = str(error) if isinstance(error, UserError) else explained(error)
    if "signal" in str(error) and threading.current_thread() is not threading.main_thread():
        text += (
            "\n  Only a reward in a file of its own may use signals; name it as file.py:function"
        )
    return text


def _parameters(function: Any) -> tuple[list[str], list[str], bool]:
    """The names that it takes as keywords, those with no default, and whether it takes any."""
    try:
        every = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in ones have no signature.
        return [], [], True
    named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    return [p.name for p in named], required, any(p.kind == p.VAR_KEYWORD for p in every)


def _is_factory(found: Any) -> bool:
    named, _, takes_all = _parameters(found)
    return isinstance(found, type) or not (takes_all or set(named) & set(_SAMPLED))


def _made(factory: Any, args: Json) -> Any:
    try:
        inspect.signature(factory).bind(**args)
    except TypeError as error:
        raise UserError(
            f"it has no parameter completions, so it is taken to make a reward from its args: "
            f"{error}. Correct the args, or write it as function(prompts, completions, **columns)"
        ) from None
    return factory(**args)
