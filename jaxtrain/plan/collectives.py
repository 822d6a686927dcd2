"""Counts the collectives that a compiled program runs, from XLA's text for it."""

import math
import re
from collections import Counter
from functools import cache

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\(([^)\n]*)\)(.*)", re.M)
_KINDS = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all"}
_KINDS |= {"collective-permute"}


def count_collectives(hlo: str) -> tuple[Counter[str], Counter[str]]:
    """By kind, the calls in one run, and the bytes of their larger side on one device.

    A loop whose turns depend on the data, as the experts' further rounds do, is taken to have none.
    """
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    @cache
    def within(computation: str) -> Counter[tuple[str, bool]]:
        total, types = Counter[tuple[str, bool]](), {}
        for name, result, opcode, operands, rest in _INSTRUCTION.findall(bodies[computation]):
            types[name] = result
            if (kind := opcode.removesuffix("-done")) in _KINDS:
                given = sum(size_of(types.get(x, "")) for x in re.findall(r"%([^\s,]+)", operands))
                own = size_of(result)  # What starts a collective has both its sides for a result.
                larger = (
                    max(own, given - own * (kind != opcode)) if kind == "reduce-scatter" else own
                )
                total += Counter({(kind, False): 1, (kind, True): larger})
            elif opcode in ("while", "call") and (
                callee := re.search(r"(?:body|to_apply)=%([^\s,]+)", rest)
            ):
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                times = int(turns[1]) if turns else int(opcode == "call")
                total += Counter({key: times * n for key, n in within(callee[1]).items()})
        return total

    total = within(next(name for is_entry, name, _ in found if is_entry))
    calls, sizes = (Counter({k: n for (k, b), n in total.items() if b == s}) for s in (False, True))
    return calls, sizes


def size_of(types: str) -> int:
    """In bytes, of all the arrays in an instruction's type."""
    return sum(
        int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) // 8
        for bits, dims in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", types)
    )
