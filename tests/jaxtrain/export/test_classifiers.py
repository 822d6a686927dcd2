"""Reward models go from transformers' sequence classifiers, and back."""

import copy
import json

import numpy as np
import pytest

import jaxtrain
from jaxtrain.core.errors import UserError
from jaxtrain.export.padding import settle_padding
from jaxtrain.models.hf.classifier import CLASSIFIERS
from jaxtrain.models.registry import FAMILIES
from tests.jaxtrain.export.test_multimodal import WRAPPERS
from tests.support import adapters, classifiers, exported, published, tiny
from tests.support.vocabulary import write_tokenizer

PAD = 3
IDS = [[5, 9, PAD, 7, 11, 4, 30, 8, 21], [5, 9, PAD, 12], [6, 13, PAD]]
LAYOUT = ("mesh.data=-1",)
NAMES = [name for name in published.ONE_OF_EACH if published.MODELS[name][0] in CLASSIFIERS]


def assert_same_scores(ours, theirs):
    expected = classifiers.scores(theirs, classifiers.padded(IDS, PAD))
    np.testing.assert_allclose(ours.score(IDS), expected, atol=1e-4)


@pytest.mark.torch
@pytest.mark.sweep(*(name for name in NAMES if name != "gpt2"))
@pytest.mark.parametrize("name", NAMES)
def test_a_classifier_is_loaded_and_exported(name, tmp_path):
    theirs = classifiers.save(name, tmp_path / "theirs", pad_token_id=PAD)
    assert_same_scores(ours := jaxtrain.load(tmp_path / "theirs", LAYOUT), theirs)
    ours.save(tmp_path / "ours")
    again = published.load(tmp_path / "ours", classifiers.KIND)
    assert again.config.architectures == [type(theirs).__name__]
    assert_same_scores(ours, again)


@pytest.mark.torch
@pytest.mark.sweep("gemma3", "qwen3_5")
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_multimodal_classifier_is_exported_as_its_text_model(name, tmp_path):
    import transformers

    (kind, text), (wrapper, tower) = copy.deepcopy((published.MODELS[name], WRAPPERS[name]))
    text |= {"model_type": kind, "pad_token_id": PAD}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=tower)
    theirs = classifiers.save_config(config, tmp_path / "theirs")
    assert_same_scores(ours := jaxtrain.load(tmp_path / "theirs", LAYOUT), theirs)
    ours.save(tmp_path / "ours")
    assert_same_scores(ours, published.load(tmp_path / "ours", classifiers.KIND))


@pytest.mark.torch
def test_pefts_adapter_brings_the_head_and_the_padding(tmp_path):
    import peft
    import torch
    import transformers

    published.save("gpt2", tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=1, pad_token_id=1
    )
    settings = {"target_modules": "all-linear", "init_lora_weights": False}
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, **settings)).eval()
    with torch.no_grad():
        theirs.score.modules_to_save["default"].weight.normal_()
    theirs.save_pretrained(tmp_path / "adapter")
    write_tokenizer(tmp_path / "adapter", pad_token="</s>")
    ids = [[5, 1, 7, 1], [5, 1, 9, 8, 4]]
    expected = classifiers.scores(theirs, classifiers.padded(ids, 1))
    found = jaxtrain.load(tmp_path / "adapter", LAYOUT).score(ids)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.torch
def test_every_classifier_that_transformers_has_is_known():
    from transformers.models.auto import modeling_auto

    theirs = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    mappings = [family.hf for family in FAMILIES if hasattr(family, "hf")]
    kinds = {kind for each in mappings for kind in (each.model_type, each.multimodal_type)}
    ours = {kind: f"{name}ForSequenceClassification" for kind, name in CLASSIFIERS.items()}
    assert ours == {kind: theirs[kind] for kind in kinds & theirs.keys()}


def test_a_family_with_no_classifier_says_so():
    assert tiny.config("model.family=granite").model.why_not_exported() is None
    reason = tiny.config("model.family=granite", "train.objective=reward").model.why_not_exported()
    assert "granite cannot have a reward model's head" in reason


def test_an_adapter_with_more_labels_is_refused(tmp_path):
    exported.write(base := tmp_path / "base")
    tensors = adapters.write(tmp_path / "adapter", base, task_type="SEQ_CLS")
    head = {adapters.PREFIX + "score.weight": np.ones((2, 32))}
    adapters.save(tmp_path / "adapter", tensors | head)
    with pytest.raises(UserError, match="a classifier with 2 labels"):
        jaxtrain.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("own", "published_id", "expected"),
    [("<end>", None, (2, "<end>")), ("</s>", None, (0, "<s>")), ("<s>", 1, (1, "</s>"))],
    ids=["its own", "not EOS", "a classifier's stays"],
)
def test_the_padding_is_a_token_that_ends_no_text(tmp_path, own, published_id, expected):
    write_tokenizer(tmp_path, pad_token=own)
    (tmp_path / "special_tokens_map.json").write_text("{}")
    model = tiny.config("train.objective=reward").model
    token = settle_padding(model.model_copy(update={"score_padding": published_id}), tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (token, settings["pad_token"]) == expected
