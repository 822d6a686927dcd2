"""Compiles a step for H100s that are not there, and reads it for work that need not be done."""

import argparse
from collections import Counter
from typing import NamedTuple

import jaxtrain
from benchmarks.absent_h100 import compile_step
from benchmarks.report import report
from jaxtrain.plan.hlo import Instruction, Program, size_of

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_MOVES = {"copy", "transpose", "reshape", "slice", "concatenate", "pad", "broadcast"}
_MOVES |= {"dynamic-slice", "dynamic-update-slice"}
_INDICES = 1024
"""Bytes under which an array only says where to move others."""


class Audit(NamedTuple):
    """Of one step on one GPU. Sizes are in bytes."""

    float32_matmuls: int
    copied: int
    """Written by kernels that only copy, transpose, slice, join or fill."""
    elementwise: int
    """Written by the other kernels that multiply no matrices, the optimizer's among them."""
    gathered: int
    exchanged: int
    """By all collectives, counted on their larger side."""
    exposed: int
    """The part of that with no matmul, and no kernel of ours, scheduled during it."""


def audit(hlo: str) -> Audit:
    program, totals = Program(hlo), Counter[str]()
    is_hidden: dict[str, bool] = {}
    for each, times in program.executed():
        if each.collective:
            totals["exchanged"] += (size := times * each.exchanged)
            totals["gathered"] += size * (each.collective == "all-gather")
            totals["exposed"] += size * (not is_hidden.pop(each.operands[0][0], False))
        elif each.opcode.endswith("-start") and each.opcode != "fusion-start":
            is_hidden[each.name] = False
        elif each.opcode not in _FREE and not each.opcode.endswith("-done"):
            parts = list(program.fused(each))
            if products := [part for part in parts if _is_product(part)]:
                is_hidden = dict.fromkeys(is_hidden, True)
                totals["float32_matmuls"] += times * sum(map(_is_float32_matmul, products))
            elif each.opcode != "custom-call":
                opcodes = {part.opcode for part in parts if size_of(part.type) > _INDICES}
                kind = "copied" if opcodes <= _MOVES | _FREE else "elementwise"
                totals[kind] += times * _written(parts)
    return Audit(*(totals[name] for name in Audit._fields))


def _is_product(each: Instruction) -> bool:
    targets = ('target="__cublas', 'target="__cudnn', 'target="mosaic')
    return each.opcode == "dot" or any(target in each.attributes for target in targets)


def _is_float32_matmul(each: Instruction) -> bool:
    return 'target="mosaic' not in each.attributes and each.operands[0][1].startswith("f32")


def _written(parts: list[Instruction]) -> int:
    """The last part is the result. A slice is updated in place."""
    by_name = {part.name: part for part in parts}

    def of(part: Instruction) -> int:
        if part.opcode == "dynamic-update-slice":
            return size_of(part.operands[1][1])
        if part.opcode in ("tuple", "bitcast"):
            return sum(of(by_name[name]) for name, _ in part.operands)
        return size_of(part.type)

    return of(parts[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--gpus", type=int, default=8)
    args = parser.parse_intermixed_args()

    compiled = compile_step(jaxtrain.load_config(args.config, args.overrides), args.gpus)
    matmuls, *sizes = audit(compiled.as_text() or "")
    gib = {f"{name}_gib": size / 2**30 for name, size in zip(Audit._fields[1:], sizes, strict=True)}
    peak = compiled.memory_analysis().peak_memory_in_bytes  # type: ignore[union-attr]
    report(config=args.config, float32_matmuls=matmuls, **gib, peak_gib=peak / 2**30)


if __name__ == "__main__":
    with jaxtrain.exit_on_error():
        main()
