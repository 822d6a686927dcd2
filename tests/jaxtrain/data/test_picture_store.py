"""From records with pictures to batches: the store, the split, truncation and packing."""

import base64
import json
import shutil
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest

from jaxtrain.core.batch import PADDING
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import pictures_of
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import prepare
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.packing.two_sizes import pack_two_sizes
from jaxtrain.data.pictures import decoding
from jaxtrain.data.pictures.preprocessing import preprocess
from jaxtrain.data.resuming import prepare_text
from jaxtrain.data.store import verifying
from jaxtrain.data.tokenization.pictures import encode_pictured
from tests.support import vlm
from tests.support.picture_data import picture_config

MARKERS = range(vlm.IMAGE_TOKEN, 269)


@pytest.fixture
def corpus(tmp_path):
    def make(train, objective="sft", name="qwen3_vl", **keys):
        train = train if isinstance(train, list) else str(train)
        keys = keys if "eval" in keys else {"eval_fraction": 0} | keys
        return prepare(picture_config(tmp_path, name, train=train, **keys), objective)

    return make


def write(path, records):
    vlm.write_pictures(path.parent, 4)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def shows(*seeds, **texts):
    return {"messages": vlm.chat(len(seeds), **texts), "images": [f"{seed}.png" for seed in seeds]}


def whole(sequences):
    return sequences(np.arange(len(sequences)))


def examples(batch):
    """Each segment's tokens, weights, positions, and the pixels of its pictures' tokens."""
    found, pictures = [], pictures_of(batch)
    for row, segments in enumerate(batch.segments):
        by_token = pictures.pixels[row].reshape(len(pictures.pixels[row]) // 4, -1)
        for own in (segments == each for each in np.unique(segments[segments != PADDING])):
            sources = pictures.sources[row, own]
            assert ((sources != PADDING) == (batch.tokens[row, own] == vlm.IMAGE_TOKEN)).all()
            fields = (x[row, own].tolist() for x in (*batch[:3], batch.weights, pictures.positions))
            found.append((*fields, by_token[sources[sources != PADDING]].tobytes()))
    return sorted(found)


def pixels(form, *seeds):
    return b"".join(preprocess(vlm.picture(seed), form).pixels.tobytes() for seed in seeds)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "llava"])
def test_a_packed_batch_has_each_example_as_it_is_alone(corpus, name, tmp_path):
    counts = (0, 1, 3, 1, 2, 0, 1, 1)
    chats = vlm.write_chats(tmp_path, counts)
    packed, alone = corpus(chats, name=name, seq_len=256), corpus(chats, name=name, pack=False)
    assert len(packed.train) < len(alone.train) == len(counts)
    found = examples(whole(packed.train))
    assert found == examples(whole(alone.train))

    form, expected = packed.config.picture_format, []
    for at, count in enumerate(counts):
        seeds, messages = range(at, at + count), vlm.chat(count, f"{at}?", f"{at + 1}")
        grids = [form.grid(*vlm.SIZES[seed % 3]) for seed in seeds]
        ids = encode_pictured(packed.tokenizer, Conversation(messages), grids, False).ids
        expected.append((ids[:-1], pixels(form, *seeds)))
    assert [(each[0], each[-1]) for each in found] == sorted(expected)
    for _, targets, _, weights, *_ in found:
        assert packed.tokenizer.decode(np.compress(weights, targets)).strip()[0] in "12345678"


@pytest.mark.parametrize("objective", ["sft", "lm"])
def test_twice_the_picture_tokens_give_the_same_targets(corpus, objective, tmp_path):
    plain = {"text": "<image>a cat", "images": ["0.png"]}
    result = {"role": "tool", "content": [{"type": "image"}]}
    tool = {"messages": [*vlm.chat(0), result, vlm.chat(0)[1]], "images": ["2.png"]}
    chats = write(tmp_path / "chats.jsonl", [shows(0, 1), tool])
    train = [str(chats), str(write(tmp_path / "plain.jsonl", [plain]))]
    sizes = [{"min_pixels": n, "max_pixels": n} for n in (576, 1152)]
    small, large = (whole(corpus(train, objective, vision=each).train) for each in sizes)
    counts = [(batch.tokens == vlm.IMAGE_TOKEN).sum() for batch in (small, large)]
    assert counts[1] > 1.8 * counts[0]
    targets = [sorted(batch.targets[batch.weights > 0]) for batch in (small, large)]
    assert targets[0] == targets[1]
    assert not {*targets[0]} & {*MARKERS}


def test_no_limit_cuts_through_a_picture(corpus, tmp_path):
    chat = {"messages": vlm.chat(1) + vlm.chat(1), "images": ["0.png", "2.png"]}
    path = write(tmp_path / "chats.jsonl", [chat])
    ((tokens, *_),) = examples(whole((full := corpus(path)).train))
    form, second = full.config.picture_format, np.flatnonzero(np.equal(tokens, vlm.IMAGE_TOKEN))[6:]
    first, end = int(second[0]), int(second[-1]) + 1
    for keys, length, seeds in [
        *(({"seq_len": n}, first, [0]) for n in (first, first + 1, end - 1)),
        ({"seq_len": end}, end, [0, 2]),
        ({"patches": 56}, first, [0]),
        ({"patches": 60}, len(tokens), [0, 2]),
    ]:
        cut = corpus(path, overlong="cut", **keys)
        ((own, *_, shown),) = examples(batch := whole(cut.train))
        assert (own, shown) == (tokens[:length], pixels(form, *seeds))
        (part,) = cut.sources[0].parts
        assert part.patches == (pictures_of(batch).segments != PADDING).sum()
        assert part.targets == batch.weights.sum()
    for keys in ({"seq_len": first}, {"patches": 56}, {"patches": 56, "overlong": "drop"}):
        with pytest.raises(UserError, match=r"model\.vision\.max_pixels below 576"):
            corpus(path, **keys)
    with pytest.raises(UserError, match="no multiple of the 4 patches of a token; use 60"):
        corpus(path, patches=58)


@pytest.mark.parametrize("objective", ["dpo", "reward", "kto"])
def test_a_pairs_sides_share_the_prompts_pictures(corpus, objective, tmp_path):
    replies = {key: [{"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    pair = {"prompt": vlm.chat(2)[:1], "images": ["0.png", "1.png"]} | replies
    path = write(tmp_path / "pairs.jsonl", [pair, pair | {"images": ["0.png", "gone.png"]}])
    made = corpus(path, objective, seq_len=256, on_error="skip")
    assert f"{2 if objective == 'kto' else 1} example(s) were skipped" in made.report()
    batch = whole(made.train)
    assert [each[-1] for each in examples(batch)] == [pixels(made.config.picture_format, 0, 1)] * 2
    assert (pictures_of(batch).segments != PADDING).sum() == (88 if objective == "kto" else 44)


def test_the_digest_follows_the_pictures_content_and_not_their_place(corpus, tmp_path, monkeypatch):
    first = write(tmp_path / "a/chats.jsonl", [shows(0), shows(1, 0)])
    before, decoded, decode = corpus(first), [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *a: decoded.append(a) or decode(*a))
    assert corpus(first, vision={"max_pixels": 256}).digest != before.digest
    assert corpus(first, "lm").digest != before.digest
    assert not decoded

    shutil.copytree(first.parent, tmp_path / "b")
    assert corpus(tmp_path / "b/chats.jsonl").digest == before.digest
    assert len(decoded) == 2
    content = (base64.b64encode((tmp_path / f"a/{n}.png").read_bytes()).decode() for n in (0, 1))
    zero, one = (f"data:image/png;base64,{each}" for each in content)
    inline = [shows(0) | {"images": [zero]}, shows(1, 0) | {"images": [one, zero]}]
    embedded = corpus(write(tmp_path / "c/chats.jsonl", inline))
    assert (embedded.digest, len(decoded)) == (before.digest, 4)
    assert examples(whole(embedded.train)) == examples(whole(before.train))

    vlm.picture(9, vlm.SIZES[1]).save(tmp_path / "a/1.png")
    with pytest.raises(UserError, match=r"chats.jsonl, line 2: the picture 1.png .* has changed"):
        whole(before.train)
    assert corpus(first).digest != corpus(tmp_path / "b/chats.jsonl").digest == before.digest
    (tmp_path / "a/1.png").unlink()
    with pytest.raises(UserError, match=r"line 2: the picture 1.png .* is missing"):
        corpus(first)


def test_a_broken_picture_is_found_before_the_run_or_skipped_until_mended(corpus, tmp_path):
    path = write(tmp_path / "chats.jsonl", [shows(0), shows(0, 1), shows(), shows(1), shows(2)])
    sound, content = corpus(path), (tmp_path / "1.png").read_bytes()
    (tmp_path / "1.png").write_bytes(content[:-200])
    with pytest.raises(UserError, match=r"line 2: the picture 1.png cannot be decoded"):
        corpus(path)
    vlm.picture(0, (1, 300)).save(tmp_path / "2.png")
    skipping = corpus(path, on_error="skip")
    form = skipping.config.picture_format
    assert sorted(each[-1] for each in examples(whole(skipping.train))) == [b"", pixels(form, 0)]
    report = skipping.report()
    assert "3 example(s) were skipped, since a picture" in report
    assert "line 2: the picture 1.png cannot be" in report
    assert "line 5: the picture 2.png" in report
    vlm.write_pictures(tmp_path)
    assert corpus(path, on_error="skip").digest == sound.digest


def test_text_is_as_it_is_without_a_tower_and_mixes_with_pictures(corpus, tmp_path):
    text = write(tmp_path / "text.jsonl", [shows(answer=str(n)) for n in range(3)])
    chats = write(tmp_path / "chats.jsonl", [shows(0), shows(1)])
    plain = DataConfig(tokenizer=picture_config(tmp_path).tokenizer, eval_fraction=0)
    without, own = prepare(plain.model_copy(update={"train": str(text)}), "sft"), corpus(text)
    assert (own.digest, own.config.patches) == (without.digest, 0)
    assert own.sources[0].parts[0].store.path == without.sources[0].parts[0].store.path
    assert not whole(own.train).extras

    mixed = corpus([{"path": str(text), "weight": 1}, {"path": str(chats), "weight": 1}])
    rows = pictures_of(mixed.source(0, 3)(np.arange(4))).segments.max(axis=1)
    assert sorted(rows[:2]) == [PADDING, 1]
    assert rows[3] == PADDING
    for_text = plain.model_copy(update={"train": str(chats)})
    with pytest.raises(UserError, match=r"line 1.* has no vision tower"):
        prepare(for_text, "sft")
    with pytest.raises(UserError, match=r"line 1.*data.stream=false"):
        prepare_text(picture_config(tmp_path, train=str(chats), stream=True), "sft", None, {})

    # What a model with no tower has skipped is not lost to one that has a tower.
    both = write(tmp_path / "both.jsonl", [shows(), shows(0)])
    prepare(plain.model_copy(update={"train": str(both), "on_error": "skip"}), "sft")
    assert corpus(both, on_error="skip").sources[0].parts[0].examples == 2


@pytest.mark.parametrize("key", ["file_name", "screenshot", "photo_url"])
def test_pictures_under_another_key_are_not_passed_over(corpus, key, tmp_path):
    path = write(tmp_path / "captions.jsonl", [{key: "0.png", "caption": "A cat.", "path": "a.py"}])
    named = {"columns": {"text": "caption"}}
    plain = DataConfig(tokenizer=picture_config(tmp_path).tokenizer, train=str(path), **named)
    prepare(plain.model_copy(update={"eval_fraction": 0, "seq_len": 2}), "lm")
    with pytest.raises(UserError, match=f"line 1: '{key}' would not be read.*images: {key}"):
        corpus(path, "lm", **named)
    assert corpus(path, "lm", columns={"text": "caption", "images": key}).trains_on_pictures


def test_the_files_are_looked_at_once_in_each_launch(corpus, tmp_path, monkeypatch):
    path, looks, stamp = write(tmp_path / "chats.jsonl", [shows(0)]), [], verifying._stamp
    monkeypatch.setattr(verifying, "_stamp", lambda *a: looks.append(a) or stamp(*a))
    with verifying.looking_once("first"):
        assert corpus(path).digest == (before := corpus(path).digest)
    assert len(looks) == 1
    vlm.picture(9).save(tmp_path / "0.png")
    with verifying.looking_once("second"):
        assert corpus(path).digest != before


def test_records_are_told_apart_and_held_out_by_their_pictures(corpus, tmp_path):
    vlm.write_pictures(tmp_path, 40)
    records = [shows(seed, question=text) for seed in range(40) for text in "ab"]
    path = write(tmp_path / "chats.jsonl", records)
    split = corpus(path, eval_fraction=0.2)
    kept, held = ([each[-1] for each in examples(whole(x))] for x in (split.train, split.eval))
    assert (len(kept), len(held), len({*held})) == (64, 16, 8)
    assert not {*kept} & {*held}

    larger = [records[0], shows(1, 2, 5, 8, 11, question="a")]
    apart = corpus(path, eval=str(write(tmp_path / "eval.jsonl", larger)), pack=False)
    assert (len(apart.train), len(apart.eval), apart.config.patches) == (79, 2, 256)


@pytest.mark.parametrize("count", [1, 700, 5000])
def test_packing_by_two_sizes_keeps_within_both_and_fills_both(count):
    rng = np.random.default_rng(0)
    patches = 4 * rng.integers(16, 400, count) * rng.integers(3, size=count)
    tokens = patches // 4 + rng.integers(1, 200, count)
    room = max(round(2048 * patches.sum() / tokens.sum()), patches.max())
    order, starts = pack_two_sizes(tokens, patches, 2048, room)
    assert sorted(order) == [*range(count)]
    assert (starts[0], starts[-1], np.diff(starts).min() > 0) == (0, count, True)
    for sizes, most in ((tokens, 2048), (patches, room)):
        used = np.add.reduceat(sizes[order], starts[:-1])
        assert used.max() <= most
        assert count == 1 or used.mean() > 0.96 * most


def test_a_picture_at_a_url_is_fetched_once_and_kept(corpus, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            urls = [f"http://127.0.0.1:{server.server_port}/{n}.png" for n in (0, 1, 0)]
            path = write(tmp_path / "chats.jsonl", [shows(0) | {"images": [url]} for url in urls])
            corpus(path, image_urls=True)
        finally:
            server.shutdown()
    fetched = corpus(path, image_urls=True)
    local = corpus(write(tmp_path / "local.jsonl", [shows(0), shows(1), shows(0)]))
    assert examples(whole(fetched.train)) == examples(whole(local.train))
    assert (fetched.digest, sorted(asked)) == (local.digest, ["/0.png", "/1.png"])
    with pytest.raises(UserError, match=r"data\.image_urls=true"):
        corpus(path)


def test_a_fixed_size_tower_has_room_for_the_whole_pictures_that_fit(corpus, tmp_path):
    path = write(tmp_path / "chats.jsonl", [shows(n % 4) for n in range(24)])
    made = corpus(path, name="llava", tower="clip", seq_len=160)
    pictures = pictures_of(batch := whole(made.train))
    in_sequence = 160 // (batch.segments[0] == 0).sum()
    assert made.config.patches == 16 * in_sequence > 16
    assert (pictures.segments != PADDING).all()
    with pytest.raises(UserError, match="no multiple of the 16 patches of a picture"):
        corpus(path, name="llava", tower="clip", patches=24)
