"""Masks for the tests of the Hopper attention kernels."""

import numpy as np

from kernels_pallas.attention.mask import Mask


def documents(*rows):
    """Segment ids from `(id, length)` runs, one list of them for each sequence."""
    return np.stack([np.repeat(*np.array(runs, np.int32).T) for runs in rows])


def ahead(length, *pictures):
    """`Mask.q_ahead` for one sequence, whose `(start, stop)` runs attend both ways."""
    counts = np.zeros((1, length), np.int32)
    for start, stop in pictures:
        counts[0, start:stop] = np.arange(stop - start)[::-1]
    return counts


def mask_of(kind, batch, q_len, kv_len):
    """A mask with the parts that `kind` names, for tests that look only at its structure."""
    parts = set(kind.split("+")) - {"none"}
    assert parts <= {"causal", "window", "segments", "positions", "ahead"}
    arrays = {
        f"{side}_{part}": np.zeros((batch, length), np.int32)
        for part in parts & {"segments", "positions"}
        for side, length in (("q", q_len), ("kv", kv_len))
    }
    if "ahead" in parts:
        arrays["q_ahead"] = np.zeros((batch, q_len), np.int32)
    return Mask("causal" in parts, 1000 if "window" in parts else None, **arrays)
