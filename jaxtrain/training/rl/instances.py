"""Runs the user's environments on the primary process: each instance in a thread of its own."""

import asyncio
import copy
import inspect
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from jaxtrain.core import user_code
from jaxtrain.core.activity import activity
from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import Conversation, Message, Problem
from jaxtrain.data.pictures.reference import is_pil_image
from jaxtrain.data.readers.messages import to_messages, to_tools
from jaxtrain.data.readers.picture_parts import slots_of
from jaxtrain.parallel.hosts import from_primary
from jaxtrain.training.grpo_config import EnvironmentConfig
from jaxtrain.training.rl.reward_pictures import picture_files, with_images

log = logging.getLogger(__name__)

_KEY = "grpo.environment"
_PICTURED = (
    "its observation has a picture, and an episode has room only for those of its prompt; put the "
    "picture in the prompt's record, or describe it in text"
)


class Instances:
    """An environment for each episode. All processes make each call, and get the same results.

    A result is JSON. That of an instance that raised or ran out of time has only a `failure`.
    """

    def __init__(self, config: EnvironmentConfig) -> None:
        self._config, self._instances = config, list[_Instance]()

    def reset(self, problems_and_seeds: Sequence[tuple[Problem, int]]) -> list[Json]:
        """Makes the instances, and gives each one's `observation` and `tools`."""

        def reset_all() -> list[Json]:
            make = partial(_factory(self._config), **self._config.args or {})
            self._instances = [_Instance(self._config.timeout) for _ in problems_and_seeds]
            pairs = zip(self._instances, problems_and_seeds, strict=True)
            return self._results("reset", [e.submit(e.reset, make, *given) for e, given in pairs])

        return from_primary(reset_all)

    def step(self, messages: Mapping[int, Message]) -> list[Json]:
        """Gives some instances the model's turn, for an `observation`, a `reward` and `is_done`."""

        def step_all() -> list[Json]:
            pairs = ((self._instances[at], message) for at, message in messages.items())
            return self._results("step", [each.submit(each.step, m) for each, m in pairs])

        return from_primary(step_all)

    def close(self) -> None:
        """Waits for no other process, so that it can follow an error."""
        results = self._results("close", [each.close() for each in self._instances])
        if failures := [each["failure"] for each in results if "failure" in each]:
            log.warning("%d instance(s) of %s did not close: %s", len(failures), _KEY, failures[0])

    def _results(self, method: str, calls: list[Future[Json]]) -> list[Json]:
        deadline = time.monotonic() + self._config.timeout
        while (left := deadline - time.monotonic()) > 0 and wait(calls, min(left, 1)).not_done:
            activity.beat()
        late = {"failure": f"{method} took over {_KEY}.timeout={self._config.timeout:g} seconds"}
        return [call.result() if call.done() else late for call in calls]


class _Instance:
    """One environment. Its thread is a daemon, so one that hangs does not keep the run alive."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._environment: Any = None
        self._last: Future[Json] | None = None
        self._jobs = _worker()

    def submit(self, method: Callable[..., Json], *arguments: object) -> Future[Json]:
        result: Future[Json] = Future()

        def job() -> None:
            try:
                result.set_result(method(*arguments))
            except BaseException as error:  # `sys.exit` in a tool must not end the thread.
                cause = str(error) if isinstance(error, UserError) else user_code.explained(error)
                result.set_result({"failure": f"{method.__name__.lstrip('_')} failed: {cause}"})

        self._jobs.put(job)
        self._last = result
        return result

    def reset(self, make: Callable[[], object], problem: Problem, seed: int) -> Json:
        self._environment = environment = self._awaited(make())
        assert isinstance(problem.prompt, Conversation)
        offered = copy.deepcopy(problem.columns | {"prompt": problem.prompt.messages})
        if problem.pictures:
            offered = with_images(offered, "prompt", picture_files(problem))
        parameters = inspect.signature(environment.reset).parameters
        if "seed" in parameters and offered.get("seed") is None:
            offered["seed"] = seed
        if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        observation = _observation(self._awaited(environment.reset(**offered)), "system")
        tools = to_tools(getattr(environment, "tools", None))
        return json.loads(json.dumps({"observation": observation, "tools": tools}))

    def step(self, message: Message) -> Json:
        result = self._awaited(self._environment.step(copy.deepcopy(message)))
        if not (isinstance(result, tuple) and len(result) == 3 and _is_outcome(*result[1:])):
            raise UserError(
                f"it returned {result!r:.200}; expected (observation, reward, done), with a finite "
                "number or None, and then True or False"
            )
        given, reward, is_done = result
        observation = None if is_done else _observation(given, "tool")
        if observation is None and not is_done:
            raise UserError("it is not done, and gave no observation for the model to go on from")
        reward = None if reward is None else float(reward)
        outcome = {"observation": observation, "reward": reward, "is_done": bool(is_done)}
        return json.loads(json.dumps(outcome))

    def close(self) -> Future[Json]:
        if self._last and not self._last.done():  # Closing may be what ends the call that hangs.
            self._jobs.put(None)
            self._jobs = _worker()
        closed = self.submit(self._close)
        self._jobs.put(None)
        return closed

    def _close(self) -> Json:
        self._awaited(getattr(self._environment, "close", lambda: None)())
        return {}

    def _awaited(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        # It is cancelled once it has been reported as late.
        limited = asyncio.wait_for(result, self._timeout + 1)
        return asyncio.run_coroutine_threadsafe(limited, _event_loop()).result()


def _factory(config: EnvironmentConfig) -> Any:
    found = user_code.find(_KEY, config.factory)
    if not callable(found) or (
        isinstance(found, type) and not (hasattr(found, "reset") and hasattr(found, "step"))
    ):
        raise UserError(f"{_KEY}={config.factory} must be a class with the methods reset and step")
    return found


def _is_outcome(reward: object, is_done: object) -> bool:
    is_number = isinstance(reward, int | float | np.number | np.bool_) and math.isfinite(reward)
    return (reward is None or is_number) and isinstance(is_done, bool | np.bool_)


def _observation(given: object, other_role: str) -> list[str] | list[Message] | None:
    """An observation as texts or as messages, whose role is `user` or `other_role`."""
    items: list[Any] = given if isinstance(given, list) else [given]
    if given is None or not items:
        return None
    if any(map(is_pil_image, items)):
        raise UserError(_PICTURED)
    if all(isinstance(item, str) for item in items):
        return items
    if not all(
        isinstance(item, dict) and item.get("role") in ("user", other_role) for item in items
    ):
        raise UserError(
            f"its observation is {given!r:.200}; expected text, a list of texts, or messages of "
            f"the roles user and {other_role}"
        )
    messages = to_messages(items, "its observation", takes_pictures=True)
    if any(slots_of(message["content"]) for message in messages):
        raise UserError(_PICTURED)
    return messages


def _worker() -> SimpleQueue[Callable[[], None] | None]:
    """A queue whose jobs a new thread does in order, until None comes."""
    jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def work() -> None:
        while job := jobs.get():
            job()

    threading.Thread(target=work, name="environment", daemon=True).start()
    return jobs


_STARTING = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """The loop of every `async` method, so that instances can share a client."""
    with _STARTING:
        return _started_loop()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="environments", daemon=True).start()
    return loop
