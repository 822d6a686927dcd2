"""Runs the Mosaic kernels in the Pallas interpreter, with its race detector, against the reference.

The interpreter finishes each wgmma as it is issued, so it cannot see a missing wait for one.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.attention import flash, mosaic, reference
from kernels_pallas.attention.mask import Mask
from kernels_pallas.attention.mosaic.tiles import TILINGS, Tiles, Tiling
from kernels_pallas.target import Target
from tests.support.mosaic_masks import ahead, documents

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        jax.__version_info__ < (0, 12, 1), reason="the interpreter runs these from JAX 0.12.1"
    ),
]


def watched(kernel):
    from jax.experimental.pallas.mosaic_gpu import InterpretGPUParams

    return partial(kernel, interpret=InterpretGPUParams(detect_races=True, on_race="warn"))


def races(caplog):
    """The detector's reports on shared and global memory.

    Registers are private, and cannot race. JAX 0.12.1 reports that they do, because it numbers each
    thread block's from the same start, and remembers the writes of earlier blocks.
    """
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import get_memory_space_idx
    from jax.experimental.pallas.mosaic_gpu import REGS

    in_registers = f"memory_space_id={get_memory_space_idx(REGS)},"
    return [x for x in caplog.messages if "RACE DETECTED" in x and in_registers not in x]


def interpreted(q, k, v, mask, scale, soft_cap=None, sinks=None):
    passes = (partial(watched(x), soft_cap=soft_cap) for x in (mosaic.forward, mosaic.backward))
    return flash.attend(*passes, q, k, v, mask, scale, sinks)


@dataclass
class Case:
    q_len: int
    kv_len: int
    mask: Mask = field(default_factory=Mask)
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 128
    value_dim: int | None = None
    dtype: str = "bfloat16"
    scale: float = 0.1
    soft_cap: float | None = None
    sinks: np.ndarray | None = None

    def operands(self):
        """q, k and v, and cotangents for the output and lse."""
        normal = np.random.default_rng(0).standard_normal
        value_dim = self.value_dim or self.head_dim
        shapes = [
            (self.batch, self.q_len, self.heads, self.head_dim),
            (self.batch, self.kv_len, self.kv_heads, self.head_dim),
            (self.batch, self.kv_len, self.kv_heads, value_dim),
            (self.batch, self.q_len, self.heads, value_dim),
        ]
        dlse = np.float32(normal((self.batch, self.heads, self.q_len)))
        return *(jnp.asarray(normal(shape), self.dtype) for shape in shapes), dlse


def segments(q, kv=None):
    return {"q_segments": q, "kv_segments": q if kv is None else kv}


def positions(q, kv):
    return {"q_positions": np.int32(q)[None], "kv_positions": np.int32(kv)[None]}


shuffled = np.random.default_rng(1).permutation

CASES = {
    "one token": Case(1, 1, head_dim=64),
    "no mask, and every ring wraps": Case(384, 640),
    "no mask, one tile, float16": Case(128, 128, head_dim=64, dtype="float16"),
    "no mask, odd lengths, negative scale": Case(77, 301, head_dim=64, scale=-0.2),
    "causal, 6 heads on 2": Case(200, 200, Mask(causal=True), heads=6, kv_heads=2, head_dim=64),
    "causal, keys that no query sees, zero scale": Case(128, 384, Mask(causal=True), scale=0.0),
    "packed documents, as in training": Case(
        512,
        512,
        Mask(
            causal=True,
            **segments(documents([(0, 400), (1, 3), (2, 109)], [(7, 128), (3, 200), (-1, 184)])),
        ),
        batch=2,
        heads=2,
    ),
    "latent attention, and every ring wraps": Case(
        330,
        330,
        Mask(causal=True, **segments(documents([(0, 290), (1, 30), (-1, 10)]))),
        head_dim=192,
        value_dim=128,
    ),
    "dim 256, a soft cap and a sink": Case(
        120,
        128,
        Mask(
            window=200, **segments(documents([(0, 117), (-1, 3)]), documents([(0, 100), (1, 28)]))
        ),
        head_dim=256,
        soft_cap=2.0,
        sinks=np.float32([3]),
    ),
    "stored, two sequences, 4 heads on 2": Case(
        256,
        256,
        Mask(causal=True, **segments(documents([(0, 256)], [(-1, 128), (1, 128)]))),
        batch=2,
        heads=4,
        kv_heads=2,
    ),
    "dim 256, full tiles": Case(256, 256, Mask(causal=True), heads=2, head_dim=256),
    "a soft cap, full tiles": Case(256, 256, Mask(causal=True), head_dim=64, soft_cap=1.0),
    "causal window of 4": Case(256, 256, Mask(causal=True, window=4), dtype="float16"),
    "two-sided window, queries that see no key": Case(768, 384, Mask(window=257), head_dim=64),
    "unsorted segments and padding ids that match": Case(
        130,
        700,
        Mask(
            **segments(np.int32(shuffled(130) % 7 - 2)[None], np.int32(shuffled(700) % 6 - 2)[None])
        ),
        head_dim=64,
    ),
    "positions in the zigzag of a ring": Case(
        256, 384, Mask(causal=True, **positions(np.r_[0:128, 896:1024], np.r_[128:384, 896:1024]))
    ),
    "everything at once, shuffled": Case(
        259,
        387,
        Mask(
            causal=True,
            window=150,
            **segments(documents([(5, 100), (1, 159)]), documents([(1, 200), (-1, 7), (5, 180)])),
            **positions(shuffled(259) - 50, shuffled(387) - 50),
        ),
        heads=2,
        kv_heads=2,
    ),
    "pictures longer than the window": Case(
        256, 256, Mask(True, 20, q_ahead=ahead(256, (3, 40), (40, 200))), head_dim=64
    ),
    "stored, pictures in documents": Case(
        300,
        300,
        Mask(
            causal=True,
            **segments(documents([(0, 270), (1, 25), (-1, 5)])),
            q_ahead=ahead(300, (100, 265), (270, 290)),
        ),
    ),
    "stored, pictures and a window": Case(
        384, 384, Mask(True, 100, q_ahead=ahead(384, (90, 380))), heads=2
    ),
    "dim 256, pictures and a window": Case(
        130, 130, Mask(True, 20, q_ahead=ahead(130, (30, 130))), head_dim=256
    ),
    "a tower's heads of 72": Case(
        100,
        100,
        Mask(**segments(documents([(0, 49), (1, 49), (-1, 2)]))),
        heads=2,
        kv_heads=2,
        head_dim=72,
    ),
    "nothing visible": Case(
        128, 256, Mask(causal=True, **positions(np.arange(128), np.arange(256) + 128))
    ),
}


def run(attend, mask, scale, *operands):
    def both_ways(mask, q, k, v, dout, dlse):
        (out, lse), pull = jax.vjp(lambda *qkv: attend(*qkv, mask, scale), q, k, v)
        return out, lse, *pull((dout, dlse))

    results = jax.jit(both_ways)(mask, *operands)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), jax.device_get(results), strict=True))


def check(case, caplog):
    operands = case.operands()
    mask = jax.tree.map(jnp.asarray, case.mask)
    softmax = {"soft_cap": case.soft_cap, "sinks": case.sinks}
    found = run(partial(interpreted, **softmax), mask, case.scale, *operands)
    assert not races(caplog)
    expected = run(
        partial(reference.attend, **softmax), mask, case.scale, *map(np.float32, operands)
    )

    np.testing.assert_allclose(found.pop("lse"), expected["lse"], rtol=1e-6, atol=1e-5)
    eps = float(jnp.finfo(case.dtype).eps)
    for name, x in found.items():
        assert (x.dtype, x.shape) == (case.dtype, expected[name].shape)
        # Weights and results are each rounded to the dtype, by half an eps at most. Measuring
        # each token against its own size keeps the small gradients of late keys in view.
        error = np.linalg.norm(x.astype(np.float32) - expected[name], axis=-1)
        size = np.linalg.norm(expected[name], axis=-1)
        assert np.linalg.norm(error) <= eps / 2 * np.linalg.norm(size), name
        assert (error <= 2 * eps * (size + size.mean())).all(), name

    visible = np.asarray(mask.dense(case.batch, case.q_len, case.kv_len))
    for name, axis in (("out", 2), ("dq", 2), ("dk", 1), ("dv", 1)):
        assert not found[name][~visible.any(axis)].any(), f"{name} of an unseen token is not 0"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(
    "dim 256, full tiles",
    "a soft cap, full tiles",
    "stored, two sequences, 4 heads on 2",
    "stored, pictures in documents",
    "stored, pictures and a window",
    "dim 256, pictures and a window",
)
def test_outputs_and_gradients_match_the_reference(name, caplog):
    check(CASES[name], caplog)


MMA_CASES = {
    "two documents": Case(
        150,
        150,
        Mask(causal=True, **segments(documents([(0, 135), (1, 10), (-1, 5)]))),
        heads=2,
        head_dim=64,
    ),
    **{name: case for name, case in CASES.items() if case.head_dim <= 128},
}


@pytest.mark.parametrize("name", MMA_CASES)
@pytest.mark.sweep(*list(MMA_CASES)[1:])
def test_the_kernels_with_no_wgmma_match_the_reference(name, caplog, monkeypatch):
    """As on a B200, since the interpreter has TMA and no `cp.async`."""
    monkeypatch.setattr(Target, "current", lambda: Target("gpu", "NVIDIA B200"))
    check(MMA_CASES[name], caplog)


@pytest.mark.parametrize("name", ["latent attention, and every ring wraps", "causal window of 4"])
@pytest.mark.sweep("latent attention, and every ring wraps", "causal window of 4")
def test_wide_heads_that_store_nothing_match_the_reference(name, monkeypatch, caplog):
    monkeypatch.setattr(mosaic.stored, "_MOST_BYTES", 0)
    check(CASES[name], caplog)


def test_other_tiles_and_a_narrower_value_need_only_a_tiling(monkeypatch, caplog):
    tiling = Tiling([Tiles(128, 192, (2, 2))], [Tiles(256, 64, (3, 2))], [Tiles(128, 64, (2,))])
    monkeypatch.setitem(TILINGS, (128, 64), tiling)
    check(Case(200, 200, Mask(causal=True), value_dim=64), caplog)


def test_empty_tiles_are_never_read():
    case = Case(256, 256, Mask(**segments(documents([(0, 128), (1, 128)]))), head_dim=64)
    q, k, v, dout, dlse = case.operands()
    q, k, v, dout = (x.at[:, 128:].set(jnp.nan) for x in (q, k, v, dout))
    found = run(interpreted, case.mask, case.scale, q, k, v, dout, dlse)
    for name in ("out", "dq", "dk", "dv"):
        assert np.isfinite(found[name][:, :128].astype(np.float32)).all(), name


def test_a_missing_fence_is_reported_as_a_race(monkeypatch, caplog):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    q, k, v, _, _ = Case(128, 128, head_dim=64).operands()
    # No other test uses this scale, so none shares this trace.
    jax.block_until_ready(watched(mosaic.forward)(q, k, v, Mask(), 0.4321))
    assert races(caplog)
