"""Whole runs under `distill`."""

import json

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.core.errors import UserError
from jaxtrain.run.sources import prepare_data
from tests.support import bigram, tiny

DISTILL = ("train.objective=distill", "model.vocab_size=null", "model.layers=1")
KEYS = ("step", "loss", "grad_norm", "completion_tokens", "entropy", "eval_loss", "eval_tokens")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    tiny.train([*tiny.run_settings(folder), "train.steps=4"])
    return folder / "run"


def write_completions(path, count):
    records = [{"prompt": f"{n}+1=", "completion": f"{n + 1}"} for n in range(count)]
    path.write_text(json.dumps(records))
    return path


def settings_of(folder, name, teacher, on_policy):
    """An epoch is 2.5 steps."""
    data = f"data.train={write_completions(folder / 'sums.json', 24)}", "data.eval_fraction=0.17"
    section = f"distill={{teacher: {teacher}, on_policy: {on_policy}, max_tokens: 5}}"
    length = "train.steps=null", "train.epochs=1.4", "checkpoint.every=2"
    return [section, *DISTILL, *data, *length, f"run.dir={folder / name}"]


@pytest.mark.parametrize("on_policy", [0.5, 1], ids=["a mix", "samples alone"])
def test_a_run_that_samples_resumes_to_the_same_bits(on_policy, teacher, tmp_path):
    whole = tiny.train(settings_of(tmp_path, "whole", teacher, on_policy))
    settings = settings_of(tmp_path, "broken", teacher, on_policy)
    with pytest.raises(KeyboardInterrupt):
        tiny.train(settings, tiny.Crash(3))
    assert tiny.newest_step(tmp_path / "broken") == 2
    np.testing.assert_equal(*jax.device_get([tiny.train(settings).params, whole.params]))
    for key in KEYS:
        assert tiny.metric(tmp_path / "broken", key) == tiny.metric(tmp_path / "whole", key) != []
    assert max(tiny.metric(tmp_path / "whole", "longest_completion")) == 5
    assert bool(tiny.metric(tmp_path / "whole", "eval_cross_entropy")) == (on_policy < 1)


@pytest.mark.parametrize("on_policy", [0.5, 1], ids=["a mix", "samples alone"])
@pytest.mark.sweep("a mix", "samples alone")
def test_the_layout_changes_no_sample(on_policy, teacher, tmp_path):
    one, two = (settings_of(tmp_path, name, teacher, on_policy) for name in ("one", "two"))
    tiny.train(one)
    command = ["-m", "jaxtrain", "train", tiny.CONFIG, *two, "train.microbatches=2"]
    tiny.finish(tiny.launch(command, processes=2))
    for key in KEYS:
        found, expected = (tiny.metric(tmp_path / name, key) for name in ("two", "one"))
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=key)


class Student(bigram.Bigram):
    def __init__(self, rngs):
        super().__init__(rngs, vocab_size=256)

    def __call__(self, batch):
        return super().__call__(batch.tokens)


OTHERS = {
    "own model": (
        "model=null",
        f"model.factory={__name__}:Student",
        "distill.on_policy=0.5",
    ),
    "islands": ("islands={name: diloco, count: 2, sync_every: 1}",),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.sweep(*OTHERS)
def test_any_student_comes_nearer_to_its_teacher(name, teacher, tmp_path):
    given = "distill.max_tokens=null", "eval.at_start=true"
    settings = [*settings_of(tmp_path, "run", teacher, 0), *given, "train.epochs=8"]
    tiny.train([*settings, *OTHERS[name]])
    first, last = tiny.metric(tmp_path / "run", "eval_divergence")
    assert last < first


def test_a_reply_of_two_tokens_has_three_targets_with_its_eos(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps([{"prompt": "1+9=", "completion": "10"}]))
    data = f"data.train={tmp_path / 'one.json'}", "data.eval_fraction=0"
    _, corpus = prepare_data(tiny.config(*DISTILL, "distill.teacher=unused", *data))
    batch = corpus.train(np.arange(1))
    assert batch.targets[batch.weights > 0].tolist() == [*b"10", corpus.tokenizer.eos_id]


@pytest.mark.parametrize("on_policy", [0.5, 1])
def test_documents_have_no_prompt_to_sample_from(on_policy, teacher, tmp_path):
    section = f"distill={{teacher: {teacher}, on_policy: {on_policy}}}"
    config = tiny.config(*tiny.run_settings(tmp_path), *DISTILL, section)
    with pytest.raises(UserError, match="plain text"), jaxtrain.open_run(config):
        pass
