"""The compiler's peak memory for a config's step on H100s, with no GPU present."""

import argparse
import time

import jax

import jaxtrain
from benchmarks.absent_h100 import compile_step
from benchmarks.report import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--gpus", type=int, required=True)
    args = parser.parse_intermixed_args()

    jax.config.update("jax_platforms", "cpu")
    started = time.perf_counter()
    memory = compile_step(
        jaxtrain.load_config(args.config, args.overrides), args.gpus
    ).memory_analysis()
    assert memory is not None
    report(
        config=" ".join([args.config, *args.overrides]),
        gpus=args.gpus,
        jax=jax.__version__,
        compiled_peak_gib=memory.peak_memory_in_bytes / 2**30,
        compile_seconds=time.perf_counter() - started,
    )


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        main()
