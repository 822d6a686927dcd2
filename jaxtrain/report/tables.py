"""The report's tables: the summary, the scores, the goodput and the settings."""

import json
import math

import numpy as np

from jaxtrain.core.activity import (
    CHECKING,
    COMPILING,
    EVALUATING,
    RESTORING,
    SAVING,
    STARTING,
    TRAINING,
)
from jaxtrain.monitor.display import duration
from jaxtrain.monitor.goodput import LOST
from jaxtrain.monitor.metrics import TASK_PREFIX, is_reinforcement
from jaxtrain.report.runs import PHASES, Run

Table = dict[str, list[str]]
"""For each heading, a cell for each run."""

_ABSENT = "—"
_TASKS = (TRAINING, COMPILING, SAVING, EVALUATING, CHECKING, STARTING, RESTORING, LOST)


def from_rows(rows: list[dict[str, str | None]]) -> Table:
    """The table of a row for each run, without the headings that no run has a cell for."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return {heading: [row[heading] or _ABSENT for row in rows] for heading in headings}


def settings(runs: list[Run]) -> Table:
    keys = dict.fromkeys(key for run in runs for key in run.config)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    return {
        key: [setting(run.config[key]) if key in run.config else _ABSENT for run in runs]
        for key in sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))
    }


def differences(runs: list[Run]) -> Table:
    """The settings that differ between runs. Null equals absent, and 1 equals 1.0."""
    return {
        key: cells
        for key, cells in settings(runs).items()
        if key != "run.dir" and any(r.config.get(key) != runs[0].config.get(key) for r in runs)
    }


def setting(value: object) -> str:
    if isinstance(value, str):
        return value or '""'
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def summary_row(run: Run) -> dict[str, str | None]:
    metrics = run.metrics

    def last(name: str, form: str) -> str | None:
        return _number(metrics[name].values[-1], form) if name in metrics else None

    def finite(name: str, after: int = -1) -> np.ndarray:
        values = run.series(name, after).values
        return values[np.isfinite(values)]

    def median(name: str, form: str) -> str | None:
        values = finite(name, after=1)
        return _number(float(np.median(values)), form) if values.size else None

    def best(name: str, sign: int) -> str | None:
        if not finite(name).size:
            return None
        steps, values = metrics[name]
        at = np.nanargmax(sign * values)
        return f"{_number(values[at], '.4f')} at {steps[at]:,.0f}"

    step = int(max((series.steps[-1] for series in metrics.values()), default=0))
    planned = run.config.get("train.steps")
    is_rewarded = is_reinforcement(metrics)
    in_steps = duration(finite("step_seconds").sum())
    skipped = np.count_nonzero(finite("skipped"))
    return {
        "Steps": f"{step:,} of {planned:,}" if isinstance(planned, int) else f"{step:,}",
        "Last reward": last("reward", ".4f") if is_rewarded else None,
        "Last eval reward": last("eval_reward", ".4f") if is_rewarded else None,
        "Best eval reward": best("eval_reward", 1) if is_rewarded else None,
        "Last loss": None if is_rewarded else last("loss", ".4f"),
        "Last eval loss": last("eval_loss", ".4f"),
        "Best eval loss": best("eval_loss", -1),
        "Last eval accuracy": last("eval_accuracy", ".4f"),
        "Tokens": last("tokens", ",.0f"),
        "Median tokens/s": median("tokens_per_second", ",.0f"),
        "Median MFU": median("mfu", ".1%"),
        "Time in steps": in_steps if "step_seconds" in metrics else None,
        "Skipped steps": f"{skipped:,}" if skipped else None,
    }


def scores(runs: list[Run]) -> Table:
    """The last value of each benchmark's score."""

    def last(run: Run, name: str) -> str:
        steps, values = run.series(name)
        return f"{_number(values[-1], '.4f')} at {steps[-1]:,.0f}" if steps.size else _ABSENT

    names = (name for run in runs for name in run.metrics if name.startswith(TASK_PREFIX))
    return {name.removeprefix(TASK_PREFIX): [last(run, name) for run in runs] for name in names}


def goodput_row(run: Run) -> dict[str, str | None]:
    total = run.seconds.total()
    cells = {
        "Goodput": f"{run.seconds[TRAINING] / (total or 1):.1%}",
        **{task.capitalize(): duration(run.seconds[task]) for task in _TASKS},
        "Total": duration(total),
        "Restarts": f"{run.attempts - 1:,}",
    }
    if not run.seconds[CHECKING]:
        cells[CHECKING.capitalize()] = ""
    return {heading: cell if total else None for heading, cell in cells.items()}


def phases_row(run: Run) -> dict[str, str | None]:
    """The time of the steps with rollouts, by phase. Step 1 is left out, as it compiles."""
    values = {heading: run.series(name, after=1).values for name, heading in PHASES.items()}
    seconds = {heading: np.abs(each[np.isfinite(each)]).sum() for heading, each in values.items()}
    total = sum(seconds.values()) if "sampling_seconds" in run.metrics else 0
    return {
        heading: f"{duration(spent)} ({spent / total:.0%})" if total and spent else None
        for heading, spent in seconds.items()
    }


def _number(value: float, form: str) -> str:
    if math.isnan(value):
        return "not finite"
    return format(value, form if value == 0 or 1e-3 <= abs(value) < 1e15 else ".3g")
