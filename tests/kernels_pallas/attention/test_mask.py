import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernels_pallas.attention import Mask


def test_a_causal_window_of_4_lets_position_7_see_4_to_7():
    assert np.flatnonzero(Mask(causal=True, window=4).dense(1, 8, 8)[0, 7]).tolist() == [4, 5, 6, 7]


def test_a_causal_window_of_4_over_16_tokens_has_58_pairs():
    assert Mask(causal=True, window=4).count_pairs(1, 16, 16) == 58


def test_the_pairs_of_a_row_too_long_for_int32_are_counted():
    n = 2**17
    assert Mask(causal=True).count_pairs(1, n, n) == pytest.approx(n * (n + 1) / 2, rel=1e-5)


@given(st.sampled_from(["", "causal", "ahead"]), st.sampled_from([None, 3]), st.integers(0, 2**32))
def test_counting_pairs_agrees_with_the_dense_mask_in_any_order(kind, window, seed):
    rng = np.random.default_rng(seed)
    ids = (rng.integers(-1, high, (2, n), np.int32) for high in (3, 9) for n in (11, 14))
    ahead = rng.integers(0, 6, (2, 11), np.int32) if kind == "ahead" else None
    mask = Mask(bool(kind), window, *ids, q_ahead=ahead)
    count = jax.jit(Mask.count_pairs, static_argnums=(1, 2, 3))(mask, 2, 11, 14)
    assert count == mask.dense(2, 11, 14).sum()
