import dataclasses

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.attention import Call, api, choose_backend, portable, still_serves, tuning

CALL = Call(2, 24, 24, 4, 2, 12, 8, "float32", causal=True, segments=True)


@pytest.fixture
def rival(monkeypatch):
    """Puts a function in the Mosaic back end's place, and has the clock favour it."""
    seconds = {"mosaic": 1.0, "portable": 2.0}
    monkeypatch.setattr(tuning, "median_seconds", lambda name, call: seconds[name])

    def install(attend):
        monkeypatch.setitem(api.BACKENDS, "mosaic", api.Backend(attend))
        return seconds

    return install


def ignores_segments(q, k, v, mask, *softmax):
    mask = dataclasses.replace(mask, q_segments=None, kv_segments=None)
    return portable.attend(q, k, v, mask, *softmax)


def has_a_wrong_gradient(q, k, v, mask, *softmax):
    return portable.attend(q, 1.1 * k - jax.lax.stop_gradient(0.1 * k), v, mask, *softmax)


def gives_nan(q, k, v, mask, *softmax):
    return portable.attend(q, k, v.at[0, 0].set(jnp.nan), mask, *softmax)


def crashes(*arguments):
    raise RuntimeError("illegal instruction")


def test_a_back_end_takes_queries_that_see_ahead_only_if_it_says_so(rival):
    rival(crashes)
    call = dataclasses.replace(CALL, ahead=True)
    assert api.eligible_backends(call) == ["portable"]
    for name in ("mosaic", "cudnn"):
        with pytest.raises(ValueError, match="see ahead"):
            api.resolve_backend(name, call)


def test_the_fastest_that_agrees_is_chosen_and_remembered(rival, tmp_path):
    seconds = rival(portable.attend)
    assert choose_backend(CALL, tmp_path) == "mosaic"
    seconds["mosaic"] = 3.0
    assert choose_backend(CALL, tmp_path) == "mosaic"
    assert choose_backend(dataclasses.replace(CALL, batch=3), tmp_path) == "portable"


@pytest.mark.parametrize("fault", [ignores_segments, has_a_wrong_gradient, gives_nan, crashes])
def test_a_faulty_back_end_is_dropped_with_a_warning(rival, fault, caplog, tmp_path):
    rival(fault)
    assert choose_backend(CALL, tmp_path / "kernels") == "portable"
    assert "Dropping the mosaic attention: it" in caplog.text
    assert not list((tmp_path / "kernels").glob("*.txt"))


def test_an_earlier_choice_is_tried_again_whatever_is_faster(rival, tmp_path):
    rival(portable.attend)
    assert still_serves("portable", [CALL], tmp_path)
    assert not still_serves("cudnn", [CALL], tmp_path)
    rival(crashes)
    assert not still_serves("mosaic", [CALL], tmp_path)


def test_layers_that_a_back_end_cannot_serve_do_not_keep_it_from_the_others(rival, monkeypatch):
    monkeypatch.setattr(tuning, "largest_error", lambda name, call: errors.get(name, 0))
    wide, errors = dataclasses.replace(CALL, head_dim=512), {}
    narrow_only = api.Backend(crashes, lambda call, target: "too wide" if call == wide else None)
    monkeypatch.setitem(api.BACKENDS, "mosaic", narrow_only)
    name = choose_backend([wide, CALL])
    assert [api.resolve_backend(name, each) for each in (wide, CALL)] == ["portable", "mosaic"]
    errors["mosaic"] = 1.0
    assert choose_backend([wide, CALL]) == "portable"


def test_a_back_end_that_drops_the_soft_cap_or_the_sinks_fails_its_check(rival):
    call = dataclasses.replace(CALL, soft_cap=50.0, has_sinks=True)
    for kept in (lambda cap, sinks: (cap, None), lambda cap, sinks: (None, sinks)):
        rival(lambda *operands, kept=kept: portable.attend(*operands[:5], *kept(*operands[5:])))
        assert tuning.largest_error("mosaic", call) > 10 * tuning.TOLERANCE["bfloat16"]


def test_bfloat16_rounding_is_within_the_tolerance():
    call = dataclasses.replace(CALL, q_len=300, kv_len=300, dtype="bfloat16", needs_lse=True)
    assert 0 < tuning.largest_error("portable", call) < tuning.TOLERANCE["bfloat16"] / 2
