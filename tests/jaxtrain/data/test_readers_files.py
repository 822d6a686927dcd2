"""Files as other tools name, wrap, quote and encode them, and files with broken records."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxtrain import UserError
from jaxtrain.data.example_types import Completion
from jaxtrain.data.readers import decoding, json_records
from jaxtrain.data.readers.formats import has_data_suffix
from tests.support.records import (
    A,
    Q,
    call,
    chat,
    in_an_empty_folder,  # noqa: F401
    read_file,
    turn,
)

CHAT = json.dumps({"messages": [Q, A]}) + "\n"
TEXTS = [{"text": "one"}, {"text": "two"}]


def read_with_notes(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(Path(name), **options)


def read(name, content, **options):
    examples = read_with_notes(name, content, **options)[0]
    return [e[:2] if isinstance(e, Completion) else e for e in examples]


@pytest.mark.parametrize(
    "name",
    ["a.jl", "a.jsonl-00000-of-00002", "a.jsonl.1", "a.json.part2", "a.jsonl.2.gz", "a.jl.gz-01"],
)
def test_a_shards_number_does_not_hide_its_format(name):
    content = gzip.compress(CHAT.encode()) if ".gz" in name else CHAT
    assert read(name, content) == [chat(Q, A)] and has_data_suffix(Path(name))


def test_a_numbered_table_is_a_table():
    assert read("a.csv-00001-of-00002", "text\none\n") == ["one"]
    assert not has_data_suffix(Path("run.log.1"))


@pytest.mark.parametrize("name", ["xaa", "a.jsonl.bak", "a.jsonl.txt", "a.data"])
def test_records_under_any_name_are_not_one_raw_text(name):
    assert read(name, CHAT * 2) == read(name, f"[{CHAT}, {CHAT}]") == [chat(Q, A)] * 2
    for prose in ('{"colour": "red"}\nis JSON.', "[1] A footnote.", "{braces}"):
        assert read(name, prose) == [prose]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.json.gz", "a.bin"])
def test_a_git_lfs_pointer_is_refused(name):
    Path("a.idx").touch()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        read(name, pointer, on_error="skip")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "whole",
    [
        {"version": 1, "data": TEXTS},
        {"examples": TEXTS, "tags": ["a"], "meta": {"by": [{}]}, "description": "Two."},
        {"dataset": ["one", "two"]},
        ["one", "two"],
        [json.dumps(record) for record in TEXTS],
    ],
)
def test_records_may_be_wrapped_or_be_bare_strings(whole, indent):
    assert read("a.json", json.dumps(whole, indent=indent)) == ["one", "two"]


def test_wrapped_records_are_streamed(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARS", 100)
    assert read("a.json", json.dumps({"data": TEXTS * 50})) == ["one", "two"] * 50


def test_a_second_list_in_a_wrapper_is_not_passed_over():
    splits = json.dumps({"test": TEXTS[1:], "train": TEXTS[:1]})
    with pytest.raises(UserError, match=re.escape("'train' alone, set data.ignore: [test]")):
        read("a.json", splits)
    assert read("a.json", splits, ignore=("test",)) == ["one"]


def test_a_record_with_a_list_is_no_wrapper():
    assert read("a.json", json.dumps({"turns": [Q, A]}), columns={"messages": "turns"}) == [
        chat(Q, A)
    ]
    for content in (json.dumps({"turns": [Q, A]}), (json.dumps({"turns": TEXTS}) + "\n") * 2):
        with pytest.raises(UserError, match=re.escape("line 1: found the keys ['turns']")):
            read("a.json", content)


def as_tsv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, "excel-tab", **dialect).writerows([("prompt", "completion"), *rows])
    return file.getvalue()


def as_typed(rows):
    return "".join("\t".join(row) + "\n" for row in [("prompt", "completion"), *rows])


@pytest.mark.parametrize(
    "rows",
    [
        [("How wide?", '"Quite wide'), ("How deep?", 'About 3"'), ("Said?", '"Go on"')],
        [("Said?", '"Go on," she said.')],
        [("Said?", '"Go on, then"'), ("How deep?", '3" or so')],
        [('"Open', "never closed"), ("q", "a")],
        [("Said?", '"Yes"')],
    ],
)
def test_a_tsvs_quotes_stay_as_typed_and_a_writers_are_taken_off(rows):
    assert read("a.tsv", as_typed(rows)) == rows
    assert read("a.tsv", as_tsv(rows)) == rows
    assert read("a.tsv", as_tsv(rows, quoting=csv.QUOTE_ALL)) == rows


def test_a_quoted_tsv_has_line_ends_and_tabs_in_its_cells():
    rows = [("q", "one\ntwo"), ("a\tb", "c")]
    assert read("a.tsv", as_tsv(rows)) == rows


@pytest.mark.parametrize(
    ("typed", "quoted"),
    [
        ([("q", '"Go on, then"')], [("q", "Go on, then")]),
        ([("q", '"all:'), ("x", 'make"')], [("q", "all:\nx\tmake")]),
    ],
)
def test_a_tsv_that_reads_well_both_ways_needs_the_users_word(typed, quoted):
    with pytest.raises(UserError, match=r"line 2: cannot tell .* data.tsv_quotes"):
        read("a.tsv", as_typed(typed))
    assert read("a.tsv", as_typed(typed), tsv_quotes=False) == typed
    assert read("a.tsv", as_typed(typed), tsv_quotes=True) == quoted


def test_text_that_spills_into_a_nameless_column_is_not_lost():
    assert read("a.csv", ",prompt,completion,\n0,q,a,\n") == [("q", "a")]
    with pytest.raises(UserError, match="'column 3' would not be read"):
        read("a.csv", "prompt,completion,\nq,Yes, I do\n")


def test_records_in_utf8_under_any_name_are_found_beside_a_named_encoding():
    text = "\u201cQuoted\u201d"  # The last byte of its UTF-8 is not in cp1252.
    assert read("xaa", f'{{"text": "{text}"}}', encoding="cp1252") == [text]


def test_one_bad_byte_does_not_turn_utf8_into_a_code_page():
    content = "text\nthe naïve café\n".encode() + b"caf\xe9\n"
    assert read("a.csv", content, on_error="skip") == ["the naïve café"]


def test_excels_csv_gives_the_text_that_was_typed():
    row = ("Which way is the café?", "It\u2019s the naïve one \u2013 to the right.")
    content = f"prompt,completion\r\n{','.join(row)}\r\n"
    assert read("a.csv", content.encode("cp1252")) == read("a.csv", content) == [row]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Где находится вокзал", "cp1251"),
        ("駅はどこですか", "cp932"),
        ("Gdzie płynie łódź", "cp1250"),
    ],
)
@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "%s"), ("a.csv", "text\n%s"), ("a.jsonl", '{"text": "%s"}')]
)
def test_another_encoding_is_read_once_it_is_named(text, encoding, name, form):
    with pytest.raises(UserError, match=r"line \d: byte 0x.. is not UTF-8.*data.encoding"):
        read(name, (form % text).encode(encoding))
    assert read(name, (form % text).encode(encoding), encoding=encoding) == [text]
    for unicode in ("utf-8", "utf-8-sig", "utf-16"):  # Such a file may be listed beside it.
        assert read(name, (form % text).encode(unicode), encoding=encoding) == [text]


@pytest.mark.parametrize(("saved", "named"), [("cp1252", None), ("utf-8", "cp1252")])
def test_the_encoding_shows_however_late_the_first_accent_comes(saved, named, monkeypatch):
    monkeypatch.setattr("jaxtrain.data.readers.decoding._SAMPLE_BYTES", 64)
    rows = ["Plain words."] * 20 + ["Which way is the café?"]
    assert read("a.csv", "\n".join(["text", *rows]).encode(saved), encoding=named) == rows


@pytest.mark.parametrize("encoding", ["ansi-1", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(UserError, match=r"data\.encoding must name an encoding of text"):
        read("a.txt", "x", encoding=encoding)


def as_json_column(values):
    return pa.array([json.dumps(value) for value in values]).cast(pa.json_())


@pytest.mark.parametrize(
    ("name", "writer"), [("a.parquet", pq.ParquetWriter), ("a.arrow", pa.ipc.new_stream)]
)
def test_values_of_the_json_type_are_decoded_at_any_depth(name, writer):
    def read_table(**columns):
        with writer(name, (table := pa.table(columns)).schema) as file:
            file.write_table(table)
        return read_file(Path(name))[0]

    assert read_table(text=as_json_column(['é "x"\n'])) == ['é "x"\n']
    assert read_table(text=as_json_column([{"a": 1}])) == ['{"a": 1}']
    assert read_table(prompt=as_json_column([[Q]]), completion=as_json_column(["a"])) == [
        chat(Q, A)
    ]
    calling = turn("assistant", "", tool_calls=[call("f", x=None)])
    turns = pa.ListArray.from_arrays([0, 2], as_json_column([Q, calling]))
    assert read_table(messages=turns) == [chat(Q, calling)]
    # `datasets` stores the last two strings as they are, since they are JSON already.
    contents = as_json_column(["q", [{"type": "text", "text": "a"}], {"x": 1}, [1, 2]])
    roles = pa.array(["user", *["assistant"] * 3])
    turns = pa.StructArray.from_arrays([roles, contents], ["role", "content"])
    assert read_table(messages=pa.ListArray.from_arrays([0, 4], turns)) == [
        chat(Q, A, turn("assistant", '{"x": 1}'), turn("assistant", "[1, 2]"))
    ]


ONE, TWO = map(json.dumps, TEXTS)
INDENTED = json.dumps([TEXTS[0], {"text": "BAD", "meta": [{"text": "x"}]}, TEXTS[1]], indent=2)


@pytest.mark.parametrize("block", [1, 7, 2**20])
@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", f'{ONE}\n{{"text": "cut\n{{"text": [\nnoise\n{TWO}\n{{"te', [2, 3, 4, 6]),
        ("a.jsonl", f'{{"txt": "x"}}\n{ONE}\n"x"\n{{"text": "a", "text": "b"}}\n{TWO}', [1, 3, 4]),
        ("a.jsonl", f'{ONE}\n{{"messages": [{{"role": "x"}}]}}\n{TWO}', [2]),
        ("a.jsonl", f'{ONE}\n{{"text": "\xff"}}\n{TWO}'.encode("latin-1"), [2]),
        ("a.json", f'{ONE}\n{{\n "text": BAD,\n "meta":\n {{"text": "x"}}\n}}\n{TWO}', [2]),
        ("a.jsonl", f'{{"options": ["a", BAD], "text": "x"}}\n{ONE}\n{TWO}', [1]),
        ("a.json", INDENTED.replace('"BAD"', "BAD"), [5]),
        ("a.json", f'{{"data": [\n {ONE},\n {TWO},\n {{BAD}}\n]}}', [4]),
        ("a.json", f'[\n{ONE},\n{TWO},\n{{"te', [4]),
        ("a.csv", 'id,text\n1,"open\n2,one\n3,a,b\n4,"a"b\n5,two\n6,"open', [2, 4, 5, 7]),
        ("a.tsv", "id\ttext\n1\tone\n2\n3\ttwo\n", [3]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_broken_records_stop_the_run_or_are_skipped_and_counted(
    name, content, lines, block, monkeypatch
):
    monkeypatch.setattr(json_records, "_BLOCK_CHARS", block)
    with pytest.raises(UserError, match=rf"^{name}, line {lines[0]}\b"):
        read(name, content)
    examples, notes = read_with_notes(name, content, on_error="skip")
    assert examples == ["one", "two"]
    assert {text for text, _ in notes} == {"were skipped, since they are broken"}
    assert [int(re.match(rf"{name}, line (\d+).*: .", where)[1]) for _, where in notes] == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f"[{ONE}, {{BAD}}, {TWO}]", "data.on_error cannot pass over it"),
        ("a.jsonl", '{"body": "x"}\n' * 3, "{text: body}. All 3 records of the file are broken"),
        ("a.jsonl.gz", gzip.compress(CHAT.encode(), mtime=0)[:-1], "cut short"),
    ],
    ids=["one line", "all broken", "cut short"],
)
def test_skipping_never_passes_over_the_rest_of_a_file(name, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(name, content, on_error="skip")
