"""Times GRPO's steps beside TRL's GRPOTrainer, on a CPU and in float32.

Each side is a whole training run in a process of its own, and they take one step each in turn.
The first step compiles, and both take it at once; it is reported apart.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile

from benchmarks.grpo_task import Settings
from benchmarks.report import report
from benchmarks.step import OURS, race

MEANS = ("seconds", "sampling_seconds", "cpu_seconds", "sampled_tokens", "trained_tokens")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2, help="in a step, each with 8 completions")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--microbatch", type=int, default=8, help="sequences in a backward pass")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has TRL")
    parser.add_argument("--peer-options", default="{}", help="more for GRPOConfig, as JSON")
    args = parser.parse_intermixed_args()

    for name in ("LD_PRELOAD", "OMP_NUM_THREADS"):  # Each side runs as it does for its users.
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        sizes = (args.prompts, args.max_tokens, args.microbatch)
        settings = json.dumps(Settings(args.model, *sizes, folder)._asdict())
        commands = {
            OURS: [sys.executable, "-m", "benchmarks.grpo_contestant", settings, *args.overrides],
            "trl": [args.peer, "-m", "benchmarks.grpo_peer", settings, args.peer_options],
        }
        answers = race(commands, args.rounds, warm_up=1)
    means = {
        name: {key: statistics.fmean(each[key] for each in own[1:]) for key in MEANS}
        for name, own in answers.items()
    }
    for name, (first, *_, last) in answers.items():
        own = means[name]
        report(
            contestant=name,
            on=first["on"],
            **own,
            training_seconds=own["seconds"] - own["sampling_seconds"],
            jaxtrain_speedup=own["seconds"] / means[OURS]["seconds"] if OURS in means else None,
            first_step_seconds=first["seconds"],
            peak_mib=last["peak_mib"],
        )
    return int(len(answers) < len(commands))


if __name__ == "__main__":
    sys.exit(main())
