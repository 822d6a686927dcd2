"""Keys that would not be read stop the run, and what the error says to set is right."""

import re

import pytest
import yaml

from jaxtrain import UserError
from jaxtrain.data.example_types import Completion
from tests.support.records import (
    SUFFIXES,
    A,
    B,
    Q,
    S,
    chat,
    in_an_empty_folder,  # noqa: F401
    pair,
    read,
    read_file,
    turn,
    write_records,
)

PROSE = "Put this into French"
WITH_CONTEXT = chat(turn("user", "q\n\nc"), A)
REASONED = chat(Q, A | {"reasoning_content": "r"})
BOTH = [[chat(Q, A)], [Completion("q", "a")]]


def refusal(path, **options):
    with pytest.raises(UserError) as error:
        read_file(path, **options)
    return str(error.value)


def after_each_hint(path, **options):
    """The examples under each of the settings that the error offers."""
    results = []
    for hint in re.split(r", or (?=data\.)", refusal(path, **options)):
        settings = re.findall(r"data\.(columns|ignore): (\{.*?\}|\[.*?\])", hint)
        assert settings, hint
        followed = options | {key: yaml.safe_load(value) for key, value in settings}
        results.append(read_file(path, **followed)[0])
    return results


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("record", "readings"),
    [
        ({"question": "q", "chosen_response": "a", "rejected_response": "b"}, [[pair(Q)]]),
        ({"badAnswer": "b", "goodAnswer": "a", "query": "q", "id": 1}, [[pair(Q)]]),
        ({"prompt": "q", "response": "a", "rejected_response": "b"}, [[pair(Q)]]),
        ({"prompt": "q", "completion": "a", "rejected": "b"}, [[pair(Q)]]),
        ({"system": "s", "question": "q", "chosen": "a", "rejected": "b"}, [[pair(S, Q)]]),
        ({"id": 1, "a": "a", "q": "q"}, BOTH),
        ({"The Question": "q", "answer: short": "a", "source": "web"}, BOTH),
        ({"english": "q", "no": "x", "french": "a"}, BOTH),
        ({"input": "q", "output": "a"}, BOTH),
        ({"text": "q", "summary": "a"}, BOTH),
        ({"question": "q", "answer": "a", "mood": "calm"}, BOTH),
        ({"instruction": "q", "context": "c", "response": "a"}, [[WITH_CONTEXT]]),
        ({"prompt": "q", "input": "c", "completion": "a"}, [[WITH_CONTEXT]]),
        ({"prompt": "q", "completion": "a", "system": "s"}, [[chat(S, Q, A)]]),
        ({"prompt": "q", "completion": "a", "reasoning": "r"}, [[REASONED]]),
        ({"Question": "q", "Complex_CoT": "r", "Response": "a"}, [[REASONED]]),
        ({"messages": [Q, A], "system_message": "s"}, [[chat(S, Q, A)]]),
        ({"dialog": [Q, A], "id": 1}, [[chat(Q, A)]]),
        ({"body": "x", "url": "u"}, [["x"]]),
        ({"messages": [Q, A], "mood": PROSE, "on": PROSE}, [[chat(Q, A)]]),
        (
            {"task": PROSE, "solution": "a"},
            [[chat(turn("user", PROSE), A)], [Completion(PROSE, "a")]],
        ),
    ],
)
def test_every_hint_gives_the_right_reading(record, readings, suffix):
    assert after_each_hint(write_records(record, suffix=suffix)) == readings


def test_a_source_beside_a_target_is_hinted_as_its_question():
    assert after_each_hint(write_records({"source": "q", "target": "a"})) == BOTH


def test_a_hint_keeps_what_the_user_has_set():
    path = write_records({"ask": "q", "say": "a", "system": "s", "mood": "calm", "tone": "dry"})
    options = {"columns": {"prompt": "ask", "completion": "say"}, "ignore": ("tone",)}
    assert after_each_hint(path, **options) == [[chat(S, Q, A)]]


def test_a_reply_beside_messages_that_await_it_is_hinted_as_their_completion():
    assert after_each_hint(write_records({"messages": [Q], "response": "a"})) == [[chat(Q, A)]]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), (1, -1)])
@pytest.mark.parametrize(
    ("shape", "readings"),
    [
        (
            lambda say, label: {"prompt": "q", "completion": say, "label": label},
            [[Completion("q", "a")]],
        ),
        (lambda say, label: {"query": "q", "response": say, "label": label}, BOTH),
        (
            lambda say, label: {"messages": [Q, turn("assistant", say)], "kto_tag": label},
            [[chat(Q, A)]],
        ),
        (lambda say, label: {"instruction": "q", "output": say, "keep": label}, [[chat(Q, A)]]),
    ],
)
def test_the_hint_for_unpaired_preferences_trains_on_the_desirable_alone(
    shape, readings, good, bad, suffix
):
    path = write_records(shape("a", good), shape("b", bad), suffix=suffix)
    assert after_each_hint(path) == readings


def test_undesirable_replies_are_counted_and_naming_the_other_columns_does_not_let_them_in():
    path = write_records(*({"prompt": "q", "completion": "a", "label": x} for x in (True, False)))
    [(note, where)] = read_file(path, columns={"label": "label"})[1]
    assert "one to avoid" in note and where == "a.jsonl, line 2"
    assert "one to avoid" in refusal(path, columns={"prompt": "prompt", "completion": "completion"})


@pytest.mark.parametrize(
    ("record", "suffix", "fix"),
    [
        ({"prompt": "q", "response_a": "a", "response_b": "b"}, "jsonl", "Say in data.columns"),
        ({"role": "user", "content": "q"}, "jsonl", "This is one turn"),
        ({"What is it?": "q", "It is this.": "a"}, "csv", "Start the file with a row"),
    ],
)
def test_no_setting_is_offered_where_it_would_be_a_coins_toss(record, suffix, fix):
    message = refusal(write_records(record, suffix=suffix))
    assert fix in message and "data.columns: {" not in message


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"text": "x", "appendix": PROSE}, "appendix"),
        ({"text": "x", "answer": 4}, "answer"),
        ({"instruction": "q", "output": "a", "note": "Be brief."}, "note"),
        ({"instruction": "q", "output": "a", "plan": "先把两个数加起来"}, "plan"),
        ({"instruction": "q", "output": "a", "choices": ["a", "b"]}, "choices"),
        ({"messages": [Q, A], "task": PROSE}, "task"),
        ({"messages": [Q, A], "skip": True}, "skip"),
        ({"messages": [Q, A], "sample_weight": 0.5}, "sample_weight"),
        ({"messages": [Q, A], "images": ["a.png"]}, "images"),
        ({"messages": [Q, A], "image_url": "a.png"}, "image_url"),
        ({"messages": [Q, A], "reasoning": "on"}, "reasoning"),
        ({"messages": [Q, A], "rejected": B}, "rejected"),
        ({"messages": [Q, A], "prompt": "Be brief."}, "prompt"),
        ({"instruction": "Shorten it.", "text": "A long tale.", "output": "a"}, "text"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "reasoning": "a is kind"}, "reasoning"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1]}, "loss_mask"),
    ],
)
def test_a_key_that_would_not_be_read_stops_the_run_until_it_is_ignored(record, key, suffix):
    path = write_records(record, suffix=suffix)
    assert f"'{key}' would not be read" in refusal(path)
    assert f"'{key}' would not be read" in refusal(path, on_error="skip")
    assert len(read_file(path, ignore=(key.upper(),))[0]) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_metadata_blanks_and_copies_pass_in_silence(suffix):
    metadata = "id prompt_id sourceURL created_at meta score_chosen token_count categories title"
    record = dict.fromkeys([*metadata.split(), "Unnamed: 0", "__index_level_0__"], "x")
    record |= {"messages": [Q, A], "extra": "", "question": "q", "label": "sport"}
    assert read_file(write_records(record, suffix=suffix)) == ([chat(Q, A)], [])
    assert read({"text": "x", "label": 0}, suffix=suffix) == ["x"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("record", "example"), [({"text": "x"}, "x"), ({"messages": [Q, A]}, chat(Q, A))]
)
def test_unknown_keys_with_numbers_flags_and_short_labels_are_counted(record, example, suffix):
    labels = {"turn": 1, "language_script": "Latn", "city": "New York", "custom_instruction": False}
    plain = {
        "task": "summarisation",
        "note": "checked",
        "added": "2023-04-25",
        "in_train_prob": 0.5,
    }
    examples, [(note, _)] = read_file(write_records(record | labels | plain, suffix=suffix))
    assert examples == [example] and re.findall(r"'(\w+)'", note) == [*labels]


def test_naming_a_documents_column_passes_over_the_others():
    path = write_records({"text": "x", "prompt": PROSE, "summary": PROSE})
    examples, [(note, _)] = read_file(path, columns={"text": "text"})
    assert examples == ["x"] and "'prompt', 'summary'" in note


def test_a_key_cannot_be_both_named_and_ignored():
    path = write_records({"body": "x"})
    assert "both name 'body'" in refusal(path, columns={"text": "body"}, ignore=("body",))
