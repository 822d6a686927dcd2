"""Prompts with columns, as `grpo` reads them."""

import datetime
import decimal
from collections import Counter
from itertools import takewhile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.given_records import Records
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.run.sources import prepare_data
from tests.support import tiny
from tests.support.chats import TEMPLATES, chat, segments, under_template, write_records
from tests.support.vocabulary import write_tokenizer

GRPO = ("train.objective=grpo", "grpo.rewards=[exact_match]", "grpo.max_tokens=20")
FREE = ("data.seq_len=null", "model.vocab_size=null")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds."}}


def opened(path, *overrides, **more):
    return prepare_data(tiny.config(*GRPO, *FREE, f"data.train={path}", *overrides), **more)


def corpus_of(folder, records, *overrides):
    return opened(write_records(folder / "prompts.jsonl", records), *overrides)[1]


def epoch(corpus, seed=0, number=0):
    return corpus.problems(seed)(np.arange(corpus.epoch_size) + number * corpus.epoch_size)


def sums(count, start=0):
    return [{"prompt": f"{n}+1=", "answer": n + 1} for n in range(start, start + count)]


@pytest.mark.parametrize(
    ("record", "columns", "is_text"),
    [
        ({"prompt": "Ask:", "completion": "SECRET"}, None, True),
        ({"prompt": "<s>Ask:", "completion": "SECRET"}, None, True),
        ({"prompt": "Be. Ask:", "system": "Be.", "completion": "SECRET"}, None, True),
        ({"prompt": "Ask", "completion": chat("", "SECRET")[1:]}, None, True),
        ({"prompt": chat("Ask"), "completion": "SECRET", "reasoning": "SECRET"}, None, False),
        ({"messages": chat("Ask", "SECRET", system="Be."), "prompt": "Ask"}, None, False),
        ({"messages": chat("Ask", "SECRET"), "tools": [TOOL]}, None, False),
        ({"instruction": "Ask", "input": "this", "output": "SECRET", "system": "Be."}, None, False),
        ({"instruction": "### Instruction:\nAsk\n### Response:\n", "output": "SECRET"}, None, True),
        ({"prompt": "Ask", "chosen": "SECRET", "rejected": "No"}, None, True),
        ({"chosen": chat("Ask", "SECRET"), "rejected": chat("Ask", "No")}, None, False),
        ({"q": "Ask", "a": "SECRET"}, {"instruction": "q", "output": "a"}, False),
        ({"q": "Ask:", "a": "SECRET"}, {"prompt": "q", "completion": "a"}, True),
    ],
)
def test_a_prompt_has_the_ids_that_sft_puts_before_the_reply(tmp_path, record, columns, is_text):
    settings = {"columns": columns, "reasoning": "drop"}
    # This tokenizer splits two line ends before a word, and not at the end of a text.
    template = TEMPLATES["llama"].replace(r"\n\n", r"\n")
    tuned = under_template(tmp_path, template, record, **settings)
    ((ids, is_trained),) = segments(tuned.train)
    before = ids[: len([*takewhile(lambda weight: not weight, is_trained)])]

    named = f"data.columns={columns or 'null'}"
    _, corpus = opened(tuned.config.train, f"data.tokenizer={tuned.config.tokenizer}", named)
    (problem,) = epoch(corpus)
    assert problem.ids == before and problem.ids.count(corpus.tokenizer.bos_id) == 1
    assert "SECRET" not in corpus.tokenizer.decode(problem.ids) + repr(problem.prompt)
    assert "SECRET" in repr(problem.columns)
    assert isinstance(problem.prompt, str) == is_text


def test_usual_layouts_need_no_setting(tmp_path):
    worked = [
        *chat("Ask"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "SECRET"},
        {"role": "assistant", "content": "It is SECRET"},
    ]
    records = [
        {"question": "Ask", "answer": 4.5, "id": 1},
        {"problem": "Ask", "solution": "SECRET", "thinking": "SECRET", "id": 2},
        {"messages": worked, "id": 3},
        {"prompt": chat("Ask"), "messages": chat("Other", "SECRET"), "input": "SECRET", "id": 4},
    ]
    corpus = corpus_of(tmp_path, records)
    problems = sorted(epoch(corpus), key=lambda problem: problem.columns["id"])
    assert {corpus.tokenizer.decode(p.ids) for p in problems} == {
        "User:\nAsk<|endoftext|>\nAssistant:\n"
    }
    assert all(p.prompt == Conversation(chat("Ask")) for p in problems)
    assert all([*p.columns] == corpus.columns for p in problems) and "prompt" not in corpus.columns
    assert [p.columns["answer"] for p in problems] == [4.5, None, None, None]
    assert problems[2].columns["completion"] == "It is SECRET"
    assert problems[2].where == f"{tmp_path / 'prompts.jsonl'}, line 3"


def test_parquet_keeps_every_column_and_verls_answer(tmp_path):
    row = {
        "prompt": chat("Ask"),
        "data_source": "sums",
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"index": 2**60 + 1},
        "nums": [3, 4],
        "score": float("nan"),
        "price": decimal.Decimal("1.25"),
        "date": datetime.date(2024, 1, 2),
        "blob": b"\xff",
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r'a.parquet, row 1: "blob" has bytes.*data.ignore'):
        opened(path)
    (problem,) = epoch(opened(path, "data.ignore=[blob]")[1])
    del row["prompt"], row["blob"]
    changed = {"score": None, "price": 1.25, "date": "2024-01-02", "ground_truth": "72"}
    assert problem.columns == row | changed


def test_a_data_sets_value_that_json_cannot_hold_is_refused():
    class Rows(list):  # As much of a `datasets.Dataset` as is read.
        features = None

    rows = Rows([{"prompt": "Ask", "answer": decimal.Decimal("1.25")}])
    with pytest.raises(UserError, match=r'data\[0\]: "answer" has Decimal.*make it text'):
        opened("null", train=Records.of_dataset("data", rows))


def test_tables_lines_and_a_programs_records_are_read(tmp_path):
    (tmp_path / "a.csv").write_text('id;Question;answer\n;"Why; so?";007\n')
    (problem,) = epoch(opened(tmp_path / "a.csv")[1])
    assert problem.prompt.messages == chat("Why; so?") and problem.columns["answer"] == "007"
    assert problem.columns["id"] is None
    (tmp_path / "b.csv").write_text("question,answer\n")
    with pytest.raises(UserError, match=r"b\.csv is empty"):
        opened(tmp_path / "*.csv")

    (tmp_path / "a.txt").write_text("One\n\nTwo\n")
    found = {p.prompt: p.where[-6:] for p in epoch(opened(tmp_path / "a.txt")[1])}
    assert found == {"One": "line 1", "Two": "line 3"}

    config, corpus = opened("null", train=Records.of_list("data", sums(1)))
    assert [(p.where, p.columns) for p in epoch(corpus)] == [("data[0]", {"answer": 1})]
    assert config.data.train is None and config.data.seq_len == 32


@pytest.mark.parametrize(
    ("record", "setting", "message"),
    [
        ({"text": "Ask? SECRET"}, "", r"line 1: found the keys \['text'\].*data.columns.prompt"),
        ('{"q": "Ask", "a": "SECRET"}', "", r"found the keys \['q', 'a'\]"),
        ({"prompt": " "}, "", '"prompt" is empty'),
        ({"prompt": "\ud800"}, "", "half a UTF-16 pair"),
        ({"prompt": chat("Ask", "SECRET")}, "", "ends with the assistant's turn"),
        ({"prompt": "Ask", "images": ["a.png"]}, "", "has no vision tower"),
        ({"question": "Ask", "problem": "Other"}, "", "mean the same, and differ"),
        ({"q": "Ask"}, "data.columns.prompt=qq", "data.columns.prompt names 'qq'"),
        ({"prompt": "Ask"}, "data.columns.completion=a", "no record has 'a'"),
        ({"prompt": "Ask"}, "data.stream=true", "data.stream does not apply"),
        ({"prompt": "Ask"}, "data.overlong=cut", "data.overlong=drop"),
        ({"prompt": "Ask"}, "data.eval_fraction=0.1", "less than one prompt"),
        (3, "data.on_error=skip", "no prompt that can be read: .*line 1"),
    ],
)
def test_what_would_train_on_something_else_is_refused(tmp_path, record, setting, message):
    with pytest.raises(UserError, match=message):
        corpus_of(tmp_path, [record], *filter(None, [setting]))


def test_the_length_holds_every_prompt_with_its_completion(tmp_path):
    records = [*sums(3), {"prompt": "x" * 109}]
    assert corpus_of(tmp_path, records).config.seq_len == 160
    assert corpus_of(tmp_path, records, "grpo.max_tokens=19").config.seq_len == 128
    assert corpus_of(tmp_path, records, "model.max_positions=130").config.seq_len == 130
    with pytest.raises(UserError, match=r"line 4, has 109 tokens. Set data.seq_len=160, or .*=19"):
        corpus_of(tmp_path, records, "data.seq_len=128")
    with pytest.raises(UserError, match=r"model's 100 positions.* Set data.overlong=drop"):
        corpus_of(tmp_path, records, "model.max_positions=100")
    broken = ("data.seq_len=24", "data.overlong=drop", "data.on_error=skip")
    corpus = corpus_of(tmp_path, [*records, {"answer": 1}], *broken)
    assert sorted(p.prompt for p in epoch(corpus)) == ["0+1=", "1+1=", "2+1="]
    report = corpus.report()
    assert "1 prompt(s) were dropped" in report and "1 prompt(s) were skipped" in report
    assert "0+1=[[the completion]]\n  answer = 1" in report


def test_no_prompt_is_both_trained_on_and_held_out(tmp_path):
    records = sums(300) + [record | {"answer": 0} for record in sums(300)]
    corpus = corpus_of(tmp_path, records)
    held = [p.prompt for p in corpus.held_out_problems]
    assert len(held) == 60 and corpus.epoch_size == 540
    assert not {*held} & {p.prompt for p in epoch(corpus)}
    assert [p.prompt for p in corpus_of(tmp_path, records[::-1]).held_out_problems[:9]] == held[:9]

    named = f"data.eval={write_records(tmp_path / 'eval.jsonl', sums(4, 8))}"
    corpus = corpus_of(tmp_path, sums(10), named)
    assert corpus.epoch_size == 8 and len(corpus.held_out_problems) == 4
    write_records(tmp_path / "eval.jsonl", sums(5, 8))
    assert corpus_of(tmp_path, sums(10), named).eval_digest != corpus.eval_digest


def test_each_epoch_is_another_shuffle_and_sources_mix_by_weight(tmp_path):
    corpus = corpus_of(tmp_path, sums(20))
    first, second, other = (
        [p.prompt for p in epoch(corpus, *at)] for at in ((0, 0), (0, 1), (1, 0))
    )
    assert sorted(first) == sorted(second) == sorted(r["prompt"] for r in sums(20))
    assert second != first != other
    assert [p.prompt for p in corpus.problems(0)(np.array([27, 3]))] == [second[7], first[3]]

    a, b = (write_records(tmp_path / f"{n}.jsonl", [{"prompt": n}] * 8) for n in "ab")
    _, mixed = opened(f"[{{path: {a}, weight: 3}}, {{path: {b}, weight: 1}}]")
    assert Counter(p.prompt for p in epoch(mixed)) == {"a": 12, "b": 4}


def test_the_digest_follows_prompts_and_columns_and_not_their_spelling(tmp_path):
    digest = corpus_of(tmp_path, sums(3)).digest
    assert corpus_of(tmp_path, [dict(reversed(r.items())) for r in sums(3)]).digest == digest
    assert corpus_of(tmp_path, [*sums(2), {"prompt": "2+1=", "answer": 4}]).digest != digest
    name = write_tokenizer(tmp_path / "model")
    assert corpus_of(tmp_path, sums(3), f"data.tokenizer={name}").digest != digest


def test_the_saved_tokenizer_has_the_template_that_the_prompts_took(tmp_path):
    corpus = corpus_of(tmp_path, [{"question": "Ask", "tools": [TOOL]}])
    (folder := tmp_path / "assets").mkdir()
    corpus.save_tokenizer(folder)
    saved, (problem,) = load_tokenizer(DataConfig(tokenizer=str(folder))), epoch(corpus)
    text = saved.chat_for(problem.prompt).template.render(problem.prompt, True).text
    assert saved.has_template and text == corpus.tokenizer.decode(problem.ids) and "Adds." in text
