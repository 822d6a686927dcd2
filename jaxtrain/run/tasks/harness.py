"""Loads lm-eval's tasks and evaluates them, and leaves the process as lm-eval found it."""

import json
import logging
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from jaxtrain.core.activity import activity
from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.files import local_folder
from jaxtrain.core.types import Json
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.training.eval_config import EvalConfig

log = logging.getLogger(__name__)

_RANDOM_SEED, _OTHER_SEED = 0, 1234
"""lm-eval's defaults: Python's seed, and that of NumPy and of the few-shot examples."""


def check_extra(config: EvalConfig) -> None:
    """Refuses tasks if lm-eval is missing, or older than the release that is tested."""
    if not config.tasks:
        return
    try:
        with _contained():
            from lm_eval.models.utils import normalize_gen_kwargs  # noqa: F401
            from lm_eval.tasks.manager import TaskManager  # noqa: F401
    except ImportError as error:
        raise UserError(
            "tasks need lm-eval; install jaxtrain[eval], as with pip install '.[eval]' in the "
            f"checkout. The cause: {error!r:.300}"
        ) from None


class Harness:
    """The tasks that a config names, with their data."""

    def __init__(self, config: EvalConfig) -> None:
        check_extra(config)
        self._config, self._tasks = config, dict[str, Any]()
        with _contained():
            manager = _manager(config)
            names = [found for name in config.tasks for found in _matches(name, manager)]
            for name in names:  # Before its module is imported, and its data downloaded.
                self._check_safe(name, (manager.task_index[name].cfg or {}).get("unsafe_code"))
            with _blamed(f"load {', '.join(config.tasks)}"):
                self._tasks = manager.load([*dict.fromkeys(names)])
        for name, task in self._tasks["tasks"].items():
            self._check_safe(name, getattr(task, "UNSAFE_CODE", False))
            shots, own = config.num_fewshot, task.get_config("num_fewshot")
            if shots and own == 0:
                log.warning("the task %s allows no few-shot examples, so it has none", name)
            task.set_config("num_fewshot", (own or 0) if shots is None or own == 0 else shots)
            _check_media(name, task)
            task.process_results = _with_beat(task.process_results)

    def evaluate(
        self,
        tokenizer: Tokenizer,
        data: DataConfig,
        max_length: int,
        ask: Callable,
        is_brief: bool,
        samples: bool,
    ) -> Json:
        """lm-eval's results as JSON, and `truncated`. If `is_brief`, with no standard errors."""
        config = self._config
        with (
            _contained(),
            _blamed(f"evaluate {', '.join(config.tasks)}"),
            patch("lm_eval.api.task.tqdm", _beating),
        ):
            from lm_eval.evaluator import evaluate

            from jaxtrain.run.tasks.requests import Backend

            for task in self._tasks["tasks"].values():
                task.set_fewshot_seed(_OTHER_SEED)
            results = evaluate(
                lm=(backend := Backend(tokenizer, data, max_length, ask)),
                task_dict=self._tasks,
                limit=config.limit,
                bootstrap_iters=0 if is_brief else 1000,
                log_samples=samples,
                apply_chat_template=config.chat,
                fewshot_as_multiturn=config.chat,
                confirm_run_unsafe_code=config.confirm_run_unsafe_code,
            )
        for name, count in backend.truncated.items():
            message = "%s: %d requests lost the start of their context, to fit %d positions"
            log.warning(message, name, count, max_length)
        del results["configs"]  # A task's may hold a token for its data.
        text = json.dumps(results | {"truncated": backend.truncated}, default=_plain)
        return dict(json.loads(text, parse_constant=lambda _: None))

    def _check_safe(self, name: str, is_unsafe: object) -> None:
        if is_unsafe and not self._config.confirm_run_unsafe_code:
            raise UserError(
                f"the task {name} runs the code that the model writes, with your rights; to allow "
                "it, give --confirm-run-unsafe-code, or a run eval.confirm_run_unsafe_code=true"
            )


def _check_media(name: str, task: Any) -> None:
    """Refuses a task whose sound or pictures would be lost."""
    if task.get_config("doc_to_audio"):
        raise UserError(f"the task {name} has sound, which no model here takes; leave it out")
    if not task.get_config("doc_to_image"):
        return
    if task.get_config("num_fewshot"):
        raise UserError(
            f"the task {name} has pictures, and lm-eval gives none with few-shot examples; set "
            "their number to 0"
        )
    if task.get_config("output_type") == "loglikelihood_rolling":
        raise UserError(
            f"the task {name} has pictures, and loglikelihood_rolling no context to hold them; "
            "use the output_type loglikelihood"
        )


def _manager(config: EvalConfig) -> Any:
    """The index of tasks. lm-eval's own 14,000 files are read only if a name needs them."""
    from lm_eval.tasks.manager import TaskManager

    if config.include_path is None:
        return TaskManager()
    if not (folder := local_folder("include_path", config.include_path)).is_dir():
        raise UserError(f"the include path {folder} is not a folder; name one of tasks' YAML files")
    own = TaskManager(include_path=folder, include_defaults=False)

    def is_own(name: object) -> bool:
        entry = own.task_index.get(name) if isinstance(name, str) else None
        members = entry.cfg.get("task") if entry and name in own.all_groups else []
        return bool(entry) and isinstance(members, list) and all(map(is_own, members))

    return own if all(map(is_own, config.tasks)) else TaskManager(include_path=folder)


def _matches(pattern: str, manager: Any) -> list[str]:
    if found := manager.match_tasks([pattern]):
        return list(found)
    if manager.include_path:
        _check_files(manager.include_path)
    close = get_close_matches(pattern.lower(), manager.all_tasks, n=1)
    advice = "`lm-eval ls tasks` lists them, and an include path adds your own"
    raise UserError(
        f"there is no task {pattern}; {f'did you mean {close[0]}?' if close else advice}"
    )


def _check_files(folder: Path) -> None:
    """Refuses a task's file that cannot be read, which lm-eval passes over in silence."""
    from lm_eval.tasks.manager import load_yaml

    for path in sorted(folder.glob("**/*.yaml")):
        with _blamed(f"read {path}"):
            load_yaml(path, resolve_func=False)


@contextmanager
def _contained() -> Iterator[None]:
    """Seeds as lm-eval does. Restores the random states, the root logger and the environment."""
    states, root = (random.getstate(), np.random.get_state()), logging.getLogger()
    handlers, level = [*root.handlers], root.level
    variables = dict(os.environ)
    random.seed(_RANDOM_SEED)
    np.random.seed(_OTHER_SEED)
    os.environ["DISABLE_MULTIPROC"] = "1"  # Or its bootstrap forks, which can deadlock JAX.
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        root.handlers = handlers
        root.setLevel(level)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())


@contextmanager
def _blamed(doing: str) -> Iterator[None]:
    """Reports what lm-eval or a task's own code raises as one message."""
    try:
        yield
    except (RunError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise UserError(
            f"lm-eval cannot {doing}; check the task's YAML and its data. The cause: "
            f"{type(error).__name__}: {error!s:.600}"
        ) from error


def _beating(documents: Iterable[Any], **_: object) -> Iterator[Any]:
    """Takes the place of a progress bar for each task, and shows the watchdog the progress."""
    for document in documents:
        activity.beat()
        yield document


def _with_beat(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: object) -> Any:
        activity.beat()
        return function(*arguments)

    return call


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
