"""Checks each attention back end that this device can run against the reference, or times them."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import kernel
from benchmarks.report import report
from benchmarks.timing import attempt, race
from kernels_pallas.attention import Call, attention, eligible_backends, tuning
from kernels_pallas.attention.mosaic import stored
from kernels_pallas.target import Target
from kernels_pallas.tuned import TrialTilings

LLAMA_8B = Call(2, 8192, 8192, 32, 8, 128, 128, "bfloat16", causal=True)
LLAMA_1B = Call(4, 4096, 4096, 32, 8, 64, 64, "bfloat16", causal=True)
DEEPSEEK_V3 = Call(2, 4096, 4096, 128, 128, 192, 128, "bfloat16", causal=True)
QWEN_3_5 = Call(2, 8192, 8192, 16, 4, 256, 256, "bfloat16", causal=True)
GPT_OSS = Call(2, 8192, 8192, 64, 8, 64, 64, "bfloat16", causal=True, window=128, has_sinks=True)
GEMMA_2 = replace(QWEN_3_5, kv_heads=8, window=4096, soft_cap=50.0)
GEMMA_3 = replace(QWEN_3_5, kv_heads=8, window=1024, segments=True, ahead=True)
SIGLIP = Call(16, 729, 729, 16, 16, 72, 72, "bfloat16", segments=True)
ODD = Call(2, 1001, 1001, 6, 2, 128, 128, "bfloat16", causal=True)

CHECKS = {
    "causal, dim 128": LLAMA_8B,
    "packed, dim 128": replace(LLAMA_8B, segments=True),
    "packed, dim 64": replace(LLAMA_1B, segments=True),
    "packed, dims 192 and 128": replace(DEEPSEEK_V3, segments=True),
    "stored, dims 192 and 128": replace(DEEPSEEK_V3, batch=1, segments=True),
    "packed, dim 256": replace(QWEN_3_5, segments=True),
    "soft cap, dim 256": replace(GEMMA_2, segments=True),
    "soft cap, dim 128": replace(ODD, segments=True, soft_cap=50.0),
    "sinks, dim 64": replace(GPT_OSS, segments=True),
    "no mask, float16": replace(LLAMA_1B, causal=False, dtype="float16"),
    "window, odd length": replace(ODD, window=300),
    "ring block": replace(ODD, kv_len=515, segments=True, positions=True, needs_lse=True),
    "pictures both ways, a window, dim 256": GEMMA_3,
    "a tower, dim 72": SIGLIP,
}
TIMINGS = {
    "causal, dim 128": replace(LLAMA_8B, batch=1),
    "16 documents, dim 128": replace(LLAMA_8B, batch=1, segments=True),
    "causal, dim 64": LLAMA_1B,
    "16 documents, dim 64": replace(LLAMA_1B, segments=True),
    "a tower, 16 pictures, dim 72": replace(SIGLIP, batch=1, q_len=8192, kv_len=8192),
}
VARIANT_TIMINGS = {
    "causal, dim 256": QWEN_3_5,
    "soft cap, dim 256": GEMMA_2,
    "sinks, a window, dim 64": GPT_OSS,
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
    """TFLOP/s counts visible pairs only: 2 matmuls forward, and 5 backward as is customary.

    The baseline is over the whole row, whatever the documents: cuDNN's, if it runs here.
    It has no soft cap and no sinks. A backward pass in five matmuls is timed beside that in seven.
    """
    whole_row = replace(call, segments=False, soft_cap=None, has_sinks=False)
    peer = "cudnn" if "cudnn" in eligible_backends(whole_row) else "portable"
    baseline = f"{peer}, {'causal ' if call.causal else ''}over the row"
    contestants = {name: (name, call) for name in eligible_backends(call)}
    inputs = {each: tuning.sample_inputs(each, documents=16) for each in {call, whole_row}}
    runs: dict[Any, Any] = {}
    for who, (name, each) in (contestants | {baseline: (peer, whole_row)}).items():
        alone = partial(
            attention, soft_cap=each.soft_cap, sinks=tuning.sample_sinks(each), backend=name
        )
        runs[who, "forward"] = partial(jax.jit(alone), *inputs[each][:4])
        runs[who, "both"] = partial(tuning.forward_and_backward(name, each), *inputs[each])
    if "mosaic" in contestants and Target.current().is_hopper and stored.is_chosen(call):
        who, twice = "mosaic, seven matmuls", TrialTilings({stored.choice_name(call): "twice"})
        contestants[who], runs[who, "forward"] = contestants["mosaic"], runs["mosaic", "forward"]
        both = tuning.forward_and_backward("mosaic", call, tune=twice)
        runs[who, "both"] = partial(both, *inputs[call])
    times = {key: np.array(each) for key, each in race(runs, partial(report, case=case)).items()}
    finished = [who for who, _ in times if (who, "forward") in times and (who, "both") in times]
    times |= {(who, "backward"): times[who, "both"] - times[who, "forward"] for who in finished}

    pairs = float(inputs[call][3].count_pairs(call.batch, call.q_len, call.kv_len))
    forward, backward = call.head_dim + call.value_dim, 3 * call.head_dim + 2 * call.value_dim
    widths = {"forward": forward, "backward": backward, "both": forward + backward}
    for who in (who for who in contestants if who in finished):
        facts = {}
        for part, width in widths.items():
            facts[f"{part}_ms"] = 1e3 * (median := float(np.median(times[who, part])))
            facts[f"{part}_tflops"] = 2 * pairs * call.heads * width / median / 1e12
            if baseline in finished:
                ratios = times[baseline, part] / times[who, part]
                facts[f"{part}_speedup"] = float(np.median(ratios))
        report(case=case, backend=who, baseline=baseline, **facts)
    return runs.keys() <= times.keys()


def shrink(cases: kernel.Cases) -> kernel.Cases:
    """Every other case, with short sequences: enough to rehearse the benchmark."""
    return {
        case: replace(call, batch=1, q_len=call.q_len // 64, kv_len=call.kv_len // 64)
        for case, call in list(cases.items())[::2]
    }


if __name__ == "__main__":
    modes = {"check": (check, CHECKS), "time": (measure, TIMINGS)}
    sys.exit(kernel.main(modes | {"time-variants": (measure, VARIANT_TIMINGS)}, shrink))
