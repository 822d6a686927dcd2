"""`jaxtrain.load`, and the model's logits, generation and saving."""

import json
import shutil
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxtrain
from jaxtrain.api.model import LoadedModel
from jaxtrain.core.batch import TextBatch
from jaxtrain.run.load_model import open_model
from tests.support import exported, own, tiny, vocabulary

pytestmark = pytest.mark.slow

MODEL = ("model.vocab_size=267", "model.layers=1", "model.max_positions=48")
IDS = np.random.default_rng(0).integers(267, size=(11, 13))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    vocabulary.write_tokenizer(folder)
    exported.write(folder, *MODEL)
    return folder


@pytest.fixture(scope="module")
def model(base):
    return jaxtrain.load(base)


def plain_logits(module, ids):
    """On one device, with no padding."""
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    batch = TextBatch(ids, ids, positions, 0 * ids, np.ones(ids.shape))
    return jax.jit(lambda module: module(batch))(jax.device_get(module))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_logits_are_the_forward_pass_for_any_batch_from_one_program(model, monkeypatch):
    expected = plain_logits(model.module, IDS)
    monkeypatch.setattr("jaxtrain.api.logits._TOKENS", 16)  # So 11 rows take several passes.
    for ids in (IDS, IDS[:1, :1].tolist(), IDS[:3, :7].astype(np.uint16), jax.device_put(IDS)):
        rows, length = np.shape(ids)
        np.testing.assert_allclose(model.logits(ids), expected[:rows, :length], atol=1e-5)
    assert model._logits._program._cache_size() == 1


@pytest.mark.sweep("context", "expert", "data")
@pytest.mark.parametrize(
    ("axis", "settings"),
    [
        pytest.param("context", [], id="context"),
        pytest.param("expert", ["model.family=mixtral", "model.experts=4"], id="expert"),
        pytest.param("data", ["model.family=gpt2", "model.kv_heads=null"], id="data"),
    ],
)
def test_logits_are_the_same_on_any_mesh(axis, settings, tmp_path):
    exported.write(tmp_path, *MODEL, "data.seq_len=48", *settings)
    model = jaxtrain.load(tmp_path, {"mesh": {axis: 2, "tensor": 2}})
    ids = IDS[:3].repeat(3, axis=1)  # They are padded to more than the model's positions.
    np.testing.assert_allclose(model.logits(ids), plain_logits(model.module, ids), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.logits([1, 2]), r"\[batch, length\]; found int64\[2\]"),
        (lambda m: m.logits([[1.0]]), "must be integers"),
        (lambda m: m.logits([[1, 2], [3]]), "pad them on the right"),
        (lambda m: m.logits([[1, 2], [3, 267]]), "token 267"),
        (lambda m: m.logits([[1, 2], [-1, 4]]), "token -1"),
        (lambda m: m.logits([[1] * 49]), "49 tokens, and the model 48"),
        (lambda m: m.generate("a", top_p=2), "^top_p should be less"),
        (lambda m: m.generate("a", batch_size=0), "^batch_size"),
        (lambda m: m.generate(None), "^prompts must be"),
        (lambda m: m.generate([[1] * 49, 2.5]), r"prompts\[0\] is refused: .* all the others"),
        (lambda m: m.generate(["a", "b"], stream=True), "one prompt"),
        (lambda m: m.generate("a", adapter="sql"), "no adapter 'sql'"),
        (lambda m: m.save("out", dtype="int8"), "^dtype must be"),
        (lambda m: jaxtrain.load(m.saved.name, {"optimizer.lr": 1}), "no effect here"),
    ],
)
def test_a_mistake_is_named(call, message, model):
    with pytest.raises(jaxtrain.UserError, match=message):
        call(model)


def test_every_form_of_a_prompt_gives_the_likeliest_tokens(model, caplog):
    messages = [{"role": "user", "content": "the"}]
    ids, chat_ids = model.tokenizer.encode("the cat"), model.encode(messages)
    prompts = ["the cat", np.array(ids), [1] * 49, messages, chat_ids, {"colour": "a"}]
    text, by_ids, long, chat, by_chat_ids, odd = model.generate(prompts, max_tokens=4)
    assert (text.ids, chat.ids) == (by_ids.ids, by_chat_ids.ids)
    assert (long.finish_reason, odd.finish_reason) == ("refused", "refused")
    assert f"prompts[2] is refused: {long.error}" in caplog.text and "48 positions" in long.error
    logits = jax.nn.log_softmax(model.logits([ids + text.ids])[0, len(ids) - 1 : -1])
    assert text.ids == logits.argmax(axis=1).tolist() and text.finish_reason == "length"
    np.testing.assert_allclose(text.logprobs, logits.max(axis=1), atol=1e-4)
    for alone, expected in (("the cat", text), (ids, text), (messages, chat)):
        assert [each.text for each in model.generate(alone, 4)] == [expected.text]
    assert "".join(model.generate("the", 4, chat=True, stream=True)) == chat.text
    assert model.generate([]) == []


def test_a_filter_draws_unless_a_temperature_of_0_is_given(model, monkeypatch):
    monkeypatch.setattr(model.writer, "write", lambda *given: [given[2].temperature])
    monkeypatch.setattr("jaxtrain.api.model._checked", max)
    options = {}, {"top_k": np.int64(5)}, {"min_p": 0.1, "temperature": 0.0}
    assert [model.generate("a", **each) for each in options] == [0, 1, 0]


def test_a_published_model_is_saved_as_it_is_held_after_its_folder_has_gone(
    base, tmp_path, succeed
):
    model = jaxtrain.load(source := shutil.copytree(base, tmp_path / "source"))
    succeed("export", source, tmp_path / "expected")
    shutil.rmtree(source)
    model.save(tmp_path / "same")
    assert files(tmp_path / "same") == files(tmp_path / "expected")

    (before,) = model.generate("the cat", 4)
    model.module.norm.scale.set_value(-model.module.norm.scale[...])
    model.save(tmp_path / "changed")
    assert model.generate("the cat", 4)[0].ids[0] != before.ids[0]
    old, new = (load_file(tmp_path / name / "model.safetensors") for name in ("same", "changed"))
    np.testing.assert_array_equal(new["model.norm.weight"], -old["model.norm.weight"])

    model.itself, dropped = model, weakref.ref(model)
    del model
    jaxtrain.load(base)
    assert dropped() is None


def test_a_command_s_model_keeps_no_weight_beside_its_writer(base, model):
    lazy = LoadedModel(open_model(str(base), (), ()))
    assert lazy.generate("the cat", 4) == model.generate("the cat", 4)
    assert lazy._module is None and model._module is not None


@pytest.mark.sweep("stacked", "pipeline", "offload", "quantised", "islands")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([], id="plain"),
        pytest.param(["lora.dora=true"], id="stacked"),
        pytest.param(["mesh.pipeline=2", "train.microbatches=2"], id="pipeline"),
        pytest.param(["memory.stream=disk"], id="offload"),
        pytest.param(["precision.frozen=int8", "averaging.name=ema"], id="quantised"),
        pytest.param(["islands={count: 2}"], id="islands"),
    ],
)
def test_a_result_s_model_is_the_run_s_even_once_that_is_deleted(
    settings, base, model, tmp_path, succeed
):
    if "mesh.pipeline=2" in settings:
        base = shutil.copytree(base, tmp_path / "base")
        exported.write(base, *MODEL, "model.layers=2")
    config = {"model": {"pretrained": base}, "train": {"steps": 2, "batch_size": 8}}
    config |= {"lora": {"rank": 2}, "optimizer": {"lr": 0.1}, "run": {"dir": tmp_path / "run"}}
    result = jaxtrain.train(config, settings, data=[{"text": "the cat sat " * 9}] * 8)
    loaded = jaxtrain.load(result.folder)
    with pytest.raises(jaxtrain.UserError, match=r"data\.tokenizer would be lost"):
        jaxtrain.load(result.folder, {"data.tokenizer": base}).save(tmp_path / "other")
    succeed("export", result.folder, tmp_path / "merged")
    succeed("export", result.folder, tmp_path / "adapter", "--adapter")
    if "memory.stream=disk" not in settings:
        shutil.rmtree(result.folder)
    for name, each in (("result", result.model), ("loaded", loaded)):
        for kind in ("merged", "adapter"):
            each.save(tmp_path / name / kind, adapter=kind == "adapter")
            assert files(tmp_path / name / kind) == files(tmp_path / kind)
    assert json.loads(files(tmp_path / "merged")["jaxtrain.json"])["step"] == 2
    logits = result.model.logits(IDS[:1])
    np.testing.assert_array_equal(logits, loaded.logits(IDS[:1]))
    np.testing.assert_allclose(logits, plain_logits(loaded.module, IDS[:1]), atol=1e-5)

    if "lora.dora=true" in settings:
        both = jaxtrain.load(base, adapters={"run": tmp_path / "adapter"})
        found = both.generate(["the cat"] * 2, 4, adapter=[None, "run"])
        expected = [each.generate("the cat", 4)[0] for each in (model, result.model)]
        np.testing.assert_allclose(*([r.logprobs for r in x] for x in (found, expected)), atol=1e-4)
        assert found[0].ids != found[1].ids


@pytest.mark.sweep("resnet")
@pytest.mark.parametrize("family", ["resnet"])
def test_an_image_model_has_a_module_and_no_text(family, tmp_path):
    own.write_images(tmp_path)
    settings = {"data.image_size": 8, "train.steps": 1, "train.batch_size": 8}
    settings |= {"train.objective": f"{tiny.ROOT}/recipes/classify.py:loss"}
    result = jaxtrain.train("classify", settings | {"run.dir": tmp_path / ".run"}, data=tmp_path)
    for model in (result.model, jaxtrain.load(result.folder)):
        assert model.module(np.zeros((2, 8, 8, 1), np.float32)).shape == (2, 3)
        with pytest.raises(jaxtrain.UserError, match=f"family {family}, and this is for language"):
            model.generate("a")
