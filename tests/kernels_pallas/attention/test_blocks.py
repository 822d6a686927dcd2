"""The block-level view of a mask, against the dense mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.attention import blocks
from kernels_pallas.attention.blocks import EMPTY, FULL, PARTIAL
from kernels_pallas.attention.mask import Mask
from tests.support.mosaic_masks import ahead, documents, mask_of

classify = jax.jit(blocks.classify, static_argnums=range(1, 6))


def true_kinds(mask, batch, q_len, kv_len, q_block, kv_block):
    dense = np.asarray(mask.dense(batch, q_len, kv_len))
    tiles = dense.reshape(batch, -1, q_block, kv_len // kv_block, kv_block)
    return np.where(tiles.all((2, 4)), FULL, np.where(tiles.any((2, 4)), PARTIAL, EMPTY))


def random_mask(batch, q_len, kv_len, causal, window, segments, positions):
    """Unsorted ids and positions, in runs long enough for blocks of every kind to occur."""
    rng = np.random.default_rng(0)

    def runs(length, values):
        run = np.cumsum(rng.random((batch, length)) < 0.2, axis=1)
        return np.take_along_axis(rng.choice(values, (batch, length + 1)), run, 1).astype(np.int32)

    arrays = {}
    for side, length in (("q", q_len), ("kv", kv_len)):
        if segments:
            arrays[f"{side}_segments"] = runs(length, [-2, -1, 0, 0, 3, 2**31 - 1])
        if positions:
            jitter = rng.integers(0, 3, (batch, length), np.int32)
            arrays[f"{side}_positions"] = runs(length, np.arange(-8, 8)) + jitter
    return Mask(causal, window, **arrays)


@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize(
    ("causal", "window", "segments"),
    [(True, None, False), (False, 6, False), (False, None, True), (True, 7, True)],
)
def test_empty_and_full_blocks_are_truly_so(causal, window, segments, positions):
    mask = random_mask(200, 12, 16, causal, window, segments, positions)
    found = np.asarray(classify(mask, 200, 12, 16, 3, 2))
    truth = true_kinds(mask, 200, 12, 16, 3, 2)
    assert set(found.flat) == {EMPTY, PARTIAL, FULL}
    np.testing.assert_array_equal(found == FULL, truth == FULL)
    assert (truth[found == EMPTY] == EMPTY).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 4, 5, 6, 9])
def test_default_positions_are_classified_exactly(causal, window):
    mask, sizes = Mask(causal, window), (1, 12, 16, 4, 2)
    np.testing.assert_array_equal(classify(mask, *sizes), true_kinds(mask, *sizes))


def test_packed_documents_with_padding_are_classified_exactly():
    ids = documents([(0, 9), (1, 3), (2, 6), (-1, 6)], [(-1, 5), (4, 19)])
    mask, sizes = Mask(True, q_segments=ids, kv_segments=ids), (2, 24, 24, 4, 4)
    np.testing.assert_array_equal(classify(mask, *sizes), true_kinds(mask, *sizes))


@pytest.mark.parametrize("window", [None, 3, 9])
def test_queries_that_see_ahead_are_classified_exactly_once_padded(window):
    mask = Mask(True, window, q_ahead=ahead(22, (1, 3), (3, 17), (19, 22)))
    padded, sizes = blocks.pad_mask(mask, 1, 22, 22, 4, 2), (1, 24, 22, 4, 2)
    np.testing.assert_array_equal(padded.dense(1, 24, 22)[:, :22], mask.dense(1, 22, 22))
    np.testing.assert_array_equal(classify(padded, *sizes), true_kinds(padded, *sizes))


def test_classifying_holds_nothing_as_large_as_the_dense_mask():
    mask = mask_of("causal+window+segments+positions", 1, 4096, 4096)
    jaxpr = jax.make_jaxpr(lambda mask: blocks.classify(mask, 1, 4096, 4096, 128, 128))(mask)
    assert max(out.aval.size for step in jaxpr.eqns for out in step.outvars) <= 4096


def test_classifying_part_of_a_block_is_refused():
    with pytest.raises(ValueError, match="do not divide lengths 10 and 8; call pad_mask"):
        blocks.classify(Mask(), 1, 10, 8, 4, 4)


@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 8), (6, 7)])
@pytest.mark.parametrize("parts", [(False, None, False, False), (True, 6, True, True)])
def test_padding_keeps_the_mask_and_hides_what_it_adds(q_len, kv_len, parts):
    mask = random_mask(20, q_len, kv_len, *parts)
    expected = np.zeros((20, 6, 8), bool)
    expected[:, :q_len, :kv_len] = mask.dense(20, q_len, kv_len)
    padded = blocks.pad_mask(mask, 20, q_len, kv_len, 3, 4)
    np.testing.assert_array_equal(padded.dense(20, 6, 8), expected)


def test_whole_blocks_gain_no_segments():
    assert blocks.pad_mask(Mask(causal=True), 1, 8, 8, 4, 4) == Mask(causal=True)


def test_padding_an_array_extends_one_axis():
    padded = blocks.pad(jnp.ones((1, 3), jnp.int32), axis=1, block=4, value=7)
    assert padded.tolist() == [[1, 1, 1, 7]]
