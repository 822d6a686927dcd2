"""The compiler's peak memory for a config's step on H100s, with no GPU present."""

import argparse
import time
from typing import Any

import jax

import jaxtrain
from benchmarks.absent_h100 import compile_programs
from benchmarks.report import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--gpus", type=int, required=True)
    args = parser.parse_intermixed_args()

    jax.config.update("jax_platforms", "cpu")
    started = time.perf_counter()
    config, more = jaxtrain.load_config(args.config, args.overrides), dict[str, Any]()
    peaks, programs = compile_programs(config, args.gpus)
    if peaks[1:]:
        more["by_rank_gib"] = [round(peak / 2**30, 1) for peak in peaks]
    if config.memory.offload_optimizer:
        memory: Any = next(iter(programs)).memory_analysis()
        on_host = memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
        more["host_gib"] = on_host / 2**30
    report(
        config=" ".join([args.config, *args.overrides]),
        gpus=args.gpus,
        jax=jax.__version__,
        compiled_peak_gib=max(peaks) / 2**30,
        **more,
        compile_seconds=time.perf_counter() - started,
    )


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        main()
