"""Which of its tilings a kernel takes: the winner on this kind of GPU, or else its first.

`benchmarks.tiles` finds the winners, and keeps them in `winners/`, in a file for each kind.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from kernels_pallas.target import Target

WINNERS = Path(__file__).with_name("winners")

Tiles = TypeVar("Tiles")


class _Trial(NamedTuple):
    chosen: Mapping[str, Any]
    offered: dict[str, list]


_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


def tuned(kernel: str, choices: Sequence[Tiles]) -> Tiles:
    """Call it while tracing. `kernel` names the shapes too, and a winner is stored as its `repr`.

    So a file can only pick among `choices`, all of which the tests compile.
    """
    if trial := _trial.get():
        trial.offered[kernel] = list(dict.fromkeys(choices))
        return trial.chosen.get(kernel, choices[0])
    winner = winners(Target.current()).get(kernel, {}).get("tiles")
    return next((each for each in choices if repr(each) == winner), choices[0])


@cache
def winners(target: Target) -> dict[str, dict[str, Any]]:
    path = WINNERS / file_name(target)
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def file_name(target: Target) -> str:
    return re.sub(r"\W+", "-", target.kind.lower()) + ".json"


@contextmanager
def trying(chosen: Mapping[str, Any]) -> Iterator[dict[str, list]]:
    """What is traced inside takes these tilings, or its first. Gives each kernel's choices."""
    token = _trial.set(trial := _Trial(chosen, {}))
    jax.clear_caches()
    try:
        yield trial.offered
    finally:
        _trial.reset(token)
        jax.clear_caches()
