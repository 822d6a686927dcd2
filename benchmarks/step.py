"""Times a training step beside transformers under `torch.compile`, on one CPU or GPU.

The contestants take one step each in turn, so a machine that speeds up or slows down does so
for all. A ratio is the median over those rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jaxtrain
from benchmarks.report import report

WARM_UP_ROUNDS = 4
OURS = "jaxtrain"
CONTESTANT = (sys.executable, "-m", "benchmarks.contestant")
CONTESTANTS = {OURS: ("jax", "tuned"), "torch.compile": ("torch", "stock")}
ON_CPU_ALSO = {
    "torch.compile, tuned allocator": ("torch", "tuned"),
    "jaxtrain, stock allocator": ("jax", "stock"),
}
ENVIRONMENT = {
    # PyTorch's threads would otherwise spin through the others' turns.
    "OMP_WAIT_POLICY": "PASSIVE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.45",
}


def race(
    contestants: dict[str, list[str]], rounds: int, warm_up: int = WARM_UP_ROUNDS
) -> dict[str, list]:
    """Each command's answer in each round. One that dies is reported, and the rest go on."""
    answers: dict[str, list[Any]] = {name: [] for name in contestants}
    with ExitStack() as stack:
        pipes: dict[str, Any] = {}
        for name, command in contestants.items():
            pipes[name] = stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | ENVIRONMENT,
                    bufsize=0,
                )
            )
        for number in range(warm_up + rounds):
            # The first step compiles, and all may do that at once.
            for group in [list(answers)] if number == 0 else [[name] for name in answers]:
                for name in group:
                    pipes[name].stdin.write(b"\n")
                for name in group:
                    if line := pipes[name].stdout.readline():
                        answers[name].append(json.loads(line))
                    else:
                        report(contestant=name, failed=f"exit code {pipes[name].wait()}")
                        del answers[name]
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "config", nargs="?", default=str(Path(__file__).with_name("cpu_workload.yaml"))
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--two", action="store_true", help="leave out the allocator's variants")
    args = parser.parse_intermixed_args()

    config = jaxtrain.load_config(args.config, args.overrides)
    contestants = CONTESTANTS | ({} if args.two else ON_CPU_ALSO)
    commands = {
        name: [*CONTESTANT, *side, args.config, *args.overrides]
        for name, side in contestants.items()
    }
    answers = race(commands, args.rounds)
    if len(devices := {a[0]["on"].rpartition(", ")[2] for a in answers.values()}) > 1:
        raise jaxtrain.UserError(f"the contestants ran on {devices}; install both for one device")
    seconds = {k: [a["seconds"] for a in v[WARM_UP_ROUNDS:]] for k, v in answers.items()}
    for name, (first, *_, last) in answers.items():
        median = statistics.median(seconds[name])
        facts = {"tokens_per_second": config.train.batch_size * config.data.seq_len / median}
        if OURS in answers:
            ours = answers[OURS][0]
            ratios = [a / b for a, b in zip(seconds[name], seconds[OURS], strict=True)]
            facts["jaxtrain_speedup"] = statistics.median(ratios)
            if ours["peak_tflops"]:
                facts["mfu"] = ours["flops"] / median / 1e12 / ours["peak_tflops"]
        report(
            contestant=name,
            on=first["on"],
            **facts,
            first_loss=first["loss"],
            last_loss=last["loss"],
        )
    return int(len(answers) < len(contestants))


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        sys.exit(main())
