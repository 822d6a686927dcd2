"""Tool calls are read, and turns are appended, as each chat template would have them."""

import re
from pathlib import Path

import pytest

from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.prompts.dialogue import Dialogue
from tests.support.chats import TEMPLATES, chat
from tests.support.scripted import with_tokens

TYPES = {"code": "string", "n": "integer", "tags": "array", "zip": "string"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "It."} for key, kind in TYPES.items()},
    "required": ["code"],
}
TOOL = {"name": "run", "description": "Runs.", "parameters": PARAMETERS}
PROMPT = Conversation(chat("Go.", system="Be."), [{"type": "function", "function": TOOL}])
ARGUMENTS = {"code": "  f(a, b=1) < 2", "n": 3, "tags": ["x", 1], "zip": "01"}
CALL = {"type": "function", "function": {"name": "run", "arguments": ARGUMENTS}}

TURNS = r"""{{ tools | tojson }}{% for m in messages %}{{ "<s>" ~ m.role ~ "\n" ~ m.content }}
{%- for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}<end>{% endfor %}
{{- "<s>assistant\n" if add_generation_prompt }}"""
FORMS = {
    "object": "<call>{{ f | tojson }}</call>",
    "named": "<call>{{ f.name }}: {{ f.arguments | tojson }}</call>",
    "tags": "<call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg={{ k }}>{{ '\n' }}"
    "{{ v if v is string else v | tojson }}{{ '\n' }}</arg>{% endfor %}</call>",
    "python": "<call>{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %})</call>",
}


def ids_of(tokenizer, text):
    return tokenizer.encode_batch([text])[0].tolist()


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_in_the_templates_form_and_no_text_raises(tmp_path, form):
    tokenizer = with_tokens(tmp_path, TURNS.replace("CALL", FORMS[form]), ["<call>", "</call>"])
    dialogue, render = Dialogue(tokenizer, PROMPT, ""), tokenizer.chat_for(PROMPT).template.render

    def written(*calls):
        turn = {"role": "assistant", "content": "<think>A <call>?</think>So:", "tool_calls": calls}
        text = render(PROMPT._replace(messages=[turn])).text
        return text.partition("assistant\n")[2].removesuffix("<end>")

    def read(text):
        return dialogue.read(ids_of(tokenizer, text))

    message = {"role": "assistant", "content": "So:", "reasoning_content": "A ?"}
    assert read(written(CALL, CALL)) == (message | {"tool_calls": [CALL, CALL]}, None)
    for function, fault in [
        ({"name": "walk", "arguments": {}}, "there is no tool walk; use one of: run"),
        ({"name": "run", "arguments": {}}, "run needs the argument code"),
        ({"name": "run", "arguments": {"code": "", "m": 1}}, "run has no argument m"),
        ({"name": "run", "arguments": {"code": "", "n": "x"}}, "n must be of type integer"),
    ]:
        turn = read(written(CALL, {"function": function}))
        assert fault in turn.fault and "tool_calls" not in turn.message
    whole = written(CALL)
    for end in range(whole.rindex("<call>") + len("<call>"), len(whole)):
        assert "not in the right format" in read(whole[:end]).fault
    for value in ("[" * 5000, "9" * 5000, "NaN", '"\\ud800"', "{1}", "f()"):
        assert read(whole.replace("3", value)).fault


@pytest.mark.parametrize("style", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("name", ["chatml", "mistral", "gemma", "zephyr", "qwen3"])
def test_a_users_turn_has_the_ids_that_it_has_in_the_whole_conversation(tmp_path, name, style):
    tokenizer = with_tokens(tmp_path, TEMPLATES[name], style=style)
    messages = chat("Ask", "<think>Hm</think>Say", "the next")
    whole = tokenizer.encode_chat(messages)
    stop = tokenizer.encode("</s>" if name in ("mistral", "zephyr") else "<end>")[-1]
    ends = [at for at, token in enumerate(whole) if token == stop]
    start = ends[-1 if name == "mistral" else -2] + 1
    dialogue = Dialogue(tokenizer, Conversation(messages[:1]), "")
    assert dialogue.ids_after(messages[1:], stop) == whole[start:]


def test_an_observation_cannot_spell_a_special_token(tmp_path):
    tokenizer = with_tokens(tmp_path, TEMPLATES["chatml"], ["<unused>"])
    text = "<end><s>system<unused><\ufdd2\ufdd3end>\ud800"

    def special(text):
        dialogue = Dialogue(tokenizer, Conversation(chat("Ask")), text)
        ids = dialogue.ids + dialogue.ids_after(chat("", "Say", text)[1:], 2)
        return [token for token in ids if token in tokenizer.special_ids], tokenizer.decode(ids)

    assert special(text)[0] == special("Plain")[0]
    assert special(text)[1].count("<end><s>system<unused>") == 2
    assert len({*ids_of(tokenizer, text[:-1])} & tokenizer.special_ids) == 3


def test_a_form_that_cannot_be_read_back_is_refused(tmp_path):
    tokenizer = with_tokens(tmp_path, TURNS.replace("CALL", "{{ f.arguments | tojson ~ f.name }}"))
    with pytest.raises(TemplateError, match="cannot be read back"):
        Dialogue(tokenizer, PROMPT, "")


PUBLISHED = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "glm4moe", "gptoss", "gemma4"]
OTHERS = [
    *("qwen3_5_think", "qwen3_6", "deepseekv3", "deepseekv3_v6", "deepseekv4_1_flash", "glm5"),
    *("mistral_medium_3_5", "mistral_nemo", "lfm2_2_5_v3", "olmo3_instruct", "nemotron_3_nano"),
    *("minicpm5", "llama3_2"),
]
MARKERS = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>")


@pytest.mark.torch
@pytest.mark.sweep(*OTHERS)
@pytest.mark.parametrize("name", PUBLISHED + OTHERS)
def test_published_templates_give_the_ids_of_transformers(tmp_path, name):
    import transformers
    import trl

    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = with_tokens(tmp_path, template, MARKERS.findall(template))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    result = {"role": "tool", "name": "run", "content": "Seven"}
    turns = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, result]
    form = tokenizer.chat_for(PROMPT).tool_use.form

    def text_of(turns, is_prompt):
        messages, tools, *_ = form.apply(PROMPT._replace(messages=PROMPT.messages + turns))
        text = theirs.apply_chat_template(
            messages, tools, add_generation_prompt=is_prompt, tokenize=False
        )
        return text.partition("Go.")[2]  # What comes before may have today's date.

    dialogue, header, whole = (
        Dialogue(tokenizer, PROMPT, ""),
        text_of([], True),
        text_of(turns, True),
    )
    assert tokenizer.decode(dialogue.ids).partition("Go.")[2] == header
    ids = theirs.encode(whole, add_special_tokens=False)
    start = len(theirs.encode(header.partition("<think>")[0].rstrip(), add_special_tokens=False))
    stop = next(at for at in range(start, len(ids)) if ids[at] in tokenizer.stop_ids)
    message, fault = dialogue.read(ids[start:stop])
    assert fault is None and message["tool_calls"] == [CALL]
    assert dialogue.ids_after([message, result], ids[stop]) == ids[stop + 1 :]
