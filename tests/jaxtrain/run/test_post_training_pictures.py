"""Whole runs of post-training on pictures."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.core.batch import TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import Placed, with_pictures
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.pictures.preprocessing import preprocess
from jaxtrain.data.tokenization.pictures import encode_pictured
from jaxtrain.report.page import write_report
from jaxtrain.run.sources import prepare_data
from tests.support import rollouts, tiny, vlm

SEEDS = ([0], [], [1, 2], [3], [4])
"""Each record's pictures."""
PENDING = ("checkpoint.every=1", "grpo.lag=1", "grpo.updates=2")


@pytest.fixture(autouse=True)
def _on_one_device(tmp_path, monkeypatch):
    build = jaxtrain.Config.build_mesh
    monkeypatch.setattr(jaxtrain.Config, "build_mesh", lambda self, some: build(self, some[:1]))
    monkeypatch.chdir(tmp_path)


def settings_for(folder, objective, name="qwen3_vl", **columns):
    """Overrides for a run on records of `SEEDS`, whose texts are the same."""
    one_layer = ({"num_hidden_layers": 1}, {"depth": 1}) if name == "qwen3_vl" else ()
    vlm.write(name, folder / "base", *one_layer)
    vlm.write_pictures(folder / "data", 5)
    with (folder / "data/train.jsonl").open("w") as file:
        for seeds in SEEDS:
            record = {"prompt": vlm.chat(len(seeds))[:1], "images": [f"{n}.png" for n in seeds]}
            print(json.dumps(record | columns), file=file)
    return [
        *("model=null", f"model.pretrained={folder / 'base'}", f"run.dir={folder / 'run'}"),
        *(f"data.train={folder / 'data/train.jsonl'}", "data.eval_fraction=0", "data.seq_len=128"),
        *(f"train.objective={objective}", "train.batch_size=2", "train.steps=2"),
        *("schedule.name=constant", "schedule.warmup_steps=0", "log.tensorboard=false"),
    ]


def grpo_settings(folder, name="qwen3_vl"):
    reward = {"name": f"{rollouts.REWARDS}:sees_pictures", "args": {"notes": f"{folder}/notes"}}
    section = {"rewards": [reward], "group_size": 4, "max_tokens": 5}
    return [*settings_for(folder, "grpo", name), f"grpo={json.dumps(section)}"]


def reply(text):
    return [{"role": "assistant", "content": text}]


def metric(folder, key):
    return tiny.metric(folder / "run", key)


def test_grpo_agrees_with_its_sampler_resumes_to_the_same_bits_and_shows_its_pictures(tmp_path):
    """The text model is frozen, so any gradient comes through the pictures."""
    settings = [*grpo_settings(tmp_path), *PENDING, "train.steps=6", "checkpoint.keep=null"]
    settings += ["train.freeze=[text]", "run.seed=1"]
    whole = tiny.train(settings)
    assert metric(tmp_path, "sampler_gap")[0] < 1e-4 < metric(tmp_path, "grad_norm")[0]
    firsts = [[[*vlm.picture(n).getpixel((0, 0))] for n in seeds] for seeds in SEEDS]
    notes = [*map(json.loads, (tmp_path / "notes").read_text().splitlines())]
    assert all(parts == column for parts, column in notes)
    assert {firsts.index(own) for parts, _ in notes for own in parts} == {*range(5)}

    for (
        step
    ) in "456":  # Step 3 leaves a batch with an update to go, and one that was sampled ahead.
        shutil.rmtree(tmp_path / "run/checkpoints" / step)
    np.testing.assert_equal(*jax.device_get([tiny.train(settings).params, whole.params]))

    shutil.rmtree(tmp_path / "data")
    sampled, examples = write_report(["run"]).read_text().split('<section id="examples">')
    shown = re.compile(r'<img src="data:image/jpeg;base64,/9j/[^"]+" alt="(.*?)"')
    assert shown.findall(examples) == [f"{n}.png" for n in range(5)] and shown.findall(sampled)


@pytest.mark.parametrize("name", vlm.NAMES)
@pytest.mark.sweep(*vlm.NAMES)
def test_the_sampler_has_the_towers_present_weights_and_the_reference_its_first(name, tmp_path):
    """Only the tower's adapters are trained, so all that changes comes through the pictures."""
    settings = [*grpo_settings(tmp_path, name), "lora={rank: 2, targets: [tower]}", "grpo.beta=0.1"]
    settings += ["train.microbatches=2", "train.steps=3", "optimizer.lr=0.3"]
    tiny.train([*settings, f"data.eval={tmp_path}/data/train.jsonl", "data.eval_fraction=null"])
    divergences = metric(tmp_path, "kl")
    assert divergences[0] < 1e-9 and divergences[-1] > 1e-6
    assert max(metric(tmp_path, "sampler_gap")) < 1e-4 and metric(tmp_path, "eval_reward")


@pytest.mark.parametrize("layout", ["mesh.fsdp=2"])
@pytest.mark.sweep("mesh.fsdp=2")
def test_two_processes_sample_and_train_as_one_does(layout, tmp_path):
    settings = [*grpo_settings(tmp_path), *PENDING, "train.steps=3"]
    tiny.train(settings)
    command = ["-m", "jaxtrain", "train", tiny.CONFIG, *settings, layout, f"run.dir={tmp_path}/two"]
    tiny.finish(tiny.launch(command, processes=2))
    for key in ("reward", "loss", "grad_norm"):
        np.testing.assert_allclose(
            tiny.metric(tmp_path / "two", key), metric(tmp_path, key), atol=1e-4
        )


class Twice:
    def __init__(self, is_showing=False):
        self.answer = vlm.picture() if is_showing else "Again."

    def reset(self, images):
        assert all(image.mode == "RGB" for image in images)
        self.turns = 0
        return [{"role": "user", "content": "Look."}]

    def step(self, message):
        self.turns += 1
        return self.answer, len(message["content"]) / 10, self.turns == 2


@pytest.mark.parametrize("name", ["qwen3_vl"])
@pytest.mark.sweep("qwen3_vl")
def test_later_turns_see_the_prompts_pictures_and_may_add_none(name, tmp_path):
    settings = [*grpo_settings(tmp_path, name), "grpo.rewards=[]", "grpo.max_tokens=120"]
    settings += ["data.seq_len=256", f"grpo.environment.factory={__name__}:Twice"]
    stops = {"eos_token_id": [*range(0, 256, 2)]}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(stops))
    tiny.train(settings)
    assert metric(tmp_path, "turns") == [2, 2]
    assert max(metric(tmp_path, "sampler_gap")) < 1e-4 < min(metric(tmp_path, "grad_norm"))
    with pytest.raises(UserError, match="its observation has a picture"):
        tiny.train([*settings, "run.dir=other", "grpo.environment.args={is_showing: true}"])


def test_dpos_loss_is_the_formulas_on_each_side_run_alone(tmp_path):
    pair = {"chosen": reply("the cat"), "rejected": reply("no")}
    settings = [*settings_for(tmp_path, "dpo", **pair), "data.seq_len=256", "train.batch_size=4"]
    config, corpus = prepare_data(tiny.config(*settings, "dpo.beta=0.5"))
    assert corpus.epoch_size < len(SEEDS)
    step = jaxtrain.build_step(config, config.build_mesh(jax.devices()))
    random, form = np.random.default_rng(0), config.data.picture_format

    def drawn(shapes):
        return {k: random.normal(0, 0.3, x.shape).astype(x.dtype) for k, x in shapes.items()}

    policy, reference = drawn(step.shapes.params), drawn(step.shapes.reference)
    state = jax.tree.map(lambda like: np.ones(like.shape, like.dtype), step.shapes)
    state = state._replace(params=policy, reference=reference)
    sums, counts = step.evaluate(state, corpus.source(0, corpus.epoch_size)(np.arange(4)))

    @jax.jit
    def log_prob(weights, batch):
        logits = step.abstract.model(weights)(batch)
        own = jax.nn.log_softmax(logits) * jax.nn.one_hot(batch.targets, logits.shape[-1])
        return (own.sum(-1) * batch.weights).sum()

    def log_ratio(seeds, turns):
        pictures = [preprocess(vlm.picture(n), form) for n in seeds]
        asked = Conversation(
            vlm.chat(len(seeds))[:1] if seeds else [{"role": "user", "content": "what?"}]
        )
        prompt, starts = encode_pictured(corpus.tokenizer, asked, [p.grid for p in pictures])
        ids = prompt + corpus.tokenizer.encode(turns[0]["content"] + "<end>")
        tokens, index = np.pad([ids], [(0, 0), (0, 65 - len(ids))]), np.arange(64)[None]
        is_reply = np.float32((index >= len(prompt) - 1) & (index < len(ids) - 1))
        batch = TextBatch(tokens[:, :-1], tokens[:, 1:], index, 0 * index, is_reply)
        placed = [Placed(picture, [at]) for picture, at in zip(pictures, starts, strict=True)]
        batch = with_pictures(batch, [placed], 64, form)
        return float(log_prob(policy, batch) - log_prob(reference, batch))

    margins = [log_ratio(s, pair["chosen"]) - log_ratio(s, pair["rejected"]) for s in SEEDS]
    assert counts["loss"] == len({round(margin, 3) for margin in margins}) == 5
    assert sums["loss"] == pytest.approx(np.logaddexp(0, -0.5 * np.array(margins)).sum(), rel=1e-4)
    assert sums["margin"] == pytest.approx(0.5 * sum(margins), rel=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("name", ["gemma3"])
@pytest.mark.sweep("gemma3")
def test_dpos_held_out_loss_is_that_of_trls_trainer(name, tmp_path):
    import datasets
    import transformers
    import trl

    pair = {"chosen": reply("the cat"), "rejected": reply("no")}
    settings = [*settings_for(tmp_path, "dpo", name, **pair), "data.seq_len=256", "dpo.beta=0.5"]
    for path in (tmp_path / "base").glob("*.json"):  # TRL trains on what follows a turn's end too.
        path.write_text(path.read_text().replace(r"<end>\\n", "<end>"))
    file = tmp_path / "data/train.jsonl"  # Its template trims each text part, and we join them.
    file.write_text(file.read_text().replace("and ", "and"))
    tiny.train(
        [*settings, "data.eval=data/train.jsonl", "data.eval_fraction=null", "optimizer.lr=1e-4"]
    )
    jaxtrain.load("run").save("tuned")
    rows = [
        {"prompt": vlm.chat(len(seeds))[:1], "images": [*map(vlm.picture, seeds)], **pair}
        for seeds in SEEDS
    ]
    load, data = (
        transformers.AutoModelForImageTextToText.from_pretrained,
        datasets.Dataset.from_list(rows),
    )
    plain = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 5}
    processor = transformers.AutoProcessor.from_pretrained("base")
    arguments = trl.DPOConfig("theirs", beta=0.5, max_length=None, **plain)
    parts = {"train_dataset": data, "eval_dataset": data, "processing_class": processor}
    theirs = trl.DPOTrainer(load("tuned"), load("base"), arguments, **parts).evaluate()["eval_loss"]
    assert metric(tmp_path, "eval_loss") == pytest.approx([theirs], abs=1e-4) and theirs < 0.6


@pytest.mark.parametrize("objective", ["orpo", "simpo", "kto"])
@pytest.mark.sweep("orpo", "simpo", "kto")
def test_packing_changes_no_loss_on_pairs(objective, tmp_path):
    settings = settings_for(tmp_path, objective, chosen=reply("the cat"), rejected=reply("no"))
    settings += ["data.seq_len=256", "train.batch_size=10", "train.steps=null", "train.epochs=1"]
    for is_packed in (True, False):
        state = tiny.train([*settings, f"data.pack={is_packed}", f"run.dir={is_packed}"])
    assert any(name.startswith("tower.") for name in state.params)
    for key in ("loss", "grad_norm"):
        packed, alone = (tiny.metric(tmp_path / name, key) for name in ("True", "False"))
        np.testing.assert_allclose(packed, alone, rtol=1e-4)


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.sweep("0", "0.5", "1")
def test_a_student_that_is_its_teacher_does_not_diverge_until_it_is_trained(share, tmp_path):
    settings = settings_for(tmp_path, "distill", completion=reply("the cat"))
    settings += [f"distill={{teacher: base, on_policy: {share}}}", "data.pack=false"]
    settings += ["distill.max_tokens=4"] if share else []
    tiny.train([*settings, "train.batch_size=4", "train.freeze=[text]", "optimizer.weight_decay=9"])
    first, second = metric(tmp_path, "divergence")
    assert abs(first) < 1e-6 < second


@pytest.mark.parametrize("name", ["qwen3_vl"])
@pytest.mark.sweep("qwen3_vl")
def test_on_text_a_teachers_tower_is_not_loaded(name, tmp_path):
    settings = settings_for(tmp_path, "distill", name, prompt="a", completion="b", images=[])
    state = tiny.train([*settings, "distill.teacher=base"])
    assert abs(metric(tmp_path, "divergence")[0]) < 1e-6
    assert state.teacher.keys() == state.params.keys() < state.weights.keys()


@pytest.mark.parametrize(
    ("teacher", "message"),
    [("llava", "it takes pictures with merge=1"), ("text", "no vision tower")],
)
def test_a_teacher_must_take_the_students_pictures(teacher, message, tmp_path):
    settings = settings_for(tmp_path, "distill", completion=reply("the cat"))
    vlm.write("llava", tmp_path / "teacher")
    if teacher == "text":
        (tmp_path / "teacher/preprocessor_config.json").unlink()
    with pytest.raises(UserError, match=f"distill.teacher=teacher: .*{message}"):
        tiny.train([*settings, "distill.teacher=teacher"])


@pytest.mark.parametrize("name", ["gemma3"])
@pytest.mark.sweep("gemma3")
def test_a_reward_model_scores_pictures_as_it_was_trained_and_serves_grpo(name, tmp_path):
    settings = settings_for(tmp_path, "reward", name, chosen=reply("yes"), rejected=reply("no"))
    settings += ["data.seq_len=256", "data.eval=data/train.jsonl", "data.eval_fraction=null"]
    tiny.train([*settings, "run.dir=judge"])
    chats = [vlm.chat(len(seeds), answer="yes") for seeds in SEEDS]
    images = [[*map(vlm.picture, seeds)] for seeds in SEEDS]
    scores = jaxtrain.load("judge").score(chats, images=images)
    (expected,) = tiny.metric(tmp_path / "judge", "eval_chosen_reward")
    assert scores.mean() == pytest.approx(expected, abs=1e-5) and scores[3] != scores[4]
    tiny.train([*grpo_settings(tmp_path, name), "grpo.rewards=[{model: judge}]"])
    assert metric(tmp_path, "reward_failures") == [0, 0] and min(metric(tmp_path, "reward_std")) > 0
