"""Times forward and backward passes of Mixtrals with 4 and with 32 experts, on a CPU.

A token meets as many weights in each. They take turns with transformers' and with a dense twin,
as the contestants of `benchmarks.step` do.
"""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.report import report
from benchmarks.step import CONTESTANT, WARM_UP_ROUNDS, race

WORKLOAD = [str(Path(__file__).with_name("cpu_workload.yaml")), "train.batch_size=16"]
SPARSE = ["model.family=mixtral", "model.top_k=2", "model.expert_dim=352"]
SIDES = {
    "jaxtrain": ["jax-gradients", "tuned"],
    "transformers": ["torch-gradients", "stock"],
    "transformers, tuned allocator": ["torch-gradients", "tuned"],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_intermixed_args()

    contestants = {"jaxtrain, dense twin": [*SIDES["jaxtrain"], *WORKLOAD, *args.overrides]}
    for experts in (4, 32):
        for name, side in SIDES.items():
            model = [*SPARSE, f"model.experts={experts}", *args.overrides]
            contestants[f"{name}, {experts} experts"] = [*side, *WORKLOAD, *model]
    answers = race({name: [*CONTESTANT, *own] for name, own in contestants.items()}, args.rounds)
    seconds = {k: [a["seconds"] for a in v[WARM_UP_ROUNDS:]] for k, v in answers.items()}
    for name, own in seconds.items():
        ratios = {
            f"time_over_ours_with_{experts}": statistics.median(
                a / b for a, b in zip(own, ours, strict=True)
            )
            for experts in (4, 32)
            if (ours := seconds.get(f"jaxtrain, {experts} experts"))
        }
        report(contestant=name, on=answers[name][0]["on"], seconds=statistics.median(own), **ratios)
    return int(len(answers) < len(contestants))


if __name__ == "__main__":
    sys.exit(main())
