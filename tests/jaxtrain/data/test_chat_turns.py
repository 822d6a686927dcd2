"""Turns that end, open or hold results in unusual ways get the right mask and stop tokens."""

import json
from functools import partial

import pytest

from jaxtrain import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.resuming import prepare_resumed
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from tests.support.chats import (
    TEMPLATES,
    chat,
    prepared,
    replies,
    segments,
    shown,
    tagged,
    under_template,
)
from tests.support.vocabulary import write_tokenizer

# As in `tests.support.chats`, « and » enclose what the loss should be on.
MARKED = {
    # Reasoning ends as earlier answers do. The last answer and a call have tokens of their own.
    "channels": r"""{% for m in messages %}<s>{{ m.role }}
{%- if m.role != "assistant" %}:{{ m.content }}<end>{% continue %}{% endif %}«
{%- if m.thinking and loop.last %}/why:{{ m.thinking }}<end><s>assistant{% endif %}
{%- if m.tool_calls %}/use:{{ m.tool_calls[0].function | tojson }}<call>
{%- else %}/say:{{ m.content }}{{ "<done>" if loop.last }}{% endif %}»
{{- "<end>" if not (loop.last or m.tool_calls) }}
{%- endfor %}{{ "<s>assistant" if add_generation_prompt }}""",
    # Results lie in the assistant's turn, which goes on after them, and are named by their ids.
    "one turn": r"""{% for m in messages %}
{%- if m.role == "user" %}<s>user:{{ m.content }}<end>
{%- elif m.role == "assistant" %}{{ "<s>model:" if loop.previtem.role == "user" }}«
  {%- for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}
  {{- "<out>" if m.tool_calls else m.content ~ "<end>" }}»
  {%- set all = namespace(results=m.tool_responses or [], name="", go=true) %}
  {%- for r in messages[loop.index:] %}{% set all.go = all.go and r.role == "tool" %}
    {%- for c in m.tool_calls or [] if c.get("id") == r.get("tool_call_id") %}
      {%- set all.name = c.function.name %}
    {%- endfor %}
    {%- set new = [{"name": all.name, "response": r.content}] if all.go else [] %}
    {%- set all.results = all.results + new %}
  {%- endfor %}
  {%- for r in all.results %}{{ "<out>" if not loop.first }}{{ r.name }}={{ r.response }}</out>
  {%- endfor %}
{%- endif %}
{%- endfor %}{{ "<s>model:" if add_generation_prompt and messages[-1].role == "user" }}""",
    # Writes the last turn after its loop, inside a think block unless the system says otherwise.
    "after loop": r"""{% set off = "/no_think" in messages[0].content %}
{%- set opening = "<s>assistant:<think>" ~ ("</think>" if off else "\n") %}
{%- set last = messages[-1] if messages[-1].role == "assistant" %}
{%- for m in (messages[:-1] if last else messages) %}<s>{{ m.role }}:
  {%- if m.role == "assistant" %}«{{ m.content.split("</think>")[-1] }}<end>»
  {%- else %}{{ m.content }}<end>{% endif %}
{%- endfor %}
{%- if last %}{{ opening }}«{{ last.content }}<end>»{% endif %}
{{- opening if add_generation_prompt }}""",
}
PLAIN = {name: text.replace("«", "").replace("»", "") for name, text in MARKED.items()}
# A turn ends where the next one's marker stands, and results have a role of their own.
NO_ENDS = r"""{% set markers = {"user": "<end>", "assistant": "<s>", "observation": "<out>"} %}
{%- for m in messages if m.role in markers %}{{ markers[m.role] ~ m.content }}
  {%- for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}
{%- endfor %}{{ "<s>" if add_generation_prompt }}"""
F, G = ('{"name": "f", "arguments": {}}', '{"name": "g", "arguments": {}}')


def calling(*names, has_ids=True, **fields):
    """A question, a turn with these calls, their results and an answer."""
    calls = [
        {"type": "function", "function": {"name": name, "arguments": {}}}
        | ({"id": name} if has_ids else {})
        for name in names
    ]
    results = [
        {"role": "tool", "content": name.upper()} | ({"tool_call_id": name} if has_ids else {})
        for name in names
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    return [*chat("q"), turn, *results, {"role": "assistant", "content": "a"}]


@pytest.fixture
def train(tmp_path):
    def train(template, *records, objective="sft", **settings):
        name = write_tokenizer(tmp_path / "model", chat_template=template)
        spec = json.loads((file := tmp_path / "model/tokenizer.json").read_text())
        first, like = len(spec["model"]["vocab"]), spec["added_tokens"][0]
        for index, token in enumerate(("<call>", "<done>", "<out>", "</out>"), first):
            spec["added_tokens"].append(like | {"id": index, "content": token})
        file.write_text(json.dumps(spec))
        records = [{"messages": r} if isinstance(r, list) else r for r in records]
        settings |= {"tokenizer": name, "pack": False, "eval_fraction": 0}
        return prepared(tmp_path, records, objective, **settings)

    return train


def stops(corpus):
    return set(corpus.tokenizer.spell(corpus.tokenizer.stop_ids))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "chats"),
    [
        ("channels", [calling("f") + chat("r", "b"), calling("f", thinking="why")[:2]]),
        ("one turn", [calling("f", "g") + calling("g"), calling("f")[:2]]),
        ("after loop", [chat("q", "a", "r", "why</think>b"), chat("q", "a", system="/no_think")]),
    ],
)
def test_tokens_masks_and_prompts_are_those_of_transformers(train, tmp_path, name, chats):
    from transformers import AutoTokenizer

    corpus = train(PLAIN[name], *chats)
    render = AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template
    marked = partial(render, chat_template=tagged(MARKED[name]), return_assistant_tokens_mask=True)
    for messages, found in zip(chats, segments(corpus.train), strict=True):
        assert found == (render(messages)["input_ids"], marked(messages)["assistant_masks"])
        prompt = render(messages[:-1], add_generation_prompt=True)["input_ids"]
        assert corpus.tokenizer.encode_chat(messages[:-1]) == prompt


@pytest.mark.parametrize("reasoning", ["template", "drop"])
def test_a_token_that_also_ends_reasoning_neither_stops_nor_is_trained_to_end(train, reasoning):
    corpus = train(PLAIN["channels"], calling("f") + chat("r", "b"), reasoning=reasoning)
    assert replies(corpus) == [[f"/use:{F}<call>", "/say:a", "/say:b<done>"]]
    assert stops(corpus) == {"</s>", "<call>", "<done>"}


def test_an_end_token_stops_generation_though_the_last_turn_has_another(train):
    template = PLAIN["channels"].replace("{{ m.thinking }}<end>", "{{ m.thinking }}")
    corpus = train(template, chat("q", "a", "r", "b"))
    assert replies(corpus) == [["/say:a<end>", "/say:b<done>"]] and "<end>" in stops(corpus)


def test_a_token_that_closes_each_of_several_calls_does_not_stop_generation(train):
    each = "{% for c in m.tool_calls %}{{ c.function | tojson }}<call>{% endfor %}"
    template = PLAIN["channels"].replace("{{ m.tool_calls[0].function | tojson }}<call>", each)
    assert stops(train(template, calling("f", "g"))) == {"</s>", "<done>"}


def test_think_tags_are_moved_into_the_templates_own_marks(train):
    corpus = train(
        PLAIN["channels"], chat("q", "<think>why</think>\na"), chat("r", "<think></think>b")
    )
    assert replies(corpus) == [["/why:why<end><s>assistant/say:a<done>"], ["/say:b<done>"]]


@pytest.mark.parametrize(
    ("name", "turns"), [("channels", chat("q", "a")), ("one turn", calling("f"))]
)
def test_a_long_conversation_is_not_tokenised_once_for_each_turn(train, monkeypatch, name, turns):
    def encode(self, texts):
        seen.extend(texts)
        return usual(self, texts)

    seen, usual = [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", encode)
    monkeypatch.setattr(Tokenizer, "token_lengths", None)
    (found,) = replies(train(PLAIN[name], turns * 20, seq_len=4096))
    assert len(found) == 10 * len(turns) and len(set(found[:-1])) == len(turns) // 2
    assert sum(map(len, seen)) < 4 * len(seen[0])


def test_results_inside_the_turn_have_their_names_and_are_not_trained_on(train):
    given = [{"name": "f", "response": "F"}, {"name": "g", "response": "</out>"}]
    in_field = calling("f", "g", tool_responses=given[:1])[:2]
    quoting = calling("f", "g", has_ids=False)
    quoting[3]["content"] = "</out>"
    corpus = train(PLAIN["one turn"], quoting, in_field)
    start = f"<s>user:q<end><s>model:«{F}{G}<out>»f=F</out>"
    assert shown(corpus) == [start + "<out>g=</out></out>«a<end>»", start]
    assert stops(corpus) == {"</s>", "<end>", "<out>"}


def test_the_next_turns_marker_ends_an_answer_or_a_call_and_stops_generation(train):
    corpus = train(NO_ENDS, calling("f"), calling("f")[:2], chat("q", "a<end>"))
    call = f"<end>q<s>«{F}<out>»"
    assert shown(corpus) == [call + "F<s>«a<end>»", call, "<end>q<s>«a<end>»"]
    assert stops(corpus) == {"</s>", "<end>", "<out>"}
    pair = {"chosen": calling("f")[:2], "rejected": chat("q", "b")}
    assert replies(train(NO_ENDS, pair, objective="dpo")) == [[f"{F}<out>"], ["b<end>"]]


def test_a_block_that_the_template_opens_is_opened_once_and_must_be_closed(train):
    messages = chat("q", "a")
    with pytest.raises(UserError, match="opens <think> in the last turn"):
        train(PLAIN["after loop"], messages)
    messages[1]["reasoning"] = "why"
    expected = "<s>user:q<end><s>assistant:<think>\n«why\n</think>\n\na<end>»"
    assert shown(train(PLAIN["after loop"], messages)) == [expected]


def test_a_reply_that_the_template_splits_into_two_turns_is_refused(train):
    template = PLAIN["after loop"].replace(
        "{{ last.content }}", "{{ last.content | replace('|', '<end><s>assistant:') }}"
    )
    with pytest.raises(UserError, match="ends message 2 and starts another turn"):
        train(template, chat("q", "why</think>|a"))


def test_what_the_prompt_gives_follows_each_records_variables(train):
    template = TEMPLATES["chatml"].replace(
        r'"<s>assistant\n" if', r'"<s>assistant\n" ~ ("<think>" if deep) if'
    )
    records = [
        {"messages": chat("q", reply), "chat_template_kwargs": {"deep": deep}}
        for deep, reply in [(True, "<think>a"), (False, "<think>b"), (True, "c")]
    ]
    corpus = train(template, *records)
    assert replies(corpus) == [["a<end>"], ["<think>b<end>"], ["c<end>"]]
    assert "1 example(s) have a last turn that does not start with" in corpus.report()


def test_a_header_and_a_last_new_line_inside_the_tags_are_not_trained_on(train):
    template = r"""{% for m in messages %}
{%- set turn = "<s>" ~ m.role ~ ":" ~ m.content ~ "<end>\n" %}
{%- if m.role == "assistant" %}«{{ turn }}»{% else %}{{ turn }}{% endif %}
{%- endfor %}{{ "<s>assistant:" if add_generation_prompt }}"""
    assert replies(train(tagged(template), chat("q", "a", "r", "b"))) == [["a<end>", "b<end>"]]


def test_a_template_that_refuses_system_messages_says_how_to_go_on(train):
    template = "{{ raise_exception('No') if messages[0].role == 'system' }}" + TEMPLATES["chatml"]
    with pytest.raises(UserError, match=r"fails: No; set data.ignore=\[system\]"):
        train(template, chat("q", "a", system="s"))
    assert replies(train(template, chat("q", "a", system="s"), ignore=["system"])) == [["a<end>"]]


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize(
    "settings", [{}, {"chat_template": "x", "processor_class": "LlavaProcessor"}]
)
def test_a_processors_template_is_found(tmp_path, file, settings):
    name = write_tokenizer(tmp_path, **settings)
    (tmp_path / file).write_text(json.dumps({"chat_template": "own:{{ messages[0].content }}"}))
    tokenizer = load_tokenizer(DataConfig(tokenizer=name))
    assert tokenizer.decode(tokenizer.encode_chat(chat("q"))) == "own:q"


def test_a_store_of_earlier_rules_serves_only_the_run_that_began_with_it(tmp_path, monkeypatch):
    prepare = partial(under_template, tmp_path, TEMPLATES["chatml"], chat("q", "a store's own"))
    with monkeypatch.context() as earlier:
        earlier.setattr("jaxtrain.data.store.token_store.TOKEN_RULES", 2)
        earlier.setattr(
            "jaxtrain.data.chat.assistant_spans.AssistantSpans._after_header",
            lambda _, text, turn, *rest: turn[0],
        )
        old = prepare()
    new = prepare()
    assert replies(new) == [["a store's own<end>"]] != replies(old)
    for rules, expected in [(3, old), (new.rules, new)]:
        record = {"config": {"data": new.config.model_dump()}, "data_rules": rules}
        assert prepare_resumed(new.config, "sft", None, record).digest == expected.digest
