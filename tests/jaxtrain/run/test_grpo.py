"""Whole runs under `grpo`."""

import signal

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.core.errors import UserError
from tests.support import rollouts, tiny

COMMAND = ["-m", "jaxtrain", "train", tiny.CONFIG]
PENDING = ["grpo.lag=1", "grpo.updates=2", "checkpoint.every=1", "checkpoint.keep=null"]
KEYS = ("step", "loss", "grad_norm", "reward", "entropy", "clipped", "eval_reward")

KILLED = """
import os, pathlib, signal, sys, time
from jaxtrain import cli
from jaxtrain.models.generation.engine import Engine
from jaxtrain.training.hooks import Log
from jaxtrain.training.step import Step

phase, saved = sys.argv.pop(1), pathlib.Path(sys.argv.pop(1))
kind, name = {"sampling": (Engine, "_decode"), "training": (Step, "__call__")}[phase]
work, record = getattr(kind, name), Log.record

def die(*arguments):
    work(*arguments)
    while not saved.exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)

def arm(self, row):
    record(self, row)
    if row["step"] == int(saved.name):
        setattr(kind, name, die)

Log.record = arm
cli.main()
"""


def launch(folder, name, *more, command=COMMAND, code=0, **layout):
    settings = [*rollouts.run_settings(folder, name), *more]
    return tiny.finish(tiny.launch([*command, *settings], **layout), code)[0]


def assert_alike(found, expected, tolerance=0):
    for key in KEYS:
        values = tiny.metric(found, key), tiny.metric(expected, key)
        np.testing.assert_allclose(*values, rtol=0, atol=tolerance, err_msg=key)


def weights(run_dir):
    return jax.tree.leaves(jax.device_get(jaxtrain.load(run_dir).module))


@pytest.mark.parametrize("settings", [PENDING, PENDING[2:]], ids=["pending", "plain"])
@pytest.mark.sweep("plain")
def test_kills_and_layouts_change_no_completion(settings, tmp_path):
    """Under `PENDING`, step 2 leaves episodes that await rewards, and step 3 a batch as well."""
    launch(tmp_path, "whole", *settings)
    whole, sampled = tmp_path / "whole", rollouts.sampled(tmp_path, "whole")
    completions = [tuple(ids) for call in sampled for _, ids in call]
    assert len({*completions}) == len(completions)
    assert max(tiny.metric(whole, "sampler_gap")[:2]) < 1e-5 < min(tiny.metric(whole, "grad_norm"))

    for phase, step in {"sampling": 2, "training": 3}.items():
        killed = ["-c", KILLED, phase, tmp_path / f"killed/checkpoints/{step}", *COMMAND[2:]]
        launch(tmp_path, "killed", *settings, command=killed, code=-signal.SIGKILL)
    assert "Resuming from step 3" in launch(tmp_path, "killed", *settings)
    assert_alike(tmp_path / "killed", whole)
    np.testing.assert_equal(weights(tmp_path / "killed"), weights(whole))
    shown = [
        (tmp_path / name / "samples/rollouts.jsonl").read_text() for name in ("killed", "whole")
    ]
    assert shown[0] == shown[1]

    recipe = [tiny.ROOT / "recipes/pretrain.py", tiny.CONFIG]
    launch(tmp_path, "two", *settings, "mesh.tensor=2", command=recipe, processes=2, devices=2)
    assert rollouts.sampled(tmp_path, "two") == sampled
    assert_alike(tmp_path / "two", whole, 1e-4)

    launch(tmp_path, "four", *settings, f"run.start_from={tmp_path}/two/checkpoints/3", devices=4)
    later = rollouts.sampled(tmp_path, "four")
    assert len(later) > 1 and later == sampled[-len(later) :]
    losses = tiny.metric(tmp_path / "four", "loss"), tiny.metric(whole, "loss")[3:]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.dropout=0.1"], "model.dropout=0.1 would make the trainer disagree"),
        (["lora={dropout: 0.1}"], "lora.dropout=0.1"),
        (["model.family=mixtral", "model.capacity_factor=2"], "capacity_factor=null"),
        (["grpo.replay_routing=true"], "needs experts"),
        (["memory.stream=host"], "memory.stream=none"),
        (["islands={count: 2}"], "islands=null"),
        (["optimizer.name=zo_sgd"], "another optimizer"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tiny.config(*rollouts.run_settings(tmp_path), *settings)


def test_a_run_is_judged_by_its_reward_and_not_by_its_loss(tmp_path):
    settings = [*rollouts.run_settings(tmp_path), "rollback={}", "checkpoint.keep_best={}"]
    config = tiny.config(*settings)
    assert config.faults.loss_rise is None and config.rollback.spike_sigmas is None
    best = config.checkpoint.keep_best
    assert (best.metric, best.mode) == ("eval_reward", "max")
    assert tiny.config(*settings, "faults.loss_rise=2").faults.loss_rise == 2
