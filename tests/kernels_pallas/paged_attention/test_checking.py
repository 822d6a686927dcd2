from dataclasses import replace

import pytest

from jaxtrain.config.backends import paged_attention_backend
from kernels_pallas.paged_attention import Call, api, portable
from kernels_pallas.target import Target

CALL = Call(2, 1, 8, 8, 64, "bfloat16", window=4096)


def ignores_the_window(call, *operands):
    return portable.attend(replace(call, window=None), *operands)


def reads_stale_values(call, q, keys, values, sequences):
    return portable.attend(call, q, keys, values + 0 * values[:, :, -1:], sequences)


def spoils_one_query(*operands):
    out, lse = portable.attend(*operands)
    return out.at[0, -1, 0, 100].multiply(1.05), lse


@pytest.mark.parametrize(
    "attend", [portable.attend, ignores_the_window, reads_stale_values, spoils_one_query]
)
@pytest.mark.sweep("ignores_the_window", "spoils_one_query")
def test_only_a_faulty_back_end_is_dropped_with_a_warning(attend, monkeypatch, caplog):
    monkeypatch.setitem(api.BACKENDS, "mosaic", api.Backend(attend))
    is_right = attend is portable.attend
    assert paged_attention_backend([CALL]) == ("auto" if is_right else "portable")
    assert ("Dropping the mosaic paged attention: it DISAGREES" in caplog.text) != is_right


@pytest.mark.sweep("True", "False")
@pytest.mark.parametrize("is_right", [True, False])
def test_horizons_are_tried_for_a_call_that_has_them(is_right, monkeypatch):
    def attend(call, q, keys, values, sequences):
        own = sequences if is_right else sequences._replace(horizons=None)
        return portable.attend(call, q, keys, values, own)

    monkeypatch.setitem(api.BACKENDS, "mosaic", api.Backend(attend))
    found = paged_attention_backend([replace(CALL, has_horizons=True)])
    assert found == ("auto" if is_right else "portable")


def test_an_h100_that_cannot_have_the_kernel_is_told_why(monkeypatch, caplog):
    assert paged_attention_backend([CALL]) == "auto" and not caplog.text
    monkeypatch.setattr(Target, "current", lambda: Target("gpu", "NVIDIA H100"))
    assert paged_attention_backend([CALL]) == "auto"
    assert "portable paged attention over mosaic: it needs" in caplog.text
