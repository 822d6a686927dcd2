"""transformers takes a run's export as the run takes its pictures, whatever it was made of."""

import json

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.core.errors import OtherRun
from tests.support import exported, published, quantised, tiny, vlm, vlm_oracle
from tests.support.vocabulary import write_tokenizer

FOR_TEXT = """{% for m in messages %}{{ "<s>" + m.role + "\\n" + m.content + "<end>" }}{% endfor %}
{{- "<s>assistant\\n" if add_generation_prompt }}
"""
GEMMA = {"before": "\n\n<start_of_image>", "after": "<end_of_image>\n\n"}
FROM_SCRATCH = ("model.vocab_size=null", "model.head_dim=16")


def joined(folder):
    """A text model whose template knows no pictures, and half of a dual encoder."""
    exported.write(text := folder / "text", "model.vocab_size=265", "data.seq_len=256")
    write_tokenizer(text, chat_template=FOR_TEXT)
    vlm.write_tower("siglip", folder / "tower", is_dual=True)
    vision = {"pretrained": str(folder / "tower"), "before": "[", "after": "]\n"}
    return "model=null", f"model.pretrained={text}", f"model.vision={json.dumps(vision)}"


def adapted(folder):
    vlm.write("qwen3_vl", folder / "base")
    lora = "lora={rank: 2, targets: [attention, tower, projector]}"
    return "model=null", f"model.pretrained={folder / 'base'}", "model.vision.max_pixels=256", lora


def like_qwen(folder):
    """Qwen's tokens, and a template for text, as Qwen3 has."""
    vlm.write("qwen3_vl", tokenizer := folder / "tokenizer")
    (tokenizer / "chat_template.jinja").write_text(FOR_TEXT.replace("<end>", "<end>."))
    return *FROM_SCRATCH, "model.family=qwen3_vl", vlm.section(), f"data.tokenizer={tokenizer}"


CASES = {
    "joined": joined,
    "adapted": adapted,
    "clip": lambda _: (*FROM_SCRATCH, vlm.section("clip", resize="pad")),
    "qwen3_vl": lambda _: (*FROM_SCRATCH, "model.family=qwen3_vl", vlm.section()),
    "like_qwen": like_qwen,
    "gemma3": lambda _: (
        *(*FROM_SCRATCH, "model.family=gemma3", "model.window=3", vlm.section("gemma3", **GEMMA)),
        'data.new_tokens=["<start_of_image>", "<end_of_image>"]',
    ),
}


def run_settings(folder, *more):
    sizes = f"data.seq_len={vlm_oracle.SEQ_LEN}", f"data.patches={vlm_oracle.PATCHES}"
    data = f"data.train={vlm.write_chats(folder / 'data')}", "train.objective=sft"
    return [f"run.dir={folder / 'run'}", "train.steps=3", "mesh.data=8", *sizes, *data, *more]


@pytest.mark.torch
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep(*[*CASES][1:])
def test_the_processor_and_the_model_give_the_runs_ids_and_logits(case, tmp_path, succeed):
    tiny.train(settings := run_settings(tmp_path, *CASES[case](tmp_path)))
    succeed("export", tmp_path / "run", out := tmp_path / "out")
    ours, inputs = jaxtrain.load(tmp_path / "run"), vlm_oracle.their_inputs(out)
    batch = vlm_oracle.our_batch(ours.config)
    vlm_oracle.assert_same_inputs(ours.config, batch, inputs)
    logits = np.asarray(jax.jit(lambda model: model(batch))(ours.module))
    theirs = published.load(out, "AutoModelForImageTextToText")
    for number, each in enumerate(inputs):
        expected = theirs(**each).logits[0].detach()
        np.testing.assert_allclose(logits[batch.segments == number], expected, rtol=0, atol=1e-4)

    again = jaxtrain.load(out)
    jax.tree.map(np.testing.assert_array_equal, vlm_oracle.our_batch(again.config), batch)
    succeed("export", out, tmp_path / "again")
    assert quantised.bits(tmp_path / "again") == quantised.bits(out)
    if case == "joined":
        tower = published.tensors(tmp_path / "tower")
        quantised.rewrite(tmp_path / "tower", {name: 2 * x for name, x in tower.items()})
        with pytest.raises(OtherRun, match=r"other weights than model.vision.pretrained"):
            tiny.train([*settings, "train.steps=4"])


@pytest.mark.torch
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.sweep("gemma3", "qwen3_5")
def test_a_reward_model_that_has_seen_pictures_keeps_its_tower(name, tmp_path, succeed):
    vlm.write(name, base := tmp_path / "base")
    settings = run_settings(tmp_path, "model=null", f"model.pretrained={base}")
    pair = {"prompt": vlm.chat(1)[:1], "chosen": "yes", "rejected": "no", "images": ["0.png"]}
    (tmp_path / "data" / "chats.jsonl").write_text(f"{json.dumps(pair)}\n" * 8)
    tiny.train([*settings, "train.objective=reward"])
    succeed("export", tmp_path / "run", out := tmp_path / "out")
    ours = jaxtrain.load(tmp_path / "run")
    batch = vlm_oracle.our_batch(ours.config)
    scores = np.asarray(jax.jit(lambda model: model(batch).by_token)(ours.module))
    theirs = published.load(out, "AutoModelForSequenceClassification")
    for number, each in enumerate(vlm_oracle.their_inputs(out)):
        found = scores[batch.segments == number][-1]
        np.testing.assert_allclose(found, theirs(**each).logits.item(), rtol=0, atol=1e-4)
    succeed("export", out, tmp_path / "again")
    assert quantised.bits(tmp_path / "again") == quantised.bits(out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava"])
@pytest.mark.sweep("llava")
def test_a_run_on_text_gives_the_tower_back_and_needs_no_base(name, tmp_path, succeed):
    tensors = vlm.write(name, base := tmp_path / "base", {}, {"model_type": "siglip_vision_model"})
    quantised.rewrite(base, {key: x.astype(jax.numpy.bfloat16) for key, x in tensors.items()})
    tiny.train([*tiny.tuning_settings(tmp_path, "data.tokenizer=null"), "train.steps=2"])
    before = quantised.bits(base)
    succeed("export", tmp_path / "run", out := tmp_path / "out")
    same = {key for key, bits in quantised.bits(out).items() if bits == before[key]}
    assert same == {key for key in before if not key.startswith("language_model")}

    base.rename(tmp_path / "gone")
    succeed("export", tmp_path / "run", out := tmp_path / "headless")
    assert quantised.bits(out).keys() == {key for key in before if ".head." not in key}
    assert (
        json.loads((out / "config.json").read_text())["vision_config"]["vision_use_head"] is False
    )
