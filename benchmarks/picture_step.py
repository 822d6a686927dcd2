"""Times a vision-language model's training step beside transformers', on a CPU and in float32.

First a plain run gives the share of time in which we wait for input, and each step's examples.
Then each side trains the same weights on those examples, in a process of its own, and they take
one step each in turn. A ratio is of the summed times, since the steps differ in size.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

import jaxtrain
from benchmarks.finetune import TUNED
from benchmarks.picture_step_task import LR, WORDS, write_records
from benchmarks.report import report
from benchmarks.step import OURS, race
from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import PICTURES
from jaxtrain.monitor.metrics import read_rows

WARM_UP = 2
PEER = ("-m", "benchmarks.picture_step_peer")


def write_config(folder: Path, steps: int) -> str:
    config = {
        "model": {"pretrained": str(folder / "model")},
        "data": {"train": str(folder / "chats.jsonl"), "eval_fraction": 0},
        "train": {"objective": "sft", "steps": steps, "batch_size": 2, "dtype": "float32"},
        "optimizer": {"lr": LR, "weight_decay": 0.0},
        "schedule": {"name": "constant", "warmup_steps": 0},
        "checkpoint": {"every": None},
    }
    (path := folder / "config.yaml").write_text(json.dumps(config))
    return str(path)


def plain_run(config: str, overrides: Sequence[str]) -> list[TextBatch]:
    """Trains with no pause, reports the wait for input, and gives the batches."""
    batches, waits = [], []

    def watched(source: Iterator) -> Iterator:
        asked = time.perf_counter()
        for examples, batch in source:
            waits.append(time.perf_counter() - asked)
            batches.append(batch)
            yield examples, batch
            asked = time.perf_counter()

    with jaxtrain.open_run(jaxtrain.load_config(config, overrides)) as run:
        step = jaxtrain.build_step(run.config, run.mesh)
        state, hooks = run.state(step), run.hooks(step)
        jaxtrain.fit(step, state, run.progress, watched(run.batches(step)), hooks)
    rows = [row for row in read_rows(run.folder / "metrics.jsonl") if "step_seconds" in row]
    batches = jax.device_get(batches)
    report(
        # The step before runs meanwhile, so the devices wait for less than this.
        input_wait=sum(waits[WARM_UP:]) / sum(row["step_seconds"] for row in rows[WARM_UP:]),
        seq_len=run.config.data.seq_len,
        patches=run.config.data.patches,
        token_padding=np.mean([each.segments == PADDING for each in batches]).item(),
        patch_padding=np.mean([x.extras[PICTURES].segments == PADDING for x in batches]).item(),
    )
    return batches


def records_in(batch: TextBatch) -> list[int]:
    """The numbers of a batch's records: each segment's first word."""
    rows = zip(batch.tokens, batch.segments, strict=True)
    own = (tokens[ids == each] for tokens, ids in rows for each in np.unique(ids[ids != PADDING]))
    return [int(tokens[tokens < len(WORDS)][0]) for tokens in own]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--family", choices=("qwen3_vl", "llava"), default="qwen3_vl")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has transformers")
    parser.add_argument(
        "--rows", nargs="*", type=int, default=[1, 4], help="its microbatches' sizes"
    )
    args = parser.parse_intermixed_args()

    for name in ("LD_PRELOAD", "OMP_NUM_THREADS"):  # Each side runs as it does for its users.
        os.environ.pop(name, None)
    jaxtrain.start_process()
    with tempfile.TemporaryDirectory() as name:
        write_records(folder := Path(name))
        subprocess.run([args.peer, *PEER, name, args.family], stdout=sys.stderr, check=True)
        config, steps = write_config(folder, WARM_UP + args.rounds), folder / "steps.json"
        batches = plain_run(config, [*args.overrides, f"run.dir={folder}/plain"])
        steps.write_text(json.dumps([*map(records_in, batches)]))
        own = [f"run.dir={folder}/raced", "train.hooks=benchmarks.finetune_contestant:TakeTurns"]
        commands = {
            OURS: [sys.executable, "-m", "jaxtrain", "train", config, *args.overrides, *own]
        }
        for rows in args.rows:
            commands[f"transformers, {rows} at a time"] = [
                *TUNED,
                args.peer,
                *PEER,
                name,
                str(rows),
            ]
        answers = race(commands, args.rounds, WARM_UP)
    if len(answers) < len(commands):
        return 1

    def mean(name: str, key: str) -> float:
        return np.mean([each[key] for each in answers[name][WARM_UP:]]).item()

    losses = {name: np.array([each["loss"] for each in own]) for name, own in answers.items()}
    gaps = {name: np.abs(own - losses[OURS]).max().item() for name, own in losses.items()}
    for name, (first, *_) in answers.items():
        report(
            contestant=name,
            on=first["on"],
            seconds=mean(name, "seconds"),
            cpu_seconds=mean(name, "cpu_seconds"),
            jaxtrain_speedup=mean(name, "seconds") / mean(OURS, "seconds"),
            first_loss=first["loss"],
            largest_loss_gap=gaps[name],
        )
    return int(not all(gap < 1e-3 for gap in gaps.values()))


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        sys.exit(main())
