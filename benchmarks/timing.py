"""Times kernels that may fail."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

CALLS_IN_A_ROW = 5
ROUNDS = 5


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


def race(runs: dict[Any, Any], complain: Callable[..., None]) -> dict[Any, list[float]]:
    """Seconds in each round but the first, which compiles. A run that is text has failed."""
    times: dict[Any, list[float]] = {who: [] for who in runs}
    for _ in range(1 + ROUNDS):
        for who in list(times):
            run = runs[who]
            seconds = run if isinstance(run, str) else attempt(partial(seconds_of, run))
            if isinstance(seconds, str):
                complain(contestant=who, failed=seconds)
                del times[who]
            else:
                times[who] += seconds
    return {who: seconds[1:] for who, seconds in times.items()}
