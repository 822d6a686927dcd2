"""Whole runs under `grpo`."""

import json
import signal
from functools import cache
from itertools import count

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.errors import UserError
from jaxtrain.models.registry import FAMILIES
from jaxtrain.monitor.metrics import ROLLOUTS
from jaxtrain.run import builtin
from jaxtrain.run.changes import alters_scores, changes
from tests.support import adapters, exported, rollouts, tiny

COMMAND = ["-m", "jaxtrain", "train", tiny.CONFIG]
PLAIN = ("checkpoint.every=1", "checkpoint.keep=null")
PENDING = (*PLAIN, "grpo.lag=1", "grpo.updates=2")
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


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Gives the folder of a run on one device, which is named `run`."""

    @cache
    def train(*settings):
        folder = tmp_path_factory.mktemp("unbroken")
        launch(folder, "run", *settings)
        return folder

    return train


@pytest.fixture
def one_device(monkeypatch):
    build = jaxtrain.Config.build_mesh
    monkeypatch.setattr(jaxtrain.Config, "build_mesh", lambda self, some: build(self, some[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [PENDING, PLAIN], ids=["pending", "plain"])
@pytest.mark.sweep("plain")
def test_kills_in_sampling_and_in_training_change_no_bit(settings, unbroken):
    """Under `PENDING`, step 2 leaves episodes that await rewards, and step 3 a batch as well."""
    folder = unbroken(*settings)
    for phase, step in {"sampling": 2, "training": 3}.items():
        command = ["-c", KILLED, phase, folder / f"killed/checkpoints/{step}", *COMMAND[2:]]
        launch(folder, "killed", *settings, command=command, code=-signal.SIGKILL)
    assert "Resuming from step 3" in launch(folder, "killed", *settings)
    assert_alike(folder / "killed", folder / "run")
    np.testing.assert_equal(weights(folder / "killed"), weights(folder / "run"))
    shown = [(folder / name / ROLLOUTS).read_text() for name in ("killed", "run")]
    assert shown[0] == shown[1]


LAYOUTS = {
    "two processes, from step 3": (3, 2, 2, "mesh.tensor=2"),
    "two processes": (0, 2, 1, "mesh.data=2"),
    "four devices": (0, 1, 4, "train.microbatches=1"),
    "two stages": (0, 2, 1, "mesh.pipeline=2"),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sweep(*[*LAYOUTS][1:])
def test_the_recipe_samples_the_same_completions_on_any_layout(name, unbroken, tmp_path):
    start, processes, devices, layout = LAYOUTS[name]
    settings = (*PENDING, "model.layers=2") if "pipeline" in layout else PENDING
    folder, recipe = unbroken(*settings), [tiny.ROOT / "recipes/pretrain.py", tiny.CONFIG]
    more = [layout, f"run.start_from={folder}/run/checkpoints/{start}"] if start else [layout]
    launch(tmp_path, "run", *settings, *more, command=recipe, processes=processes, devices=devices)
    found, expected = rollouts.sampled(tmp_path), rollouts.sampled(folder)[:4]
    assert found == (expected[2:] if start else expected)
    # The third batch has a prompt of the first two, in a new epoch.
    completions = [tuple(ids) for call in expected for _, ids in call]
    assert len({*completions}) == len(completions) == 3 * 8 + 2
    losses = tiny.metric(tmp_path / "run", "loss"), tiny.metric(folder / "run", "loss")[start:]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)


@pytest.mark.usefixtures("one_device")
def test_the_sampler_has_the_present_adapter_and_the_reference_the_first(tmp_path):
    """Most of the random bytes are not UTF-8, so their text would give other ids."""
    exported.write(tmp_path / "base", "model.dropout=0.1", "model.attention_dropout=0.1")
    adapters.write(tmp_path / "adapter", tmp_path / "base")
    settings = [*rollouts.run_settings(tmp_path), "model=null", "data.tokenizer=bytes"]
    settings += [f"model.pretrained={tmp_path}/base", f"lora.init={tmp_path}/adapter"]
    settings += ["grpo.beta=0.1", "grpo.temperature=0.5", "optimizer.lr=0.1"]
    for steps in (3, 4):
        tiny.train([*settings, f"train.steps={steps}"])
    divergences = tiny.metric(tmp_path / "run", "kl")
    assert divergences[0] < 1e-9 and min(divergences[2:]) > 0.01
    assert max(tiny.metric(tmp_path / "run", "sampler_gap")) < 1e-4


class Table(nnx.Module):
    def __init__(self, rngs):
        self.logits = nnx.Embed(258, 258, rngs=rngs)

    def __call__(self, batch):
        return self.logits(batch.tokens)


class Poison(jaxtrain.Hook):
    """Makes the fifth step of the test not finite. It goes before the hook that samples."""

    steps = count(1)

    def __init__(self, run, step):
        pass

    def wrap(self, step):
        def take(state, batch):
            factor = np.float32(np.nan if next(self.steps) == 5 else 1)
            return step(state, batch._replace(weights=batch.weights * factor))

        return take


@pytest.mark.usefixtures("one_device")
def test_a_model_of_ones_own_goes_through_its_epochs_and_a_rollback(tmp_path):
    settings = [*rollouts.run_settings(tmp_path), *PENDING, "model=null", "train.steps=null"]
    settings += [f"model.factory={__name__}:Table", f"train.hooks=[{__name__}:Poison]"]
    settings += ["train.epochs=3", "rollback.margin=1", "train.max_skipped_steps=0"]
    settings += ["checkpoint={every: 1, keep: 1, keep_every: 3, keep_best: {}}", "eval.every=4"]
    run, step, state = builtin.train(tiny.config(*settings))
    # Of the 15 prompts, the second batch and the third, which has step 5, are skipped.
    assert tiny.metric(run.folder, "skipped") == [False] * 12
    assert run.progress[:2] == (3, 2) and "eval_reward" in run.summary()
    assert max(tiny.metric(run.folder, "grad_norm")) > 0
    rewards = dict(zip((4, 8, 12), tiny.metric(run.folder, "eval_reward"), strict=True))
    assert (run.folder / f"checkpoints/{max(rewards, key=rewards.get)}").exists()

    with pytest.raises(UserError, match=r"holds a run with grpo.beta=0"):
        tiny.train([*settings, "train.epochs=4", "grpo.beta=0.1"])
    with jaxtrain.open_run(tiny.config(*settings, "train.epochs=4")) as run:
        _, batch = next(run.batches(step))
        for use in (lambda: step(state, batch), lambda: batch.tokens):
            with pytest.raises(UserError, match=r"give run.batches\(step\) and those hooks"):
                use()


NAMES = [family.model_fields["family"].default for family in FAMILIES]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep(*NAMES)
@pytest.mark.usefixtures("one_device")
def test_the_trainer_agrees_with_the_sampler_on_every_family(name, tmp_path):
    """Its second step has new weights, and packed sequences. Experts replay their routing."""
    model = {"family": name, "layers": 2, "dim": 32, "heads": 4, "init_std": 0.1}
    fields = FAMILIES[NAMES.index(name)].model_fields
    model |= {"experts": 4, "top_k": 2, "expert_dim": 16} if "experts" in fields else {}
    model |= {"pattern": ["mamba2", "attention"]} if name == "hybrid" else {}
    settings = [*rollouts.run_settings(tmp_path), "model=null", f"model={json.dumps(model)}"]
    settings += ["train.steps=2", "data.eval=null", f"grpo.replay_routing={'experts' in model}"]
    tiny.train(settings)
    assert max(tiny.metric(tmp_path / "run", "sampler_gap")) < 1e-4
    assert min(tiny.metric(tmp_path / "run", "grad_norm")) > 0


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


@pytest.mark.parametrize(
    ("reward", "message"),
    [("format", ""), ("exact_match", "answer"), (f"{rollouts.REWARDS}:low_id", "low_id")],
    ids=["fine", "no such column", "no such function"],
)
@pytest.mark.sweep("fine", "no such function")
def test_prepare_tries_the_rewards(reward, message, command, tmp_path):
    settings = [*rollouts.run_settings(tmp_path), f"grpo.rewards=[{reward}]"]
    code, _, errors = command("prepare", tiny.CONFIG, *settings)
    assert code == (2 if message else 0) and message in errors


@pytest.mark.parametrize(
    ("objective", "change", "expected"),
    [
        ("grpo", "grpo.max_tokens=9", True),
        ("grpo", "grpo.temperature=0.5", True),
        ("grpo", "grpo.clip=0.1", False),
        ("distill", "distill.beta=1", True),
        ("distill", "optimizer.lr=0.1", False),
    ],
)
def test_the_best_checkpoints_are_ranked_anew_when_their_scores_mean_something_else(
    objective, change, expected
):
    section = {"grpo": "grpo.rewards=[format]", "distill": "distill.teacher=unused"}[objective]
    settings = f"train.objective={objective}", section, "checkpoint.keep_best={}"
    record, config = {"config": tiny.config(*settings).model_dump()}, tiny.config(*settings, change)
    assert any(alters_scores(each, config) for each in changes(record, config, {})) == expected


def test_a_run_is_judged_by_its_reward_and_not_by_its_loss(tmp_path):
    settings = [*rollouts.run_settings(tmp_path), "rollback={}", "checkpoint.keep_best={}"]
    config = tiny.config(*settings)
    assert config.faults.loss_rise is None and config.rollback.spike_sigmas is None
    best = config.checkpoint.keep_best
    assert (best.metric, best.mode) == ("eval_reward", "max")
    assert tiny.config(*settings, "faults.loss_rise=2").faults.loss_rise == 2
