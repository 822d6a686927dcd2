"""What can be checked of the Mosaic kernels without running or compiling them."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.attention import mosaic, tuning
from kernels_pallas.attention.blocks import EMPTY, FULL, PARTIAL
from kernels_pallas.attention.call import Call
from kernels_pallas.attention.mosaic import stored
from kernels_pallas.attention.mosaic.schedule import Visits
from kernels_pallas.attention.mosaic.tiles import Tiles, Tiling
from kernels_pallas.target import Target
from tests.support.mosaic_masks import mask_of

H100 = Target("gpu", "NVIDIA H100 80GB HBM3")
CALL = Call(1, 8192, 8192, 32, 8, 128, 128, "bfloat16", causal=True, segments=True)

needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2"
)


@needs_mosaic
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"dtype": "float16", "head_dim": 64, "value_dim": 64},
        {"kv_heads": 32, "head_dim": 192},
        {"head_dim": 256, "value_dim": 256, "soft_cap": 50.0},
        {"heads": 64, "head_dim": 64, "value_dim": 64, "window": 128, "has_sinks": True},
        {"q_len": 1, "kv_len": 77, "heads": 6, "kv_heads": 2},
        {"window": 4, "positions": True, "needs_lse": True},
        {"window": 1024, "ahead": True},
        {"causal": False, "head_dim": 72, "value_dim": 72, "q_len": 729, "kv_len": 729},
        {"causal": False, "head_dim": 80, "value_dim": 80},
    ],
)
def test_any_mask_and_length_is_served(change):
    assert mosaic.why_not(dataclasses.replace(CALL, **change), H100) is None


@needs_mosaic
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "float32"}, "bfloat16 or float16; found float32"),
        ({"head_dim": 96, "value_dim": 96}, "(192, 128) or (256, 256); found (96, 96)"),
        ({"causal": False, "head_dim": 32, "value_dim": 32}, "found (32, 32)"),
        ({"value_dim": 64}, "found (128, 64)"),
    ],
)
def test_other_dtypes_and_dims_are_refused(change, reason):
    assert reason in mosaic.why_not(dataclasses.replace(CALL, **change), H100)


@pytest.mark.parametrize(
    "target",
    [Target("cpu", "cpu"), Target("gpu", "Tesla T4"), Target("gpu", "AMD Instinct MI300A")],
)
def test_other_devices_are_refused(target):
    assert f"Ampere or newer; found {target.kind}" in mosaic.why_not(CALL, target)


@needs_mosaic
@pytest.mark.parametrize("kind", ["A100-SXM4-80GB", "L40S", "GeForce RTX 4090", "B200"])
def test_gpus_with_no_wgmma_are_served_up_to_dim_128(kind):
    target = Target("gpu", f"NVIDIA {kind}")
    assert mosaic.why_not(CALL, target) is None
    wide = dataclasses.replace(CALL, head_dim=192)
    assert "(64, 64) or (128, 128); found (192, 128)" in mosaic.why_not(wide, target)


@needs_mosaic
def test_sums_and_left_operands_of_mma_hold_their_elements_in_the_same_registers():
    """The kernels rename one layout's registers as the other's, which the interpreter skips."""
    from jax.experimental.mosaic import gpu as mgpu

    def elements(layout):
        """Each element's warp, lane, and place among that thread's values."""
        shape, tiled = layout.registers_shape((128, 32)), layout.tiling.tile_shape((128, 32))
        places = {}
        for element in itertools.product(range(0, 128, 3), range(32)):
            index = list(layout.tiling.tile_indices(element))
            parts = []
            for dims in (layout.warp_dims, layout.lane_dims, [layout.vector_dim]):
                dims = [dim for dim in dims if isinstance(dim, int)]
                parts.append(
                    np.ravel_multi_index([index[d] for d in dims], [tiled[d] for d in dims])
                )
                for dim in dims:
                    index[dim] = 0
            places[element] = (*parts, np.ravel_multi_index(index, shape))
        return places

    mma = mgpu.MMALayouts(jnp.bfloat16)
    assert elements(mgpu.WGMMA_LAYOUT) == elements(mma.lhs) == elements(mma.acc)
    assert elements(mgpu.WGMMA_LAYOUT) != elements(mma.rhs)


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    assert "JAX 0.11.2 or newer" in mosaic.why_not(CALL, H100)


@pytest.mark.parametrize("sizes", [(64, 64, (2,)), (128, 80, (2,)), (128, 128, (2, 1))])
def test_tiles_that_cannot_work_are_refused(sizes):
    with pytest.raises(ValueError, match="rows must be a multiple of 128"):
        Tiling([Tiles(*sizes)], [], [])


def test_a_row_visits_its_partial_tiles_then_its_full_ones():
    kinds = np.random.default_rng(0).choice([EMPTY, PARTIAL, FULL], (2, 100, 4))
    visits = jax.device_get(jax.jit(Visits.of)(kinds))
    for row in np.ndindex(2, 100):
        partial, full, empty = (np.flatnonzero(kinds[row] == x) for x in (PARTIAL, FULL, EMPTY))
        assert list(visits.order[row]) == [*partial, *full, *empty]
        assert visits.masked[row] == max(len(partial), 1)
        assert visits.total[row] == max(len(partial) + len(full), 1)


def trace_gradient(scale, dims=(64, 64)):
    """Each caller passes a scale of its own, so that it does not get another's trace."""

    def loss(q, k, v, mask):
        return mosaic.attend(q, k, v, mask, scale)[0].astype(jnp.float32).sum()

    q = jax.ShapeDtypeStruct((2, 301, 6, dims[0]), jnp.float16)
    k, v = (jax.ShapeDtypeStruct((2, 77, 2, dim), jnp.float16) for dim in dims)
    mask = mask_of("causal+segments", 2, 301, 77)
    return jax.jit(jax.grad(loss, (0, 1, 2))).trace(q, k, v, mask)


@needs_mosaic
def test_a_gradient_lowers_to_the_three_kernels():
    text = trace_gradient(0.11).lower(lowering_platforms=("cuda",)).as_text()
    for name in ("forward", "dq", "dkv"):
        assert f"flash_attention_{name}" in text


@pytest.mark.parametrize("kind", ["none", "causal", "window", "causal+window", "causal+positions"])
@pytest.mark.parametrize("lengths", [(1300, 1300), (300, 2000), (2000, 300)])
def test_the_room_for_stored_tiles_is_what_the_mask_leaves_visible(kind, lengths):
    """Segment ids only hide more. Positions of 0 hide nothing."""
    mask = mask_of(kind, 1, *lengths)
    call = Call(1, *lengths, 1, 1, 128, 128, "bfloat16", mask.causal, mask.window)
    call = dataclasses.replace(call, positions="positions" in kind)
    whole = [length + -length % 128 for length in lengths]
    visible = np.asarray(mask_of(kind, 1, *whole).dense(1, *whole))
    tiles = visible.reshape(whole[0] // 128, 128, -1, 128).any((1, 3))
    assert list(stored.most_visits(call)) == list(np.maximum(tiles.sum(0), 1))


def test_queries_that_see_ahead_get_room_for_every_later_tile():
    call = Call(1, 640, 640, 1, 1, 128, 128, "bfloat16", causal=True, ahead=True)
    assert list(stored.most_visits(call)) == [5] * 5
    assert list(stored.most_visits(dataclasses.replace(call, window=129))) == [2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    ("change", "is_chosen"),
    [
        ({}, True),
        ({"head_dim": 192}, True),
        ({"batch": 2}, False),
        ({"positions": True}, False),
        ({"soft_cap": 50.0}, False),
        ({"head_dim": 64, "value_dim": 64}, False),
    ],
)
def test_the_scores_gradient_is_stored_where_it_fits_and_pays(change, is_chosen):
    assert stored.is_chosen(dataclasses.replace(CALL, **change)) == is_chosen


@needs_mosaic
def test_a_small_call_can_take_a_large_ones_kernels():
    small = dataclasses.replace(CALL, q_len=128, kv_len=128, heads=1, kv_heads=1)
    inputs = jax.eval_shape(partial(tuning.sample_inputs, small))
    passes = tuning.forward_and_backward(
        "mosaic", small, sized_as=dataclasses.replace(CALL, batch=2)
    )
    assert "flash_attention_dq" in (text := str(passes.trace(*inputs).jaxpr))
    assert "dq_stored" not in text
    assert "dq_stored" in str(tuning.forward_and_backward("mosaic", small).trace(*inputs).jaxpr)


@pytest.fixture
def in_flight(monkeypatch):
    """Follows wgmmas as they are traced, and fails on a use of what one still reads or writes.

    The interpreter cannot see this, since its wgmmas finish at once.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from kernels_pallas.hopper.ring import Ring

    running = []

    def before(owner, name, observe):
        original = getattr(owner, name)

        def observed(*args, **kwargs):
            observe(*args, **kwargs)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, observed)

    def buffer(ref):
        return buffer(ref.ref) if hasattr(ref, "transforms") else ref

    def assert_idle(refs, fault):
        busy = {id(buffer(operand)) for operands in running for operand in operands}
        assert not busy & {id(buffer(ref)) for ref in refs}, fault

    def read(accumulator, wait_n):
        del running[: max(len(running) - wait_n, 0)]
        assert_idle([accumulator], "read before its wgmma finished")

    def run_state_and_wait(run_state, body):
        def run(values):
            results = run_state(body)(values)
            running.clear()
            return results

        return run

    before(plgpu, "wgmma", lambda *operands: running.append(operands))
    before(plgpu, "wgmma_accumulator_load", read)
    before(plgpu, "wgmma_wait", lambda n: read(None, n))
    before(Ring, "release", lambda ring, *_, **__: assert_idle(ring.slots.values(), "released"))
    monkeypatch.setattr(pl, "run_state", partial(run_state_and_wait, pl.run_state))
    return running


@needs_mosaic
@pytest.mark.parametrize("dims", [(64, 64), (192, 128)])
def test_every_wgmma_is_awaited_before_its_result_is_read_or_its_slot_released(in_flight, dims):
    trace_gradient(0.12, dims)
    assert not in_flight


@needs_mosaic
def test_a_wait_that_is_too_short_would_be_noticed(in_flight, monkeypatch):
    from kernels_pallas.hopper import registers

    result = registers.result
    monkeypatch.setattr(registers, "result", lambda ref, **_: result(ref, still_running=2))
    with pytest.raises(AssertionError, match="read before its wgmma finished"):
        trace_gradient(0.13)


@needs_mosaic
def test_a_release_that_is_too_early_would_be_noticed(in_flight, monkeypatch):
    from kernels_pallas.hopper import registers

    monkeypatch.setattr(registers, "result", lambda ref, **_: registers.zeros(ref.shape))
    with pytest.raises(AssertionError, match="released"):
        trace_gradient(0.14)
