import contextlib
import itertools
import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxtrain import UserError
from jaxtrain.data import pydoc, readers, store
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import prepare
from jaxtrain.data.tokenizers import ByteTokenizer


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def stored(names, seq_len=2):
    return prepare(DataConfig(train=names, seq_len=seq_len), ByteTokenizer()).train.store


def documents(names):
    found = stored(names)
    spans = [bytes(found.tokens[a:b]) for a, b in itertools.pairwise(found.offsets)]
    assert all(span[-1] == 255 for span in spans)
    return [span[:-1].decode() for span in spans]


def test_folders_globs_and_lists_give_each_file_once_in_order(caplog):
    write({"d/b.txt": "bb", "d/s/a.JSONL": '{"text": "é"}', "d/.hidden.txt": "no", "x[1].py": "py"})
    write({"d/photo.png": b"\x89", "d/empty.txt": ""})
    assert documents("d") == ["bb", "é"]
    assert "leaving out 2 file(s)" in caplog.text
    assert documents(["x[1].py", "d/**/*.JSONL", "d"]) == ["py", "é", "bb"]
    assert documents("*.py") == ["py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_text(encoding):
    lines = '{"Text": "a\u2028é", "id": 1}\r\n\r\n{"text": ""}\r\n{"text": "b\\r\\nc"}'
    write({"a.jsonl": lines.encode(encoding), "b.txt": "one\r\ntwo\r\n".encode(encoding)})
    assert documents(["a.jsonl", "b.txt"]) == ["a\u2028é", "b\r\nc", "one\ntwo\n"]


def test_long_documents_stream_through_unchanged(monkeypatch):
    monkeypatch.setattr("jaxtrain.data.encoding._BATCH_CHARS", 100_000)
    texts = ["a naïve word. " * 30_000, "東京" * 100_000, " " * 150_000 + "end"]
    write({"a.txt": texts[0], "b.jsonl": "\n".join(json.dumps({"text": t}) for t in texts[1:])})
    assert documents(["a.txt", "b.jsonl"]) == texts


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "data.train: no file or folder matches a.txt"),
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.jsonl", '\n{"text": ""}', "a.jsonl is empty"),
        ("a.txt", "ab", "3 tokens, and one row of data.seq_len=3 takes 4"),
        pytest.param("a.txt", b"ok\n" * 40_000 + b"caf\xe9", "line 40001: byte 0xe9", id="latin-1"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: a NUL byte"),
        ("a.txt", "text".encode("utf-16")[:-1], "broken UTF-16"),
        ("a.jsonl", GOOD + '\n{"text": "cut', "a.jsonl, line 3: not JSON"),
        (
            "a.jsonl",
            GOOD + '{"body": "x"}',
            "line 2: expected one \"text\" key; found the keys ['body']",
        ),
        ("a.jsonl", '{"text": "a", "text": "b"}', 'expected one "text" key'),
        ("a.jsonl", GOOD + '{"text": null}', 'line 2: "text" must be a string; found null'),
        ("a.jsonl", '["text"]', "line 1: expected an object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a UTF-16 pair"),
        pytest.param("a.jsonl", "[" * 10**6, "nested too deeply", id="deep"),
        ("a.jsonl.gz", b"\x1f\x8b", ".gz files cannot be read"),
        ("a.json", GOOD, ".json files cannot be read"),
    ],
)
def test_bad_data_is_named_with_its_line_and_leaves_no_store(name, content, message):
    write({} if content is None else {name: content})
    with pytest.raises(UserError, match=re.escape(message)):
        stored(name, seq_len=3)
    assert not list(Path("cache").glob("tokens/*.partial"))


def test_an_overlong_line_is_refused(monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 10)
    write({"a.jsonl": GOOD})
    with pytest.raises(UserError, match="line 1: a line may have 10 characters"):
        stored("a.jsonl")


@pytest.mark.parametrize("settled_seconds", [-10, 2])
def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(monkeypatch, settled_seconds):
    monkeypatch.setattr(store, "_SETTLED_SECONDS", settled_seconds)
    write({"a.txt": "before"})
    before = Path("a.txt").stat()
    assert documents("a.txt") == ["before"]
    while Path("a.txt").stat().st_ctime_ns == before.st_ctime_ns:
        write({"a.txt": "after!"})
        os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents("a.txt") == ["after!"]


def test_a_known_corpus_is_not_read_again(monkeypatch):
    monkeypatch.setattr(store, "_SETTLED_SECONDS", -10)
    write({"a.txt": "some text"})
    path = stored("a.txt").path
    monkeypatch.delattr(store, "_file_hash")
    monkeypatch.delattr(store, "read_documents")
    assert stored("a.txt").path == path


def test_a_cut_store_and_a_killed_writers_leftovers_are_replaced():
    write({"a.txt": "some text"})
    path = stored("a.txt").path
    write({path / "tokens.bin": "so", f"{path}.{socket.gethostname()}.partial/tokens.bin": "x"})
    assert documents("a.txt") == ["some text"]


def test_a_file_that_changes_under_the_tokenizer_is_refused():
    class Meddler(ByteTokenizer):
        def encode(self, texts):
            write({"a.txt": "other, longer text"})
            return super().encode(texts)

    write({"a.txt": "some text"})
    with pytest.raises(UserError, match="changed while it was being read"):
        store.tokenise([Path("a.txt")], Meddler())
    assert not list(Path("cache").glob("tokens/*/*"))


def test_of_several_writers_only_one_tokenises(caplog):
    write({"a.txt": "some text " * 10**5})
    with caplog.at_level("INFO"), ThreadPoolExecutor(4) as pool:
        assert len({found.digest for found in pool.map(stored, ["a.txt"] * 4)}) == 1
    assert caplog.text.count("Tokenising") == 1


def test_a_host_that_the_lock_does_not_reach_may_finish_first(monkeypatch):
    class Overtaken(ByteTokenizer):
        def encode(self, texts):
            monkeypatch.setattr(socket, "gethostname", lambda: "another")
            stored("a.txt")
            return super().encode(texts)

    monkeypatch.setattr(store, "FileLock", contextlib.nullcontext)
    write({"a.txt": "some text"})
    assert bytes(store.tokenise([Path("a.txt")], Overtaken()).tokens) == b"some text\xff"


def test_held_out_files_and_a_runs_metrics_are_not_trained_on():
    write({"d/a.txt": "train", "d/valid.txt": "held out"})
    write({"d/run/metrics.jsonl": '{"step": 1}', "d/run/run.json": "{}"})
    corpus = prepare(DataConfig(train="d", eval="d/valid.txt", seq_len=2), ByteTokenizer())
    assert bytes(corpus.train.store.tokens) == b"train\xff"


def test_the_held_out_documentation_shares_no_paragraph_with_the_rest():
    train, held_out = (documents(split) for split in pydoc.SPLITS)
    paragraphs = [" ".join(p.split()) for text in train + held_out for p in text.split("\n\n")]
    assert len(paragraphs) == len(set(paragraphs))
    assert 0.03 < len("".join(held_out)) / len("".join(train)) < 0.2
