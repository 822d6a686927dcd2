"""What each shape of record means."""

import json
import re

import pytest

from jaxtrain import UserError
from jaxtrain.data.example_types import Completion, JsonText, Preference
from tests.support.records import (
    SUFFIXES,
    A,
    B,
    Q,
    S,
    call,
    chat,
    in_an_empty_folder,  # noqa: F401
    pair,
    read,
    read_file,
    turn,
    write_records,
)

SCHEMA = {"name": "f", "parameters": {"type": "object", "properties": {"City": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALLING = turn("assistant", "", tool_calls=[call("f", City="Oslo")])
USING_A_TOOL = chat(Q, CALLING, turn("tool", "cold"), A, tools=TOOLS)
CALL_TEXT = {"name": "f", "arguments": '{"City": "Oslo"}'}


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


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_table_may_join_two_shapes(suffix):
    records = {"messages": [Q, A]}, {"instruction": "q", "output": "b"}, {"conversations": [Q, A]}
    assert read(*records, suffix=suffix) == [chat(Q, A), chat(Q, B), chat(Q, A)]


def test_a_tools_structured_result_becomes_json_text():
    [found] = read({"messages": [turn("tool", {"é": 1}), turn("tool", "1")]})
    assert found == chat(turn("tool", '{"é": 1}'), turn("tool", "1"))
    assert [type(result["content"]) for result in found.messages] == [JsonText, str]


def test_arguments_that_were_text_keep_it():
    [found] = read({"messages": [A | {"function_call": {"name": "f", "arguments": '{"x":1}'}}]})
    arguments = found.messages[0]["tool_calls"][0]["function"]["arguments"]
    assert (arguments, arguments.text) == ({"x": 1}, '{"x":1}')


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tokens_lose_their_padding_and_keep_their_labels(suffix):
    padded = {"input_ids": [0, 5, 0, 0], "labels": [0, -100, 0, 0], "attention_mask": [0, 1, 1, 0]}
    first, second = read(padded, {"input_ids": [7, 2**40], "text": "x"}, suffix=suffix)
    assert (first.ids.tolist(), first.labels.tolist()) == ([5, 0], [-100, 0])
    assert (second.ids.tolist(), second.labels) == ([7, 2**40], None)


def test_of_two_shapes_the_richer_is_read_unless_columns_names_the_other():
    alpaca = {"instruction": "q", "input": "", "output": "a", "text": "### q ### a"}
    examples, [(note, where)] = read_file(write_records(alpaca))
    assert (examples, where) == ([chat(Q, A)], "a.jsonl, line 1")
    assert "second form in 'text'" in note
    assert read(alpaca, text="text") == ["### q ### a"]
    assert read(*({"prompt": p, "messages": [Q, A]} for p in ("q", "Q?", [Q]))) == [chat(Q, A)] * 3
    ranked = {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}
    assert read(ranked, messages="rejected") == [chat(Q, B)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_columns_name_what_has_another_name(suffix):
    record = {"Question": "q", "answer": "a", "prompt": "q"}
    assert read(record, suffix=suffix, prompt="question", completion="answer") == [
        Completion("q", "a")
    ]
    record |= {"worse": "b"}
    columns = {"instruction": "Question", "chosen": "answer", "rejected": "worse"}
    assert read(record, suffix=suffix, **columns) == [pair(Q)]


def test_a_misspelt_column_is_refused_even_if_it_is_optional():
    with pytest.raises(UserError, match="no record has 'contxt'"):
        read({"instruction": "q", "output": "a"}, input="contxt")
    with pytest.raises(
        UserError, match=r"found the keys \['text'\].* Set data.columns: {text: text}"
    ):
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
        ({}, "found the keys []"),
        ({"text": "a", "Text": "b"}, 'expected one "text" key'),
        ({"text": None}, '"text" must be a string; found null'),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "[question, answer] pairs"),
        ({"text": "\ud83d"}, "half of a UTF-16 pair, '\\ud83d'"),
        ({"prompt": "q", "completion": "\udc00"}, "half of a UTF-16 pair"),
        ({"messages": [Q], "tools": '[{"name": "f", "\\ud83d": 1}]'}, "half of a UTF-16 pair"),
        ({"messages": []}, "a list of one message or more"),
        ({"messages": "hello"}, '"messages" must hold JSON'),
        ({"messages": [Q, "a"]}, 'message 2 of "messages": it must be an object'),
        ({"messages": [{"speaker": "user"}]}, 'expected "role" or "from"'),
        ({"messages": [turn("narrator", "x")]}, "or tool; found 'narrator'"),
        ({"messages": [Q, turn("assistant", None)]}, "is missing or null"),
        ({"messages": [turn("user", [{"type": "audio"}])]}, "only text and pictures can be"),
        ({"messages": [Q, A | {"weight": 0.5}]}, '"weight" must be 0 or 1'),
        ({"messages": [Q | {"tool_calls": [call("f")]}]}, "only an assistant can call tools"),
        ({"messages": [A | {"function_call": {"name": "f", "arguments": "{x"}}]}, "must hold JSON"),
        ({"messages": [A | {"function_call": {"name": "f", "arguments": "[]"}}]}, "be an object"),
        ({"messages": [S, Q, A], "system": "other"}, '"system" differs from the system turn'),
        ({"chosen": "a", "rejected": "b"}, "no question comes before them"),
        ({"messages": [Q, A], "chosen": "a", "rejected": "b"}, "no question comes before them"),
        ({"chosen": [Q, A], "rejected": [B]}, "both be replies, or start with the same turn"),
        ({"prompt": "x", "chosen": [Q, A], "rejected": [Q, B]}, "starts with another prompt"),
        ({"input_ids": [1, 2], "completion_mask": [0, 2]}, "must be zeros and ones"),
        ({"input_ids": [1, 2.5]}, "must be a list of integers"),
        ({"input_ids": [1, True]}, "must be a list of integers"),
        ({"input_ids": [2**64]}, "below 2^63"),
        ({"input_ids": [1, -1]}, '"input_ids" must be 0 or more; found -1'),
        ({"input_ids": [1, 2], "labels": [2]}, '"labels" must be as long as "input_ids" (2)'),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "or -100 to train on nothing; found -1"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "zeros only at the ends"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 2, 2]}, "zeros only at the ends"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "do not count up by one"),
    ],
)
def test_a_bad_record_is_named_with_its_line_and_the_cause(record, message):
    with pytest.raises(UserError, match=f"^a.jsonl, line 2: .*{re.escape(message)}"):
        read({"text": "fine"}, record)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, 0, 1) for key in ("weight", "loss_mask", "step_loss_mask")),
        *((key, 0.0, 1.0) for key in ("loss_weight", "loss_scale")),
        *((key, False, True) for key in ("train", "training", "Trainable", "loss", "learn")),
        ("masked", True, False),
    ],
)
def test_other_tools_flags_keep_a_turn_out_of_the_loss(key, off, on, suffix):
    record = {"messages": [Q | {key: off}, A | {key: off}, Q, B | {key: on}]}
    assert read(record, suffix=suffix) == [chat(Q, A | {"weight": 0}, Q, B)]


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([Q, A | {"loss_scale": 2}], '"loss_scale" must be 0 or 1'),
        ([Q, A | {"mask": True}], '"mask" marks the turns to train on in some tools'),
        ([Q, A | {"train_detail": [{"begin_offset": 0}]}], '"train_detail" trains on part'),
        ([Q, A | {"train": True, "masked": True}], "['train', 'masked'] disagree"),
        ([Q | {"masked": False}, A], '"masked" asks to train on a user turn'),
        ([Q, turn("assistant", [{"type": "text", "text": "a", "train": False}])], "has 'train'"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(turns, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read({"messages": turns})


def test_nemos_mask_is_taken_only_where_it_leaves_the_assistant_trained():
    assert read({"conversations": [Q, A], "mask": "User", "system": ""}) == [chat(Q, A)]
    with pytest.raises(UserError, match="'mask' would not be read"):
        read({"conversations": [Q, A], "mask": "Assistant"})


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_tokens_gives_their_labels(name):
    [tokens] = read({"input_ids": [5, 6, 7], name: [0, 1, 1]})
    assert tokens.labels.tolist() == [-100, 6, 7]


def test_a_turns_other_fields_are_passed_on_unless_they_are_ignored():
    path = write_records({"messages": [Q, A | {"Mood": "calm", "mask": 1}], "content": "x"})
    assert read_file(path, ignore=("mask", "content"))[0] == [chat(Q, A | {"mood": "calm"})]
    assert read_file(path, ignore=("mask", "content", "MOOD"))[0] == [chat(Q, A)]


def parts(*items):
    question = turn("user", [{"type": "text", "text": "q"}])
    return {"messages": [question, turn("assistant", [*items, {"type": "text", "text": "a"}])]}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "q", "reasoning": "r", "output": "a"},
        {"messages": [Q, A], "Thinking": "r"},
        {"prompt": [Q], "completion": "a", "cot": "r"},
        {"messages": [Q, A | {"reasoning_content": "r"}], "reasoning": "r"},
        parts({"type": "thinking", "thinking": "r", "signature": "x"}),
        parts({"type": "thinking", "thinking": [{"type": "text", "text": "r"}], "closed": True}),
        parts({"type": "reasoning", "value": "r"}),
    ],
)
def test_reasoning_reaches_the_reply_wherever_the_file_has_it(record, suffix):
    assert read(record, suffix=suffix) == [chat(Q, A | {"reasoning_content": "r"})]


def test_reasoning_that_the_reply_has_already_is_not_added_twice():
    reply = turn("assistant", "<think>\nr\n</think>a")
    assert read({"messages": [Q, reply], "reasoning": "r"}) == [chat(Q, reply)]
    with pytest.raises(UserError, match="and other reasoning too"):
        read({"messages": [Q, A | {"thinking": "x"}], "reasoning": "r"})


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_a_parts_text_is_read_under_each_tools_name_for_it(key):
    assert read({"messages": [turn("user", [{"type": "text", key: "q"}]), A]}) == [chat(Q, A)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "more", [{"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}]
)
def test_a_record_has_its_own_variables_for_the_template(more, suffix):
    records = (
        {"messages": [Q, A]} | more,
        {"messages": [Q, A]},
        {"chosen": [Q, A], "rejected": [Q, B]} | more,
    )
    own, plain = read(*records[:2], suffix=suffix)
    [sides] = read(records[2], suffix=suffix)
    assert plain.template_args is None
    assert [c.template_args for c in (own, *sides)] == [{"enable_thinking": False}] * 3


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", ""),
        ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n<think>\n", ""),
        ("<|im_start|>user\nq<|im_end|>\n", "<|im_start|>assistant\n"),
        ("<|user|>\nq</s>\n", "<|assistant|>\n"),
        ("<|begin_of_text|>q<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", ""),
        ("<bos><start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\n", ""),
        ("<s>[INST] q [/INST]", " "),
        ("<\uff5cUser\uff5c>q<\uff5cAssistant\uff5c>", ""),
        ("\n\nHuman: q\n\nAssistant: x\n\nHuman: q\n\nAssistant:", " "),
        ("Below is a task.\n\n### Instruction:\nq\n\n### Response:\n", ""),
        ("A chat. USER: q ASSISTANT:", " "),
    ],
)
def test_a_formatted_prompt_is_taken_as_it_is(prompt, start):
    good, bad = Completion(prompt, f"{start}a"), Completion(prompt, f"{start}b")
    assert read(
        {"prompt": prompt, "chosen": good.completion, "rejected": bad.completion},
        {"prompt": prompt, "chosen": "".join(good[:2]), "rejected": "".join(bad[:2])},
        {"instruction": prompt, "output": good.completion},
    ) == [Preference(good, bad), Preference(good, bad), good]


@pytest.mark.parametrize(
    "prompt",
    [
        "Why does my log end in <|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|> is which token?",
        "<s>struck out</s>",
        "Human: is that a species?",
        "Question: q\nAnswer:",
    ],
)
def test_a_prompt_that_only_quotes_a_marker_is_a_users_turn(prompt):
    assert read({"prompt": prompt, "chosen": "a", "rejected": "b"}) == [pair(turn("user", prompt))]


@pytest.mark.parametrize(
    "answer",
    [
        '{"name": "Ann", "role": "user"}',
        '{"role": "assistant", "content": "hi"}',
        "{'role': 'user', 'content': 'hi'}",
        '[{"name": "Ann", "role": "user"}]',
        '[{"role": "user", "content": "hi"}] is a chat.',
    ],
)
def test_json_in_a_cell_beside_a_prompt_of_text_stays_text(answer):
    said = turn("assistant", answer)
    assert read({"prompt": answer, "completion": answer}, suffix="csv") == [
        Completion(answer, answer)
    ]
    assert read({"instruction": "q", "output": answer}, suffix="csv") == [chat(Q, said)]
    assert read({"prompt": "q", "chosen": answer, "rejected": answer}, suffix="csv") == [
        Preference(chat(Q, said), chat(Q, said))
    ]


def test_an_answer_that_is_a_whole_chat_stays_text():
    assert read({"prompt": "q", "completion": [Q, A]}, suffix="csv") == [
        Completion("q", json.dumps([Q, A]))
    ]


@pytest.mark.parametrize("number", ["4", "0", "4.50", "1e3", "-0.0", "true"])
def test_a_number_is_read_as_the_file_spells_it(number):
    path = write_records(
        {"prompt": "q", "completion": "N"},
        {"instruction": "q", "output": "N"},
        {"messages": [Q, turn("assistant", "N")]},
    )
    path.write_text(path.read_text().replace('"N"', number))
    assert read_file(path)[0] == [
        Completion("q", number),
        *[chat(Q, turn("assistant", number))] * 2,
    ]


def test_nan_is_absent():
    assert read({"instruction": "q", "input": float("nan"), "output": "a"}) == [chat(Q, A)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("blank", ["", " \n"])
@pytest.mark.parametrize(
    "shape",
    [
        lambda reply: {"prompt": "q", "completion": reply},
        lambda reply: {"instruction": "q", "output": reply, "reasoning": "r"},
        lambda reply: {"messages": [Q, turn("assistant", reply, id="1")]},
        lambda reply: {"prompt": [Q, A, Q], "completion": reply},
        lambda reply: {"prompt": "q", "chosen": reply, "rejected": "b"},
        lambda reply: {"prompt": "Human: q\n\nAssistant:", "chosen": reply, "rejected": "b"},
    ],
)
def test_a_blank_reply_is_left_out_and_counted_unless_it_is_asked_for(shape, blank, suffix):
    path = write_records(shape("a"), shape(blank), suffix=suffix)
    both, notes = read_file(path, blank_replies="train")
    assert len(both) == 2 and not notes
    examples, [(note, _)] = read_file(path)
    assert examples == both[:1] and "reply is blank" in note


def test_a_null_reply_is_blank():
    records = [{"instruction": "q", "output": reply, "text": "q:"} for reply in (None, "a")]
    assert read(*records, suffix="parquet") == [chat(Q, A)]


def test_a_blank_reply_among_others_is_masked_and_a_rejected_one_stays():
    blank = turn("assistant", "")
    examples, notes = read_file(write_records({"messages": [Q, blank, Q, A]}))
    assert examples == [chat(Q, blank | {"weight": 0}, Q, A)] and len(notes) == 1
    silent = Preference(chat(Q, A), chat(Q, blank))
    assert read({"prompt": "q", "chosen": "a", "rejected": ""}) == [silent]
