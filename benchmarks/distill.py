"""Whether a student learns more from a teacher's logits than from the text alone.

A byte-level teacher is trained on a text file. Students then take the same steps on the same
batches, under `lm` and under `distill`. Each objective gets its best rate on the first seed.
"""

import argparse
import statistics
import tempfile
from functools import cache
from pathlib import Path

import jaxtrain
from benchmarks.report import report
from benchmarks.runs import SMALL

TEACHER = {"model.dim": 128, "model.heads": 4, "model.kv_heads": 4, "model.mlp_dim": 384}
TEACHER_RATE = 4e-3


def train(folder: Path, settings: dict[str, object]) -> float:
    """A run's held-out cross-entropy, in nats per byte."""
    quiet = {"run.dir": str(folder), "eval.every": None, "checkpoint.every": None}
    result = jaxtrain.train(SMALL, settings | quiet)
    last = [row for row in result.metrics if "eval_loss" in row][-1]
    loss = last["eval_cross_entropy" if result.config.distill else "eval_loss"]
    steps = [row for row in result.metrics if "tflops" in row]
    report(
        run=folder.name,
        cross_entropy=loss,
        tokens=steps[-1]["tokens"],
        teraflops=sum(row["tflops"] * row["step_seconds"] for row in steps),
    )
    return loss


def compare(options: argparse.Namespace, folder: Path) -> None:
    data = {"data.train": options.text}
    length = {"train.steps": options.teacher_steps, "optimizer.lr": TEACHER_RATE}
    train(folder / "teacher", data | TEACHER | length)
    student = data | {"train.steps": options.steps, "train.batch_size": 8}
    objectives: dict[str, dict[str, object]] = {
        "lm": {},
        "distill": {"train.objective": "distill", "distill.teacher": str(folder / "teacher")},
    }

    @cache
    def loss(name: str, rate: float, seed: int) -> float:
        own = {"optimizer.lr": rate, "run.seed": seed}
        return train(folder / f"{name}-lr{rate:g}-seed{seed}", student | objectives[name] | own)

    for name in objectives:
        _, rate = min((loss(name, rate, 0), rate) for rate in options.rates)
        losses = [loss(name, rate, seed) for seed in range(options.seeds)]
        by_seed = [round(each, 4) for each in losses]
        report(objective=name, best_rate=rate, mean=statistics.mean(losses), by_seed=by_seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="pydoc:train", help="about 1 MB of text")
    parser.add_argument("--teacher-steps", type=int, default=1500)
    parser.add_argument("--steps", type=int, default=500, help="each student's")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dir", help="keeps the runs, so that a second call resumes them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options, Path(options.dir or folder))


if __name__ == "__main__":
    main()
