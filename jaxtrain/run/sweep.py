"""Trains a sweep's variants one after another, and compares them."""

import gc
import logging
import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import jax

from jaxtrain.config.reuse import StepBuilder, program_key
from jaxtrain.core.errors import DoesNotFit, RunError, Stopped, UserError, suggest
from jaxtrain.core.files import explain_os_errors, is_foreign, local_folder
from jaxtrain.core.types import Json
from jaxtrain.data.streams.stream import Stream
from jaxtrain.monitor.metrics import is_reinforcement, iter_rows
from jaxtrain.parallel.hosts import from_primary, gather, is_primary
from jaxtrain.parallel.mesh import has_bfloat16
from jaxtrain.report.page import MARK, write_report
from jaxtrain.run import builtin
from jaxtrain.run.planned import early_layout
from jaxtrain.run.rollback import Diverged
from jaxtrain.run.run import Run
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.run.variants import Sweep, Variant, naming
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)

Sources = tuple[object, object]
"""A program's training data and held-out data, or None for what the config names."""


@dataclass(frozen=True, repr=False)
class SweepResult:
    """A sweep's ranking, as `sweep` returns it. It prints as a table."""

    rows: list[Json]
    """A dict for each variant, the best first: its `folder`, its `settings`, the last value of each
    of its `metrics`, its `status` (`finished`, `diverged` or `failed`) and any `error`."""
    metric: str
    """The metric by which the rows are sorted."""
    report: Path
    """The HTML report that compares the runs."""

    def __repr__(self) -> str:
        table = [(self.metric, "step", "status", "folder")]
        for row in self.rows:
            value, step = (row["metrics"].get(key) for key in (self.metric, "step"))
            shown = "-" if value is None else f"{value:#.5g}"
            table.append((shown, str(step or "-"), row["status"], row["folder"]))
        wide, long = (max(len(line[at]) for line in table) for at in (0, 1))
        lines = [f"{a:>{wide}}  {b:>{long}}  {c:<8}  {d}" for a, b, c, d in table]
        return "\n".join([*lines, f"Report: {self.report}"])


def run_sweep(
    sweep: Sweep,
    sources: dict[str, Sources],
    metric: str | None,
    mode: Literal["min", "max"] | None,
    is_guest: bool = False,
) -> SweepResult:
    """Trains every variant to its last step, and writes the report. All processes call it.

    Args:
      sources: by a variant's name, if a program gives its data.
    """
    report = local_folder("run.dir", sweep.folder) / "sweep.html"
    _check(sweep, sources, report)
    keys = [program_key(variant.config) for variant in sweep.variants]
    # Those that share their programs follow one another, so that only one set is kept.
    order = sorted(range(len(keys)), key=lambda at: keys.index(keys[at]))
    builder, rows = StepBuilder(), []
    for number, variant in enumerate((sweep.variants[at] for at in order), 1):
        log.info("Variant %d of %d: %s", number, len(order), variant.name)
        rows.append(_train(variant, sources.get(variant.name, (None, None)), builder, is_guest))
        gc.collect()  # Its state must leave the devices.
    if not any(row["metrics"] for row in rows):
        raise UserError(f"no variant has trained; in the first, {rows[0]['error']}")

    known = {name for row in rows for name in row["metrics"]}
    metric, mode = _order(known, metric, mode)
    rows.sort(key=partial(_rank, metric, mode))
    from_primary(lambda: _compare([row["folder"] for row in rows if row["metrics"]], report))
    if metric not in known and any(row["status"] == "finished" for row in rows):
        raise UserError(
            f"the runs are kept, and none has the metric {metric}; {suggest(metric, sorted(known))}"
        )
    return SweepResult(rows, metric, report)


def _check(sweep: Sweep, sources: dict[str, Sources], report: Path) -> None:
    """Refuses, before any training, what would fail later and needs no data to show."""

    def check_report() -> None:
        with explain_os_errors(f"read {report}", UserError):
            if is_foreign(report, MARK):
                raise UserError(f"{report} is no jaxtrain report; move it, or set another run.dir")

    if any(isinstance(data, Stream) for data, _ in sources.values()):
        raise UserError("a Stream can be read by one run only; name its factory in data.source")
    from_primary(check_report)
    for variant in sweep.variants:
        with naming(variant.name):
            early_layout(variant.config.with_dtype(has_bfloat16()))


def _train(variant: Variant, sources: Sources, builder: StepBuilder, is_guest: bool) -> Json:
    """The variant's row. A failure is recorded in it, unless the next variant could not start."""
    runs: list[Run] = []

    def build(run: Run) -> Step:
        runs[:] = [run]
        return builder(run.config, run.mesh)

    status, message = "finished", None
    try:
        builtin.train(variant.config, *sources, build=build, is_guest=is_guest)
    except (Stopped, DoesNotFit):
        raise
    except (RunError, MemoryError) as error:
        # After any other failure, some of the processes may still be waiting in a collective.
        if jax.process_count() > 1 and not isinstance(error, Diverged):
            raise
        status = "diverged" if isinstance(error, Diverged) else "failed"
        message = str(error) if isinstance(error, RunError) else "the host ran out of memory"
        if is_primary():
            log.warning("the variant %s has %s: %s", variant.name, status, message)
    # A run that is in its last step, or is failing, does not stop for a signal.
    if number := max(gather(runs[0].stop_signal if runs else 0)):
        raise Stopped(f"Stopped by a signal after the variant {variant.name}", number)
    folder = RunFolder(variant.config.run.dir)
    # A folder that refused the variant may have the metrics of other settings.
    metrics = from_primary(lambda: _last_values(folder)) if runs else {}
    row = {"folder": str(folder.path), "settings": variant.settings, "metrics": metrics}
    return row | {"status": status, "error": message}


def _last_values(folder: RunFolder) -> Json:
    """The last value of each metric that is a number. It is None if it was not finite."""
    items = (item for row in iter_rows(folder.metrics) for item in row.items())
    return {name: value for name, value in items if isinstance(value, int | float | None)}


def _order(
    known: set[str], metric: str | None, mode: Literal["min", "max"] | None
) -> tuple[str, Literal["min", "max"]]:
    """The metric to sort by and its better end: the lowest loss or, under GRPO, the most reward."""
    is_rewarded = is_reinforcement(known)
    goal = "reward" if is_rewarded else "loss"
    metric = metric or (f"eval_{goal}" if f"eval_{goal}" in known else goal)
    is_reward = is_rewarded and re.fullmatch(r"(eval_(average_)?)?reward(s/.*)?", metric)
    return metric, mode or ("max" if is_reward else "min")


def _rank(metric: str, mode: str, row: Json) -> tuple[bool, float]:
    value, sign = row["metrics"].get(metric), 1 if mode == "min" else -1
    return row["status"] != "finished", math.inf if value is None else sign * value


def _compare(folders: list[str], report: Path) -> None:
    """Writes the report, and warns if the runs were not evaluated on the same examples."""
    records = [RunFolder(Path(folder)).read_record() for folder in folders]
    if len({(each["eval_data"], each["config"]["eval"]["max_rows"]) for each in records}) > 1:
        log.warning(
            "the variants differ in their held-out tokens or examples, so their eval_ metrics "
            "may not be comparable"
        )
    *names, out = (str(path).replace("$", "$$") for path in (*folders, report))
    write_report(names, out)
