"""Every back end that runs on a CPU, against a loop over queries in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.attention import (
    Call,
    Mask,
    attention,
    attention_with_lse,
    cudnn,
    portable,
    reference,
)
from kernels_pallas.target import Target

SCALE = 0.3
BACKENDS = {
    "reference": reference.attend,
    "portable": portable.attend,
    "portable in blocks": partial(portable.attend, block=8),
    "cudnn's masks": partial(cudnn.attend, implementation="xla"),
}


def ids(length, low, high, seed):
    return np.random.default_rng(seed).integers(low, high, (2, length), np.int32)


PACKED = np.array([[0] * 3 + [1] * 5 + [2] * 10 + [-1] * 3, [-1] * 21], np.int32)
CASES = {
    "no mask": (21, 13, Mask()),
    "causal": (21, 21, Mask(causal=True)),
    "causal window": (21, 21, Mask(causal=True, window=4)),
    "window past the keys": (21, 9, Mask(window=3)),
    "packed, with a row of padding": (21, 21, Mask(True, None, PACKED, PACKED)),
    "ahead, past a window": (21, 21, Mask(True, 3, PACKED, PACKED, q_ahead=ids(21, 0, 10, 4))),
    "all, unsorted": (
        13,
        21,
        Mask(True, 9, ids(13, -1, 2, 0), ids(21, -1, 2, 1), ids(13, 0, 30, 2), ids(21, 0, 30, 3)),
    ),
}


def operands(q_len, kv_len, value_dim=8):
    rng = np.random.default_rng(0)
    shapes = [(q_len, 6, 8), (kv_len, 2, 8), (kv_len, 2, value_dim), (q_len, 6, value_dim)]
    return [rng.standard_normal((2, *shape), np.float32) for shape in shapes]


def sees(mask, b, i, j):
    at, to = (
        (i, j) if mask.q_positions is None else (mask.q_positions[b, i], mask.kv_positions[b, j])
    )
    in_segment = mask.q_segments is None or 0 <= mask.q_segments[b, i] == mask.kv_segments[b, j]
    window, ahead = mask.window or np.inf, 0 if mask.q_ahead is None else mask.q_ahead[b, i]
    return in_segment and at - window < to <= at + (ahead if mask.causal else window - 1)


def by_hand(q, k, v, mask, dout, dlse, cap=None, sinks=None):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    out, lse = np.zeros(dout.shape), np.full(dlse.shape, -np.inf)
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    spare, dsinks = np.zeros(6) if sinks is None else np.exp(sinks, dtype=np.float64), np.zeros(6)
    for b, i, h in np.ndindex(q.shape[:3]):
        if (seen := [j for j in range(k.shape[1]) if sees(mask, b, i, j)]) or spare[h]:
            keys, values = k[b, seen, h // 3], v[b, seen, h // 3]
            scores = SCALE * keys @ q[b, i, h]
            weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
            total = weights.sum() + spare[h]
            p, lse[b, h, i] = weights / total, np.log(total)
            out[b, i, h] = p @ values
            dscores = SCALE * p * ((values - out[b, i, h]) @ dout[b, i, h] + dlse[b, h, i])
            dscores /= np.cosh(scores / cap) ** 2 if cap else 1
            dsinks[h] += spare[h] / total * (dlse[b, h, i] - out[b, i, h] @ dout[b, i, h])
            dq[b, i, h] = dscores @ keys
            dk[b, seen, h // 3] += np.outer(dscores, q[b, i, h])
            dv[b, seen, h // 3] += np.outer(p, dout[b, i, h])
    return out, lse, dq, dk, dv, dsinks


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.sweep("portable-ahead, past a window", "cudnn's masks-ahead, past a window")
def test_outputs_and_gradients_match_float64(backend, case):
    check_against_float64(backend, case)


@pytest.mark.parametrize("backend", ["reference", "portable in blocks"])
def test_so_do_those_with_a_soft_cap_and_sinks(backend):
    check_against_float64(backend, "all, unsorted", 0.7, np.float32([0, 1, -2, 3, 90, -60]))


def check_against_float64(backend, case, cap=None, sinks=None):
    q_len, kv_len, mask = CASES[case]
    has_lse = not backend.startswith("cudnn")
    q, k, v, dout = operands(q_len, kv_len, value_dim=4 if has_lse else 8)
    dlse = has_lse * np.random.default_rng(1).standard_normal((2, 6, q_len), np.float32)

    @jax.jit
    def run(*x):
        outputs, pull_back = jax.vjp(
            lambda *x: BACKENDS[backend](*x[:3], mask, SCALE, cap, x[3]), *x
        )
        return *outputs, *pull_back((dout, dlse if has_lse else None))

    exact = by_hand(q, k, v, mask, dout, dlse, cap, sinks)
    for found, expected in zip(run(q, k, v, sinks), exact, strict=True):
        if found is not None:
            np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)


def test_a_sink_that_scores_as_the_one_key_does_takes_half_and_gets_a_gradient():
    zero, v = jnp.zeros((1, 1, 1, 1)), jnp.full((1, 1, 1, 1), 6.0)
    attend = jax.value_and_grad(lambda sinks: attention(zero, zero, v, sinks=sinks).sum())
    np.testing.assert_allclose(np.hstack(jax.jit(attend)(jnp.zeros(1))), [3, -1.5], rtol=1e-6)


def test_a_score_of_60_under_a_cap_of_30_is_28_92():
    one = jnp.ones((1, 1, 1, 1))
    _, lse = jax.jit(partial(attention_with_lse, scale=60, soft_cap=30))(one, one, one)
    assert lse.item() == pytest.approx(28.9208, abs=1e-4)


def test_changing_one_document_leaves_the_next_unchanged():
    q, k, v, _ = operands(21, 21)
    attend = jax.jit(partial(attention, mask=CASES["packed, with a row of padding"][2]))
    changed = [np.concatenate([x[:, :3] + 5, x[:, 3:]], 1) for x in (q, k, v)]
    np.testing.assert_array_equal(attend(q, k, v)[:, 3:], attend(*changed)[:, 3:])


def test_halves_of_the_keys_merge_by_their_log_sum_exp():
    q, k, v, _ = operands(5, 12)
    (a, lse_a), (b, lse_b) = (attention_with_lse(q, k[:, s], v[:, s]) for s in np.s_[:6, 6:])
    share = jax.nn.sigmoid(lse_a - lse_b).swapaxes(1, 2)[..., None]
    np.testing.assert_allclose(share * a + (1 - share) * b, attention(q, k, v), atol=1e-6)


def test_the_portable_back_end_never_holds_all_scores():
    x = jax.ShapeDtypeStruct((1, 8192, 2, 16), jnp.float32)
    grad = jax.grad(lambda *x: attention(*x, Mask(causal=True)).sum(), (0, 1, 2))
    temporaries = jax.jit(grad).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 2 * 8192**2 * 4 / 20


@pytest.mark.parametrize(
    ("backend", "reason"), [("mosaic", "cannot serve"), ("cudnn", "NVIDIA"), ("flash", "named")]
)
def test_a_back_end_that_cannot_serve_says_why(backend, reason):
    with pytest.raises(ValueError, match=reason):
        attention(*operands(4, 4)[:3], backend=backend)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": "float32"}, "bfloat16"),
        ({"needs_lse": True}, "log-sum-exp"),
        ({"has_sinks": True}, "no sinks"),
        ({"soft_cap": 50.0}, "no soft cap"),
        ({"value_dim": 64}, "equal head and value"),
        ({"segments": True, "q_len": 127}, "even"),
        ({"segments": True, "batch": 2**17}, "dense bias"),
    ],
)
def test_cudnn_refuses_what_it_cannot_do(changes, reason):
    call, h100 = Call(1, 128, 128, 8, 2, 128, 128, "bfloat16"), Target("gpu", "NVIDIA H100")
    assert cudnn.why_not(call, h100) is None
    assert reason in cudnn.why_not(Call(**vars(call) | changes), h100)


def test_arguments_that_do_not_fit_are_named():
    q, k, v, _ = operands(4, 4)
    with pytest.raises(ValueError, match="must divide"):
        attention(q[:, :, :5], k, v)
    with pytest.raises(ValueError, match=r"sinks must be float32\[6\]"):
        attention(q, k, v, sinks=np.zeros(2, np.float32))
    with pytest.raises(ValueError, match="soft_cap must be positive"):
        attention(q, k, v, soft_cap=0)
    with pytest.raises(ValueError, match="q_ahead widens a causal mask"):
        attention(q, k, v, Mask(q_ahead=ids(4, 0, 2, 0)))
    with pytest.raises(ValueError, match="q_segments and kv_segments"):
        attention(q, k, v, Mask(q_segments=ids(4, 0, 2, 0)))
