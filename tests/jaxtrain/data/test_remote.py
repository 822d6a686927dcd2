"""Data in an object store is the same data as in a folder."""

# ruff: noqa: F811

import json

import numpy as np
import pytest
from PIL import Image

from jaxtrain.core.errors import UserError, printable
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import prepare
from jaxtrain.data.discovery.paths import find_files
from jaxtrain.data.images import open_images
from jaxtrain.data.pictures.fetching import read_bytes
from jaxtrain.data.readers import ReadOptions, read_examples
from tests.support import own, tiny
from tests.support.s3 import proxy, put, s3, s3_server, upload  # noqa: F401
from tests.support.vocabulary import write_tokenizer

pytestmark = pytest.mark.slow

FILES = (
    *("set/train-0.jsonl", "set/train-1.jsonl", "set/valid.jsonl", "set/README.md", "set/a.png"),
    *("set/.hidden/a.jsonl", "set/deep/er/a b+é%20#.jsonl", "set-2/a.jsonl", "set-2/b.text"),
    *("odd[1]/a.jsonl", "pair/p.bin", "pair/p.idx", "pair/q.bin"),
    *("saved/data-0.arrow", "saved/data-1.arrow", "saved/data-old.arrow"),
)
NAMES = (
    *("set", "set/", "set/valid.jsonl", "set/train-*", "set*", "*/a.jsonl", "set/**/*.jsonl"),
    *("set/**", "set/.hidden/*", "set-?/*.text", "set-2", "odd[1]", "set/train-[!0].jsonl"),
    *("pair/p", "pair/p.idx", "pair/p*.bin", "pair/q.bin", "saved/*[1d].arrow", "se", "set/*.csv"),
)


def test_a_url_finds_the_files_that_a_path_does(s3, tmp_path):
    shards = [{"filename": f"data-{n}.arrow"} for n in (0, 1)]
    texts = {name: name for name in FILES} | {
        "saved/state.json": json.dumps({"_data_files": shards})
    }
    for name, text in texts.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    url = upload(tmp_path / "data", s3.prefix())

    def outcome(root, name):
        try:
            found = find_files(f"{root}/{name}", "data.train", "stop")
            files = [f"{path} {split} {path.read_text()}" for path, split in found.splits.items()]
            text = printable("\n".join([*files, *found.notes]))
        except UserError as error:
            text = str(error).partition(" (from")[0]
        return text.replace(str(root), "ROOT")

    with s3.used("reader"):
        for name in NAMES:
            assert outcome(url, name) == outcome(tmp_path / "data", name), name
    with proxy(s3) as front, front.used():
        outcome(url, "set")
    fetched = " ".join(path for method, path in front.requests if method == "GET")
    assert "train-0.jsonl" in fetched and "a.png" not in fetched and ".hidden" not in fetched


def test_a_corpus_has_the_digest_of_its_content_and_errors_name_the_url(s3, tmp_path, monkeypatch):
    for seed, name in enumerate(("a/one.jsonl", "a/two.jsonl", "b/one.jsonl")):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_corpus(path, seed=seed)
    write_tokenizer(tmp_path / "data" / "words")
    monkeypatch.setenv("STORE", url := upload(tmp_path / "data", s3.prefix()))

    def digests(root, tokenizer="words"):
        train = [{"path": f"{root}/a", "weight": 2}, {"path": f"{root}/b/*.jsonl", "weight": 1}]
        files = {"eval": f"{root}/a/two.jsonl", "tokenizer": f"{root}/{tokenizer}"}
        corpus = prepare(DataConfig(train=train, seq_len=16, **files), "lm")
        assert "are left out, since data.eval has them" in corpus.report()
        return corpus.digest, corpus.eval_digest

    expected = digests(tmp_path / "data")
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "another [host]"))
    assert digests(url) == digests("$STORE", "words/tokenizer.json") == expected
    put(url, {"b/one.jsonl": '{"text": "the cat sat on a mat the cat sat on a mat"}\n' * 9})
    assert digests(url)[0] != expected[0]
    put(url, {"b/one.jsonl": '{"text": "a"}\n{"text": \n'})
    with pytest.raises(UserError, match=rf"^{url}/b/one\.jsonl"):
        digests(url)


@pytest.mark.parametrize("name", ["pictures", "digits", "digits/train-images-idx3-ubyte.gz"])
def test_images_are_those_of_the_folder(s3, tmp_path, name):
    for shade, folder in enumerate(("train/cat", "train/dog", "val/cat")):
        (path := tmp_path / "data" / "pictures" / folder).mkdir(parents=True)
        Image.new("L", (4, 4), shade).save(path / "a.PNG")
    (tmp_path / "data" / "digits").mkdir()
    own.write_images(tmp_path / "data" / "digits")
    url = upload(tmp_path / "data", s3.prefix())
    found, expected = (
        [(x.digest, x[np.arange(len(x))]["image"].tolist()) for x in open_images(config) if x]
        for root in (url, tmp_path / "data")
        for config in [DataConfig(source="images", train=f"{root}/{name}")]
    )
    assert found == expected and len(found) == 1 + (name == "pictures")


def test_pictures_lie_beside_their_records_in_a_store(s3, tmp_path):
    (tmp_path / "set/p").mkdir(parents=True)
    (tmp_path / "set/p/a b.png").write_bytes(b"beside")
    record = {"text": "a", "images": ["p/a b.png", "gone.png"]}
    (tmp_path / "set/a.jsonl").write_text(json.dumps(record))
    url, options = upload(tmp_path / "set", s3.prefix()), ReadOptions(picture_refusal=None)
    for name in (url, f"{url}/a.jsonl"):
        (path,) = find_files(name, "data.train", "stop").splits
        ((_, example),) = read_examples(path, options)
        assert read_bytes(example.pictures[0], options) == b"beside"
        with pytest.raises(UserError, match=rf"^{url}/a.jsonl, line 1: .*gone.png\) is missing"):
            read_bytes(example.pictures[1], options)
