"""Times the `llama3-1b` step under Shampoo and under AdamW, on one device.

They go one after the other, since a GPU cannot hold both. The roots are taken on the last step,
and their time is spread over the default `refresh_every`.
"""

import argparse
import statistics
import time
from itertools import pairwise

import jaxtrain
from benchmarks.contestant import jax_step, random_tokens
from benchmarks.report import report
from jaxtrain.optim.shampoo import ShampooConfig

STEPS = 6
OPTIMIZERS = {"adamw": "{name: adamw}", "shampoo": f"{{name: shampoo, refresh_every: {STEPS}}}"}


def seconds(settings: list[str]) -> list[float]:
    """Of each step but the first, which compiles."""
    config = jaxtrain.load_config("llama3-1b", settings)
    take, _ = jax_step(config, random_tokens(config))
    ends = [(take(), time.perf_counter())[1] for _ in range(STEPS)]
    return [end - start for start, end in pairwise(ends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    overrides = parser.parse_args().overrides

    adamw, shampoo = (seconds([*overrides, f"optimizer={each}"]) for each in OPTIMIZERS.values())
    base, plain = statistics.median(adamw), statistics.median(shampoo[:-1])
    roots, every = shampoo[-1] - plain, ShampooConfig().refresh_every
    report(
        adamw_seconds=base,
        shampoo_seconds=plain,
        roots_seconds=roots,
        percent_between_roots=100 * (plain / base - 1),
        percent_overhead=100 * ((plain + roots / every) / base - 1),
    )


if __name__ == "__main__":
    main()
