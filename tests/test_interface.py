"""What users' programs rely on. A line here may gain an optional parameter, and lose nothing."""

import inspect
import re
import subprocess
from functools import reduce

import pytest

import jaxtrain
from tests.support import tiny

SIGNATURES = """
Environment.reset(self, **columns)
Environment.step(self, message)
Hook.close(self)
Hook.is_due(self, step)
Hook.record(self, row)
Hook.start(self, state, progress)
Hook.visit(self, state, progress)
Hook.wrap(self, step)
Joint(embed, loss)
LoadedModel.encode(self, prompt, chat=False, *, images=None)
LoadedModel.evaluate(self, tasks, *, include_path=None, num_fewshot=None, limit=None, chat=False, \
samples=False, confirm_run_unsafe_code=False)
LoadedModel.generate(self, prompts, max_tokens=64, temperature=0.0, chat=False, *, images=None, \
top_k=None, top_p=None, min_p=None, repetition_penalty=1.0, stop=(), seed=0, adapter=None, \
batch_size=None, stream=False)
LoadedModel.logits(self, ids, *, images=None)
LoadedModel.save(self, folder, *, dtype=None, adapter=False)
LoadedModel.score(self, texts, *, images=None)
Mean(loss, weights=None)
Model.context(self, batch, keys, execution)
Model.embed(self, batch, context)
Model.head(self, hidden, context)
Model.kept_to_ends(self)
Model.observe(self, aux)
Model.run_block(self, block, hidden, context, layer)
Objective.denominators(self, batch)
Objective.prepare(self, batch)
Objective.score(self, outputs, batch)
Objective.sums(self, outputs, batch)
Progress(step=0, examples=0, tokens=0)
Reservoir(simulate, capacity, *, min_fill=None, reuse=1.0, simulations=None, workers=1, seed=0)
Reservoir.close(self)
Reservoir.load_state_dict(self, state)
Reservoir.state_dict(self)
Reservoir.take(self, count)
Run.batches(self, step)
Run.hooks(self, step)
Run.sample(self, step, state)
Run.state(self, step)
Run.summary(self)
Source.__getitem__(self, indices, /)
Source.__len__(self)
Step.__call__(self, state, batch)
Step.evaluate(self, state, batch)
Step.gradients(self, state, batch)
Step.model(self, state)
Step.score(self, state, batch)
Stream.load_state_dict(self, state, /)
Stream.state_dict(self)
Stream.take(self, count, /)
TokenObjective.prepare(self, batch)
build_step(config, mesh, *, model=None, objective=None, optimizer=None)
check(config, data=None, *, model=None, objective=None)
contrastive_losses(a, b, is_real=None, *, tile=1024)
exit_on_error()
fit(step, state, progress, batches, hooks)
load(model, overrides=(), *, average=False, adapters=None)
load_config(name, overrides=())
open_run(config, data=None, eval_data=None)
run_blocks(blocks, x, *extra)
start_process(cpu_devices=None)
start_recipe()
train(config, overrides=(), data=None, eval_data=None)
sweep(config, variants, overrides=(), data=None, eval_data=None, *, metric=None, mode=None)
""".strip().splitlines()
ATTRIBUTES = {
    "Completion": ("text", "ids", "logprobs", "finish_reason", "error"),
    "LoadedModel": ("module", "tokenizer", "config", "mesh"),
    "TrainResult": ("model", "metrics", "folder", "config", "summary", "sample"),
    "Config": ("run", "model", "data", "train", "optimizer", "eval"),
    "Objective": (
        "minimised",
        "frozen_models",
        "zero_at_start",
        "unit",
        "prepass",
        "skips_padding",
    ),
    "Run": ("config", "mesh", "progress", "data", "folder"),
    "RunError": ("exit_code",),
    "SweepResult": ("rows", "metric", "report"),
    "TrainState": ("step", "params", "buffers", "weights", "averaged"),
    "UserError": ("exit_code",),
}


def test_the_public_names_and_signatures_are_these():
    assert {re.match(r"\w+", line)[0] for line in SIGNATURES} | {*ATTRIBUTES} == {*jaxtrain.__all__}
    for line in SIGNATURES:
        name = line.partition("(")[0]
        found = inspect.signature(reduce(getattr, name.split("."), jaxtrain)).parameters.values()
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in found])
        assert f"{name}{plain}" == line
    for name, attributes in ATTRIBUTES.items():
        kind = getattr(jaxtrain, name)
        assert {*attributes} <= {*dir(kind), *inspect.get_annotations(kind)}


def test_the_recipes_import_nothing_else_of_jaxtrain():
    for path in (tiny.ROOT / "recipes").glob("*.py"):
        text = path.read_text()
        assert "from jaxtrain" not in text
        assert {*re.findall(r"jaxtrain\.(\w+)", text)} <= {*jaxtrain.__all__}


@pytest.mark.slow
def test_the_tutorial_runs_word_for_word(tmp_path):
    page = (tiny.ROOT / "docs/own-models.md").read_text()
    for name, text in re.findall(r"Save this as `(.*?)`:\n\n```\w+\n(.*?)```", page, re.S):
        assert len(text.splitlines()) < 40
        (tmp_path / name).write_text(text)
    env = tiny.users_environment()
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    done = subprocess.run(
        ["sh", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(tiny.metric(tmp_path / "runs/mine", "loss")) == 300
    assert "ccuracy" in (tmp_path / "runs/mine/report.html").read_text(encoding="utf-8")
    for run in ("mine", "named"):
        assert tiny.metric(tmp_path / "runs" / run, "eval_accuracy")[-1] > 0.9
