"""A reward model from its training to its uses, with a tokenizer that pads with its EOS."""

import json
import shutil
from types import SimpleNamespace

import jax
import jinja2
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain.core.errors import UserError
from jaxtrain.data.example_types import Conversation
from jaxtrain.monitor.metrics import ROLLOUTS, read_rows
from jaxtrain.parallel.mesh import MeshConfig
from jaxtrain.run.reward_model import RewardModel, reward_model_sizes
from jaxtrain.run.reward_origins import reward_origins
from jaxtrain.run.reward_scores import encode_whole
from jaxtrain.run.teacher import with_teacher
from jaxtrain.training.reward_config import RewardConfig
from tests.support import classifiers, exported, published, rollouts, tiny
from tests.support.chats import chat, under_template, write_records
from tests.support.vocabulary import write_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PAIRS = [{"prompt": f"{n}+1?", "chosen": f"{n + 1}", "rejected": "no" * n} for n in range(1, 9)]
PROMPTS = [pair["prompt"] for pair in PAIRS for _ in range(2)]
REPLIES = [pair[side] for pair in PAIRS for side in ("chosen", "rejected")]
CHATS = [*map(chat, PROMPTS, REPLIES)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    exported.write(folder / "base", "model.vocab_size=272", "model.padding_token=1")
    write_tokenizer(folder / "base", pad_token="</s>", chat_template=TEMPLATE)
    write_records(pairs := folder / "pairs.jsonl", PAIRS)
    settings = tiny.tuning_settings(folder, pairs=True)
    settings += ["train.objective=reward", "data.tokenizer=null", "data.seq_len=64"]
    settings += [f"data.train={pairs}", f"data.eval={pairs}", "lora.rank=2", "train.steps=6"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXTRAIN_CACHE", str(folder / "cache"))
        model = jaxtrain.train(tiny.CONFIG, settings).model
    model.save(folder / "merged")
    model.save(folder / "adapter", adapter=True)
    return SimpleNamespace(folder=folder, model=model, scores=model.score(CHATS))


def test_every_form_of_it_gives_the_scores_that_were_trained(trained, command):
    folder, (chosen, rejected) = trained.folder, trained.scores.reshape(-1, 2).T
    assert (chosen > rejected).all()
    for name, scores in {"chosen": chosen, "rejected": rejected}.items():
        logged = tiny.metric(folder / "run", f"eval_{name}_reward")[-1]
        np.testing.assert_allclose(scores.mean(), logged, atol=1e-4)
    # Neither the form of the input, nor what is beside it, moves a score.
    ids = trained.model.tokenizer.encode("u:1+1?</s>a:2</s>")
    alike = trained.model.score(["u:1+1?</s>a:2</s>", "u:1+1?</s>a:2", ids])
    np.testing.assert_array_equal(alike, trained.scores[0])
    for name in ("merged", "adapter"):
        found = jaxtrain.load(folder / name).score(CHATS)
        np.testing.assert_allclose(found, trained.scores, atol=1e-4)
    data = f"data.eval={folder / 'pairs.jsonl'}"
    code, out, err = command("eval", folder / "merged", data, "--json")
    assert code == 0, err
    assert json.loads(out)["accuracy"] == 1
    np.testing.assert_allclose(json.loads(out)["margin"], (chosen - rejected).mean(), atol=1e-4)


def test_as_a_reward_it_scores_alike_on_any_mesh_and_cuts_nothing(trained):
    entry = RewardConfig(model=str(trained.folder / "merged"))
    reward = RewardModel(entry, MeshConfig(pipeline=2).build(jax.devices()[:2]), "float32")
    prompts, completions = [*PROMPTS, CHATS[0][:1], "a"], [*REPLIES, CHATS[0][1:], "long " * 50]
    *scores, long = reward(prompts=prompts, completions=completions, answer=prompts)
    np.testing.assert_allclose(scores, [*trained.scores, trained.scores[0]], atol=1e-4)
    assert isinstance(long, UserError) and "the reward model reads 128" in str(long)
    assert np.isfinite(reward(prompts=["a"], completions=[""]))

    grpo = tiny.config("train.objective=grpo", f"grpo.rewards=[{{model: {entry.model}}}]")
    stored = sum(x.nbytes for x in published.tensors(trained.folder / "merged").values())
    padding = 4 * 32 * (320 - 272)  # The embedding's.
    assert reward_model_sizes(grpo) == [(stored + padding, 32)]


def test_grpo_takes_its_scores_and_the_run_needs_none_of_its_rewards_later(trained, tmp_path):
    """The policy's tokenizer is `bytes`, and the reward model has another."""
    shutil.copytree(trained.folder / "adapter", model := tmp_path / "judge")
    (code := tmp_path / "own.py").write_text("def one(prompts, **_): return [1] * len(prompts)")
    settings = [*rollouts.run_settings(tmp_path), "train.steps=1", "train.microbatches=1"]
    settings += ["data.eval=null", "data.eval_fraction=0"]
    settings += [f"grpo.rewards=[{{model: {model}}}, '{code}:one']"]
    tiny.train(settings)
    (row,) = read_rows(tmp_path / "run" / ROLLOUTS)
    shown = [(group["prompt"], each) for group in row["groups"] for each in group["completions"]]
    expected = trained.model.score([chat(prompt, each["text"]) for prompt, each in shown])
    np.testing.assert_allclose([each["reward"] - 1 for _, each in shown], expected, atol=1e-4)

    with jaxtrain.open_run(longer := tiny.config(*settings, "train.steps=2")) as run:
        assert run.progress.step == 1
    tensors = load_file(path := model / "adapter_model.safetensors")
    save_file({name: -values for name, values in tensors.items()}, path)
    with pytest.raises(UserError, match="judge has other weights"), jaxtrain.open_run(longer):
        pass

    shutil.rmtree(model)
    (tmp_path / "prompts.jsonl").unlink()
    code.write_text("raise SystemExit")
    jaxtrain.load(tmp_path / "run").save(tmp_path / "policy")
    assert "lm_head.weight" in published.tensors(tmp_path / "policy")


@pytest.mark.parametrize("change", ["head", "template", "step"])
def test_a_resume_tells_a_changed_model_from_a_copy(trained, tmp_path, change):
    source, model = trained.folder / ("run" if change == "step" else "merged"), tmp_path / "judge"
    shutil.copytree(source, model)
    config = tiny.config("train.objective=grpo", f"grpo.rewards=[{{model: {model}}}]")
    record = json.loads(json.dumps({"reward_models": reward_origins(config, {})}))
    shutil.rmtree(model)
    shutil.copytree(source, model, copy_function=shutil.copyfile)
    assert reward_origins(config, record) == record["reward_models"]
    if change == "head":
        tensors = load_file(path := model / "model.safetensors")
        save_file(tensors | {"score.weight": -tensors["score.weight"]}, path)
    elif change == "template":
        (model / "chat_template.jinja").write_text(TEMPLATE.replace(":", "="))
    else:
        (origin,) = record["reward_models"].values()
        assert origin["checkpoint"][0] == 6
        origin["checkpoint"][0] = 3
    with pytest.raises(UserError, match="judge has other weights or another tokenizer"):
        reward_origins(config, record)


@pytest.mark.parametrize("end", ["</s>{{ '\\n' }}", ""], ids=["a trailer", "no end token"])
def test_a_side_ends_where_its_template_does(tmp_path, end):
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}" + end + "{% endfor %}"
    template += "{{ '<s>assistant:' if add_generation_prompt }}"
    corpus = under_template(tmp_path, template, PAIRS[0], objective="reward")
    batch, tokenizer = corpus.train(np.arange(1)), corpus.tokenizer
    for side, turns in enumerate(CHATS[:2]):
        ids = batch.tokens[batch.segments == side].tolist()
        assert tokenizer.decode(ids) == jinja2.Template(template).render(messages=turns)
        assert encode_whole(tokenizer, Conversation(turns)) == ids


def test_neither_kind_of_model_stands_in_for_the_other(trained, command):
    run, base = trained.folder / "run", trained.folder / "base"
    for arguments, message in [
        (("generate", run, "--prompt", "a"), "predicts no token"),
        (("eval", run, "--tasks", "piqa"), "predicts no token"),
        (("eval", run, "train.objective=sft"), "predicts no token"),
        (("eval", trained.folder / "adapter", "train.objective=sft"), "predicts no token"),
        (("eval", base, "train.objective=reward"), "is no reward model"),
    ]:
        code, _, err = command(*arguments)
        assert code == 2 and message in " ".join(err.split()), arguments
    with pytest.raises(UserError, match="predicts no token"):
        trained.model.logits([[1]])
    with pytest.raises(UserError, match=r"texts\[1\] is refused: it has 201 tokens"):
        trained.model.score(["a", "b" * 200])
    with pytest.raises(UserError, match="is no reward model"):
        jaxtrain.load(base).score("a")
    with pytest.raises(UserError, match=r"distill\.teacher=.* it is a reward model"):
        with_teacher(tiny.config("train.objective=distill", f"distill.teacher={run}"))
    with pytest.raises(UserError, match=r"grpo\.rewards has the model .* is no reward model"):
        RewardModel(RewardConfig(model=str(base)), trained.model.mesh, "float32")


@pytest.mark.torch
def test_transformers_and_peft_give_those_scores_for_a_padded_batch(trained):
    import peft
    import transformers

    for name in ("merged", "adapter"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder := trained.folder / name)
        if name == "merged":
            model = published.load(folder, classifiers.KIND)
        else:
            model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
                folder, num_labels=1, pad_token_id=tokenizer.pad_token_id
            )
        inputs = tokenizer.apply_chat_template(CHATS, padding=True, return_tensors="pt")
        np.testing.assert_allclose(classifiers.scores(model, inputs), trained.scores, atol=1e-4)
