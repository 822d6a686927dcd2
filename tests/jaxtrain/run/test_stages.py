"""Training in stages: a tower is joined to a text model, and each run trains other parts."""

import runpy
import shutil
import sys
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxtrain
from jaxtrain import UserError
from jaxtrain.core.patterns import part_of
from jaxtrain.run.find_checkpoint import find_step
from tests.support import exported, moved, tiny, vlm, vocabulary


@pytest.fixture
def joined(tmp_path):
    """Overrides that join a published tower to a published text model."""
    vocabulary.write_tokenizer(tmp_path / "base")
    exported.write(tmp_path / "base", "model.vocab_size=265")
    vlm.write_tower("siglip", tmp_path / "tower")
    return [
        *("model=null", f"model.pretrained={tmp_path / 'base'}", f"run.dir={tmp_path / 'run'}"),
        f"model.vision.pretrained={tmp_path / 'tower'}",
        f"data.train={vlm.write_chats(tmp_path / 'chats', (1, 0, 1, 1))}",
        *("train.objective=sft", "train.steps=2", "data.seq_len=96"),
        *("data.eval_fraction=0", "schedule.warmup_steps=1"),
    ]


def stored(run, step):
    """A checkpoint's weights by the field that has them."""
    source, found = find_step(f"{run}/checkpoints/{step}"), {"params": {}, "frozen": {}}
    for path, field in source.fields().items():
        grid = source.grids[f"{field}/{path}"]
        found[field][path] = jax.ShapeDtypeStruct(grid.shape, grid.dtype)
    trained, frozen = source.read({"params": found["params"]}, {"frozen": found["frozen"]})
    return trained["params"], frozen["frozen"]


def test_the_recipe_trains_the_projector_and_then_everything(
    joined, tmp_path, monkeypatch, succeed
):
    captions = vlm.write_chats(tmp_path / "captions", (1, 1, 1, 1))
    groups = "optimizer.groups=[{match: tower, lr: 1e-4}]"
    own = [tiny.CONFIG, *joined, groups, "optimizer.weight_decay=0", "checkpoint.every=1"]
    own += ["averaging.name=swa"]
    monkeypatch.setattr(sys, "argv", ["join.py", *own, "--captions", str(captions)])
    monkeypatch.setattr(jaxtrain, "start_process", lambda _: None)
    recipe = partial(runpy.run_path, str(tiny.ROOT / "recipes/join.py"), run_name="__main__")
    with monkeypatch.context() as late:
        late.setattr(jaxtrain.Run, "stop_signal", 15)  # As if in the first stage's last step.
        with pytest.raises(SystemExit, match="143"):
            recipe()
    assert not (tmp_path / "run").exists()
    recipe()

    projector, rest = stored(tmp_path / "run-align", 2)
    assert {*map(part_of, projector)} == {"projector"}  # And so no row for <image>.
    first, idle = stored(tmp_path / "run", 2)
    np.testing.assert_equal(first | idle, projector | rest)
    # Adam's first step moves each weight by its rate, so the optimizer and the schedule are new.
    after = stored(tmp_path / "run", 3)[0]
    for path, rate in {
        "tower.patches": 1e-4,
        "projector.up": 1e-2,
        "blocks.0.mlp.up": 1e-2,
    }.items():
        change = np.abs(after[f"{path}.kernel"] - first[f"{path}.kernel"])
        np.testing.assert_allclose(np.median(change), rate, rtol=0.02)
    assert tiny.metric(tmp_path / "run", "step") == [3, 4]

    succeed("export", tmp_path / "run", tmp_path / "out")
    tensors = load_file(tmp_path / "out/model.safetensors")
    (name,) = (name for name in tensors if name.endswith("linear_1.weight"))
    last = stored(tmp_path / "run", 4)[0]["projector.up.kernel"]
    np.testing.assert_array_equal(tensors[name].T, last)


def test_a_text_run_gains_a_tower_and_adapters_and_keeps_its_trained_rows(joined, tmp_path):
    text = [*joined, "model.vision=null", f"data.train={tiny.write_chats(tmp_path / 'text.json')}"]
    token = "data.new_tokens=['+1?']"
    before = moved.train([*text, token, "train.freeze=embedding"])[1]
    later = [f"run.start_from={tmp_path / 'run'}", f"run.dir={tmp_path / 'next'}", "train.steps=4"]
    later = [*joined, token, *later, "lora.rank=2", "precision.frozen=int8"]
    state, last = moved.train(later)

    assert state.step == 2 and not np.any(jax.tree.leaves(state.optimizer)[0])
    assert {part_of(k) for k in state.params if "adapter" not in k} == {"projector"}
    table, rows = before.frozen["embedding.table"], before.params["embedding.token_adapter.table"]
    assert rows.any() and not state.params["embedding.token_adapter.table"].any()
    np.testing.assert_array_equal(
        state.frozen["embedding.table"][:266], [*table[:265], *(table[265] + rows)]
    )
    kernel = "blocks.0.mlp.up.kernel"
    np.testing.assert_allclose(state.frozen[kernel].unpacked(), before.params[kernel], atol=2e-3)
    published = load_file(tmp_path / "tower/model.safetensors")
    positions = published["vision_model.embeddings.position_embedding.weight"]
    np.testing.assert_array_equal(state.frozen["tower.positions"], positions)

    shutil.rmtree(tmp_path / "run")
    resumed = moved.train([*later, "train.steps=5"])[0]
    jax.tree.map(np.testing.assert_array_equal, resumed, last)


def test_a_new_projector_that_would_stay_random_is_refused(joined, tmp_path):
    with pytest.raises(UserError, match=r"the projector is new, and train\.freeze would leave it"):
        moved.train([*joined, "train.freeze=projector"])
    with pytest.raises(UserError, match="the data has no picture to train it on"):
        moved.train([*joined, f"data.train={tiny.write_chats(tmp_path / 'text.json')}"])


def test_adapters_on_weights_that_an_earlier_stage_trained_are_not_exported_alone(
    tmp_path, command
):
    exported.write(tmp_path / "base")
    moved.train(own := tiny.tuning_settings(tmp_path, "train.steps=1"))
    later = [f"run.start_from={tmp_path / 'run'}", f"run.dir={tmp_path / 'next'}", "train.steps=2"]
    moved.train([*own, *later, "lora.rank=2"])
    code, _, errors = command("export", tmp_path / "next", tmp_path / "out", "--adapter")
    assert code == 2 and "has trained weights of the base too" in errors
