"""What a release stored opens in every later one. Each format version has its fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.corpus import prepare
from tests.support import tiny


@pytest.fixture(params=["format-1"])
def stored(request, tmp_path, monkeypatch):
    shutil.copytree(tiny.ROOT / "tests/fixtures" / request.param, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.setenv("JAXTRAIN_CACHE", "cache")
    # A store's name follows the tokenizer library's version, so it gets the name that it has here.
    (store,) = Path("cache").rename("kept").glob("tokens/*")
    prepare(jaxtrain.load_config("config.yaml").data, "lm")
    (named,) = Path("cache/tokens").glob("*/store.json")
    shutil.rmtree(named.parent)
    store.rename(named.parent)
    (named.parent / "from the fixture").touch()
    return tmp_path / "stored"


def test_a_stored_run_verifies_evaluates_and_resumes_from_its_token_store(stored, command, succeed):
    assert succeed("checkpoints", "run").count(" ok") == 2
    (expected,) = tiny.metric(stored / "run", "eval_loss")
    found = json.loads(succeed("eval", "run", "--json", "train.batch_size=8"))
    assert found["loss"] == pytest.approx(expected, abs=1e-5)
    succeed("export", "run", "model")
    succeed("report", "run")
    layout = ("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2")
    code, _, errors = command("train", "run/config.yaml", "train.steps=8", *layout)
    assert code == 0 and "Resuming from step 4" in errors
    (store,) = stored.glob("cache/tokens/*/store.json")
    assert store.with_name("from the fixture").exists()
    losses = json.loads((stored / "expected.json").read_text())
    np.testing.assert_allclose(tiny.metric(stored / "run", "loss"), losses, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "pattern", ["run/run.json", "run/checkpoints/4/*/manifest.json", "cache/tokens/*/store.json"]
)
def test_a_newer_format_is_refused_and_left_as_it_is(stored, command, pattern):
    file = next(stored.glob(pattern))
    file.write_text(newer := json.dumps(json.loads(file.read_text()) | {"format": 2}))
    layout = ("mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2")
    code, _, errors = command("train", "config.yaml", "train.steps=8", *layout)
    assert code == 2 and "upgrade" in errors and file.read_text() == newer
