"""What a user made is kept: by runs that are copied, moved, made longer or given other inputs."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain import RunError, UserError
from jaxtrain.report.page import write_report
from jaxtrain.run import builtin
from tests.support import exported, tiny


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.run_settings(tmp_path)
    # Beside other tests, a writer of low priority would hardly ever run.
    monkeypatch.setattr("jaxtrain.checkpoint.manager._lower_priority", lambda: None)


OFTEN = "checkpoint.every=2"


def config(*overrides):
    base = {
        "run": {"dir": "a"},
        "model": {"layers": 1, "dim": 8, "heads": 2},
        "data": {"train": "train.jsonl", "seq_len": 16},
        "train": {"steps": 4},
        "optimizer": {"name": "sgd"},
        "schedule": {"warmup_steps": 2},
        "checkpoint": {"every": None, "keep": 1, "slow_seconds": 300},
        "log": {"tensorboard": False},
    }
    return jaxtrain.load_config(base, overrides)


_STEPS = {}


def shared_step(run):
    """Runs of one model share their evaluation's program, and a random first state."""
    key = run.config.model_dump_json(include={"model", "lora"})
    if key not in _STEPS:
        step = _STEPS[key] = jaxtrain.build_step(run.config, run.mesh)
        if not run.config.model.pretrained:
            state = step.init({})
            step.init = lambda *_: state
    return _STEPS[key]


def train(loaded, *hooks, loss=lambda step: 4.0):
    """A whole run, whose steps report `loss` and compile nothing. Gives the step it began at."""
    with jaxtrain.open_run(loaded) as run:
        step = shared_step(run)
        numbers = iter(range(run.progress.step + 1, 2**31))

        def scripted(state, batch):
            value = np.array(loss(next(numbers)))
            facts = {"tokens": 1, "lr": 1.0, "grad_norm": 1.0, "skipped": ~np.isfinite(value)}
            return state, {"loss": value, **facts}

        hooks = [*run.hooks(step), *hooks]
        jaxtrain.fit(scripted, run.state(step), run.progress, run.batches(step), hooks)
    return run.progress.step


def own(folder, *overrides):
    return jaxtrain.load_config(f"{folder}/config.yaml", overrides)


def steps_in(store):
    return sorted(int(path.name) for path in Path(store).iterdir() if path.name.isdigit())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def as_the_last_release_wrote(folder):
    record = json.loads((path := Path(folder, "run.json")).read_text())
    for key in ("asked", "assets", "eval_data", "kept", "last_step", "path"):
        record.pop(key, None)
    for key in ("warmup_ratio", "offset"):
        del record["config"]["schedule"][key]
    path.write_text(json.dumps(record))
    Path(folder, "config.yaml").write_text(json.dumps(record["config"]))


def refused(loaded, message):
    with pytest.raises(UserError, match=re.escape(message)), jaxtrain.open_run(loaded):
        pass


@pytest.mark.parametrize("is_old", [False, True])
def test_a_copied_or_moved_run_goes_on_where_it_lies(is_old):
    train(config())
    if is_old:
        as_the_last_release_wrote("a")
    Path("a/wandb").mkdir()
    Path("a/wandb/id").write_text("the original's")
    shutil.copytree("a", "US$copy")
    before = contents("a")
    assert train(own("US$copy", "train.steps=8")) == 4
    assert contents("a") == before and steps_in("US$copy/checkpoints") == [4, 8]
    assert not Path("US$copy/wandb/id").exists()
    Path("a").rename("moved")
    assert train(own("moved", "train.steps=6")) == 4
    assert Path("moved/wandb/id").exists() and not Path("a").exists()
    assert own("moved", "run.dir=other").run.dir == "other"
    Path("child.yaml").write_text("extends: US$copy/config.yaml")
    assert jaxtrain.load_config("child.yaml").run.dir == "US$$copy"
    (path := Path("moved/config.yaml")).write_text(path.read_text().replace("moved", "edited"))
    assert own("moved").run.dir == "edited"


def test_a_run_resumes_though_its_former_folder_cannot_be_looked_into():
    train(config())
    record = json.loads(Path("a/run.json").read_text())
    # Root may enter any folder, so a name that is too long stands for another user's home.
    Path("a/run.json").write_text(json.dumps(record | {"path": "/" + "x" * 300}))
    assert train(own("a", "train.steps=5")) == 4


def test_checkpoints_elsewhere_follow_a_move_and_are_not_shared_with_a_copy(tmp_path):
    train(config(f"checkpoint.dir={tmp_path}/big"))
    shutil.copytree("a", "copy")
    refused(own("copy", "train.steps=8"), "copy that folder too, and set checkpoint.dir")
    shutil.copytree("big", "bigger")
    assert train(own("copy", "train.steps=8", f"checkpoint.dir={tmp_path}/bigger")) == 4
    Path("a").rename("moved")
    assert train(own("moved", "train.steps=6")) == 4
    assert (steps_in("big"), steps_in("bigger")) == ([4, 6], [4, 8])
    refused(config(f"checkpoint.dir={tmp_path}/big"), f"belongs to the run in {tmp_path}/moved")
    # As on another machine, while the run is saving.
    shutil.rmtree("moved")
    Path("big/8.partial-a").mkdir()
    refused(config("run.dir=moved", f"checkpoint.dir={tmp_path}/big"), "put its folder back")
    assert Path("big/8.partial-a").exists() and not Path("moved/run.json").exists()


def test_checkpoints_inside_the_folder_go_with_it_and_linked_ones_are_not_shared(tmp_path):
    train(config(f"checkpoint.dir={tmp_path}/a/saved"))
    shutil.copytree("a", "copy")
    assert train(own("copy", "train.steps=8")) == 4
    assert (steps_in("a/saved"), steps_in("copy/saved")) == ([4], [4, 8])
    train(config("run.dir=b"))
    Path("b/checkpoints").symlink_to(Path("b/checkpoints").rename("big").absolute())
    shutil.copytree("b", "linked", symlinks=True)
    refused(own("linked", "train.steps=8"), "whose checkpoints this run would delete")


def test_a_moved_run_resumes_from_its_hosts_own_level(tmp_path):
    level = f"checkpoint.memory={{dir: {tmp_path}/shm, every: 1}}"
    with pytest.raises(KeyboardInterrupt):
        train(config(level), tiny.Crash(4))
    Path("a").rename("moved")
    assert train(own("moved")) == 3 and not list(Path("shm").iterdir())


@pytest.mark.parametrize("length", ["train.steps", "train.epochs"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_finished_runs_last_checkpoint_is_kept_for_good(length, is_old):
    train(config(f"{length}=1"))
    (first,) = steps_in("a/checkpoints")
    if is_old:
        as_the_last_release_wrote("a")
    train(config(f"{length}=2"))
    if is_old:
        as_the_last_release_wrote("a")
    train(config(f"{length}=3"))
    assert steps_in("a/checkpoints")[0] == first and len(steps_in("a/checkpoints")) == 3


def test_a_run_that_diverges_fails_and_keeps_the_checkpoint_from_before(succeed):
    def loss(step):
        return 4.0 if step <= 4 else 112.0

    # Step 4's checkpoint has the weights whose loss was 112.
    advice = "is 112 at step 10; use a/checkpoints/2, from before that"
    with pytest.raises(KeyboardInterrupt):
        train(config("train.steps=10", OFTEN), tiny.Crash(7), loss=loss)
    for _ in range(2):
        with pytest.raises(RunError, match=advice) as failure:
            train(config("train.steps=10", OFTEN), loss=loss)
        assert failure.value.exit_code == 2 and steps_in("a/checkpoints") == [2, 10]
    assert train(config("train.steps=10", OFTEN, "faults.loss_rise=null")) == 10
    assert "a/checkpoints/2 is from before that" in succeed("export", "a", "out")


def test_a_divergence_that_lasts_stops_a_long_run_and_is_retried_once(monkeypatch):
    monkeypatch.setattr("jaxtrain.training.divergence._PATIENCE", 3)
    loaded = config("train.steps=999")
    # As on a GPU, whose rounding differs, the second attempt diverges at another step.
    for last_good, code in ((6, 1), (5, 2)):
        message = rf"is 112 at step {last_good + 5} .*loss_rise=null.* from step {last_good} on"
        with pytest.raises(RunError, match=message) as failure:
            train(loaded, loss=lambda step, n=last_good: 4.0 if step <= n else 112.0)
        assert failure.value.exit_code == code


def test_the_last_checkpoint_of_a_plateau_outlasts_a_divergence():
    def loss(step):
        return 4.0 if step <= 3 else 6.0 if step <= 7 else 112.0

    with pytest.raises(RunError, match="diverged"):
        train(config("train.steps=10", OFTEN), loss=loss)
    assert steps_in("a/checkpoints") == [2, 6, 10]


def test_a_finished_run_that_really_blows_up_in_one_more_step_fails():
    settings = ("data.eval=eval.jsonl", "optimizer.lr=3e3", "schedule.name=constant")
    train(config(*settings), loss=lambda _: np.log(256))
    with pytest.raises(UserError, match="use a/checkpoints/4, from before that"):
        builtin.train(config(*settings, "train.steps=5"))
    first, last = tiny.metric(Path("a"), "eval_loss")
    assert first < 6 and last > 100 and steps_in("a/checkpoints") == [4, 5]


def test_a_run_that_skipped_many_steps_fails():
    with pytest.raises(RunError, match="4 of 9 steps were skipped"):
        train(config("train.steps=9"), loss=lambda step: 4.0 if step % 2 else np.nan)


def test_a_users_own_files_outlast_a_run_and_its_report():
    mine = ("pipeline.json", "report.html", "pretrained.json", "tensorboard/events", "profile/x")
    for path in (Path("a", name) for name in mine):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"name": "mine"}')
    before = contents("a")
    with pytest.raises(KeyboardInterrupt):
        train(config(), tiny.Crash(1))
    Path("a/assets/notes.txt").write_text("mine")
    train(config())
    with pytest.raises(UserError, match="is no jaxtrain report"):
        write_report(["a"])
    assert before.items() <= contents("a").items() and Path("a/assets/notes.txt").exists()
    assert write_report(["a"], "b.html") == write_report(["a"], "b.html")


@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "metrics.jsonl", "goodput.jsonl", "hang.txt", ".lock", "run.json"),
        *("assets/x", "checkpoints/1", "wandb/id", "samples/0000500.png"),
    ],
)
def test_a_run_that_needs_the_name_of_a_users_file_is_refused(name):
    (path := Path("a", name)).parent.mkdir(parents=True)
    path.write_text(text := '{"format": 1}')
    with pytest.raises(UserError, match="jaxtrain run"), jaxtrain.open_run(config()):
        pass
    assert path.read_text() == text


def test_an_edited_eval_file_is_noticed_and_the_best_before_it_is_kept():
    class Score(jaxtrain.Hook):
        def is_due(self, step):
            return True

        def visit(self, state, progress):
            return {"score": {2: 1.0, 6: 0.5}.get(progress.step, 9.0)}

    rules = ("data.eval=eval.jsonl", "checkpoint.keep_best={metric: score}", OFTEN)
    train(config(*rules), Score())
    tiny.write_corpus(Path("eval.jsonl"), documents=2, seed=7)
    refused(config(*rules), "the content of data.eval has changed")
    train(config(*rules, "train.steps=10"), Score())
    changes = json.loads(Path("a/run.json").read_text())["changes"]
    assert {(c["step"], c["key"]) for c in changes} == {(5, "train.steps"), (5, "data.eval")}
    assert steps_in("a/checkpoints") == [2, 4, 6, 10]


def test_an_export_says_which_step_it_took_and_what_speaks_against_it(succeed):
    with pytest.raises(KeyboardInterrupt):
        train(config("train.steps=6", "checkpoint.keep=3", OFTEN), tiny.Crash(5))
    with Path("a/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "eval_loss": 3.0}\n{"step": 4, "eval_loss": 3.5}\n')
    assert succeed("export", "a", "out").splitlines() == [
        "out: model in float32, from step 4 of a",
        "The run is unfinished: its newest checkpoint is step 4 of 6.",
        "Step 2 had a better eval_loss: 3.0000, against 3.5000 at step 4. The best checkpoint is "
        "a/checkpoints/2, with 3.0000.",
    ]
    train(config("train.steps=6", "checkpoint.keep=3", OFTEN))
    assert len(succeed("export", "a/checkpoints/2", "best").splitlines()) == 1


def tuning(*overrides):
    base = ("model=null", "model.pretrained=base", "data.tokenizer=bytes")
    return config(*base, *overrides)


def test_new_weights_in_the_pretrained_folder_are_noticed(monkeypatch):
    exported.write(Path("base"))
    monkeypatch.setattr("jaxtrain.models.hf.provenance.fingerprint", lambda _: "misses the change")
    train(tuning("lora.rank=2"))
    refused(tuning("lora.rank=4"), "with lora.rank=2, and this one has lora.rank=4")
    (file := Path("base/model.safetensors")).write_bytes(file.read_bytes())
    assert train(tuning("lora.rank=2")) == 4
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", lambda *_: pytest.fail("they were read again"))
        assert train(tuning("lora.rank=2")) == 4
    weights = load_file(file)
    weights["model.norm.weight"][0] += 1
    save_file(weights, file)
    refused(tuning("lora.rank=2"), "began from other weights than model.pretrained=base has now")
    assert train(own("a", "run.dir=b", "run.start_from=a", "train.steps=6")) == 4
    assert train(own("b", "train.steps=8")) == 6
    file.unlink()
    index = {"weight_map": {"model.norm.weight": "deleted.safetensors"}}
    Path("base/model.safetensors.index.json").write_text(json.dumps(index))
    assert train(tuning("lora.rank=2", "train.steps=6")) == 4


def test_new_weights_on_the_hub_refuse_a_finished_run_and_let_a_longer_one_go_on(monkeypatch):
    def fetch(name, revision, file, if_cached):
        return path if (path := Path(commit, file).absolute()).exists() else None

    monkeypatch.setattr("jaxtrain.core.hub._fetch", fetch)
    exported.write(Path(commit := "first"))
    train(tuning())
    shutil.copytree("first", commit := "new readme")
    assert train(tuning()) == 4
    shutil.copytree("first", commit := "retrained")
    weights = load_file(file := "retrained/model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, file)
    refused(tuning(), "began from other weights than model.pretrained=base has now")
    assert train(tuning("train.steps=5")) == 4


@pytest.mark.parametrize("is_old", [False, True])
def test_a_runs_config_takes_the_settings_of_another_pretrained_model(is_old):
    exported.write(Path("base"))
    shutil.copytree("base", "other")
    settings = json.loads(Path("base/config.json").read_text()) | {"num_hidden_layers": 7}
    settings.pop("rope_parameters", None)
    Path("other/config.json").write_text(json.dumps(settings | {"rope_theta": 777.0}))
    with jaxtrain.open_run(tuning("model.dropout=0.25")):
        pass
    if is_old:
        as_the_last_release_wrote("a")
    model = own("a", "model.pretrained=other").model
    assert (model.rope_theta, model.layers, model.dropout) == (777, 7, 0.25)
    assert own("a").model == tuning("model.dropout=0.25").model


@pytest.mark.parametrize("is_old", [False, True])
def test_a_runs_config_brings_no_defaults_to_a_pretrained_model(is_old):
    shape = ("model.dim=32", "model.heads=4", "model.kv_heads=2", "model.mlp_dim=48")
    exported.write(Path("base"), "model.rope_theta=777", "model.norm_eps=1e-3")
    with jaxtrain.open_run(config(*shape)):
        pass
    if is_old:
        as_the_last_release_wrote("a")
    model = own("a", "model.pretrained=base").model
    assert (model.rope_theta, model.norm_eps, model.max_positions) == (777, 1e-3, 128)


def test_a_run_keeps_the_defaults_that_it_began_with():
    settings = ("model={family: deepseek_v3, layers: 1, dim: 32, heads: 2, experts: 2, top_k: 1}",)
    settings += ("islands.count=2",)
    with jaxtrain.open_run(config(*settings)) as run:
        assert run.config.model.balance_form == "deepseek"
    record = json.loads(Path("a/run.json").read_text())
    del record["config"]["model"]["balance_form"]
    record["config"]["islands"]["outer_momentum"] = 0.85
    Path("a/run.json").write_text(json.dumps(record))
    Path("a/metrics.jsonl").write_text('{"step": 1}')
    for load in (lambda: config(*settings), lambda: own("a")):
        with jaxtrain.open_run(load()) as run:
            found = run.config.model.balance_form, run.config.islands.outer_momentum
        assert found == ("switch", 0.85)
    reused = own("a", "run.dir=b")
    assert (reused.model.balance_form, reused.islands.outer_momentum) == ("deepseek", 0.6)


def rates(loaded):
    """The schedule's factor for each step that is left."""
    with jaxtrain.open_run(loaded) as run:
        last = run.config.train.steps
        return np.asarray(run.config.schedule.factor(np.arange(run.progress.step, last) + 1, last))


@pytest.mark.parametrize("steps", [1, 10, 20])
def test_a_short_run_of_a_bundled_config_reaches_its_rate(steps):
    schedule = jaxtrain.load_config("llama3-8b").schedule
    assert schedule.factor(np.arange(steps) + 1, steps).max() == 1


def test_the_warm_up_is_a_share_of_the_run_until_it_is_over():
    plain = ("schedule=null", "schedule.name=constant", "checkpoint.every=1")
    with pytest.raises(KeyboardInterrupt):
        train(config(*plain, "train.steps=100"), tiny.Crash(2))
    expected = [2 / 5, 3 / 5, 4 / 5, 1, 1]
    np.testing.assert_allclose(rates(own("a"))[:5], expected, 1e-6)
    np.testing.assert_allclose(rates(own("a", "run.dir=b", "run.start_from=a"))[:5], expected, 1e-6)
    assert rates(own("a", "train.steps=4"))[0] == 1
    assert rates(own("a", "train.steps=1280"))[0] == 2 / 64
    assert rates(own("a", "schedule.warmup_ratio=0.1"))[0] == 2 / 128
    assert rates(own("a", "schedule.warmup_steps=0"))[0] == 1
    as_the_last_release_wrote("a")
    assert rates(config(*plain, "train.steps=999", "schedule.warmup_ratio=0.5"))[0] == 1
    assert rates(config(*plain, "train.steps=5000"))[0] == 1
    assert rates(own("a"))[0] == 1


def test_a_trial_that_is_made_the_whole_run_warms_up_and_a_modest_extension_does_not():
    train(config("schedule=null", "schedule.name=constant"))
    with jaxtrain.open_run(own("a", "run.dir=b", "run.start_from=a", "train.steps=60")) as run:
        assert run.config.schedule.warmup_steps == 1
    assert rates(own("a", "train.steps=1280"))[0] == 5 / 64


def test_a_branch_on_new_data_has_a_whole_schedule_of_its_own():
    train(config())
    tiny.write_corpus(Path("new.jsonl"), seed=5)
    branch = ("run.dir=b", "run.start_from=a", "data.train=new.jsonl", "train.steps=10", OFTEN)
    loaded, expected = own("a", *branch, "schedule.name=linear"), [0.5, 1, 0.75, 0.5, 0.25, 0]
    np.testing.assert_allclose(rates(loaded), expected, 1e-6)
    with pytest.raises(KeyboardInterrupt):
        train(loaded, tiny.Crash(7))
    np.testing.assert_allclose(rates(own("b")), expected[2:], 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["sample={prompt: a, max_tokens: 1000000000}"], "sample.max_tokens"),
        (["train.epochs=1", "profile.start=50"], "profile.start=50 is after train.steps="),
        (["train.epochs=1", "averaging.start=50"], "which train.epochs=1 gives"),
        (["data.eval=eval.jsonl", "eval.every=4", "checkpoint.keep_best.metric=eval_los"], "mean"),
    ],
)
def test_a_mistake_that_shows_at_the_end_is_refused_before_the_first_step(settings, message):
    with pytest.raises(UserError, match=message):
        train(config(OFTEN, *settings), loss=lambda _: pytest.fail("a step was taken"))
