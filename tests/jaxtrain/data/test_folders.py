"""Which of a folder's files are trained on, held out, passed over or refused."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pytest

from jaxtrain import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import prepare, prepare_eval
from jaxtrain.data.discovery.paths import find_files
from tests.support.chats import segments, write_records


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    """Each file holds one document: its own name."""
    for name in names:
        (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".arrow"):
            table = pa.table({"text": [name]})
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write(table)
        else:
            path.write_text(json.dumps({"text": name}) if ".jsonl" in name else name)


def prepared(train="d", objective="lm", **keys):
    return prepare(DataConfig(train=train, seq_len=64, pack=False, **keys), objective)


def texts(rows):
    return (
        {bytes(map(int, ids[:-1])).decode(errors="replace") for ids, _ in segments(rows)}
        if rows
        else set()
    )


@pytest.mark.parametrize(
    ("trained", "evaluated", "unread"),
    [
        (["train.jsonl"], ["test.jsonl"], []),
        (["train.jsonl", "extra.jsonl"], ["validation.jsonl"], ["test.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"], []),
        (["train_sft.jsonl"], ["test_sft.jsonl"], []),
        (["sst2_train_v1.jsonl"], ["sst2_dev_v1.jsonl"], []),
        (
            ["chats.jsonl"],
            ["chats_eval.jsonl", "chatsVal.jsonl", "held-out.jsonl"],
            ["Test1.jsonl"],
        ),
        (["train/a.jsonl"], ["val/a.jsonl"], ["test/deep/a.jsonl"]),
        (["training_data/a_train.jsonl"], ["training_data/a_test.jsonl"], []),
        (["train_val.jsonl"], ["testset.jsonl"], []),
        (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
        (["input.txt"], ["valid.txt"], ["test/b.txt"]),
        (["train/a.md", "train/dev/b.md"], ["test/c.md"], []),
        (["contest.jsonl", "latest.jsonl", "blood_test_results.jsonl"], [], []),
        (["index.md", "unit-tests.md", "dev/setup.md", "eval.md", "the acid test.txt"], [], []),
        (["test-0.jsonl", "test-1.jsonl"], [], []),
    ],
)
def test_files_that_are_named_for_validation_or_testing_are_held_out(trained, evaluated, unread):
    write(*trained, *evaluated, *unread)
    for name in ("d", "d/**/*.*"):
        corpus = prepared(name)
        assert (texts(corpus.train), texts(corpus.eval)) == ({*trained}, {*evaluated})
        assert all(name in corpus.report() for name in unread)


def test_a_held_out_file_is_trained_on_only_if_it_is_named_itself():
    write("train.jsonl", "test.jsonl", "../other.jsonl")
    for keys, evaluated in [
        ({"eval": "other.jsonl"}, {"../other.jsonl"}),
        ({"eval_fraction": 0.0}, set()),
    ]:
        corpus = prepared(**keys)
        assert (texts(corpus.train), texts(corpus.eval)) == ({"train.jsonl"}, evaluated)
    for names in (["d", "d/test.jsonl"], ["d/test.jsonl", "d"]):
        assert texts(prepared(names).train) == {"train.jsonl", "test.jsonl"}


def test_a_folder_of_splits_as_data_eval_stands_for_its_held_out_files():
    write("train.jsonl", "val.jsonl", "test.jsonl")
    both = prepared(eval="d")
    assert (texts(both.train), texts(both.eval)) == ({"train.jsonl"}, {"val.jsonl"})
    assert texts(prepare_eval(DataConfig(eval="d", pack=False), "lm").eval) == {"val.jsonl"}
    Path("d/train.jsonl").unlink()
    with pytest.raises(UserError, match="only files for validation and testing"):
        prepared()


def test_a_test_file_that_cannot_be_read_can_be_left_unread():
    write("train.jsonl")
    Path("d/test.jsonl").write_text("{broken")
    with pytest.raises(UserError, match=r"test\.jsonl.*set data\.eval or data\.eval_fraction"):
        prepared()
    assert texts(prepared(eval_fraction=0.0).train) == {"train.jsonl"}


def list_shards(folder, *names):
    listed = {"_data_files": [{"filename": name} for name in names]}
    Path(folder, "state.json").write_text(json.dumps(listed))
    Path(folder, "dataset_info.json").write_text("{}")


def test_of_a_saved_data_set_the_listed_shards_are_read():
    write(new := "data-00000-of-00001.arrow", *(f"data-0000{n}-of-00002.arrow" for n in (0, 1)))
    list_shards("d", new)
    for name in ("d", "d/*.arrow"):
        assert texts(prepared(name).train) == {new}
    assert "2 file(s) are left out, since state.json does not list them" in prepared().report()
    list_shards("d", new, "gone.arrow")
    with pytest.raises(UserError, match=r"lists gone\.arrow, which is missing"):
        prepared()


def test_a_saved_dataset_dict_gives_its_splits():
    write("train/a.arrow", "test/a.arrow", "dataset_dict.json")
    corpus = prepared()
    assert (texts(corpus.train), texts(corpus.eval)) == ({"train/a.arrow"}, {"test/a.arrow"})
    write("unsupervised/a.arrow")
    with pytest.raises(UserError, match="unsupervised is not named for training"):
        prepared()


@pytest.mark.parametrize("name", ["more.xlsx", "more.jsonl.bz2", "part-00001", "b.html", "c.py"])
def test_a_file_that_may_hold_data_is_not_passed_over_unasked(name):
    write("a.txt", "photo.png", "_SUCCESS", "LICENSE", name)
    with pytest.raises(UserError, match=rf"1 file\(s\) may hold data.*{re.escape(name)}"):
        prepared()
    assert texts(prepared("d/*.txt").train) == {"a.txt"}
    assert f"1 file(s) were skipped, since their format is not known: d/{name}" in (
        prepared(on_error="skip").report()
    )


def found(name, *files):
    write(*files)
    return [path.as_posix() for path in find_files(name, "data.train", "stop").splits]


@pytest.mark.parametrize("name", ["d", "d/**"])
def test_the_files_of_a_repository_are_not_trained_on_beside_its_records(name):
    files = ["README.md", "LICENSE.txt", "LICENSE.APACHE2", "LICENSES/MIT.txt", "AUTHORS"]
    files += ["requirements.txt", ".gitattributes", "s/dataset_info.json", "s/cache-1f.arrow"]
    assert found(name, *files, "s/data-0.arrow", "a.jsonl") == ["d/a.jsonl", "d/s/data-0.arrow"]


def test_prose_is_data_unless_it_describes_records():
    assert found("d", "README.md", "a.md") == ["d/README.md", "d/a.md"]
    assert found("d", "b.csv") == ["d/a.md", "d/b.csv"]
    assert found("d/README.md") == ["d/README.md"]


def test_a_small_script_beside_a_corpus_of_text_is_passed_over():
    write("download.sh")
    Path("d/a.txt").write_text("word " * 100)
    assert found("d") == ["d/a.txt"]


def test_a_runs_own_files_are_not_data():
    own = ["run.json", "metrics.jsonl", "checkpoints/1/a.json", "profile/trace.json.gz"]
    assert found("d", "a.txt", *(f"run/{name}" for name in own)) == ["d/a.txt"]


def test_what_describes_or_made_the_records_is_passed_over_and_counted():
    write("a.jsonl", "README.md", "make.py", "make.sh", "metadata.json")
    corpus = prepared()
    assert texts(corpus.train) == {"a.jsonl"}
    assert "4 file(s) are empty, metadata or media: d/README.md" in corpus.describe()[-1]


@pytest.mark.parametrize(
    ("objective", "record"),
    [
        ("lm", lambda n: {"text": f"number {n}"}),
        ("sft", lambda n: {"prompt": f"{n}:", "completion": "x"}),
        ("dpo", lambda n: {"prompt": f"{n}:", "chosen": "x", "rejected": "y"}),
    ],
)
def test_records_that_the_evaluation_has_too_are_left_out_and_counted(objective, record):
    write_records(Path("a.jsonl"), map(record, [0, 1, 2, 3, 1, 4]))
    write_records(Path("b.jsonl"), map(record, [9, 3, 1]))
    write_records(Path("rest.jsonl"), map(record, [0, 2, 4]))
    corpus = prepared("a.jsonl", objective, eval="b.jsonl")
    assert texts(corpus.train) == texts(prepared("rest.jsonl", objective).train)
    assert texts(corpus.eval) == texts(prepared("b.jsonl", objective).train)
    place = "document 2 of a.jsonl" if objective == "lm" else "a.jsonl, line 2"
    counted = "3 example(s) were left out, since the held-out files have them too"
    assert f"{counted}; first at {place}" in corpus.report()
    with pytest.raises(UserError, match="none is left to train on"):
        prepared("rest.jsonl", objective, eval="a.jsonl")


def test_records_whose_keys_merely_collide_are_both_kept(monkeypatch):
    monkeypatch.setattr("jaxtrain.data.store.writing.zlib.crc32", lambda *_: 0)
    write("train.jsonl", "test.jsonl")
    assert texts(prepared().train) == {"train.jsonl"}


def test_skipped_records_are_counted_with_their_first_places():
    good = json.dumps({"prompt": "a", "completion": "b"})
    Path("a.jsonl").write_text("\n".join([good, "{", good, "{", "{", "{", good]))
    with pytest.raises(UserError, match="line 2"):
        prepared("a.jsonl", "sft")
    corpus = prepared("a.jsonl", "sft", on_error="skip")
    assert len(segments(corpus.train)) == 3
    for text in (corpus.report(), "\n".join(corpus.describe())):
        assert "4 example(s) were skipped" in text
        assert re.findall(r"at a\.jsonl, line (\d)", text) == ["2", "4", "5"]
