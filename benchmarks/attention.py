"""Checks each attention back end that this device can run against the reference, or times them."""

import argparse
import statistics
import sys
from dataclasses import replace
from functools import partial

import jax

from benchmarks.report import report
from benchmarks.timing import attempt, seconds_of
from kernels_pallas.attention import Call, attention, eligible_backends, resolve_backend, tuning

LLAMA_8B = Call(2, 8192, 8192, 32, 8, 128, 128, "bfloat16", causal=True)
LLAMA_1B = Call(4, 4096, 4096, 32, 8, 64, 64, "bfloat16", causal=True)
DEEPSEEK_V3 = Call(2, 4096, 4096, 128, 128, 192, 128, "bfloat16", causal=True)
ODD = Call(2, 1001, 1001, 6, 2, 128, 128, "bfloat16", causal=True)

CHECKS = {
    "causal, dim 128": LLAMA_8B,
    "packed, dim 128": replace(LLAMA_8B, segments=True),
    "packed, dim 64": replace(LLAMA_1B, segments=True),
    "packed, dims 192 and 128": replace(DEEPSEEK_V3, segments=True),
    "no mask, float16": replace(LLAMA_1B, causal=False, dtype="float16"),
    "window, odd length": replace(ODD, window=300),
    "ring block": replace(ODD, kv_len=515, segments=True, positions=True, needs_lse=True),
}
TIMINGS = {
    "causal, dim 128": LLAMA_8B,
    "16 documents, dim 128": replace(LLAMA_8B, segments=True),
    "causal, dim 64": LLAMA_1B,
    "16 documents, dim 64": replace(LLAMA_1B, segments=True),
}


def check(case: str, call: Call) -> bool:
    errors = {
        name: attempt(partial(tuning.largest_error, name, call)) for name in eligible_backends(call)
    }
    agrees = {
        k: isinstance(e, float) and e <= tuning.TOLERANCE[call.dtype] for k, e in errors.items()
    }
    for name, error in errors.items():
        report(case=case, backend=name, relative_error=error, agrees=agrees[name])
    return all(agrees.values())


def measure(case: str, call: Call) -> bool:
    """TFLOP/s counts visible pairs only: 2 matmuls forward, and 5 backward as is customary."""
    inputs = tuning.sample_inputs(call, documents=16)
    pairs = float(inputs[3].count_pairs(call.batch, call.q_len, call.kv_len))
    forward_flops = 2 * pairs * call.heads * (call.head_dim + call.value_dim)
    backward_flops = 2 * pairs * call.heads * (3 * call.head_dim + 2 * call.value_dim)
    runs, names = {}, eligible_backends(call)
    for name in names:
        forward = partial(jax.jit(partial(attention, backend=name)), *inputs[:4])
        both = partial(tuning.forward_and_backward(name, call), *inputs)
        if isinstance(failure := attempt(partial(seconds_of, forward, both)), str):
            report(case=case, backend=name, failed=failure)
        else:
            runs[name] = forward, both
    rounds = [{name: seconds_of(*pair) for name, pair in runs.items()} for _ in range(7)]
    times = {n: [statistics.median(r[n][i] for r in rounds) for i in (0, 1)] for n in runs}
    for name, (ahead, whole) in times.items():
        facts = {
            "forward_ms": 1e3 * ahead,
            "forward_and_backward_ms": 1e3 * whole,
            "forward_tflops": forward_flops / ahead / 1e12,
            "backward_tflops": backward_flops / (whole - ahead) / 1e12,
        }
        if "cudnn" in times:
            facts["speedup_over_cudnn"] = times["cudnn"][1] / whole
        report(case=case, backend=name, **facts)
    return len(runs) == len(names)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["check", "time"])
    parser.add_argument("--tiny", action="store_true", help="sizes that a CPU can manage")
    args = parser.parse_args()

    report(device=jax.devices()[0].device_kind, jax=jax.__version__)
    if not args.tiny:
        resolve_backend("mosaic", LLAMA_8B)  # Raises: without it, success would mean nothing.
    action, cases = (check, CHECKS) if args.what == "check" else (measure, TIMINGS)
    if args.tiny:
        cases = {
            case: replace(call, batch=1, q_len=call.q_len // 64, kv_len=call.kv_len // 64)
            for case, call in cases.items()
        }
    outcomes = [action(case, call) for case, call in cases.items()]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
