"""Reads run folders as plain data, so that a run of any version or in any state can be shown."""

import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import yaml

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import explain_os_errors, user_path
from jaxtrain.monitor.goodput import read_goodput
from jaxtrain.monitor.metrics import EXAMPLES, ROLLOUTS, SAMPLES, iter_rows
from jaxtrain.report.examples import Example, read_examples
from jaxtrain.report.rollouts import Group, read_rollouts
from jaxtrain.training.pipeline.plan import Plan

T = TypeVar("T")

# Sums of values up to this size stay finite. Larger ones count as not finite.
_LARGEST = 1e300
_MAX_SAMPLES, _MAX_ROLLOUTS = 48, 12
PHASES = {
    "sampling_seconds": "Sampling",
    "reward_seconds": "Waiting for rewards",
    "training_seconds": "Training",
}
"""The metrics that divide the time of a step with rollouts, and their headings."""


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """NaN where the row has null."""


class Load(NamedTuple):
    """The number of tokens routed to each expert in one step."""

    step: int
    layers: list[int]
    """The indices of the MoE layers."""
    counts: np.ndarray
    """`[layers, experts]`."""

    @property
    def shares(self) -> np.ndarray:
        """Each expert's tokens over its layer's mean, so that 1 is balanced."""
        means = self.counts.mean(1, keepdims=True)
        return self.counts / np.where(means > 0, means, 1)


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    config: dict[str, object]
    """The settings, by dotted key."""
    changes: list[dict[str, object]]
    """Settings that changed on a resume, each with `step`, `key`, `from` and `to`."""
    metrics: dict[str, Series]
    """The metrics that are numbers or booleans."""
    loads: list[Load]
    """A sample of `expert_load` that ends with the latest."""
    seconds: Counter[str]
    """The time spent on each task."""
    attempts: int
    plan: Plan | str | None
    """The pipeline plan, or why it cannot be read. None if the run has no pipeline."""
    samples: dict[int, list[tuple[str, str]]] = field(default_factory=dict)
    """The prompts with their completions at evenly spaced steps, the latest first."""
    rollouts: dict[int, list[Group]] = field(default_factory=dict)
    """The same for GRPO's groups of completions."""
    examples: list[Example] = field(default_factory=list)
    """A few of the data's, if it has pictures."""

    @property
    def has_pictures(self) -> bool:
        groups = (group for each in self.rollouts.values() for group in each)
        return bool(self.examples) or any(group.pictures for group in groups)

    def series(self, metric: str, after: int = -1) -> Series:
        """The values after a step. It is empty if the run has no such metric."""
        steps, values = self.metrics.get(metric, (np.empty(0), np.empty(0)))
        return Series(steps[steps > after], values[steps > after])


def read_runs(folders: Sequence[str]) -> list[Run]:
    with explain_os_errors("read the runs", UserError):
        paths = {path.resolve(): path for path in map(_run_folder, folders)}
        return [
            Run(
                _name(whole, list(paths)),
                path,
                *_settings(path),
                *_metrics(path),
                *read_goodput(path / "goodput.jsonl"),
                _plan(path / "pipeline.json"),
                _spaced(_samples(path / SAMPLES), _MAX_SAMPLES),
                _spaced(read_rollouts(path / ROLLOUTS), _MAX_ROLLOUTS),
                read_examples(path / EXAMPLES),
            )
            for whole, path in paths.items()
        ]


def _run_folder(name: str) -> Path:
    path = user_path(name)
    if any((path / mark).is_file() for mark in ("run.json", "metrics.jsonl")):
        return path
    found = "has no run.json or metrics.jsonl" if path.is_dir() else "is not a folder"
    inner = min(path.glob("*/run.json"), default=None)
    example = f", such as {inner.parent}" if inner else ""
    raise UserError(f"{path} {found}; give the run.dir of a run{example}")


def _name(path: Path, paths: list[Path]) -> str:
    """The shortest end of the path that no other run shares."""
    for length in range(1, len(path.parts)):
        end = path.parts[-length:]
        if sum(other.parts[-length:] == end for other in paths) == 1:
            return "/".join(end)
    return str(path)


def _settings(folder: Path) -> tuple[dict[str, object], list[dict[str, object]]]:
    """The config and its changes. `run.json` comes first, as a user may edit `config.yaml`."""
    try:
        if (path := folder / "run.json").exists():
            record = json.loads(path.read_bytes())
            return _flatten(record["config"]), [dict(c) for c in record.get("changes", ())]
        if (path := folder / "config.yaml").exists():
            text = path.read_bytes()
            if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
                raise ValueError("aliases can expand without limit")
            return _flatten(yaml.safe_load(text) or {}), []
    except (ValueError, KeyError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UserError(
            f"{path} is not as a run wrote it; restore it, or move it away. The cause: "
            f"{error!r:.200}"
        ) from None
    return {}, []


def _plan(path: Path) -> Plan | str | None:
    """The pipeline plan. A damaged file costs the page only this run's timeline."""
    try:
        return Plan.from_json(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError, UserError) as error:
        return (
            f"{path} is not as a run wrote it, so there is no timeline. Move it away, and the run "
            f"writes its own when it resumes. The cause: {error!s:.200}"
        )


def _samples(path: Path) -> dict[int, list[tuple[str, str]]]:
    found = {}
    for row in iter_rows(path):
        with suppress(KeyError, TypeError):
            found[row["step"]] = [(str(s["prompt"]), str(s["completion"])) for s in row["samples"]]
    return found


def _spaced(found: dict[int, T], most: int) -> dict[int, T]:
    steps = sorted(found, reverse=True)
    return {step: found[step] for step in steps[:: math.ceil(len(steps) / most) or 1]}


def _flatten(tree: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in dict(tree).items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _metrics(folder: Path) -> tuple[dict[str, Series], list[Load]]:
    # A million rows take a gigabyte as dicts, and a sixth of that like this.
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
    sampler = _LoadSampler()
    for row in iter_rows(folder / "metrics.jsonl"):
        if not 0 <= (step := row.pop("step")) < 2**53:
            continue
        if "expert_load" in row:
            sampler.add(step, row.pop("expert_load"))
        for name, value in row.items():
            if isinstance(value, int | float) and abs(value) <= _LARGEST:
                columns[name].extend((step, value))
            elif isinstance(value, int | float | None):
                columns[name].extend((step, math.nan))
    series = {name: _in_order(np.frombuffer(columns.pop(name))) for name in list(columns)}
    return series, sampler.loads()


def _in_order(pairs: np.ndarray) -> Series:
    """One value for each step: the last that was written."""
    steps, newest = np.unique(pairs[-2::-2], return_index=True)
    return Series(steps, pairs[::-2][newest])


class _LoadSampler:
    """Keeps evenly spaced loads and the latest, in the same memory however many it is given."""

    def __init__(self) -> None:
        self._kept: list[Load] = []
        self._latest: Load | None = None
        self._seen, self._stride = 0, 1

    def add(self, step: int, value: object) -> None:
        """Ignores a value that is not a list of counts for each layer."""
        if (load := _parse_load(step, value)) is None:
            return
        if self._latest is None or step >= self._latest.step:
            self._latest = load
        if self._seen % self._stride == 0:
            self._kept.append(load)
        self._seen += 1
        if len(self._kept) == _MAX_SAMPLES:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def loads(self) -> list[Load]:
        """The sampled loads that have the shape of the latest, in order of step."""
        if (latest := self._latest) is None:
            return []
        by_step = {
            load.step: load
            for load in (*self._kept, latest)
            if (load.layers, load.counts.shape) == (latest.layers, latest.counts.shape)
        }
        return [by_step[step] for step in sorted(by_step)]


def _parse_load(step: int, value: object) -> Load | None:
    if not isinstance(value, list) or not all(isinstance(layer, list) for layer in value):
        return None
    layers = [index for index, layer in enumerate(value) if layer]
    try:
        # NumPy alone would take strings of digits, and deeper lists.
        counts = np.stack([array("d", value[index]) for index in layers])
    except (TypeError, ValueError, OverflowError):
        return None
    return Load(step, layers, counts) if 0 <= counts.min() <= counts.max() < 2**53 else None
