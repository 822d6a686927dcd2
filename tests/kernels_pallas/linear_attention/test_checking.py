import re

import jax.numpy as jnp
import pytest

from kernels_pallas.linear_attention import api, check_backend, checking, reference
from kernels_pallas.target import Target

CALL = {"key_dim": 4, "value_dim": 3, "is_scalar": True, "dtype": "bfloat16"}


@pytest.fixture
def results_of_mosaic(monkeypatch):
    """Makes the Mosaic back end eligible, with the reference's results put through a function."""
    results = checking.results

    def install(change):
        def changed(name, inputs):
            found = dict(zip(checking.RESULTS, results("reference", inputs), strict=True))
            return tuple((found | change(found) if name == "mosaic" else found).values())

        monkeypatch.setitem(api.BACKENDS, "mosaic", api.Backend(reference.attend))
        monkeypatch.setattr(checking, "results", changed)

    return install


def test_a_back_end_that_agrees_is_kept(results_of_mosaic):
    results_of_mosaic(lambda found: {})
    assert check_backend(**CALL) == "auto"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda found: {"out": found["out"].at[1, 64:128].multiply(1.1)}, "DISAGREES.*'out'"),
        (lambda found: {"dk": found["dk"].at[0, -1].set(jnp.nan)}, "DISAGREES.*'dk': inf"),
        (lambda found: found["illegal instruction"], "FAILED.*illegal instruction"),
    ],
)
def test_a_faulty_back_end_is_dropped_with_a_warning(results_of_mosaic, fault, said, caplog):
    results_of_mosaic(fault)
    assert check_backend(**CALL) == "portable"
    assert re.search(f"Dropping the mosaic linear attention: it {said}", caplog.text)


def test_only_an_h100_is_told_why_it_has_the_portable_back_end(monkeypatch, caplog):
    assert (check_backend(**CALL), caplog.text) == ("auto", "")
    monkeypatch.setattr(Target, "current", lambda: Target("gpu", "NVIDIA H100"))
    assert check_backend(**CALL) == "auto"
    assert "portable linear attention over mosaic: it needs" in caplog.text
