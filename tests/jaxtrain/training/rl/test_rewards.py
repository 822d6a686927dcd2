"""Users' reward functions, in their real process."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from jaxtrain.api.arguments import as_overrides
from jaxtrain.core import user_code
from jaxtrain.core.activity import activity
from jaxtrain.core.errors import UserError
from jaxtrain.data.example_types import Conversation, Problem
from jaxtrain.run import sweep
from jaxtrain.training.reward_config import RewardConfig
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.reward_failures import Column, isolate
from jaxtrain.training.rl.reward_function import Outcome, RewardFunction, as_scores
from jaxtrain.training.rl.rewards import Rewards
from jaxtrain.training.rl.shown_rollouts import glimpse, rollouts_row

NAN = np.nan
CODE = """
import asyncio, os, signal, subprocess, sys, time
import numpy as np

def length(completions):
    return np.array([len(c[0]["content"]) for c in completions], np.float32)

def vandal(prompts, completions, completion_ids, tags, **kwargs):
    tags[0].append("x"), prompts[0].clear(), completions[0].clear(), completion_ids[0].clear()
    return [len(each) for each in tags]

def state(prompts, completion_ids, trainer_state, log_metric, log_extra, tags, scale):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only a main thread may.
    log_metric("epoch", trainer_state.epoch)
    log_extra("asked", [p[0]["content"] for p in prompts])
    done = trainer_state.global_step / trainer_state.max_steps
    return [scale * done + len(t) + ids[0] for t, ids in zip(tags, completion_ids)]

class Constant:
    def __init__(self, value):
        self.value = value
    def __call__(self, completions, **kwargs):
        return [None if c[0]["content"] == "bb" else self.value for c in completions]

met = asyncio.Barrier(2)
async def meets(completions, **kwargs):
    await met.wait()
    return [1.0] * len(completions)

def fragile(completions, **kwargs):
    if "exit" in completions:
        sys.exit(3)
    if "crash" in completions:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in completions:
        9**9**9**9
    return [1 / float(c) for c in completions if c != "short"]

async def slow(completions, **kwargs):
    await asyncio.sleep(1000 * ("8" in completions))
    return [10] * len(completions)

def stuck(completions, note):
    child = subprocess.Popen(["sleep", "1000"])
    with open(note + ".new", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    os.rename(note + ".new", note)
    time.sleep(1000)
"""


@pytest.fixture(autouse=True)
def _beside_the_code(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)


def opened(*entries, columns=(), **options):
    return closing(Rewards([*map(RewardConfig.model_validate, entries)], columns, **options))


def episodes(*groups, chat=False, **columns):
    made = []
    for at, texts in enumerate(groups):
        prompt = f"question {at}"
        prompt = Conversation([{"role": "user", "content": prompt}]) if chat else prompt
        problem = Problem(f"data.jsonl, line {at + 1}", prompt, [1], columns)
        for text in texts:
            completion = [{"role": "assistant", "content": text}] if chat else text
            made.append(Episode(problem, len(made), [1], [len(made)], completion=completion))
    return made


def test_functions_in_trls_forms_are_weighted_and_cannot_change_the_data():
    batch = episodes(["a", "bb"], ["ccc"], chat=True, tags=["t"])
    entries = [
        {"name": "own.py:length", "weight": 0.5},
        {"name": "own.py:vandal", "weight": 0},
        {"name": "own.py:state", "args": {"scale": 100}},
        {"name": "own.py:Constant", "args": {"value": 3}, "weight": -1},
        *[{"name": "own.py:meets", "timeout": 20}] * 2,  # Neither ends unless both have begun.
    ]
    with opened(*entries, columns=["tags"], steps=10, steps_per_epoch=4) as rewards:
        first, second = rewards.submit(batch, 2), rewards.submit(batch[:1], 5)
        assert second.result().each["state"].tolist() == [51]
        scores = first.result()
    assert rewards.names == ["length", "vandal", "state", "Constant", "meets", "meets_2"]
    assert scores.each["vandal"].tolist() == [2, 1, 1]
    np.testing.assert_equal(scores.each["Constant"], [3, NAN, 3])
    assert scores.total.tolist() == [0.5 + 21 - 3 + 2, 1 + 22 + 2, 1.5 + 23 - 3 + 2]
    assert (batch[0].problem.columns, batch[0].ids) == ({"tags": ["t"]}, [0])
    assert batch[0].completion and batch[0].problem.prompt.messages
    wanted = {"rewards/Constant": 3, "reward_failures": 0, "reward_metrics/epoch": 0.5}
    assert scores.metrics().items() >= wanted.items()

    row = rollouts_row(3, batch, scores)
    best, worst = row["groups"][0]["completions"]
    assert (best["text"], best["rewards"]["Constant"], worst["reward"]) == ("bb", None, 20.5)
    assert row["groups"][1]["completions"][0]["extras"] == {"asked": "question 1"}
    assert glimpse(row) == "At step 3: 'question 0'\n  reward 25: 'bb'\n  reward 20.5: 'a'"


def test_a_failure_costs_its_own_completion_and_is_reported_with_its_prompt(caplog):
    batch = episodes(["1", "0", "2"], ["nan", "exit", "short", "4"], ["8"], ["1e-320"])
    with opened("own.py:fragile", {"name": "own.py:slow", "timeout": 0.1}) as rewards:
        scores = rewards.submit(batch, 0).result()
    np.testing.assert_equal(scores.total, [11, NAN, 10.5, NAN, NAN, NAN, 10.25, NAN, NAN])
    assert (scores.failed == np.isnan(scores.total)).all()
    assert scores.metrics()["reward"] == pytest.approx(31.75 / 3)
    for part in (
        "fragile failed on 5 of 9",
        "At data.jsonl, line 1: ZeroDivisionError",
        "own.py, line 37: return [1 / float(c)",
        "prompt: 'question 0'\n  completion: '0'",
        "line 2: it returned nan",
        "line 4: it returned inf",
        "line 3: it took more than its timeout of 0.1 s",
    ):
        assert part in caplog.text


@pytest.mark.sweep("crash")
@pytest.mark.parametrize(
    ("text", "cause"), [("hang", "timeout of 0.5 s"), ("crash", "signal 9")], ids=["hang", "crash"]
)
def test_a_function_that_hangs_in_c_or_dies_is_started_again(text, cause, caplog):
    with opened({"name": "own.py:fragile", "timeout": 0.5}) as rewards:
        beats, scores = activity.beats, rewards.submit(episodes(["2", text]), 0).result()
    np.testing.assert_equal(scores.total, [0.5, NAN])
    assert cause in caplog.text and activity.beats > beats


def test_when_every_call_hangs_only_a_few_are_tried():
    tried, column = [], Column([None] * 64)

    def retry(rows):
        tried.append(rows)
        return Outcome(error="slow", seconds=10)

    isolate(column, retry([]), np.arange(64).reshape(8, 8).tolist(), retry, timeout=10)
    assert len(tried) == 5 and [*column.errors] == [*range(64)]


def test_the_run_stops_if_the_first_batch_fails_whole():
    message = r"(?s)fragile failed on 2 of 2 completions of the first.*own.py, line 37.*question 0"
    with opened("own.py:fragile") as rewards, pytest.raises(UserError, match=message):
        rewards.submit(episodes(["x", "y"]), 0).result()


def of_environment(*values):
    batch = episodes(["text"] * len(values))
    for episode, value in zip(batch, values, strict=True):
        setattr(episode, "failure" if isinstance(value, str) else "reward", value)
    return batch


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((1, "it broke"), "(?s)each of the last 5 batches.*it broke"),
        ((None, None), "None for every"),
    ],
)
def test_the_run_stops_only_if_the_failures_persist(bad, message):
    with opened(has_environment=True) as rewards:
        for values in [(1, 0), *[bad] * 4, (1, 0), *[bad] * 4]:
            rewards.submit(of_environment(*values), 0).result()
        with pytest.raises(UserError, match=message):
            rewards.submit(of_environment(*bad), 0).result()


def test_a_model_and_the_environment_are_rewards_too(caplog):
    def open_model(entry):
        assert entry.model == "org/judge"
        return lambda **_: [0.25, UserError("too long"), 0.5, 0.5, None, None]

    entries = {"model": "org/judge", "weight": 2}, {"name": "environment", "weight": 3}
    with opened(*entries, has_environment=True, open_model=open_model) as rewards:
        scores = rewards.submit(of_environment(1, 1, None, "it broke", None, 0), 0).result()
    np.testing.assert_equal(scores.total, [3.5, NAN, 1, NAN, NAN, 0])
    assert scores.metrics()["reward_failures"] == 2 and scores.metrics()["unscored"] == 3
    assert "judge failed on 1 of 6" in caplog.text and "too long" in caplog.text


def wait_for(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("it never happened")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_ctrl_c_interrupts_the_wait_and_closing_ends_all_that_the_function_started():
    note, main = Path("note"), threading.get_ident()

    def interrupt():
        wait_for(note.exists)
        signal.pthread_kill(main, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    entry = {"name": "own.py:stuck", "args": {"note": "note"}, "timeout": 1000}
    threading.Thread(target=interrupt).start()
    with opened(entry) as rewards, pytest.raises(KeyboardInterrupt):
        rewards.submit(episodes(["a"]), 0).result()
    signal.signal(signal.SIGINT, previous)
    wait_for(lambda: all(map(has_ended, note.read_text().split())))


def test_the_functions_end_with_a_run_that_is_killed():
    program = """
from jaxtrain.training.rl.reward_worker import Call, ProcessWorker, RewardConfig
entry = RewardConfig(name="own.py:stuck", args={"note": "note"}, timeout=1000)
ProcessWorker({"stuck": entry}, []).run(["stuck"], Call({"completions": ["a"]}, {}))
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[4])}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as run:
        try:
            wait_for(Path("note").exists)
            pids = Path("note").read_text().split()
            assert not any(map(has_ended, pids))
        finally:
            run.kill()
    wait_for(lambda: all(map(has_ended, pids)))


def test_a_programs_own_function_shares_its_variables_and_is_abandoned_if_it_hangs(
    monkeypatch, caplog
):
    seen, released = [], threading.Event()

    def given(completions):
        seen.extend(completions)
        if "hang" in completions:
            released.wait()
        if "alarm" in completions:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return [*map(len, completions)]

    with pytest.raises(UserError, match="assign it to a name"):
        as_overrides({"grpo.rewards": [given]})
    monkeypatch.setattr(sys.modules["__main__"], "given", given, raising=False)
    assert as_overrides({"grpo": {"rewards": [given, {"name": episodes}]}}) == [
        f'grpo.rewards=["__main__:given", {{"name": "{__name__}:episodes"}}]'
    ]
    with opened({"name": "__main__:given", "timeout": 0.5}) as rewards:
        scores = rewards.submit(episodes(["ab", "hang"], ["alarm"]), 0).result()
    np.testing.assert_equal(scores.total, [2, NAN, NAN])
    assert "timeout of 0.5 s" in caplog.text and "name it as file.py:function" in caplog.text

    # The interpreter's exit waits for every thread that is no daemon.
    before = set(threading.enumerate())
    with opened({"name": "__main__:given", "timeout": 1000}) as rewards:
        seen.clear()
        rewards.submit(episodes(["hang"]), 0)
        wait_for(lambda: seen)
    wait_for(lambda: all(thread.daemon for thread in set(threading.enumerate()) - before))
    released.set()


def test_a_script_that_its_own_config_names_does_not_start_itself_again():
    Path("script.py").write_text("import jaxtrain\njaxtrain.train('no-config')")
    with pytest.raises(UserError, match=r"script.py:f cannot be imported: it starts a run.*__main"):
        user_code.find("grpo.rewards", "script.py:f")
    user_code.refuse_while_importing()


def test_a_wrong_name_is_refused_before_any_batch():
    with pytest.raises(UserError, match="has no lenght; did you mean length"):
        opened("own.py:lenght")
    with pytest.raises(UserError, match=r"set grpo\.environment"):
        opened("environment")
    for entry, message in [
        ("exact_mach", "did you mean exact_match"),
        ({"weight": 2}, "one of name and model"),
        ({"model": "org/judge", "timeout": 3}, "timeout is for a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            RewardConfig.model_validate(entry)


@pytest.mark.parametrize(
    ("found", "args", "message"),
    [
        (lambda completions, solution: 0, {}, r"needs solution.*\['answer'\]"),
        (lambda completions: 0, {"scale": 1}, "no parameter scale"),
        (lambda prompt, completion: 0, {}, r"write it as function\(prompts, completions"),
        (3, {}, "it is a int"),
    ],
)
def test_a_function_that_could_not_be_called_is_refused(found, args, message):
    with pytest.raises(UserError, match=message):
        RewardFunction(found, args, ["answer"])


def test_scores_are_numbers_or_none_in_any_sequence():
    assert as_scores(np.array([[1], [2]]), 2) == [1, 2]
    assert as_scores((x for x in [True, np.float32(0.5), None]), 3) == [1, 0.5, None]
    for wrong in (None, 1.0, "11", {0: 1, 1: 1}, [1], ["1", "1"], np.ones((2, 2)), [1, -np.inf]):
        with pytest.raises(UserError, match="it returned"):
            as_scores(wrong, 2)


@pytest.mark.torch
@pytest.mark.sweep("trl")
@pytest.mark.parametrize("library", ["trl"])
def test_trls_own_rewards_run_by_their_import_paths(library, caplog):
    Path("tensors.py").write_text(
        "import torch\ndef ones(completions):\n    return torch.ones(len(completions)).bfloat16()"
    )
    texts = r"<think>a</think>$\boxed{\frac{1}{2}}$", r"$\boxed{3}$"
    batch = episodes(texts, chat=True, solution="$0.5$")
    batch[1].ids = [0] * 9
    limits = {"max_completion_len": 10, "soft_punish_cache": 4}
    entries = [f"{library}.rewards:{name}_reward" for name in ("accuracy", "think_format")]
    entries += [{"name": f"{library}.rewards:get_soft_overlong_punishment", "args": limits}]
    with opened(*entries, "tensors.py:ones", columns=["solution"]) as rewards:
        scores = rewards.submit(batch, 0).result()
    assert [each.tolist() for each in scores.each.values()] == [[1, 0], [1, 0], [0, -0.75], [1, 1]]
    assert scores.extras and not [r for r in caplog.records if r.levelno >= logging.WARNING]


def test_a_sweep_of_grpo_runs_ranks_the_highest_reward_first():
    own = {"loss", "reward"}
    grpo = {*own, "reward_failures", "no_signal"}
    assert sweep._order(own, None, None) == ("loss", "min")
    assert sweep._order(grpo, None, None) == ("reward", "max")
    assert sweep._order({*grpo, "eval_reward"}, None, None) == ("eval_reward", "max")
    assert sweep._order(grpo, "rewards/math", None) == ("rewards/math", "max")
    assert sweep._order(grpo, "reward_failures", None) == ("reward_failures", "min")
    assert sweep._order(grpo, "reward", "min") == ("reward", "min")
