"""The portable back end, the reference and `append`, against NumPy on whole sequences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from kernels_pallas.paged_attention import POOL_AXES, append, paged_attention, pool_shapes
from kernels_pallas.target import Target
from tests.kernels_pallas.paged_attention.caches import Case

DECODE = [(0, 1), (9, 0), (3, 1), (4, 1), (200, 1), (37, 1), (0, 0)]
PREFILL = [(0, 5), (9, 0), (3, 2), (70, 5), (21, 1)]
CASES = {
    "decode": partial(Case, DECODE),
    "prefill": partial(Case, PREFILL, q_len=5),
    "ring": partial(Case, PREFILL, q_len=5, window=8, width=3),
    "horizons": partial(
        Case, PREFILL, q_len=5, window=3, width=5, horizons=np.int32([3, 20, 14, 0, 22])
    ),
    "chunks, horizons, a cap and sinks": partial(
        Case,
        PREFILL,
        q_len=5,
        window=6,
        width=5,
        horizons=np.int32([8, 0, 0, 74, 0]),
        is_chunked=True,
        soft_cap=0.8,
        sinks=np.float32([0, 1, -2, 3, 100, -100]),
    ),
}


@pytest.mark.parametrize("backend", ["portable", "reference"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(
    "decode-reference", "prefill-reference", "prefill-portable", "horizons-reference"
)
def test_a_back_end_gives_attention_over_whole_sequences_and_reads_nothing_else(name, backend):
    case = CASES[name]()
    found = paged_attention(*case.arguments(), **case.options(), backend=backend)
    np.testing.assert_allclose(found, case.expected(), atol=2e-6)


def test_a_sharded_context_is_appended_to_and_attended_like_a_whole_one():
    case = Case(PREFILL, q_len=5, page_size=2, window=20, width=3, devices=4)
    axes = ("x", "y")
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), axes)
    pools = tuple(PartitionSpec(*(axes if a == "tokens" else None for a in x)) for x in POOL_AXES)

    def step(keys, values):
        rows = (case.table, case.first, case.count)
        new = append(keys, values, *case.new_tokens(), *rows, axis_name=axes)
        return new, paged_attention(case.q, *new, *rows, window=20, scale=0.7, axis_name=axes)

    specs = {"in_specs": pools, "out_specs": (pools, PartitionSpec())}
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, **specs, check_vma=False))
    written, found = mapped(*case.pools(with_queries=False))
    for each, expected in zip(written, case.pools(), strict=True):
        np.testing.assert_array_equal(each, expected)
    np.testing.assert_allclose(found, case.expected(scale=0.7), atol=2e-6)


def test_a_nan_that_one_row_sees_reaches_no_other():
    case = Case(DECODE)
    case.v[4, 100] = np.nan
    expected = case.expected()
    assert np.isnan(expected).any(axis=(1, 2, 3)).sum() == 1
    np.testing.assert_allclose(paged_attention(*case.arguments()), expected, atol=2e-6)


def test_chunks_of_one_sequence_may_be_rows_that_share_its_pages():
    whole = Case([(3, 10)], q_len=10)
    q, k, v = (x.reshape(2, 5, *x.shape[2:]) for x in (whole.q, *whole.new_tokens()))
    rows = (whole.table.repeat(2, 0), np.int32([3, 8]), np.int32([5, 5]))
    found = paged_attention(q, *append(*whole.pools(with_queries=False), k, v, *rows), *rows)
    np.testing.assert_allclose(found, whole.expected().reshape(found.shape), atol=2e-6)


def test_the_larger_blocks_of_a_gpu_give_the_same_in_bfloat16(monkeypatch):
    monkeypatch.setattr(Target, "current", lambda: Target("gpu", "NVIDIA A100"))
    case = Case(PREFILL, q_len=5, dtype="bfloat16")
    found = np.float32(paged_attention(*case.arguments()))
    np.testing.assert_allclose(found, case.expected(), atol=2**-7, rtol=2**-8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loop_of_steps_holds_nothing_of_the_size_of_the_pool_or_the_table(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA widens the whole pool to scatter into it")

    def steps(pools, q, table, first):
        def step(_, state):
            pools, q = state
            pools = append(*pools, q, q, table, first, first)
            return pools, paged_attention(q, *pools, table, first, first)

        return jax.lax.fori_loop(0, first[0], step, (pools, q))

    pools = tuple(jax.ShapeDtypeStruct(x, dtype) for x in pool_shapes(4096, 16, 2, 8, 8))
    table, first = (jax.ShapeDtypeStruct(x, "int32") for x in [(4, 2**16), (4,)])
    lowered = jax.jit(steps, donate_argnums=0).lower(
        pools, jnp.ones((4, 1, 2, 8), dtype), table, first
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize(
    ("at", "spoil", "message"),
    [
        (0, lambda q: q[:, :, :5], "a multiple of 2"),
        (0, np.float16, "q of the pools' float32"),
        (1, lambda keys: keys.swapaxes(2, 3), "of `pool_shapes`"),
        (3, np.float32, "of int32"),
        (4, lambda first: first[1:], r"first and count \[rows\]"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(at, spoil, message):
    arguments = [*Case(DECODE).arguments()]
    arguments[at] = spoil(arguments[at])
    with pytest.raises(ValueError, match=message):
        paged_attention(*arguments)
