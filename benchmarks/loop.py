"""Times a run's loop, with its data, logging and guards, beside the bare step on one batch.

They take turns in one process, some steps at a time, and the ratio is the median over the rounds.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import jaxtrain
from benchmarks.report import report

WORKLOAD = str(Path(__file__).with_name("cpu_workload.yaml"))


class BareSteps(jaxtrain.Hook):
    def __init__(self, step: jaxtrain.Step, batch: Any, steps: int) -> None:
        self._step, self._batch, self._steps, self._state = step, batch, steps, step.init()
        self._left_at = 0.0
        self.rounds: list[tuple[float, float]] = []

    def is_due(self, step: int) -> bool:
        return step % self._steps == 0

    def visit(self, state: jaxtrain.TrainState, progress: jaxtrain.Progress) -> None:
        started, earlier = time.perf_counter(), None
        for _ in range(self._steps):
            self._state, metrics = self._step(self._state, self._batch)
            jax.block_until_ready(earlier)
            earlier = metrics
        jax.block_until_ready(self._state)
        loop, self._left_at = started - self._left_at, time.perf_counter()
        self.rounds.append((loop, self._left_at - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default=WORKLOAD)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=10, help="in each side's turn")
    args = parser.parse_intermixed_args()

    jaxtrain.start_process()
    with tempfile.TemporaryDirectory() as folder:
        length = f"train.steps={(args.rounds + 2) * args.steps}"  # The first and last do not count.
        settings = [f"run.dir={folder}", "data.train=pydoc:train", length, "checkpoint.every=null"]
        config = jaxtrain.load_config(args.config, [*settings, "eval.every=null", *args.overrides])
        with jaxtrain.open_run(config) as run:
            step = jaxtrain.build_step(run.config, run.mesh)
            bare = BareSteps(step, next(run.batches(step))[1], args.steps)
            hooks = [*run.hooks(step), bare]
            jaxtrain.fit(step, run.state(step), run.progress, run.batches(step), hooks)
    rounds = bare.rounds[1:-1]
    report(
        config=Path(args.config).stem,
        bare_step_ms=1e3 * statistics.median(alone for _, alone in rounds) / args.steps,
        loop_over_bare_step=statistics.median(loop / alone for loop, alone in rounds),
    )


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        main()
