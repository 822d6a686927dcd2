"""Prompts with pictures: their store, their room in a batch, and what rewards are given."""

import base64
import copy
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from jaxtrain.config.rl_batches import abstract_rollouts, made_up_rollouts, rows_of
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import pictures_of
from jaxtrain.data.pictures.preprocessing import preprocess
from jaxtrain.run.sources import prepare_data
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.packing import pack
from jaxtrain.training.rl.reward_pictures import picture_files, with_images
from tests.support import tiny, vlm

ASKED = [{"role": "user", "content": "what?"}]


@pytest.fixture(autouse=True)
def _beside_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vlm.write_pictures(tmp_path / "data")


def prepared(records, *more, name="data/prompts.jsonl"):
    if records:
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = ["model.vocab_size=null", vlm.section(), f"data.train={name}", "data.seq_len=null"]
    settings += ["train.objective=grpo", "grpo={rewards: [format], max_tokens: 4, group_size: 4}"]
    return prepare_data(tiny.config(*settings, "data.eval_fraction=0", *more))


def problems_of(corpus):
    (prompts,) = corpus.prompts
    return [prompts.store.problem(row, corpus.columns) for row in prompts.rows]


def test_every_form_gives_the_same_ids_and_pixels_and_the_rewards_their_images(tmp_path):
    content = (tmp_path / "data/0.png").read_bytes()
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"

    def turn(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "what?"}]}]

    llava = [{"from": "human", "value": "<image>\nwhat?"}, {"from": "gpt", "value": "so"}]
    config, corpus = prepared(
        [
            {"prompt": ASKED, "image": "0.png"},
            {"prompt": turn({"type": "image"}), "images": [uri]},
            {"prompt": turn({"type": "image_url", "image_url": {"url": uri}})},
            {"conversations": llava, "image": "0.png"},
            {"problem": "<image>what?", "images": ["0.png"]},
        ]
    )
    in_parts = {"messages": turn({"type": "image", "image": {"bytes": content, "path": None}})}
    in_column = {"prompt": ASKED, "image": {"bytes": content, "path": "a.png"}}
    problems, form = problems_of(corpus), config.data.picture_format
    problems += problems_of(
        prepared([{"prompt": ASKED, "img": "0.png"}], "data.columns.images=img")[1]
    )
    for record in (in_parts, in_column):
        if "messages" in record:  # Arrow gives all parts of a column the same keys.
            record["messages"][0]["content"][0]["text"] = None
        parquet.write_table(pa.Table.from_pylist([record]), "data/prompts.parquet")
        problems += problems_of(prepared([], name="data/prompts.parquet")[1])
    for problem in problems:
        (picture,) = problem.pictures
        assert problem.ids == problems[0].ids
        run = range(picture.start, picture.start + 6)
        assert np.flatnonzero(np.equal(problem.ids, form.token)).tolist() == [*run]
        np.testing.assert_equal(picture.read(), preprocess(vlm.picture(0), form))

    def offered(problem):
        sent = json.loads(json.dumps(picture_files(problem)))
        return with_images(problem.columns | {"prompt": problem.prompt.messages}, "prompt", sent)

    single, listed = offered(problems[0]), offered(problems[1])
    assert single["image"].filename == "0.png" and single["images"] is None
    assert single["prompt"] == turn({"type": "image", "image": single["image"]})
    for image in (
        single["image"],
        copy.deepcopy(*listed["images"]),
        offered(problems[-1])["image"],
    ):
        assert isinstance(image, Image.Image) and image.size == (13, 21)
        np.testing.assert_array_equal(image, vlm.picture(0))


def test_the_pictures_content_tells_prompts_apart_and_a_broken_one_is_found_beforehand(tmp_path):
    records = [{"prompt": ASKED, "image": f"{at}.png"} for at in range(3)]
    corpus = prepared(records, "data.eval_fraction=0.4")[1]
    assert (corpus.epoch_size, len(corpus.held_out_problems)) == (2, 1)
    before = prepared(records)[1].digest
    vlm.picture(3).save("data/0.png")
    assert prepared(records)[1].digest != before
    (tmp_path / "data/1.png").write_bytes((tmp_path / "data/1.png").read_bytes()[:200])
    with pytest.raises(UserError, match=r"prompts.jsonl, line 2: the picture 1.png"):
        prepared(records)
    corpus = prepared(records, "data.on_error=skip")[1]
    assert corpus.epoch_size == 2 and "1 prompt(s) were skipped" in corpus.report()
    assert "0.png: 13 × 21 pixels, as 16 × 24 in 6 token(s)\n" in corpus.report()
    assert "<image>[×6]what?" in corpus.report()


def test_questions_on_one_picture_are_held_out_together_and_a_batch_decodes_it_once(tmp_path):
    names = vlm.write_pictures(tmp_path / "data", 20)
    records = [{"prompt": f"{at}?", "image": name} for name in names for at in range(3)]
    corpus = prepared(records, "data.eval_fraction=0.2")[1]
    trained = corpus.problems(0)(np.arange(corpus.epoch_size))
    ours, held = (
        {p.pictures[0].ref().name for p in x} for x in (trained, corpus.held_out_problems)
    )
    assert (len(ours), len(held), ours & held) == (16, 4, set())
    (kept,), (passing,) = trained[0].pictures, corpus.held_out_problems[0].pictures
    assert kept.read() is kept.read() and passing.read() is not passing.read()


@pytest.mark.parametrize(
    ("record", "setting", "message"),
    [
        ({"images": ["0.png", "1.png"], "prompt": "<image>a"}, "", r"line 2: it has 2 picture"),
        ({"prompt": "See <image>"}, "", "line 2: the prompt ends with a picture"),
        ({"image": None, "img": "2.png"}, "", "line 2: .* data.columns.images=img"),
        ({"video": "a.mp4"}, "", 'line 2: it has "video"'),
        ({"image": "http://127.0.0.1/a.png"}, "data.on_error=skip", "data.image_urls"),
        ({}, "model.vision=null", "line 1: .* no vision tower"),
        ({}, "data.patches=24", r"line 2, has 36 patches. Set model.vision.max_pixels"),
        ({}, "data.seq_len=12", r"line 2, has 10 tokens.* model.vision.max_pixels"),
    ],
)
def test_a_prompt_whose_pictures_cannot_be_shown_whole_is_refused(record, setting, message):
    records = [{"prompt": "a", "image": "0.png"}, {"prompt": "a", "image": "2.png"} | record]
    if "images" in record:
        del records[1]["image"]
    with pytest.raises(UserError, match=message):
        prepared(records, *filter(None, [setting]))
    if "max_pixels" in message:
        (kept,) = problems_of(prepared(records, setting, "data.overlong=drop")[1])
        assert kept.where.endswith("line 1")


def test_a_group_shares_its_pictures_in_a_sequence_and_any_batch_fits():
    lists = [["0.png"], [], ["2.png", "1.png"]]
    records = [{"prompt": "ab", "images": names} for names in lists]
    config, corpus = prepared(records, "data.patches=56", "data.seq_len=32", "train.batch_size=3")
    problems, rows = problems_of(corpus), rows_of(config)
    episodes = [Episode(p, 0, p.ids, [1], [True]) for p in problems for _ in range(4)]
    pictures = pictures_of(batch := pack(episodes, rows))
    assert batch.weights.sum() == 12
    assert (pictures.segments >= 0).sum(1).tolist() == [56, 56, 24] + [0] * 9
    np.testing.assert_array_equal(pictures.sources >= 0, batch.tokens == rows.form.token)
    assert pictures.sources[2][pictures.sources[2] >= 0].tolist() == [*range(6)] * 4
    np.testing.assert_array_equal(pictures.pixels[2, :24], problems[0].pictures[0].read().pixels)
    made_up, like = made_up_rollouts(config, problems, 9), abstract_rollouts(config, 12)
    assert [x.shape for x in pictures_of(made_up)] == [x.shape for x in pictures_of(like)]
    assert prepared([{"prompt": "ab"}])[0].data.patches == 0
