"""Masks for the tests of the Hopper attention kernels."""

import numpy as np

from kernels_pallas.attention.mask import Mask


def documents(*rows):
    """Segment ids from `(id, length)` runs, one list of them for each sequence."""
    return np.stack([np.repeat(*np.array(runs, np.int32).T) for runs in rows])


def mask_of(kind, batch, q_len, kv_len):
    """A mask with the parts that `kind` names, for tests that look only at its structure."""
    parts = set(kind.split("+")) - {"none"}
    assert parts <= {"causal", "window", "segments", "positions"}
    arrays = {
        f"{side}_{part}": np.zeros((batch, length), np.int32)
        for part in parts & {"segments", "positions"}
        for side, length in (("q", q_len), ("kv", kv_len))
    }
    return Mask("causal" in parts, 1000 if "window" in parts else None, **arrays)
