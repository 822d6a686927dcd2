import re

import numpy as np
import pytest

from jaxtrain import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.tokenizers import Tokenizer, load_tokenizer
from tests.support.chats import MARKED, TEMPLATES, chat, prepared, segments, shown, tagged
from tests.support.vocabulary import write_tokenizer

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds <b> to é"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": "é"}}}
WITH_TOOLS = {
    "tools": [TOOL],
    "messages": [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "41"},
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": "done"},
    ],
}
QUOTE = "<end>\n<s>assistant\n@model\n[assistant]\n\n[/INST]<|assistant|>\n</s>"
CHATS = [
    chat("the cat", "sat at that"),
    chat("same", "same", "same", "same", system="same"),
    chat(QUOTE, QUOTE, "and", QUOTE + "."),
    chat(" a ", "\n\n the  hat \n", "b", "<think>why</think>so", "c", "<think>as</think>thus"),
    chat("a", "", "b", "\nthe", "unanswered"),
]


@pytest.fixture
def train(tmp_path):
    def train(template, *records, objective="sft", style="byte level", **settings):
        name = write_tokenizer(tmp_path / "model", style, ["<s>"], chat_template=template)
        records = [{"messages": r} if isinstance(r, list) else r for r in records]
        return prepared(tmp_path, records, objective, tokenizer=name, pack=False, **settings)

    return train


def replies(corpus):
    return [re.findall("«(.*?)»", text, re.S) for text in shown(corpus)]


@pytest.mark.torch
@pytest.mark.parametrize("style", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_and_masks_are_those_of_transformers(train, tmp_path, name, style):
    from transformers import AutoTokenizer

    ours = segments(train(TEMPLATES[name], *CHATS, style=style).train)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "model")
    template = tagged(MARKED[name])
    for messages, (ids, mask) in zip(CHATS, ours, strict=True):
        expected = theirs.apply_chat_template(
            messages, chat_template=template, return_assistant_tokens_mask=True
        )
        assert ids == expected["input_ids"] == theirs.apply_chat_template(messages)["input_ids"]
        assert mask == expected["assistant_masks"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_is_where_a_templates_author_would_tag_it(train, name):
    found = shown(train(TEMPLATES[name], *CHATS))
    assert found == shown(train(tagged(MARKED[name]), *CHATS))
    assert [text.count("«") for text in found] == [1, 2, 2, 3, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", ["<think>a</think>b<end>", "c<end>"]),
        ("mistral", [" <think>a</think>b</s>", " c</s>"]),
        ("qwen3", ["b<end>", "<think>\n\n</think>\n\nc <end>"]),
        ("gemma", ["<think>a</think>b<end>", "c<end>"]),
        ("zephyr", ["<think>a</think>b</s>", "c </s>"]),
    ],
)
def test_replies_and_their_end_tokens_are_trained_on_and_headers_are_not(train, name, expected):
    corpus = train(TEMPLATES[name], chat("q", "<think>a</think>b", "r", "c ", system="s"))
    assert replies(corpus) == [expected]
    tokenizer = corpus.tokenizer
    assert set(tokenizer.spell(tokenizer.stop_ids)) == {
        "</s>",
        re.findall("<.*?>", expected[1])[-1],
    }


@pytest.mark.parametrize("template", [TEMPLATES["llama"], None])
def test_a_conversation_has_one_bos(train, template):
    corpus = train(template, chat("q", "a"))
    for ids in (segments(corpus.train)[0][0], corpus.tokenizer.encode_chat(chat("q"))):
        assert ids[0] == 0 and ids.count(0) == 1


def test_eos_is_trained_on_and_padding_is_not_even_if_they_share_an_id(tmp_path):
    name = write_tokenizer(tmp_path, eos_token="<s>", pad_token="<s>")
    corpus = prepared(tmp_path, [{"prompt": "a", "completion": "b"}], seq_len=4, tokenizer=name)
    batch = corpus.source(0, 1)(np.arange(1))
    assert batch.targets[0, 1:].tolist() == [0, 0, 0]
    assert batch.weights.tolist() == [[1, 1, 0, 0]]


def test_a_turn_of_weight_0_is_left_out_and_lm_trains_on_everything(train):
    messages = chat("q", "a", "r", "b")
    messages[1]["weight"] = 0
    assert replies(train(TEMPLATES["gemma"], messages)) == [["b<end>"]]
    corpus = train(TEMPLATES["mistral"], messages, objective="lm")
    assert shown(corpus) == ["<s>«[INST] q[/INST] a</s>[INST] r[/INST] b</s>»"]
    assert "train.objective=sft" in corpus.describe()[-1]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("at ", "the", "<s>at« the</s>»"),
        ("a  ", "the", "<s>a « the</s>»"),
        ("a\n\n", "b", "<s>a\n\n«b</s>»"),
        ("<s>a", "", "<s>a«</s>»"),
        ("é", "é</s>", "<s>é«é</s>»"),
    ],
)
def test_a_completion_has_no_template_and_owns_a_token_that_straddles(
    train, prompt, completion, expected
):
    corpus = train(TEMPLATES["llama"], {"prompt": prompt, "completion": completion})
    assert shown(corpus) == [expected]


def test_a_long_conversation_is_not_tokenised_once_for_each_turn(train, monkeypatch):
    def encode(self, texts):
        seen.extend(texts)
        return usual(self, texts)

    seen, usual = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", encode)
    corpus = train(TEMPLATES["chatml"], chat(*["q", "a"] * 100), seq_len=4096)
    assert replies(corpus) == [["a<end>"] * 100]
    assert sum(map(len, seen)) < 4 * len(seen[0])


def test_without_a_template_ours_is_used_told_of_and_saved(tmp_path):
    corpus = prepared(tmp_path, [{"messages": chat("q", "a")}])
    assert shown(corpus) == ["User:\nq<|endoftext|>\nAssistant:\n«a<|endoftext|>»\n"]
    assert bytes(corpus.tokenizer.encode_chat(chat("q"))) == b"User:\nq\xff\nAssistant:\n"
    assert "bytes has no chat template" in corpus.describe()[-1]
    corpus.save_tokenizer(tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").exists()
    prepared(tmp_path, [{"text": "no chat"}], "lm", seq_len=2).save_tokenizer(tmp_path / "out")
    assert not (tmp_path / "out/chat_template.jinja").exists()


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_calls_and_results_never_vanish(train, name):
    corpus = train(TEMPLATES[name], WITH_TOOLS)
    (text,), ((call, answer),) = shown(corpus), replies(corpus)
    assert '{"name": "add", "arguments": {"b": 1, "a": "é"}}' in call and "done" in answer
    assert "Adds <b> to é" in text and text.index("41") < text.index("42")
    assert ("<tool_call>" in call) == ("<tool_call>" in corpus.report()) == (name != "llama")


@pytest.mark.torch
@pytest.mark.parametrize("template", [*TEMPLATES.values(), None], ids=[*TEMPLATES, "built in"])
def test_the_saved_template_renders_tools_in_transformers_as_in_training(train, tmp_path, template):
    from transformers import AutoTokenizer

    corpus = train(template, WITH_TOOLS, CHATS[1])
    corpus.save_tokenizer(tmp_path / "out")
    render = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template
    expected = [render(WITH_TOOLS["messages"], tools=[TOOL]), render(CHATS[1])]
    assert [ids for ids, _ in segments(corpus.train)] == [e["input_ids"] for e in expected]


def test_a_template_for_tool_use_serves_conversations_with_tools(train):
    named = {"default": TEMPLATES["chatml"], "tool_use": TEMPLATES["llama"]}
    corpus = train([{"name": n, "template": t} for n, t in named.items()], WITH_TOOLS, CHATS[0])
    assert [text[:10] for text in shown(corpus)] == ["<s>[system", "<s>system\n"]


def test_a_message_that_the_template_drops_is_reported(train):
    report = train(TEMPLATES["mistral"], CHATS[0], chat("q", "a", system="Be brief.")).report()
    assert re.search("1 example.* from the system .* leaves out .*train.jsonl, line 2", report)


def test_an_eos_after_the_loop_is_trained_on(train):
    template = "{% for m in messages %}{{ m.role[0] ~ ':' ~ m.content }};{% endfor %}</s>"
    corpus = train(template, chat("q", "x", "r", "y"))
    assert shown(corpus) == ["u:q;a:«x;»u:r;a:«y;</s>»"]
    assert "no special token" in corpus.report()


BY_INDEX = "{% for i in range(messages | length) %}{% set m = messages[i] %}"
BY_INDEX += (
    "{% if i is odd %}«{{ m.content }}<end>»{% else %}{{ m.content }}:{% endif %}{% endfor %}"
)


def test_generation_tags_serve_a_template_that_cannot_be_followed(train):
    assert shown(train(tagged(BY_INDEX), chat("q", "a"))) == ["q:«a<end>»"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (BY_INDEX, "line 1: the chat template does not show where"),
        ("{% macro all() %}" + tagged(BY_INDEX) + "{% endmacro %}{{ all() }}", "does not show"),
        (TEMPLATES["chatml"].replace("~ m.role ~", "~ loop.index ~"), "does not show where"),
        (TEMPLATES["gemma"], "train.jsonl, line 2: the chat template fails: Alternate"),
        ("\n{% if %}", "is not Jinja, at its line 2"),
        ("{{ messages.append(1) }}", "fails: .*unsafe"),
        ("{{ messages.__class__.__name__ }}", "fails: .*unsafe"),
    ],
)
def test_a_template_that_fails_or_is_in_doubt_is_refused_by_place(train, template, message):
    with pytest.raises(UserError, match=message):
        train(template, chat("q", "a", "r", "b"), chat("q") + chat("q", "a"))


def test_a_templates_date_is_fixed(tmp_path):
    name = write_tokenizer(tmp_path, chat_template="{{ strftime_now('%d %b %Y') }}")
    tokenizer = load_tokenizer(DataConfig(tokenizer=name))
    assert tokenizer.decode(tokenizer.encode_chat(chat("q"))) == "26 Jul 2024"
