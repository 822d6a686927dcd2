"""Runs the Hopper kernel in the Pallas interpreter, with its race detector, against float64."""

from functools import partial

import jax
import numpy as np
import pytest

from kernels_pallas.paged_attention import api, mosaic, paged_attention
from tests.kernels_pallas.attention.test_mosaic_interpreted import pytestmark, races, watched
from tests.kernels_pallas.paged_attention import caches

__all__ = ["pytestmark"]

Case = partial(
    caches.Case, heads=3, kv_heads=1, head_dim=64, value_dim=64, page_size=64, dtype="bfloat16"
)
CASES = {
    "decoding: an idle row, an empty split, slots refilled": (
        partial(Case, [(0, 1), (9, 0), (500, 1)]),
        2,
    ),
    "prefill: two tiles of queries, in a ring": (
        partial(Case, [(310, 30)], q_len=32, window=90, width=2, dtype="float16"),
        1,
    ),
    "a cap, sinks and chunks": (
        partial(
            Case,
            [(195, 9)],
            q_len=9,
            window=100,
            is_chunked=True,
            soft_cap=1.0,
            sinks=np.float32([0, 2, 4]),
        ),
        1,
    ),
    "horizons": (
        partial(Case, [(100, 30), (60, 9)], q_len=32, window=20, horizons=np.int32([200, 66])),
        1,
    ),
    "latent": (partial(Case, [(150, 1)], heads=2, kv_heads=2, head_dim=192, value_dim=128), 1),
    "an idle tile": (partial(Case, [(60, 9)], q_len=40, head_dim=128, value_dim=128), 2),
    "widest": (partial(Case, [(191, 1)], heads=12, head_dim=256, value_dim=256, window=7), 1),
}
TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10}


def assert_close(found, expected, dtype):
    bound = TOLERANCE[dtype] * np.linalg.norm(expected, axis=-1)
    assert (np.linalg.norm(np.float64(found) - expected, axis=-1) <= bound).all()


def interpreted(case, splits, monkeypatch):
    kernel = partial(watched(mosaic.attend), splits=splits)
    monkeypatch.setitem(api.BACKENDS, "mosaic", api.Backend(kernel))
    return np.asarray(paged_attention(*case.arguments(), **case.options()))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep("horizons", "latent", "an idle tile", "widest")
def test_the_kernel_matches_float64_and_reads_nothing_unseen(name, monkeypatch, caplog):
    make, splits = CASES[name]
    case = make()
    assert_close(interpreted(case, splits, monkeypatch), case.expected(), case.dtype)
    assert not races(caplog)


def test_the_parts_of_a_sharded_context_merge_to_the_whole(caplog):
    """By hand, since the interpreter cannot run under `shard_map`. Device 1 has no key of row 0."""
    case = Case([(20, 1), (200, 1)], devices=2)
    q, keys, values, *rows = case.arguments()
    call, parts = api.Call(3, 1, 64, 64, 64, "bfloat16", devices=2), []
    for offset in (0, 64):
        mine = keys[..., offset : offset + 64], values[:, :, offset : offset + 64]
        sequences = api.Sequences(*rows, np.int32(offset))
        parts += [jax.device_get(watched(mosaic.attend)(call, q, *mine, sequences, splits=1))]
    out, lse = map(np.concatenate, zip(*parts, strict=True))
    merged = (np.exp(lse - np.logaddexp(*lse))[..., None] * out).sum(0)
    assert_close(merged, case.expected(), case.dtype)
    assert not races(caplog)


def test_a_missing_fence_is_reported_as_a_race(monkeypatch, caplog):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    interpreted(Case([(5, 1)]), 1, monkeypatch)  # No other test shares this trace.
    assert races(caplog)
