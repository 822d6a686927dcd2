"""A run opens its teacher, refuses one that does not fit, and keeps the one it began with."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.checkpoint.reading import Checkpoint
from jaxtrain.config import backends
from jaxtrain.config.teacher import teachers_layout
from jaxtrain.core.errors import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.run.teacher import load_teacher, with_teacher
from tests.support import adapters, exported, quantised, tiny

BYTES = load_tokenizer(DataConfig())


def published(folder, *overrides):
    """A model that is wider than the student, with spare rows, and the student's tokenizer."""
    tensors = exported.write(folder, "model.dim=64", "model.vocab_size=272", *overrides)
    BYTES.save(folder)
    return tensors


def distilling(folder, teacher, *more, name="run"):
    own = ("train.objective=distill", f"distill.teacher={teacher}", "train.steps=4")
    return [*tiny.run_settings(folder, name), "data.eval=null", "data.eval_fraction=0", *own, *more]


def test_a_resume_and_a_branch_have_the_teacher_that_the_run_began_with(tmp_path):
    tensors = published(teacher := tmp_path / "teacher")
    whole = tiny.train(distilling(tmp_path, teacher, name="whole"))
    np.testing.assert_array_equal(
        whole.teacher["embedding.table"][:272], tensors["model.embed_tokens.weight"]
    )
    settings = distilling(tmp_path, teacher, "checkpoint.every=2")
    with pytest.raises(KeyboardInterrupt):
        tiny.train(settings, tiny.Crash(4))
    shutil.rmtree(teacher)
    published(teacher, "model.layers=2")
    origin = f"run.start_from={tmp_path / 'run/checkpoints/2'}"
    for each in (distilling(tmp_path, teacher, origin, name="branch"), settings):
        jax.tree.map(np.testing.assert_array_equal, tiny.train(each), whole)
    with pytest.raises(UserError, match=r"holds a run with distill\.teacher="):
        tiny.train([*settings, f"distill.teacher={tmp_path / 'whole'}"])

    last = Checkpoint.at(tmp_path / "run/checkpoints/4")
    assert not any("teacher" in name for name in last.grids)
    shutil.rmtree(teacher)
    jaxtrain.load(str(tmp_path / "run")).save(tmp_path / "export")

    # That student in turn is a teacher, whose float32 checkpoint is cast as it is read.
    more = ("train.dtype=bfloat16", "mesh.tensor=2")
    found, shapes = opened(distilling(tmp_path, tmp_path / "run", *more, name="next"))
    assert found.keys() == whole.params.keys()
    for name, weight in found.items():
        assert weight.sharding == shapes[name].sharding
        expected = np.asarray(whole.params[name]).astype("bfloat16" if weight.ndim > 1 else "f4")
        np.testing.assert_array_equal(np.asarray(weight), expected, strict=True)


def opened(settings):
    """The teacher's weights and their shapes."""
    config = with_teacher(tiny.config(*settings, "model.vocab_size=256"), BYTES)
    shapes = jaxtrain.build_step(config, config.build_mesh(jax.devices())).shapes.teacher
    return load_teacher(config, shapes), shapes


def test_a_teacher_may_be_an_adapter_and_a_quantised_one_stays_packed(tmp_path):
    published(base := tmp_path / "base")
    tensors = adapters.write(tmp_path / "adapter", base)
    found, _ = opened(distilling(tmp_path, tmp_path / "adapter"))
    (expected,) = (x for name, x in tensors.items() if "q_proj.lora_A" in name)
    np.testing.assert_allclose(found["blocks.0.attention.q.adapter.a"], expected.T, rtol=1e-6)
    quantised.fp8(base, (16, 16))
    found, _ = opened(distilling(tmp_path, base, "memory.stream=host"))
    assert is_packed(found["blocks.0.mlp.up.kernel"])


@pytest.mark.parametrize("student", ["llama", "mixtral"])
def test_a_kernel_that_fails_on_the_teachers_shapes_is_replaced(student, monkeypatch):
    teacher = tiny.config("model.family=mixtral", "model.dim=96", "model.vocab_size=256")
    config = tiny.config(f"model.family={student}", "train.dtype=float32").with_teacher(teacher)

    def attention(calls, _):
        is_tried = teacher.model.head_dim in [call.head_dim for call in calls]
        return "reference" if is_tried else "portable"

    def experts(shapes, **_):
        return "reference" if any(96 in shape for shape in shapes) else "auto"

    monkeypatch.setattr(backends, "choose_backend", attention)
    monkeypatch.setattr(backends.grouped_matmul, "check_backend", experts)
    mesh = config.build_mesh(jax.devices()[:1])
    execution = teachers_layout(backends.with_checked_backends(config, mesh), mesh).execution
    assert (execution.attention, execution.moe.kernel) == ("reference", "reference")


def swap_two_ids(folder):
    spec = json.loads((path := folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"A": 66, "B": 65}
    path.write_text(json.dumps(spec))


REFUSED = {
    "another vocabulary.* the id 65 is 'B'": swap_two_ids,
    r"no tokenizer\.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "has 8 positions": lambda folder: published(folder, "data.seq_len=8"),
    "set model.vocab_size=200": lambda folder: published(folder, "model.vocab_size=200"),
    "there is no folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_teacher_that_does_not_fit_is_refused_as_the_run_opens(message, tmp_path):
    published(tmp_path / "teacher")
    REFUSED[message](tmp_path / "teacher")
    config = tiny.config(*distilling(tmp_path, tmp_path / "teacher"))
    with (
        pytest.raises(UserError, match=f"^distill.teacher=.*{message}"),
        jaxtrain.open_run(config),
    ):
        pass
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sweep("float32", "bfloat16")
def test_a_check_passes_with_a_teacher(dtype, tmp_path):
    published(tmp_path / "teacher", "model.layers=2")
    more = ("model.layers=2", "mesh={pipeline: 2, data: 2}", "train.microbatches=2")
    settings = distilling(tmp_path, tmp_path / "teacher", *more, f"train.dtype={dtype}")
    report = jaxtrain.check(tiny.config(*settings))
    assert report.passed, str(report)
