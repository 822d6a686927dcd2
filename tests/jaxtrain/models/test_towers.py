"""The towers and projectors, alone and in a decoder. Others compare them with transformers'."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.config.prefixes import with_prefixes_of
from jaxtrain.core.batch import PADDING
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES, pictures_of
from jaxtrain.core.prefixes import is_distinct
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.linear import LoraAdapter
from jaxtrain.models.layers.weights import named_weights, names_of
from jaxtrain.models.towers.placing import FEATURES
from jaxtrain.training.shared_prefixes import SharedPrefixEngine
from tests.support import pictured, tiny, vlm

GEMMA4 = ("model.family=gemma4", "model.layer_embedding_dim=8", "model.window=8")
SGD = (
    "optimizer={name: sgd, lr: 0.3, clip_norm: null}",
    "schedule={name: constant}",
    "model.layers=1",
)
MODELS = {
    "qwen3_vl": pictured.settings(deepstack_layers=[0, 1]),
    "clip": pictured.settings("clip", skips_first=False, feature_layers=[0, -2]),
    "gemma3": pictured.settings("gemma3"),
    "siglip": (*pictured.settings("siglip", skips_first=True), *GEMMA4),
    "merged clip": pictured.settings("clip", merge=2, projector="merger", deepstack_layers=1),
    "stretched": pictured.settings(resize="stretch", min_pixels=256**2, max_pixels=4096**2),
}


def built(*settings):
    config = tiny.config(*settings)
    return config, nnx.jit(lambda: config.model.build(nnx.Rngs(0)))()


@pytest.mark.sweep("clip", "gemma3", "siglip", "merged clip", "stretched")
@pytest.mark.parametrize("name", MODELS)
def test_an_example_sees_its_own_earlier_pictures_and_no_others(name):
    config, model = built(*MODELS[name])
    examples = [(1,), (), (0, 3), (0, 7), (2,)]
    rows = [examples[:3], [(2,), (2,)], *([each] for each in examples)]
    batch = pictured.batch(config, rows)

    @jax.jit
    def both(model, batch):
        pictures = pictures_of(batch)
        features = model.encode_pictures(pictures, Execution())
        ready = {PICTURES: pictures._replace(pixels=None), FEATURES: features}
        return model(batch), model(batch._replace(extras=ready))

    logits, from_features = map(np.asarray, both(model, batch))
    np.testing.assert_array_equal(logits, from_features)
    alone = {each: logits[2 + at][batch.segments[2 + at] == 0] for at, each in enumerate(examples)}
    for row in range(2):
        expected = np.concatenate([alone[each] for each in rows[row]])
        np.testing.assert_allclose(logits[row][batch.segments[row] != PADDING], expected, atol=1e-5)
    # Pictures 3 and 7 have one size, and the same words around them.
    is_picture = pictures_of(batch).sources[4] != PADDING
    second = np.flatnonzero(is_picture & ~np.roll(is_picture, 1))[1]
    change = np.abs(alone[0, 3] - alone[0, 7]).max(axis=1)
    assert not change[:second].any() and change[second:].min() > 1e-3


def test_a_tower_changes_no_other_first_weight_and_no_later_key():
    @jax.jit
    def drawn():
        def of(*settings):
            model = tiny.config("model.layers=1", *settings).model.build(rngs := nnx.Rngs(0))
            weights = {k: w[...] for k, w in named_weights(model).items()}
            return weights | {"next": jax.random.key_data(rngs.params())}

        plain, seeing = of(), of(vlm.section(layers=1))
        return plain, {name: seeing[name] for name in plain}

    jax.tree.map(np.testing.assert_array_equal, *drawn())


def test_an_adapter_on_the_patch_embedding_starts_with_no_effect():
    config, model = built(*pictured.settings(feature_layers=0, deepstack_layers=[]))
    pictures, adapted = pictures_of(pictured.batch(config)), nnx.clone(model)
    layer = adapted.tower.patches
    layer.adapter = LoraAdapter(jax.numpy.ones((96, 1)), 16, names_of(layer.kernel), 1.0)
    features = jax.jit(lambda *each: [x.encode_pictures(pictures, Execution()) for x in each])
    np.testing.assert_allclose(*features(model, adapted), atol=1e-5)


@pytest.mark.sweep("llava")
@pytest.mark.parametrize("name", ["llava"])
def test_check_passes_on_the_pictures_of_a_later_stage(name, tmp_path):
    vlm.write(name, tmp_path / "base")
    settings = ["model=null", f"model.pretrained={tmp_path / 'base'}", "train.objective=sft"]
    settings += [f"data.train={vlm.write_chats(tmp_path)}", "data.eval_fraction=0", "train.steps=1"]
    settings += ["data.seq_len=128", "schedule.warmup_steps=0"]
    tiny.train([*settings, f"run.dir={tmp_path / 'first'}", "train.freeze=[tower, text]"])
    later = (f"run.start_from={tmp_path / 'first'}", "train.steps=2", "mesh.tensor=2")
    report = jaxtrain.check(tiny.config(*settings, *later))
    assert report.passed, report
    assert any(x.name.startswith("tower.") and x.size for x in report.differences["float32"])


@pytest.mark.sweep("diloco")
@pytest.mark.parametrize("name", ["diloco"])
def test_islands_with_one_plain_local_step_are_data_parallelism(name):
    def moves(*settings, devices):
        config = tiny.config(*pictured.settings(), *SGD, *settings)
        step = jaxtrain.build_step(config, config.build_mesh(jax.devices()[:devices]))
        first = jax.tree.map(np.array, (state := step.init()).params)
        state, _ = step(state, jax.device_put(pictured.batch(config), step.batch_sharding))
        return {k: np.asarray(state.params[k]) - first[k] for k in first if "k.bias" not in k}

    plain = "sync_every: 1, outer_lr: 1, outer_momentum: 0, exchange: float32"
    found = moves(f"islands={{name: {name}, count: 2, {plain}}}", devices=4)
    errors = tiny.relative_errors(found, moves(devices=1))
    assert all(error < 1e-3 for error in errors.values()), errors


def test_the_layers_past_the_last_that_is_read_are_not_trained():
    frozen = tiny.step(*pictured.settings("clip", layers=3, feature_layers=-3)).shapes.frozen
    parts = {re.match(r"tower\.(layers\.\d|norm)", name)[1] for name in frozen}
    assert parts == {"layers.1", "layers.2", "norm"}


@pytest.mark.parametrize(("frozen", "passes"), [("tower", 1), ("tower.layers.0", 2 + 3)])
def test_a_frozen_towers_blocks_get_no_gradients(frozen, passes):
    settings = pictured.settings("siglip", mlp_dim=56), ("train.scan=true", "model.layers=1")
    config = tiny.config(*settings[0], *settings[1], f"train.freeze={frozen}")
    step = jaxtrain.build_step(config, config.build_mesh(jax.devices()[:1]))
    text = step.lower(jax.device_put(pictured.batch(config), step.batch_sharding)).as_text()
    assert len(re.findall(r"dot_general.*[<x]56x", text)) == 2 * passes


def test_flops_count_the_real_patches_and_end_at_the_first_trained_layer():
    config = tiny.config(*pictured.settings())
    model = nnx.eval_shape(lambda: config.model.build(nnx.Rngs(0)))
    batch, sizes = pictured.batch(config, [[(0, 1)], [(2,), (2,)], [()]]), (8, 12, 16)
    tower = [name for name in named_weights(model) if name.startswith("tower.")]

    @jax.jit
    def added(batch):
        both = (batch, batch._replace(extras={}))
        works = [[model.work(each, frozen) for each in both] for frozen in ((), tower)]
        return [(a[key] - b[key]) for a, b in works for key in ("forward", "backward")]

    patches, pairs = sum(sizes), sum(n * n for n in sizes)
    embedding = 2 * patches * (2 * 3 * 4 * 4) * 16
    blocks = 2 * (2 * patches * (4 * 16 * 16 + 2 * 16 * 24) + 4 * 16 * pairs)
    mergers = 2 * 2 * (patches // 4) * (64 * 64 + 64 * 32)
    forward = embedding + blocks + mergers
    expected = [forward, 2 * forward - embedding, forward, 2 * mergers]
    np.testing.assert_allclose(added(batch), expected, rtol=1e-6)


def test_the_tower_counts_in_a_pipelines_first_stage():
    def layers(*settings):
        return tiny.step("model.layers=4", "mesh.pipeline=2", *settings, devices=2).plan.layers

    assert [*map(len, layers(*pictured.settings(dim=32)))] == [1, 3]
    assert [*map(len, layers(vlm.section(dim=32)))] == [2, 2]


def test_a_prefix_is_shared_only_as_far_as_its_pictures_are_the_same():
    batch = pictured.batch(tiny.config(*pictured.settings()), [[(2,), (2,)], [(2,), (6,)]])
    np.testing.assert_array_equal(*batch.tokens)
    assert is_distinct(batch).sum(axis=1).tolist() == [8, 8 + 6]


@pytest.mark.sweep("shared prefixes", "bfloat16")
@pytest.mark.parametrize("way", ["shared prefixes", "bfloat16"])
def test_the_gradients_stay_with(way):
    plain = tiny.config(*pictured.settings(), "train.batch_size=4")
    batch = pictured.batch(plain, [[(2,), (2,)], [(2,), (6,)], [(0, 1), (0, 3)], [()]])

    def gradients(config):
        step = jaxtrain.build_step(config, config.build_mesh(jax.devices()[:2]))
        assert isinstance(step.engine, SharedPrefixEngine) == bool(config.data.distinct_tokens)
        grads = step.gradients(step.init(), jax.device_put(batch, step.batch_sharding))[1]
        return {name: grad for name, grad in grads.items() if not name.endswith("k.bias")}

    narrow = tiny.config(*pictured.settings(), "train.batch_size=4", "train.dtype=bfloat16")
    other, bound = (narrow, 5e-2) if way == "bfloat16" else (with_prefixes_of(plain, batch), 1e-5)
    errors = tiny.relative_errors(gradients(other), gradients(plain))
    assert all(error < bound for error in errors.values()), errors


def test_a_mesh_must_divide_a_tower_only_if_it_runs():
    with pytest.raises(UserError, match=r"tensor=4 does not divide model\.vision\.heads=2"):
        tiny.step(*pictured.settings(), "mesh.tensor=4", devices=4)
    odd = {"dim": 12, "heads": 1, "mlp_dim": 7}
    frozen = tiny.step(vlm.section(**odd), "mesh.tensor=2", devices=2).shapes.frozen
    assert frozen["tower.layers.0.mlp.up.kernel"].sharding.is_fully_replicated


@pytest.mark.parametrize(
    ("tower", "keys", "message"),
    [
        ("qwen3_vl", {"dim": 12}, "needs a multiple of 4"),
        ("qwen3_vl", {"image_size": 3}, "at least a patch"),
        ("qwen3_vl", {"min_pixels": 600}, "is above model.vision.max_pixels"),
        ("qwen3_vl", {"skips_first": True}, "is for clip and siglip"),
        ("qwen3_vl", {"deepstack_layers": [1, 0]}, "must rise"),
        ("qwen3_vl", {"deepstack_layers": [2]}, "be below model.vision.layers=2"),
        ("qwen3_vl", {"resize": "pad"}, "min_pixels needs model.vision.resize=native"),
        ("qwen3_vl", {"projector": "mlp"}, "deepstack_layers needs model.vision.projector=merger"),
        ("siglip", {"resize": "native"}, "needs the tower qwen3_vl"),
        ("siglip", {"merge": 3}, "merge=3 does not divide"),
        ("clip", {"merge": 2, "skips_first": False}, "no class token"),
        ("clip", {"feature_layers": [-4]}, "from -3 to -1"),
        ("clip", {"feature_layers": []}, "must list hidden states"),
        ("gemma3", {"projector_bias": False}, "projector_bias needs"),
        ("gemma3", {"projector_activation": "relu"}, "projector_activation needs"),
    ],
)
def test_a_section_that_cannot_do_what_it_says_is_refused(tower, keys, message):
    with pytest.raises(UserError, match=message):
        tiny.config(vlm.section(tower, **keys))
