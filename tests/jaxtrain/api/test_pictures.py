"""Pictures in `generate` and `eval`, and in the methods of a loaded model."""

import io
import json
from unittest.mock import Mock

import numpy as np
import pytest

import jaxtrain
from jaxtrain.api.model import KEYS
from jaxtrain.cli.completions import converse
from jaxtrain.data.pictures.preprocessing import preprocess
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Reply
from jaxtrain.monitor.metrics import read_rows
from jaxtrain.run import evaluation
from jaxtrain.run.load_model import _config_of
from jaxtrain.run.text_generation import Writer
from tests.support import published, tasks, tiny, vlm, vlm_oracle

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A published model in `base`, three pictures, and chats that show them."""
    folder = tmp_path_factory.mktemp("vlm")
    vlm.write("qwen3_vl", folder / "base")
    vlm.write_chats(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return jaxtrain.load(folder / "base")


@pytest.fixture
def asked(monkeypatch):
    """Each call's requests. The engine is left out, and answers `!` to any prompt."""
    calls = []

    def generate(writer, requests):
        calls.append(requests)
        for index, request in enumerate(requests):
            ids, reason = (
                ([*writer.tokenizer.encode("!")], "stop") if request.prompt else ([], "refused")
            )
            yield Reply(index, request, 1, ids, [0.0] * len(ids), finish_reason=reason)

    monkeypatch.setattr(Writer, "_generate", generate)
    return calls


def shown(request, model):
    """A request's text with each picture's run as its seed, once its pixels have been checked."""
    form, ids = model.config.decoder.vision.picture_format(), [*request.prompt]
    known = [preprocess(vlm.picture(seed), form).pixels.tobytes() for seed in range(11)]
    for picture, (start,) in reversed(request.pictures):
        run = slice(start, start + form.tokens(picture.grid.patches))
        assert set(ids[run]) == {vlm.IMAGE_TOKEN}
        ids[run] = model.tokenizer.encode(f"[{known.index(picture.pixels.tobytes())}]")
    return model.tokenizer.decode(ids)


def turn(text):
    text = text.replace("[", "<|vision_start|>[").replace("]", "]<|vision_end|>")
    return f"<s>user\n{text}<end>\n<s>assistant\n"


def test_a_program_gives_pictures_in_any_form(model, folder, asked):
    path, pil = folder / "0.png", vlm.picture(1)
    parts = [{"type": "text", "text": "a"}, {"type": "image", "image": pil}]
    cases = [
        (("a", {"images": path}), ["[0]a"]),
        (("a<image>b<image>c", {"images": [str(path), pil]}), ["a[0]b[1]c"]),
        ((["a", "b"], {"images": path.read_bytes(), "chat": True}), [turn("[0]a"), turn("[0]b")]),
        ((["a", "b", "c"], {"images": [pil, None, [path, pil]]}), ["[1]a", "b", "[0][1]c"]),
        (([{"role": "user", "content": parts}], {}), [turn("a[1]")]),
        (({"messages": vlm.chat(1), "images": [pil]}, {}), [turn("[1]and what?")]),
        (
            ([{"prompt": "a", "image": path}, {"prompt": "b"}], {"chat": True}),
            [turn("[0]a"), turn("b")],
        ),
        ((model.encode("a", images=pil), {"images": pil}), ["[1]a"]),
    ]
    for (prompts, options), expected in cases:
        assert [reply.text for reply in model.generate(prompts, **options)] == ["!"] * len(expected)
        assert [shown(request, model) for request in asked[-1]] == expected
    assert [*model.generate("a", images=pil, stream=True)] == ["!"]
    assert shown(asked[-1][0], model) == "[1]a"


def test_a_faulty_picture_refuses_its_own_prompt_with_the_cause(model, folder, asked, tmp_path):
    (cut := tmp_path / "cut.png").write_bytes((folder / "2.png").read_bytes()[:200])
    images = [tmp_path / "lost.png", cut, "http://127.0.0.1:9/a.png", None, folder / "0.png"]
    *refused, fine = model.generate(["a", "a", "a", "<image>a", "a"], images=images)
    causes = ("lost.png is missing", "cut.png", "data.image_urls=true", "1 placeholder")
    assert fine.text == "!" and all(c in r.error for c, r in zip(causes, refused, strict=True))
    with pytest.raises(jaxtrain.UserError, match="2 prompts, and images has 5"):
        model.generate(["a", "b"], images=images)
    with pytest.raises(jaxtrain.UserError, match=r"runs of \[6\] tokens .* have 1"):
        model.generate([vlm.IMAGE_TOKEN, 1], images=images[-1])


def test_many_prompts_are_decoded_a_slice_at_a_time(model, asked, monkeypatch):
    monkeypatch.setattr("jaxtrain.run.prompt_encoding.SLICE_BYTES", 5000)
    seeds = [0, 3, 6, 0, 3, 9, 0]
    model.generate(["a"] * 7, images=[*map(vlm.picture, seeds)])
    requests = [request for call in asked for request in call]
    assert [len(call) for call in asked] == [3, 3, 1]
    assert [shown(request, model) for request in requests] == [f"[{seed}]a" for seed in seeds]
    assert [request.repeat for request in requests] == [0, 0, 0, 1, 1, 0, 2]


def test_the_command_takes_pictures_from_flags_and_from_files(
    model, folder, asked, succeed, command, monkeypatch, tmp_path
):
    base, images = folder / "base", ("--image", folder / "0.png", "--image", folder / "1.png")
    assert succeed("generate", base, "--chat", *images, "--prompt", "<image>\na<image>b") == "!\n"
    assert shown(asked[-1][0], model) == turn("[0]a[1]b")
    assert succeed("generate", base, *images, "--prompt", "a") == "<image><image>a!\n"

    output = succeed("generate", base, "--prompts", folder / "chats.jsonl", "--json")
    assert json.loads(output.splitlines()[2])["images"] == ["2.png", "3.png", "4.png"]
    texts = [shown(request, model) for request in asked[-1][:3]]
    assert texts == [turn("0?"), turn("[1]and 1?"), turn("[2]and [3]and [4]and 2?")]

    for is_typed, last in ((True, turn("[0]a") + "!<end>\n" + turn("b")), (False, turn("[0]b"))):
        monkeypatch.setattr("sys.stdin", lines := io.StringIO("a\nb\n"))
        lines.isatty = lambda is_typed=is_typed: is_typed
        converse(model.writer, Sampling(), [], [folder / "0.png"])
        assert shown(asked[-1][0], model) == last

    code, _, errors = command("generate", base, "model.ignore=vision_config", "--chat", *images)
    assert code and "vision" in errors and "has a picture" in errors
    code, _, errors = command("generate", base, "--chat", "--image", "")
    assert code and "--image is empty" in errors


@pytest.fixture(scope="module")
def task_folder(folder):
    documents = [{"image": str(folder / f"{seed}.png"), "label": 0} for seed in (0, 3)]
    (path := folder / "seen.json").write_text(json.dumps(documents))
    source = {"data_files": {"test": str(path)}, "cache_dir": str(folder / "cache")}
    seen = {"dataset_kwargs": source, "doc_to_image": ["image"], "doc_to_text": "a<image>b"}
    see = seen | {"like": "choose", "doc_to_choice": ["a", "the cat", "no no"]}
    tell = seen | {"like": "write", "doc_to_target": "!"}
    return tasks.write(folder / "tasks", see=see, tell=tell)


def test_tasks_score_and_generate_with_each_documents_picture(model, folder, task_folder, asked):
    options = {"include_path": task_folder, "chat": True, "samples": True}
    results = model.evaluate("see,tell", **options)
    assert results["results"]["tell"]["exact_match,none"] == 1
    assert [shown(request, model) for request in asked[-1]] == [turn("a[0]b"), turn("a[3]b")]

    found = [[float(each[0][0]) for each in s["resps"]] for s in results["samples"]["see"]]
    for seed, scores in zip((0, 3), found, strict=True):
        context = model.encode("a<image>b", chat=True, images=(path := folder / f"{seed}.png"))
        for choice, score in zip(("a", "the cat", "no no"), scores, strict=True):
            ids = [*context, *model.tokenizer.encode(choice)]
            (logits,) = model.logits([ids + [0] * (64 - len(ids))], images=path)
            log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            at = np.arange(len(context) - 1, len(ids))  # lm-eval scores the line's end too.
            assert score == pytest.approx(log_p[at - 1, np.array(ids)[at]].sum(), abs=1e-4)
    assert found[0] != pytest.approx(found[1], abs=1e-3)
    with pytest.raises(jaxtrain.UserError, match="none with few-shot"):
        model.evaluate("see", **options, num_fewshot=1)


@pytest.mark.torch
@pytest.mark.sweep(*vlm.NAMES)
@pytest.mark.parametrize("name", vlm.NAMES)
def test_replies_are_those_of_transformers(name, tmp_path):
    import torch

    vlm.write(name, tmp_path)
    theirs = published.load(tmp_path, "AutoModelForImageTextToText")
    processor, chats = vlm_oracle.processor(tmp_path), []
    for seeds in vlm_oracle.SEEDS:
        question, pictures = vlm.chat(len(seeds))[0], map(vlm.picture, seeds)
        for part in question["content"]:
            part |= {"image": next(pictures)} if part["type"] == "image" else {}
        chats.append([question])
    for chat, reply in zip(chats, jaxtrain.load(tmp_path).generate(chats, 8), strict=True):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, **options)
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        output = theirs.generate(**inputs, max_new_tokens=8, do_sample=False, **options)
        log_p, ids = torch.cat(output.logits).log_softmax(-1).max(-1)
        assert reply.ids and reply.ids == ids[: len(reply.ids)].tolist()
        np.testing.assert_allclose(reply.logprobs, log_p[: len(reply.ids)], atol=1e-4)


def tuning(folder, run, data, *more):
    given = ("model=null", f"model.pretrained={folder / 'base'}", f"run.dir={run}")
    given += (f"data.train={data}", f"data.eval={data}", "data.tokenizer=null", "data.seq_len=128")
    return [*given, "train.objective=sft", "train.steps=2", "optimizer.lr=0.01", *more]


def test_a_runs_keys_for_its_own_pictures_do_not_reach_others(folder, tmp_path):
    own = ("data.image_folder=a", "data.image_urls=true", "data.ignore=[notes, Images]")
    config = tiny.config(*tuning(folder, tmp_path, folder / "chats.jsonl", *own))
    run = Mock(assets=folder / "base")
    run.read_record = lambda: {"config": config.model_dump(mode="json")}

    def read(keys, *overrides):
        data = _config_of(run, overrides, keys, ()).data
        return data.image_folder, data.image_urls, [*data.ignore]

    assert read(evaluation.KEYS) == ("a", True, ["notes", "Images"])
    assert read(evaluation.KEYS, "data.eval=b") == (None, False, ["notes", "Images"])
    assert read(KEYS) == (None, False, ["notes"])
    assert read(KEYS, *own) == ("a", True, ["notes", "Images"])


def held_out_loss(succeed, model, *overrides):
    return json.loads(succeed("eval", model, *overrides, "--json"))["loss"]


@pytest.mark.sweep("pictures", "text")
@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_a_run_samples_scores_and_is_used_with_its_tower(
    kind, folder, task_folder, tmp_path, succeed
):
    files = {"pictures": folder / "chats.jsonl", "text": tiny.write_chats(tmp_path / "text.json")}
    run, path = tmp_path / "run", folder / "0.png"
    sample = {"prompt": "a", "images": [str(path)], "chat": True, "max_tokens": 4}
    scored = ("eval.tasks=see", f"eval.include_path={task_folder}", f"sample={json.dumps(sample)}")
    tiny.train(tuning(folder, run, files[kind], *scored))

    loaded, (row,) = jaxtrain.load(run), read_rows(run / "samples/text.jsonl")
    assert (
        row["samples"][0]["completion"] == loaded.generate("a", 4, chat=True, images=path)[0].text
    )
    assert len(tiny.metric(run, "task/see/acc")) == 1
    assert held_out_loss(succeed, run) == pytest.approx(tiny.metric(run, "eval_loss")[-1], rel=1e-5)
    loaded.save(tmp_path / "out")
    other = f"data.eval={files['text' if kind == 'pictures' else 'pictures']}"
    expected = held_out_loss(succeed, tmp_path / "out", other)
    assert held_out_loss(succeed, run, other) == pytest.approx(expected, rel=1e-5)


@pytest.mark.sweep("tower")
@pytest.mark.parametrize("part", ["tower"])
def test_stacked_adapters_each_see_a_picture_their_own_way(part, folder, tmp_path):
    run, path = tmp_path / "run", folder / "0.png"
    tiny.train(tuning(folder, run, folder / "chats.jsonl", f"lora={{rank: 2, targets: [{part}]}}"))
    stacked = jaxtrain.load(folder / "base", adapters={"a": run})
    found = stacked.generate(["a"] * 3, 4, images=path, adapter=["a", None, "a"])
    assert found[0] == found[2] and found[0].logprobs != pytest.approx(found[1].logprobs, abs=1e-3)
    for reply, model in zip(found, (jaxtrain.load(run), stacked), strict=False):
        ids = model.encode("a", images=path) + reply.ids
        logits = model.logits([ids], images=path)[0, -5:-1]
        expected = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.sweep("data")
@pytest.mark.parametrize("axis", ["data"])
def test_two_processes_give_the_replies_and_the_scores_of_one(axis, model, folder, task_folder):
    def printed(command, *arguments):
        given = ["-m", "jaxtrain", command, folder / "base", f"mesh.{axis}=2", *arguments, "--json"]
        lines = tiny.finish(tiny.launch(given, processes=2))[0].splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    (twice := folder / "twice.jsonl").write_text((folder / "chats.jsonl").read_text() * 2)
    records = [*map(json.loads, twice.open())]
    records = [each | {"images": [folder / name for name in each["images"]]} for each in records]
    found = printed("generate", "--prompts", twice, "--max-tokens", 3)
    for line, reply in zip(found, model.generate(records, 3), strict=True):
        assert line["logprobs"] == pytest.approx(reply.logprobs, abs=1e-4)
    (results,) = printed("eval", "--tasks", "see", "--include-path", task_folder)
    assert results["results"] == model.evaluate("see", include_path=task_folder)["results"]


@pytest.mark.sweep("reward")
@pytest.mark.parametrize("objective", ["reward"])
def test_a_reward_model_scores_pictures_as_its_run_did(objective, folder, tmp_path):
    (question, good), (_, bad), path = vlm.chat(1), vlm.chat(1, answer="no"), folder / "0.png"
    pair = {"prompt": [question], "chosen": [good], "rejected": [bad], "images": [str(path)]}
    (data := tmp_path / "pairs.json").write_text(json.dumps([pair] * 16))
    tiny.train(tuning(folder, run := tmp_path / "run", data, f"train.objective={objective}"))
    chats = [[question, good], [question, bad], [question, good], "a"]
    scores = jaxtrain.load(run).score(chats, images=[path, path, folder / "3.png", None])
    assert scores[0] - scores[1] == pytest.approx(tiny.metric(run, "eval_margin")[-1], abs=1e-4)
    assert scores[0] != pytest.approx(scores[2], abs=1e-4)
