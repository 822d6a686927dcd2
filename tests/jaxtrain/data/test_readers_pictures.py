"""Records with pictures, as other trainers' files and programs have them."""

import base64
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pytest
from PIL import Image

from jaxtrain import UserError
from jaxtrain.data.discovery.paths import find_files
from jaxtrain.data.example_types import PICTURE, Completion, Labelled, pictures_in, text_of
from jaxtrain.data.given_records import Records
from jaxtrain.data.pictures.decoding import decode
from jaxtrain.data.readers import ReadOptions, read_examples
from jaxtrain.data.readers.pictures import prompt_with_pictures
from jaxtrain.data.readers.prompts import prompt_of, read_prompts
from jaxtrain.data.reading import reading_of
from tests.support.records import (
    SUFFIXES,
    A,
    B,
    Q,
    chat,
    in_an_empty_folder,  # noqa: F401
    read_file,
    turn,
    write_records,
)

VISION = {"picture_refusal": None}
IMAGE = {"type": "image"}
Image.new("RGB", (3, 2), "red").save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
BASE64 = base64.b64encode(PNG).decode()
URI = f"data:image/png;base64,{BASE64}"


def text(words):
    return {"type": "text", "text": words}


def asking(*parts, **more):
    return {"messages": [turn("user", [*parts]), turn("assistant", [text("a")])], **more}


def llava(question, image):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "a"}]
    return {"id": "1", "image": image, "conversations": turns}


def shown(example):
    """An example's texts with @ for each picture, and then its pictures' paths or bytes."""
    if isinstance(example, Completion):
        texts = [own.replace(PICTURE, "@") for own in example[:2]]
    else:
        texts = [text_of(each["content"], "@") for each in example.messages]
    sources = (ref.source for ref in example.pictures)
    return texts + [str(s.relative_to(Path.cwd())) if isinstance(s, Path) else s for s in sources]


def read(*records, suffix="jsonl", **options):
    return read_file(write_records(*records, suffix=suffix), **VISION | options)[0]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (llava("<image>\nq", "x.png"), ["@q", "a", "x.png"]),
        (llava("q\n<image>", "d\\x.png") | {"image_id": 7, "width": 3}, ["q@", "a", "d/x.png"]),
        (llava("1: <image>\n2: <image>\nq", ["x", "y"]), ["1: @2: @q", "a", "x", "y"]),
        (
            {
                "messages": [turn("user", "q<image>"), A, turn("user", "<image>"), B],
                "images": [*"xy"],
            },
            ["q@", "a", "@", "b", "x", "y"],
        ),
        ({"messages": [Q, A], "system": "s", "images": [*"xy"]}, ["s", "@@q", "a", "x", "y"]),
        (asking(text("q\n"), IMAGE, images=["x"]), ["q\n@", "a", "x"]),
        (
            asking(IMAGE | {"index": 1.0}, text("q"), IMAGE | {"index": 0.0}, images=[*"xy"]),
            ["@q@", "a", "y", "x"],
        ),
        (asking(IMAGE, IMAGE | {"path": "y"}, IMAGE, images=[*"xz"]), ["@@@", "a", *"xyz"]),
        (asking(IMAGE | {"image": "x"}, images=["x"]), ["@", "a", "x"]),
        (asking({"image": "x"}, text("q") | {"image": ""}), ["@q", "a", "x"]),
        (asking(IMAGE | {"base64": BASE64}, IMAGE | {"url": URI}), ["@@", "a", PNG, PNG]),
        (
            asking({"type": "image_url", "image_url": {"url": URI, "detail": "auto"}}),
            ["@", "a", PNG],
        ),
        (asking({"type": "input_image", "image_url": URI}), ["@", "a", PNG]),
        (
            asking(
                IMAGE | {"source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
            ),
            ["@", "a", PNG],
        ),
        ({"messages": [Q | {"images": [BASE64]}, A]}, ["@q", "a", PNG]),
        ({"messages": [Q, turn("assistant", "<image>")], "image": "x"}, ["@q", "<image>", "x"]),
        ({"instruction": "q", "input": "<image>", "output": "a", "image": "x"}, ["q\n@", "a", "x"]),
        ({"prompt": [Q], "completion": [A], "image": {"path": "x"}}, ["@q", "a", "x"]),
        ({"prompt": "<image>\nq", "completion": "a", "image": "x"}, ["@\nq", "a", "x"]),
        ({"text": "a <image> b", "images": ["x"]}, ["", "a @ b", "x"]),
        ({"text": "a cat", "image": "x"}, ["", "@a cat", "x"]),
    ],
)
def test_every_spelling_gives_parts_and_pictures_in_order(record, expected, suffix):
    (example,) = read(record, suffix=suffix)
    assert shown(example) == expected
    assert all(ref.where.startswith(f"a.{suffix}, ") for ref in example.pictures)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_mixes_records_with_and_without_pictures(suffix):
    first, *rest = read(llava("q", "x"), llava("q", None) | {"image": ""}, suffix=suffix)
    assert first.messages == [turn("user", [IMAGE, text("q")]), A]
    assert rest == [chat(Q, A)]
    assert read({"text": "<image>"}) == ["<image>"]


def test_pairs_labels_and_prompts_have_their_pictures():
    asked = turn("user", [IMAGE, text("q")])
    for record in (
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [asked], "chosen": [A], "rejected": [B]},
        {"chosen": [asked, A], "rejected": [asked, B]},
    ):
        (pair,) = read(record | {"images": ["x"]})
        assert [*map(shown, pair)] == [["@q", "a", "x"], ["@q", "b", "x"]]
    path = write_records({"prompt": [Q], "completion": [A], "label": False, "image": "x"})
    ((_, judged),) = read_examples(
        path, options := ReadOptions(**VISION), reading=reading_of("kto")
    )
    assert isinstance(judged, Labelled)
    assert (shown(judged.example), judged.is_desirable) == (["@q", "a", "x"], False)
    path = write_records(llava("<image>\nq", "x"), {"prompt": "q", "image": "y"})
    assert [*map(shown, read_prompts(path, options))] == [["@q", "x"], ["@q", "", "y"]]
    assert shown(prompt_with_pictures([asked], [PNG], options)) == ["@q", PNG]
    assert shown(prompt_of({"messages": [Q], "image": PNG}, options)) == ["@q", PNG]
    assert prompt_with_pictures("q", [], options) == "q"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (llava("<image><image>", "x.png"), r"1 picture\(s\) \(x.png\), and 2 placeholder"),
        (llava("<image>", ["x", "y"]), r"2 picture\(s\) \(x, y\), and 1 placeholder"),
        ({"messages": [turn("user", "<image>"), A]}, "1 placeholder.* and no picture"),
        ({"text": "<image>", "image": None}, "1 placeholder.* and no picture"),
        (asking(IMAGE | {"index": 1}, images=["x"]), r"the indices \[1\]"),
        (asking(IMAGE | {"path": "x"}, images=["y"]), "and 0 placeholder"),
        (asking(IMAGE | {"path": "x", "max_pixels": 9}), "'max_pixels', which would not be"),
        (asking({"type": "image_url", "image_url": {"url": "x", "detail": "low"}}), "'detail'"),
        (asking({"type": "video", "video": "x"}), "only text and pictures"),
        ({"messages": [Q, turn("assistant", [IMAGE])], "image": "x"}, "models write none"),
        (llava(f"<image>{PICTURE}", "x"), "reserved for pictures"),
        (
            {k: asking(IMAGE | {"path": k})["messages"] for k in ("chosen", "rejected")},
            "start with different pictures",
        ),
        (llava("q", 7), "must be a path"),
        (llava("q", "data:image/png;base64,?"), "base64 is damaged"),
        (llava("q", "ftp://host.invalid/x"), "not http or https"),
    ],
)
def test_a_fault_names_its_line_and_may_be_skipped(record, message):
    path = write_records(llava("q", "x"), record)
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        read_file(path, **VISION)
    examples, notes = read_file(path, on_error="skip", **VISION)
    assert len(examples) == len(notes) == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"image": "https://me:secret@host.invalid/x?secret"}, r"//host.invalid/x is .*image_urls"),
        ({"image": "x", "image2": "y"}, "'image2' would not be read"),
        ({"image": "x", "max_pixels": 9}, "'max_pixels' would not be read"),
        ({"videos": ["x"]}, "'videos' would not be read"),
        ({"photo": "x.png"}, "set data.columns: {images: photo}"),
    ],
)
def test_what_would_go_unseen_stops_the_run_even_under_skip(more, message):
    with pytest.raises(UserError, match=message):
        read({"messages": [Q, A]}, {"messages": [Q, A]} | more, on_error="skip")


def test_a_text_model_says_what_to_do_and_takes_the_tag_as_text():
    for record in (llava("q", "x"), asking(IMAGE | {"path": "x"})):
        with pytest.raises(UserError, match=r"line 1: .*no vision tower.*model.vision.pretrained"):
            read_file(write_records(record))
    path, tagged = write_records(llava("<image>\nq", "x")), chat(turn("user", "<image>\nq"), A)
    for options in ({}, VISION):
        assert read_file(path, ignore=("image",), **options)[0] == [tagged]
    assert read_file(write_records(llava("<image>\nq", None)))[0] == [tagged]
    path = write_records({"body": "b", "image": "x", "images": ["y"]})
    assert read_file(path, columns={"text": "body"})[0] == ["b"]


def test_other_columns_are_named_or_are_those_of_a_folder_of_pictures():
    record = {"question": "q", "answer": "a", "img": "x"}
    with pytest.raises(UserError, match=r"{instruction: question, output: answer, images: img}"):
        read(record)
    columns = {"instruction": "question", "output": "answer", "images": "img"}
    assert shown(*read(record, columns=columns)) == ["@q", "a", "x"]
    path = write_records({"file_name": "x", "text": "a"}).rename("metadata.jsonl")
    assert shown(*read_file(path, **VISION)[0]) == ["", "@a", "x"]
    assert read_file(path)[0] == ["a"]


def test_paths_are_relative_to_the_file_its_link_or_the_named_folder():
    def found(path, **options):
        return [shown(example)[-1] for example in read_file(Path(path), **VISION, **options)[0]]

    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    names = ["x", "y", "z", f"file://{Path.cwd()}/a%20b"]
    lines = "\n".join(json.dumps(llava("q", name)) for name in names)
    Path("blobs/1.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("snapshot/a.jsonl.gz").symlink_to("../blobs/1.jsonl.gz")
    for name in ("snapshot/x", "blobs/x", "blobs/y"):
        Path(name).touch()
    assert found("snapshot/a.jsonl.gz") == ["snapshot/x", "blobs/y", "snapshot/z", "a b"]
    assert found("snapshot/a.jsonl.gz", image_folder="p") == ["p/x", "p/y", "p/z", "a b"]
    assert found(Records.of_list("data", [llava("q", Path("x"))]).path) == ["x"]
    Path("\xe9").touch()
    assert found(write_records(llava("q", " e\u0301"))) == ["\xe9"]
    (example,) = read(llava("q", "../d\\x 1.png"), image_folder="s3://bucket/a/b/")
    assert example.pictures[0].source == "s3://bucket/a/d/x 1.png"


def test_pictures_beside_the_records_are_not_taken_for_data():
    Path("d/test").mkdir(parents=True)
    write_records(llava("q", "x")).rename("d/a.jsonl")
    for name in ("test/1.avif", "2.JFIF", "3f2a9c"):
        Path("d", name).write_bytes(PNG)
    Path("d/gone.png").symlink_to("nowhere")
    for name in ("d", "d/*.*"):
        assert [*find_files(name, "data.train", "stop").splits] == [Path("d/a.jsonl")]


def test_bytes_come_as_they_are_stored_and_pil_images_as_they_look():
    table = pa.Table.from_pylist([{"text": "a", "image": {"bytes": PNG, "path": "gone.png"}}])
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write(table)
    (ref,) = pictures_in(*read_file(Path("a.arrow"), **VISION)[0])
    assert ref == (PNG, "a.arrow, row 1", "gone.png")
    given = [PNG, Image.open(io.BytesIO(PNG)), Image.new("CMYK", (3, 2), (0, 255, 255, 0))]
    records = [llava("q", given), asking(IMAGE | {"image": given[-1]})]
    first, second = read_file(Records.of_list("data", records).path, **VISION)[0]
    assert [ref.source for ref in first.pictures[:2]] == [PNG, PNG]
    assert decode(*second.pictures, ReadOptions()).getcolors() == [(6, (255, 0, 0))]
    assert str(second.pictures[0].error("is odd")) == "data[1]: the picture number 1 is odd"


@pytest.mark.slow
def test_a_data_sets_pictures_are_not_decoded():
    datasets = pytest.importorskip("datasets")
    cut = PNG[:-20]  # The library could not decode it.
    features = datasets.Features(
        text=datasets.Value("string"), images=datasets.List(datasets.Image())
    )
    rows = {"text": ["a", "b"], "images": [[{"bytes": cut}, {"path": "x.png"}], []]}
    data = datasets.Dataset.from_dict(rows, features)
    for given in (data, data.with_format("numpy"), data.to_iterable_dataset()):
        first, second = read_file(Records.of_dataset("data", given).path, **VISION)[0]
        assert (shown(first), second) == (["", "@@a", cut, "x.png"], "b")
        assert given.features["images"].feature.decode
    Path("x.png").touch()
    data.to_parquet("a.parquet")
    assert shown(read_file(Path("a.parquet"), **VISION)[0][0]) == ["", "@@a", cut, "x.png"]
