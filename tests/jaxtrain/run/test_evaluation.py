"""A run and its export are evaluated alike."""

import json

import pytest

from tests.support import exported, tiny


@pytest.mark.parametrize("objective", ["sft", "lm"])
def test_an_export_is_evaluated_as_its_run_is(tmp_path, succeed, objective):
    exported.write(tmp_path / "base")
    tiny.train(tiny.tuning_settings(tmp_path, "train.steps=1", f"train.objective={objective}"))
    succeed("export", tmp_path / "run", tmp_path / "out")
    if objective == "sft":
        data = tmp_path / "chats.json"
    else:  # The loss on a long document depends on the rows' length too.
        (data := tmp_path / "a.txt").write_text("The cat sat on the mat. " * 9)
    of_run, of_export = (
        json.loads(succeed("eval", tmp_path / name, f"data.eval={data}", "--json"))
        for name in ("run", "out")
    )
    assert of_export == pytest.approx(of_run, rel=1e-5)
    if objective == "sft":  # The 24 answers have 39 digits, and each has its end.
        assert of_export["tokens"] == 39 + 24


def test_an_export_of_dpo_is_not_scored_on_pairs_under_another_objective_unasked(tmp_path, command):
    exported.write(tmp_path / "out")
    (tmp_path / "out/jaxtrain.json").write_text(json.dumps({"objective": "dpo"}))
    pairs = tiny.write_chats(tmp_path / "pairs.json", pairs=True)
    code, _, errors = command("eval", tmp_path / "out", f"data.eval={pairs}")
    assert code == 2 and "evaluate the run, or give train.objective=sft" in errors


@pytest.mark.sweep("simpo")
@pytest.mark.parametrize("objective", ["orpo", "simpo"])
def test_an_export_with_no_reference_is_evaluated_with_its_runs_settings(
    tmp_path, succeed, command, objective
):
    exported.write(tmp_path / "base")
    more = ("train.steps=1", f"train.objective={objective}", f"{objective}.beta=0.7")
    tiny.train(tiny.tuning_settings(tmp_path, *more, pairs=True))
    succeed("export", tmp_path / "run", tmp_path / "out")
    data = f"data.eval={tmp_path / 'chats.json'}"
    of_run, of_export = (
        json.loads(succeed("eval", tmp_path / name, data, "--json")) for name in ("run", "out")
    )
    assert of_export == pytest.approx(of_run, rel=1e-5) and of_run["pairs"] == 24
    code, _, errors = command("eval", tmp_path / "run", data, "train.objective=kto")
    assert code == 2 and "holds the reference model" in errors
