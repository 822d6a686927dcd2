"""Whole runs on records with pictures."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxtrain.config import auto
from jaxtrain.config.schema import amend
from jaxtrain.config.trained import frozen_weights
from jaxtrain.core.errors import UserError
from jaxtrain.data.given_records import Records
from jaxtrain.data.sampler import in_order
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.pretrained import why_no_pictures
from jaxtrain.run.changes import changes, with_former_defaults
from jaxtrain.run.picture_token import with_picture_token
from jaxtrain.run.sources import abstract_batch, prepare_data
from tests.support import tiny, vlm


def test_a_joined_tower_trains_and_resumes_to_the_same_bits(tmp_path):
    chats = vlm.write_chats(tmp_path, (0, 1, 3, 1, 2, 0, 1, 1) * 2)
    held_out = vlm.write_chats(tmp_path / "held", (2, 0))
    shared = [vlm.section(layers=1, deepstack_layers=[]), "model.layers=1", "model.vocab_size=null"]
    shared += [f"data.train={chats}", f"data.eval={held_out}", "data.seq_len=96", "mesh.data=1"]
    shared += ["train.objective=sft", "train.steps=4", "checkpoint.every=2", "log.every=1"]

    def train(name, *more, hooks=()):
        return tiny.train([*shared, f"run.dir={tmp_path / name}", *more], *hooks)

    whole = train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("broken", hooks=[tiny.Crash(3)])
    for change, error in [
        ("data.patches=256", "data.patches=128, and this one has data.patches=256"),
        ("model.vision.max_pixels=256", "on other tokens or examples"),
    ]:
        with pytest.raises(UserError, match=error):
            train("broken", change)
    resumed = train("broken")
    jax.tree.map(np.testing.assert_array_equal, resumed.weights, whole.weights)
    for key in ("loss", "eval_loss"):
        assert tiny.metric(tmp_path / "broken", key) == tiny.metric(tmp_path / "whole", key) != []

    vlm.picture(99, vlm.SIZES[1]).save(tmp_path / "1.png")
    with pytest.raises(UserError, match="on other tokens or examples"):
        train("broken", "train.steps=5")


def test_a_programs_records_give_batches_of_the_abstract_shape_to_the_last(tmp_path):
    records = [
        {"messages": vlm.chat(count), "images": [vlm.picture(seed) for seed in range(count)]}
        for count in (0, 1, 3)
    ]
    config = tiny.config(vlm.section(), "model.vocab_size=null", "data.seq_len=null")
    given = Records.of_list("data", records[:2]), Records.of_list("eval_data", records[2:])
    config, corpus = prepare_data(config, *given)
    assert (config.model.vision.token, config.data.new_tokens) == (256, ("<image>",))
    like = jax.tree.map(lambda x: (x.shape, x.dtype), abstract_batch(config, corpus, 4))
    for source in (corpus.source(0, 1), in_order(corpus.eval, len(corpus.eval))):
        assert jax.tree.map(lambda x: (x.shape, x.dtype), source(np.arange(4))) == like


@pytest.mark.parametrize("template", [None, "{{ messages[0].content + '' }}"])
def test_a_new_qwen_tower_takes_the_tokens_that_qwens_tokenizer_has(template, tmp_path):
    vlm.write("qwen3_vl", tmp_path)
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    data = with_picture_token(tiny.config(vlm.section(), f"data.tokenizer={tmp_path}")).data
    ids = load_tokenizer(data).encode_chat(vlm.chat(1)[:1])
    assert not data.new_tokens and [i for i in ids if i >= vlm.IMAGE_TOKEN] == [267, 265, 268]


def prepared(*settings, given=()):
    tower = vlm.section(), "model.vocab_size=null", "data.seq_len=null", "train.objective=sft"
    return prepare_data(tiny.config(*tower, *settings), *given)


def test_a_tower_that_only_held_out_pictures_reach_is_frozen(tmp_path):
    text, shown = vlm.write_chats(tmp_path / "a", (0, 0)), vlm.write_chats(tmp_path, (1, 2))
    paths = {"embedding", "tower.positions", "projector.up.kernel"}
    config, _ = prepared(f"data.train={text}", f"data.eval={shown}")
    assert config.data.patches
    assert frozen_weights(config, paths) == paths - {"embedding"}
    assert not frozen_weights(prepared(f"data.train={shown}", f"data.eval={text}")[0], paths)


@pytest.mark.parametrize("key", ["patches=128", "image_folder=.", "image_urls=true"])
def test_keys_for_pictures_are_refused_if_none_is_found(key, tmp_path):
    text = vlm.write_chats(tmp_path, (0, 0))
    with pytest.raises(UserError, match=f"data.{key[:7]}.* is for pictures, and no record has"):
        prepared(f"data.train={text}", f"data.{key}")
    with pytest.raises(UserError, match="is for pictures, and the model has no vision tower"):
        prepared(f"data.train={text}", f"data.{key}", "model.vision=null")


def test_a_runs_copy_of_records_has_their_pictures_and_the_token_is_no_target(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    records = [*map(json.loads, vlm.write_chats(tmp_path, (1,)).read_text().splitlines())]
    given = Records.of_list("data", [*records, {"messages": vlm.chat(0, answer="a<image>b")}])
    config, corpus = prepared(given=[given])
    batch = corpus.train(np.arange(len(corpus.train)))
    assert sorted(batch.targets[batch.weights > 0]) == [*b"1ab", 255, 255]
    assert (batch.targets == config.model.vision.token).sum() == 6 + 1
    (copy := tmp_path / f"run/records/train-{given.digest}.jsonl").parent.mkdir(parents=True)
    assert prepared(f"data.train={shutil.copy(given.path, copy)}")[1].digest == corpus.digest


@pytest.mark.slow
def test_a_data_sets_ignored_pictures_change_nothing(tmp_path):
    datasets = pytest.importorskip("datasets")
    text = datasets.Dataset.from_list([{"prompt": "a", "completion": "b"}] * 2)
    shown = text.add_column("image", [{"bytes": b"broken", "path": None}] * 2)
    shown = shown.cast_column("image", datasets.Image())
    plain, ignoring = (prepared("data.ignore=[image]", given=[x])[1] for x in (text, shown))
    assert ignoring.digest == plain.digest
    assert ignoring.sources[0].parts[0].store.path == plain.sources[0].parts[0].store.path


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_run_from_before_towers_were_loaded_goes_on_without(name, tmp_path):
    vlm.write(name, tmp_path)
    config = tiny.config("model=null", f"model.pretrained={tmp_path}")
    recorded = auto.dump(config)
    assert with_former_defaults(config, {"config": recorded}).model.vision
    for key in ("vision", "mrope_section", "mrope_interleaved"):
        recorded["model"].pop(key, None)
    del recorded["data"]["patches"]
    resumed = with_former_defaults(amend(config, data={"patches": 0}), {"config": recorded})
    assert resumed.model.vision is None and "model.vision={}" in why_no_pictures(resumed.model)
    assert not changes({"config": recorded}, resumed, {})
