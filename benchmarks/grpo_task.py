"""What both sides of `benchmarks.grpo` share. It imports neither framework."""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

QUESTIONS = (
    "A baker makes {} rolls each morning and sells {} of them before noon. How many are left?",
    "A train covers {} miles on the first day and {} on the second. How far does it go in all?",
    "Each of {} boxes holds {} pencils. How many pencils are there? Explain your reasoning.",
    "Mia has {} dollars, and spends {} of them on a book. How much money does she have now?",
)


class Settings(NamedTuple):
    model: str
    prompts: int
    max_tokens: int
    microbatch: int
    """The sequences in each forward and backward pass."""
    folder: str
    group_size: int = 8
    lr: float = 1e-6
    steps: int = 100

    @property
    def microbatches(self) -> int:
        return self.prompts * self.group_size // self.microbatch


def records(settings: Settings) -> list[dict[str, Any]]:
    count = settings.prompts * settings.steps
    texts = (QUESTIONS[n % len(QUESTIONS)].format(40 + 7 * n, 3 + n % 31) for n in range(count))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """A reward that differs within every group, so that no side can leave a group out."""
    return [-float(len(completion[0]["content"])) for completion in completions]


class Turns:
    """Waits for a line on standard input before each step, and answers with JSON after it."""

    def __init__(self) -> None:
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # Whatever a trainer prints must not reach the answers.

    def begin(self) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self._began = time.perf_counter(), time.process_time()

    def end(self, **facts: object) -> None:
        times = {
            "seconds": time.perf_counter() - self._began[0],
            "cpu_seconds": time.process_time() - self._began[1],
        }
        print(json.dumps(times | facts | {"peak_mib": _peak_mib("self")}), file=self._answers)


def _peak_mib(process: str) -> float:
    """The peak resident memory of a process, plus that of each of its children."""
    folder = Path("/proc", process)
    (own,) = re.findall(r"VmHWM:\s*(\d+)", (folder / "status").read_text()) or [0]
    children = [c for path in folder.glob("task/*/children") for c in path.read_text().split()]
    return int(own) / 1024 + sum(map(_peak_mib, children))
