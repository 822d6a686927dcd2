"""Data sets by their names, from a mock of the hub. Its clients need a process of their own."""

import io
import json
import subprocess
import sys

import pyarrow.parquet
import pytest

from tests.support.mock_hub import serving
from tests.support.tiny import ROOT

OLD, NEW = "1" * 40, "2" * 40
SCRIPT = """
import json, sys

def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        sys.exit(f"{arguments[0]} was asked for")

sys.addaudithook(stay_on_loopback)
from jaxtrain import UserError
from tests.jaxtrain.data.test_streams import DataConfig, first_epoch, prepare_text, whole

for keys, pinned in json.loads(sys.argv[1]):
    record = {"data_rules": 3, "data_revisions": pinned}
    try:
        corpus = prepare_text(DataConfig(**keys), "sft", None, record)
    except UserError as error:
        print(json.dumps(str(error)))
        continue
    train = first_epoch(corpus) if keys.get("stream") else whole(corpus.train)
    sides = train, whole(corpus.eval) if corpus.eval else []
    replies = [sorted(targets[:-1].decode() for _, targets in side) for side in sides]
    print(json.dumps([*replies, corpus.revisions]))

from jaxtrain.data.hf_datasets import Catalog
from jaxtrain.data.pictures.fetching import read_bytes
from jaxtrain.data.readers import ReadOptions
from jaxtrain.data.streams.cursor import Shard

options = ReadOptions(picture_refusal=None)
for catalog in (Catalog(), Catalog(is_streamed=True)):
    (path,) = catalog.find("hf://org/shown", "data.train", "stop").splits
    ((name, make),) = (catalog.shards(path) or {path: None}).items()
    ((_, example),) = Shard(name, options, make).units({}, False, print)
    assert read_bytes(example.pictures[0], options) == b"beside"
    try:
        read_bytes(example.pictures[1], options)
    except UserError as error:
        assert "data/gone.png) is missing" in str(error), error
    else:
        sys.exit("a missing picture was read")
"""


def parquet(*replies):
    rows = [{"prompt": "say", "completion": reply} for reply in replies]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.slow
def test_a_data_set_is_read_at_its_pinned_commit_cached_or_streamed_and_runs_no_code(tmp_path):
    pytest.importorskip("datasets")
    old = {
        "data/train-00000-of-00002.parquet": parquet("a", "b"),
        "data/train-00001-of-00002.parquet": parquet("c"),
        "data/validation-00000-of-00001.parquet": parquet("v"),
    }
    new = old | {"data/train-00001-of-00002.parquet": parquet("d")}
    script = {"coded.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()}
    repositories = {"org/chats": {OLD: old, NEW: new}, "org/coded": {OLD: script}}
    shown = json.dumps({"text": "a", "images": ["p/x.png", "gone.png"]}).encode()
    repositories["org/shown"] = {OLD: {"data/train.jsonl": shown, "data/p/x.png": b"beside"}}
    name, streamed = "hf://org/chats", {"stream": True, "shuffle_buffer": 4}
    cases = [
        ({"train": name}, {}, [["a", "b", "d"], ["v"], {name: NEW}]),
        ({"train": name}, {name: OLD}, [["a", "b", "c"], ["v"], {name: OLD}]),
        ({"train": name} | streamed, {name: OLD}, [["a", "b", "c"], ["v"], {name: OLD}]),
        (
            {"train": (own := f"{name}/default@main:validation")} | streamed,
            {},
            [["v"], [], {own: NEW}],
        ),
        ({"train": f"{name}:dev"} | streamed, {}, "end the name with :train or :validation"),
        ({"train": "hf://org/absent"}, {}, "is not offered by the hub; check the name"),
        ({"train": "hf://org/coded"}, {}, "scripts are no longer supported"),
    ]
    with serving(repositories, tmp_path / "home") as env:
        command = [sys.executable, "-c", SCRIPT, json.dumps([case[:2] for case in cases])]
        env |= {"JAXTRAIN_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for line, (*_, expected) in zip(done.stdout.splitlines(), cases, strict=True):
        found = json.loads(line)
        assert expected in found if isinstance(expected, str) else found == expected
    assert not (tmp_path / "ran").exists()
