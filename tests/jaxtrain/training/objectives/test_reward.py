import json
from collections import defaultdict
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxtrain.core.batch import PADDING, TextBatch, offsets_in_segments
from jaxtrain.core.errors import UserError
from jaxtrain.models.layers.score_head import Scores
from tests.support import classifiers, exported, tiny

EOS = 2


@pytest.mark.parametrize("padding", [None, EOS])
def test_a_score_is_read_at_the_last_token_that_is_not_padding(padding):
    batch = tiny.batch(vocab_size=4)
    values = 1 + np.arange(batch.tokens.size, dtype=np.float32).reshape(batch.tokens.shape)
    expected = np.zeros_like(values)
    for row, segments in enumerate(batch.segments):
        for segment in {*segments} - {PADDING}:
            places = np.flatnonzero(segments == segment)
            at = max((at for at in places if batch.tokens[row, at] != padding), default=places[0])
            expected[row, at] = values[row, at]
    found = jax.jit(Scores.at_ends)(Scores(values, padding), batch)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.torch
def test_the_loss_the_metrics_and_the_gradients_are_trls(tmp_path):
    """Padding is EOS, which also ends each prompt."""
    import torch
    from trl import RewardTrainer

    theirs = classifiers.save("llama", tmp_path, pad_token_id=EOS).train()
    rng = np.random.default_rng(0)
    sides = [[5, 6, EOS, *rng.integers(3, 37, size)] for size in (1, 3, 4, 1, 2, 2)]
    sides[1].append(EOS)
    tokens, segments = np.zeros((2, 24), np.int32), np.full((2, 24), PADDING, np.int32)
    for row, own in enumerate((sides[:4], sides[4:])):
        ids = np.concatenate(own)
        tokens[row, : len(ids)] = ids
        segments[row, : len(ids)] = np.arange(len(own)).repeat([*map(len, own)])
    weights = (segments != PADDING).astype(np.float32)
    batch = TextBatch(tokens, tokens, np.asarray(offsets_in_segments(segments)), segments, weights)

    settings = ("train.objective=reward", "reward.center_rewards_coefficient=0.3")
    step, state = tiny.pretrained(tmp_path, *settings, "train.batch_size=2", "data.seq_len=24")
    terms, grads = step.gradients(state, batch)

    trainer = SimpleNamespace(
        model=theirs,
        args=SimpleNamespace(center_rewards_coefficient=0.3),
        accelerator=SimpleNamespace(gather=lambda x: x, gather_for_metrics=lambda x: x),
        _metrics={"train": defaultdict(list)},
        _total_train_tokens=0,
        _tp_size=1,
    )
    loss = RewardTrainer.compute_loss(
        trainer, theirs, classifiers.padded(sides[::2] + sides[1::2], EOS)
    )
    loss.backward()
    metrics = {name: values[0] for name, values in trainer._metrics["train"].items()}
    mean = (terms["chosen_reward"] + terms["rejected_reward"]) / 2
    found = [terms["loss"], terms["accuracy"], terms["margin"], mean]
    expected = [loss.item(), metrics["accuracy"], metrics["margin"], metrics["mean_reward"]]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    model, grads = step.model(state).config, jax.device_get(grads)
    ours = {tensor.name: tensor.join(grads) for tensor in model.hf.tensors(model, grads)}
    with torch.no_grad():
        wanted = {name: each.grad.numpy() for name, each in theirs.named_parameters()}
    assert max(tiny.relative_errors(ours, wanted).values()) < 1e-4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sample.prompt=a"], "the sample section is for a model that predicts tokens"),
        (["eval.tasks=piqa"], "eval.tasks is for a model that predicts tokens"),
        (["model={family: custom}"], "gives a built-in language model a new head"),
        (["model.head=score", "train.objective=dpo"], "is a reward model, which predicts no token"),
        (["lora.targets=output"], "a reward model's head is trained in full"),
        (["model.score_padding=1"], "model.score_padding is for model.head=score"),
    ],
)
def test_what_needs_a_vocabulary_head_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        tiny.step("train.objective=reward", *overrides)


@pytest.mark.parametrize(
    ("settings", "objective", "message"),
    [
        ({}, "sft", "is a reward model, which predicts no token"),
        ({"id2label": {"0": "a", "1": "b", "2": "c"}}, "reward", "a classifier with 3 labels"),
        ({"id2label": None}, "reward", "a classifier with 2 labels"),
        ({"model_type": "deberta-v2"}, "reward", "no encoder such as BERT"),
    ],
)
def test_a_published_classifier_is_only_a_reward_model(tmp_path, settings, objective, message):
    exported.write(tmp_path, "train.objective=reward", settings=settings)
    with pytest.raises(UserError, match=message):
        tiny.config("model=null", f"model.pretrained={tmp_path}", f"train.objective={objective}")


def test_a_pretrained_model_loses_its_dropout_and_its_vocabulary_head(tmp_path):
    exported.write(tmp_path, "model.attention_dropout=0.1")
    assert json.loads((tmp_path / "config.json").read_text())["attention_dropout"] == 0.1
    settings = ("model=null", f"model.pretrained={tmp_path}", "train.objective=reward", "lora={}")
    step = tiny.step(*settings)
    assert tiny.config(*settings).model.attention_dropout == 0
    assert "score.table" in step.shapes.params and "output.table" not in step.shapes.weights
