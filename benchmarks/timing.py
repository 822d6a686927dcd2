"""Times kernels that may fail."""

import time
from collections.abc import Callable
from typing import Any

import jax

CALLS_IN_A_ROW = 5


def seconds_of(*functions: Callable[[], Any]) -> list[float]:
    """Several calls are queued at once, so that launching them is not what is timed."""
    seconds = []
    for function in functions:
        started = time.perf_counter()
        jax.block_until_ready([function() for _ in range(CALLS_IN_A_ROW)])
        seconds.append((time.perf_counter() - started) / CALLS_IN_A_ROW)
    return seconds


def attempt(action: Callable[[], Any]) -> Any:
    """The result, or the error as text: one back end's failure must not cost the others' turn."""
    try:
        return action()
    except Exception as error:
        return f"{error!r:.1000}"
