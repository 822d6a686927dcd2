"""What lm-eval's tasks ask of a model, and what is refused. No model runs here."""

import json
import logging
import os
import random
import sys

import numpy as np
import pytest
import tokenizers

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance

import jaxtrain
from jaxtrain.core.activity import activity
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.run.tasks.harness import Harness
from jaxtrain.run.tasks.hook import _row
from jaxtrain.run.tasks.requests import Backend
from jaxtrain.run.tasks.scoring import Candidate, task_options
from tests.support import tasks, tiny

BOS, EOS, A, B, AB, SPACE = range(6)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    vocab = dict(zip(["<s>", "</s>", "a", "b", "ab", " "], range(6), strict=True))
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b")]))
    made.add_special_tokens(["<s>", "</s>"])
    made.decoder = tokenizers.decoders.Fuse()
    folder = tmp_path_factory.mktemp("tokenizer")
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "add_bos_token": true}')
    return load_tokenizer(DataConfig(tokenizer=str(folder)))


def asked(tokenizer, method, *arguments, answer=None):
    """What the model is asked, the back end's answers, and its count of cut contexts."""
    seen = []
    backend = Backend(
        tokenizer, DataConfig(), 6, lambda _, some: seen.extend(some) or [answer] * len(some)
    )
    requests = [Instance(method, {}, each, 0, ("own", 7, 1)) for each in arguments]
    return seen, getattr(backend, method)(requests), backend.truncated


def test_a_published_model_with_no_limit_gets_lm_evals(tmp_path):
    def max_length(*settings):
        return Candidate(tiny.config(*settings), None, None, None).max_length

    (tmp_path / "config.json").write_text('{"model_type": "mamba2"}')
    mamba = ("model=null", f"model.pretrained={tmp_path}")
    assert [max_length(), max_length(*mamba, "model.max_positions=99")] == [16, 99]
    assert max_length(*mamba) == 2048


def test_a_continuation_always_has_a_token_to_score_and_one_bos_before_it(tokenizer):
    texts = [("a", "b"), ("b ", "a"), ("<s>b", "a"), ("", "b"), (" ", "b"), ("a" * 9, " b")]
    pairs, _, truncated = asked(tokenizer, "loglikelihood", *texts)
    assert pairs == [
        ([BOS], [AB]),
        ([BOS, B], [SPACE, A]),
        ([BOS, B], [A]),
        ([BOS], [B]),
        ([BOS], [SPACE, B]),
        ([A] * 5, [SPACE, B]),
    ]
    assert truncated == {"own": 1}
    for continuation, cause in (("", "an empty continuation"), ("b" * 7, "7 tokens, .* 6 pos")):
        with pytest.raises(jaxtrain.UserError, match=f"document 7 of the task own has .*{cause}"):
            asked(tokenizer, "loglikelihood", ("b", continuation))


def test_each_request_has_its_own_stop_strings_and_settings(tokenizer):
    first = {"until": " ", "max_gen_toks": 4, "do_sample": False, "temperature": 1, "num_beams": 1}
    second = {"until": ["b"], "max_new_tokens": 2, "do_sample": True, "top_p": 0.5}
    reply = [A, BOS, B, SPACE, A]
    requests = ("<s>a", first), ("a", second), ("bba", first)
    prompts, texts, truncated = asked(tokenizer, "generate_until", *requests, answer=reply)
    assert texts == ["ab", "a", "ab"] and truncated == {"own": 1}
    assert [ids for ids, _ in prompts] == [[BOS, A], [BOS, A], [B, A]]
    assert [settings for _, settings in prompts[:2]] == [
        {"temperature": 0, "max_tokens": 4, "seed": 1, "stop": (" ",)},
        {"temperature": 1, "top_p": 0.5, "max_tokens": 2, "seed": 1, "stop": ("b",)},
    ]
    for key, value in {"num_beams": 4, "top_p": 2, "max_gen_toks": 6}.items():
        with pytest.raises(jaxtrain.UserError, match=f"own has generation_kwargs.{key}"):
            asked(tokenizer, "generate_until", ("a", first | {key: value}))


def test_a_chat_may_end_in_the_middle_of_the_assistants_turn(tokenizer):
    render = Backend(tokenizer, DataConfig(), 6, None).apply_chat_template
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b "}]
    assert render(turns[:1]) == "<s>User:\na</s>\nAssistant:\n"
    assert render(turns, add_generation_prompt=False) == render(turns[:1]) + "b "


def test_tasks_are_evaluated_alike_twice_and_leave_the_process_as_it_was(tmp_path, capsys):
    folder = tasks.write(tmp_path / "tasks", other={"like": "choose"})
    group = {"group": "both", "task": ["choose", "other"]}
    (folder / "both.yaml").write_text(
        json.dumps(group | {"aggregate_metric_list": [{"metric": "acc"}]})
    )
    seen = []

    def ask(kind, requests):
        seen.append(requests)
        logging.getLogger().addHandler(logging.NullHandler())
        return [(-random.random() - np.random.random(), False) for _ in requests]

    def process():
        numpy_state = np.random.get_state()[1].tolist()
        return random.getstate(), numpy_state, dict(os.environ), [*logging.getLogger().handlers]

    before, beats = process(), activity.beats
    harness = Harness(task_options(tasks="both, read", include_path=str(folder), num_fewshot=1))
    arguments = load_tokenizer(DataConfig()), DataConfig(), 512, ask, True, True
    first, second = (harness.evaluate(*arguments) for _ in range(2))
    assert first == second and seen[:2] == seen[2:] and process() == before
    assert activity.beats - beats >= 2 * 2 * 15 and not capsys.readouterr().out
    assert (
        first["n-shot"]["choose"] == 1
        and "\n\n" in first["samples"]["choose"][0]["arguments"][0][0]
    )
    accuracy = np.mean([s["acc"] for task in ("choose", "other") for s in first["samples"][task]])
    assert _row(first) == {
        "task/both/acc": pytest.approx(accuracy),
        "task/read/bits_per_byte": first["results"]["read"]["bits_per_byte,none"],
    }


def test_tasks_that_cannot_run_are_refused_when_they_are_loaded(tmp_path, monkeypatch):
    lost = {"like": "choose", "dataset_kwargs": {"data_files": str(tmp_path / "lost.json")}}
    folder = tasks.write(
        tmp_path / "tasks", risky={"like": "write", "unsafe_code": True}, lost=lost
    )
    # lm-eval's own tasks take many seconds to index.
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "none" / "manager.py"))

    def load(names, **options):
        return Harness(task_options(tasks=names, **{"include_path": str(folder)} | options))

    def refusal(names, **options):
        with pytest.raises(jaxtrain.UserError) as caught:
            load(names, **options)
        return str(caught.value)

    assert refusal("chose") == "there is no task chose; did you mean choose?"
    assert "--confirm-run-unsafe-code" in refusal("risky")
    assert load("risky", confirm_run_unsafe_code=True)
    assert "cannot load lost" in refusal("lost") and "name the tasks" in refusal(",")
    assert "limit should be greater than 0" in refusal("choose", limit=0)
    assert "is not a folder" in refusal("choose", include_path=str(tmp_path / "none"))
    (folder / "broken.yaml").write_text("task: [broken")
    assert "broken.yaml" in refusal("broken")
    monkeypatch.setitem(sys.modules, "lm_eval.models.utils", None)
    assert "pip install '.[eval]'" in refusal("choose")
    with (
        pytest.raises(jaxtrain.UserError, match=r"jaxtrain\[eval\]"),
        jaxtrain.open_run(tiny.config(*tiny.run_settings(tmp_path), "eval.tasks=choose")),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("eval.limit=3", "eval.limit has no effect without eval.tasks"),
        ("sample.every=3", "sample.prompt or sample.prompts"),
        ("eval.tasks=a memory.stream=host", "does not work with eval.tasks"),
        ("sample.prompt=a sample.every=3 memory.stream=host", "does not work with sample.every"),
        ("checkpoint.keep_best.metric=task/a/acc", "needs eval.tasks"),
        ("checkpoint.keep_best.metric=task/a/acc eval.tasks=a eval.tasks_every=7", "tasks_every=7"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(settings, message):
    with pytest.raises(jaxtrain.UserError, match=message):
        tiny.config(*settings.split())
