"""What each shape of record means."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxtrain import UserError
from jaxtrain.data.examples import Completion, Conversation, Preference
from jaxtrain.data.readers import read_examples


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*records, suffix="jsonl", **columns):
    path = Path(f"a.{suffix}")
    keys = list({key: None for record in records for key in record})
    if suffix == "parquet":
        pq.write_table(pa.table({key: [r.get(key) for r in records] for key in keys}), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            cells = [[record.get(key, "") for key in keys] for record in records]
            rows = [[c if isinstance(c, str) else json.dumps(c) for c in row] for row in cells]
            csv.writer(file).writerows([keys, *rows])
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return [example for _, example in read_examples(path, columns)]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*turns, tools=None):
    return Conversation(list(turns), tools)


def pair(*prompt):
    return Preference(chat(*prompt, A), chat(*prompt, B))


S, Q = turn("system", "s"), turn("user", "q")
A, B = turn("assistant", "a"), turn("assistant", "b")
SCHEMA = {"name": "f", "parameters": {"type": "object", "properties": {"City": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALLING = turn("assistant", "", tool_calls=[call("f", City="Oslo")])
USING_A_TOOL = chat(Q, CALLING, turn("tool", "cold"), A, tools=TOOLS)
CALL_TEXT = {"name": "f", "arguments": '{"City": "Oslo"}'}
SUFFIXES = ["jsonl", "parquet", "csv"]


def sharegpt(**turns):
    return [{"from": role, "value": text} for role, text in turns.items()]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("record", "example"),
    [
        ({"Prompt": "[1]", "completion": '{"role": "x"}'}, Completion("[1]", '{"role": "x"}')),
        ({"prompt": [Q, A, Q], "completion": [B]}, chat(Q, A | {"weight": 0}, Q, B)),
        ({"prompt": [Q], "completion": "a", "system": "s"}, chat(S, Q, A)),
        ({"instruction": "q", "input": "", "output": "a", "id": 7}, chat(Q, A)),
        ({"instruction": "q", "input": "i", "output": "a"}, chat(turn("user", "q\n\ni"), A)),
        (
            {"system": "s", "history": [["q", "b"]], "instruction": "q", "output": "a"},
            chat(S, Q, B, Q, A),
        ),
        ({"conversations": sharegpt(System="s", HUMAN="q", gpt="a")}, chat(S, Q, A)),
        ({"conversations": sharegpt(human="q", gpt="a"), "system": "s"}, chat(S, Q, A)),
        (
            {
                "conversations": sharegpt(
                    human="q", function_call=json.dumps(CALL_TEXT), observation="cold", gpt="a"
                ),
                "tools": json.dumps([SCHEMA]),
            },
            USING_A_TOOL,
        ),
        (
            {
                "messages": [
                    *(Q, {"role": "assistant", "function_call": CALL_TEXT}),
                    *(turn("function", "cold"), A),
                ],
                "functions": [SCHEMA],
            },
            USING_A_TOOL,
        ),
        (
            {"messages": [Q, CALLING | {"content": None}, turn("tool", "cold"), A], "tools": TOOLS},
            USING_A_TOOL,
        ),
        (
            {
                "messages": [
                    turn("assistant", None, tool_calls=[{"id": "1", "function": CALL_TEXT}])
                ]
            },
            chat(turn("assistant", "", tool_calls=[call("f", City="Oslo") | {"id": "1"}])),
        ),
        (
            {"messages": [turn("developer", "s"), Q, A | {"weight": 0}, Q, B | {"weight": 1}]},
            chat(S, Q, A | {"weight": 0}, Q, B),
        ),
        ({"messages": [Q, A | {"train": False}]}, chat(Q, A | {"weight": 0})),
        ({"messages": [{"Role": "User", "CONTENT": "q", "name": "n"}]}, chat(Q | {"name": "n"})),
        (
            {"messages": [turn("user", [{"type": "text", "text": text} for text in "xy"])]},
            chat(turn("user", "xy")),
        ),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "system": "s"}, pair(S, Q)),
        ({"prompt": [S, Q], "chosen": [A], "rejected": B}, pair(S, Q)),
        ({"instruction": "q", "output": "x", "chosen": "a", "rejected": "b"}, pair(Q)),
        ({"conversations": sharegpt(human="q"), "chosen": A, "rejected": B}, pair(Q)),
        ({"chosen": [Q, A], "rejected": [Q, B]}, pair(Q)),
        ({"prompt": [S], "chosen": [Q, A], "rejected": [Q, B]}, pair(S, Q)),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, pair(Q)),
        (
            {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
            pair(Q),
        ),
    ],
)
def test_a_record_means_the_same_in_every_format(record, example, suffix):
    assert read(record, suffix=suffix) == [example]


def test_a_structs_nulls_are_not_arguments_but_a_json_files_are():
    turns = [turn("assistant", "", tool_calls=[c]) for c in (call("f", x=1), call("g", y="2"))]
    assert read(*({"messages": [t]} for t in turns), suffix="parquet") == [*map(chat, turns)]
    explicit = turn("assistant", "", tool_calls=[call("f", x=None)])
    assert read({"messages": [explicit]}) == [chat(explicit)]


def test_a_table_may_join_two_shapes():
    records = {"messages": [Q, A]}, {"instruction": "q", "output": "b"}, {"conversations": [Q, A]}
    assert read(*records, suffix="parquet") == [chat(Q, A), chat(Q, B), chat(Q, A)]


def test_a_tools_structured_result_becomes_json_text():
    assert read({"messages": [turn("tool", {"é": 1})]}) == [chat(turn("tool", '{"é": 1}'))]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tokens_lose_their_padding_and_keep_their_labels(suffix):
    padded = {"input_ids": [0, 5, 0, 0], "labels": [0, -100, 0, 0], "attention_mask": [0, 1, 1, 0]}
    first, second = read(padded, {"input_ids": [7, 2**40], "text": "x"}, suffix=suffix)
    assert (first.ids.tolist(), first.labels.tolist()) == ([5, 0], [-100, 0])
    assert (second.ids.tolist(), second.labels) == ([7, 2**40], None)


def test_of_two_shapes_the_richer_is_read_unless_columns_names_the_other(caplog):
    alpaca = {"instruction": "q", "input": "", "output": "a", "text": "whole"}
    assert read(alpaca) == [chat(Q, A)]
    assert "a.jsonl: not reading the column(s) text" in caplog.text
    assert list(read(alpaca, text="text")[0].chunks) == ["whole"]
    assert read({"prompt": "q", "messages": [Q, A]}) == [chat(Q, A)]
    ranked = {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}
    assert read(ranked, messages="rejected") == [chat(Q, B)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_columns_name_what_has_another_name(suffix):
    record = {"Question": "q", "answer": "a", "worse": "b", "prompt": "unused"}
    assert read(record, suffix=suffix, prompt="question", completion="answer") == [("q", "a")]
    columns = {"instruction": "Question", "chosen": "answer", "rejected": "worse"}
    assert read(record, suffix=suffix, **columns) == [pair(Q)]


def test_a_column_that_changes_the_meaning_is_left_only_on_request(caplog):
    dolly = {"instruction": "q", "context": "c", "response": "a"}
    fix = "set data.columns: {instruction: instruction, output: response}"
    with pytest.raises(UserError, match=f"line 1: 'context' changes .* {fix}"):
        read(dolly, output="response")
    assert read(dolly, output="response", input="context") == [chat(turn("user", "q\n\nc"), A)]
    assert read(dolly, instruction="instruction", output="response") == [chat(Q, A)]
    assert "not reading the column(s) context" in caplog.text


def test_a_misspelt_column_is_refused_even_if_it_is_optional():
    with pytest.raises(UserError, match="no record has 'contxt'"):
        read({"instruction": "q", "output": "a"}, input="contxt")
    with pytest.raises(UserError, match=r"found the keys \['text'\].* Correct data.columns"):
        read({"text": "x"}, text="body")
    with pytest.raises(UserError, match="did you mean prompt"):
        read({"text": "x"}, promt="text")


def test_pythons_spelling_of_messages_in_a_cell_is_not_taken_for_text():
    with pytest.raises(UserError, match='line 2: "chosen" must hold JSON'):
        read({"prompt": "q", "chosen": repr([A]), "rejected": repr([B])}, suffix="csv")


def test_a_tables_numbers_are_checked_like_any_others():
    with pytest.raises(UserError, match='row 1: "input_ids" must be a list of integers'):
        read({"input_ids": [1, None]}, suffix="parquet")
    with pytest.raises(UserError, match='row 1: message 1 of "prompt"'):
        read({"prompt": [1, 2], "chosen": [3], "rejected": [4]}, suffix="parquet")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"body": "x"}, "Name yours, as in data.columns: {text: body}"),
        ({"id": 1, "q": "x", "a": "y"}, "data.columns: {prompt: q, completion: a}"),
        ({}, "found the keys []"),
        ({"text": "a", "Text": "b"}, 'expected one "text" key'),
        ({"text": None}, '"text" must be a string; found null'),
        ({"instruction": "q", "output": 5}, '"output" must be a string or messages; found 5'),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "[question, answer] pairs"),
        ({"text": "\ud83d"}, "half of a UTF-16 pair, '\\ud83d'"),
        ({"prompt": "q", "completion": "\udc00"}, "half of a UTF-16 pair"),
        ({"messages": [Q], "tools": '[{"name": "f", "\\ud83d": 1}]'}, "half of a UTF-16 pair"),
        ({"prompt": "q", "completion": "a", "system": "s"}, "{instruction: prompt, output: comp"),
        ({"prompt": "q", "completion": "a", "label": False}, "'label' changes what the record"),
        ({"prompt": "q", "completion": "a", "input": "i"}, "'input' changes what the record"),
        ({"messages": [Q, A], "images": ["a.png"]}, "'images' changes what the record"),
        ({"messages": [Q, A], "rejected": B, "chosen": None}, "'rejected' changes what the"),
        ({"messages": []}, "a list of one message or more"),
        ({"messages": "hello"}, '"messages" must hold JSON'),
        ({"messages": [Q, "a"]}, 'message 2 of "messages": it must be an object'),
        ({"messages": [{"speaker": "user"}]}, 'expected "role" or "from"'),
        ({"messages": [turn("narrator", "x")]}, "or tool; found 'narrator'"),
        ({"messages": [Q, turn("assistant", None)]}, "is missing or null"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "only text can be trained on"),
        ({"messages": [Q, A | {"weight": 0.5}]}, '"weight" must be 0 or'),
        ({"messages": [Q | {"tool_calls": [call("f")]}]}, "only an assistant can call tools"),
        ({"messages": [A | {"function_call": {"name": "f", "arguments": "{x"}}]}, "must hold JSON"),
        ({"messages": [A | {"function_call": {"name": "f", "arguments": "[]"}}]}, "be an object"),
        ({"messages": [S, Q, A], "system": "other"}, '"system" differs from the system turn'),
        ({"chosen": "a", "rejected": "b"}, "no question comes before them"),
        ({"messages": [Q, A], "chosen": "a", "rejected": "b"}, "no question comes before them"),
        ({"chosen": [Q, A], "rejected": [B]}, "both be replies, or start with the same turn"),
        ({"prompt": "x", "chosen": [Q, A], "rejected": [Q, B]}, "starts with another prompt"),
        ({"input_ids": [1, 2.5]}, "must be a list of integers"),
        ({"input_ids": [1, True]}, "must be a list of integers"),
        ({"input_ids": [2**64]}, "below 2^63"),
        ({"input_ids": [1, -1]}, '"input_ids" must be 0 or more; found -1'),
        ({"input_ids": [1, 2], "labels": [2]}, '"labels" must be as long as "input_ids" (2)'),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "or -100 to train on nothing; found -1"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "zeros only at the ends"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 2, 2]}, "zeros only at the ends"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "do not count up by one"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, "'completion_mask' changes what"),
    ],
)
def test_a_bad_record_is_named_with_its_line_and_the_cause(record, message):
    with pytest.raises(UserError, match=f"^a.jsonl, line 2: .*{re.escape(message)}"):
        read({"text": "fine"}, record)
