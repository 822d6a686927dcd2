"""Tool calling: adapts tools, their calls and their results to a chat template.

Where it has a place for them, they are given in the form that it takes. Where it has none, a
preamble goes before it: Jinja that rewrites `messages`. So an exported template renders tools as
training did, whichever library runs it.
"""

import json
import re
from itertools import product
from typing import NamedTuple

from jaxtrain.data.chat.template import Template
from jaxtrain.data.example_types import Arguments, Conversation, JsonText, Message

_ID_PATTERNS = (None, ".+", r"[a-zA-Z0-9]{9}")

_CALLS = r"""{# Writes tool calls into the assistant's text. #}
{% set plain = namespace(messages=[], text="") %}
{% for m in messages %}
  {% set plain.text = m.content or "" %}
  {% for c in m.tool_calls or [] %}
    {% set json = {"name": c.function.name, "arguments": c.function.arguments} | tojson %}
    {% set plain.text = plain.text ~ (plain.text and "\n") %}
    {% set plain.text = plain.text ~ "<tool_call>" ~ json ~ "</tool_call>" %}
  {% endfor %}
  {% set rest = m.items() | rejectattr(0, "eq", "tool_calls") | list %}
  {% set m = dict(rest, content=plain.text) if m.tool_calls else m %}
  {% set plain.messages = plain.messages + [m] %}
{% endfor %}
{% set messages = plain.messages %}
"""

_RESULTS = r"""{# Writes tools' results as the user's text. #}
{% set plain = namespace(messages=[]) %}
{% for m in messages %}
  {% if m.role == "tool" %}
    {% set text = "<tool_response>" ~ m.content ~ "</tool_response>" %}
    {% if not loop.first and loop.previtem.role == "tool" %}
      {% set text = plain.messages[-1].content ~ "\n" ~ text %}
      {% set plain.messages = plain.messages[:-1] %}
    {% endif %}
    {% set m = {"role": "user", "content": text} %}
  {% endif %}
  {% set plain.messages = plain.messages + [m] %}
{% endfor %}
{% set messages = plain.messages %}
"""

_RESULT_ROLES = ("observation", "environment", "ipython")
_ROLE = r"""{# Gives tools' results the role that the template knows them by. #}
{% set plain = namespace(messages=[]) %}
{% for m in messages %}
  {% set plain.messages = plain.messages + [dict(m, role="ROLE") if m.role == "tool" else m] %}
{% endfor %}
{% set messages = plain.messages %}
"""

_TOOLS = r"""{# Lists the tools before the first message's text. #}
{% if tools %}
  {% set listed = "<tools>\n" ~ tools | map("tojson") | join("\n") ~ "\n</tools>\n\n" %}
  {% set messages = [dict(messages[0], content=listed ~ messages[0].content)] + messages[1:] %}
{% endif %}
"""


def uses_tools(conversation: Conversation) -> bool:
    messages = conversation.messages
    return bool(conversation.tools) or any(
        m.get("tool_calls") or m["role"] == "tool" for m in messages
    )


class _Form(NamedTuple):
    """How a template takes calls and results. The defaults are the form of `Message`."""

    id_pattern: str | None = None
    """What a call's id must match, if the template needs ids."""
    has_text_arguments: bool = False
    has_null_content: bool = False
    """Whether a call with no text needs `content: None`, as under DeepSeek-V3's first template."""
    encodes_results: bool = False
    """Whether it writes a result as JSON, so that one that is JSON already would be so twice."""

    def apply(self, conversation: Conversation) -> Conversation:
        messages = [self._message(message) for message in conversation.messages]
        if self.id_pattern:
            _give_ids(messages, self.id_pattern)
        return conversation._replace(messages=messages)

    def _message(self, original: Message) -> Message:
        message = dict(original)
        if self.encodes_results and isinstance(message["content"], JsonText):
            message["content"] = json.loads(message["content"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"function": dict(call["function"])} for call in calls]
            if self.has_null_content and not message["content"]:
                message["content"] = None
            for call in message["tool_calls"] if self.has_text_arguments else ():
                value = call["function"]["arguments"]
                is_spelt = isinstance(value, Arguments)
                text = value.text if is_spelt else json.dumps(value, ensure_ascii=False)
                call["function"]["arguments"] = text
        return message


class ToolUse:
    """A template that can write tools, calls and results, with preambles for those it lacks."""

    def __init__(self, template: Template) -> None:
        self.template, self._preambles = template, set[str]()
        self._add_preamble_unless(_TOOLS, "ToolProbe" in template.try_render(probe(1)))
        forms = [_Form(*choice) for choice in product(_ID_PATTERNS, (False, True), (False, True))]
        taken = (form for count in (4, 2) for form in forms if self._writes_call(form, count))
        form = next(taken, None)
        self._add_preamble_unless(_CALLS, form is not None)
        self.form = form or _Form()
        if not self.form.id_pattern and "tool_call_id" in template.source and self._pairs_by_id():
            self.form = self.form._replace(id_pattern=".+")
        if "ResultProbe" not in self._text(self.form, 4):
            self._rename_results()
        self._add_preamble_unless(_RESULTS, "ResultProbe" in self._text(self.form, 4))
        encoding = self.form._replace(encodes_results=True)
        if '{\\"result' in self._text(self.form, 4) and '{"result' in self._text(encoding, 4):
            self.form = encoding

    def needs_preambles(self, conversation: Conversation) -> bool:
        uses = {
            _TOOLS: conversation.tools,
            _CALLS: any(m.get("tool_calls") for m in conversation.messages),
            _RESULTS: any(m["role"] == "tool" for m in conversation.messages),
        }
        return any(uses[preamble] for preamble in self._preambles)

    def _add_preamble_unless(self, preamble: str, is_shown: bool) -> None:
        if not is_shown:
            self._preambles.add(preamble)
            self.template = Template(preamble + self.template.source, self.template.variables)

    def _rename_results(self) -> None:
        source, variables = self.template.source, self.template.variables
        for role in (role for role in _RESULT_ROLES if role in source):
            renaming = Template(_ROLE.replace("ROLE", role) + source, variables)
            if "ResultProbe" in renaming.try_render(self.form.apply(probe(4))):
                self.template = renaming
                return

    def _pairs_by_id(self) -> bool:
        """Whether it finds a result's name by its call's id, and so errs when there are none."""
        (ask, turn, result), tools, *_ = probe(3)
        (call,) = turn["tool_calls"]
        other = call | {"function": call["function"] | {"name": "look"}}
        both = [ask, turn | {"tool_calls": [call, other]}, result, result | {"name": "look"}]
        without, with_ids = (
            self.template.try_render(form.apply(Conversation(both, tools)))
            for form in (self.form, self.form._replace(id_pattern=".+"))
        )
        return bool(with_ids) and without != with_ids and "call_1" not in with_ids

    def _text(self, form: _Form, count: int) -> str:
        return self.template.try_render(form.apply(probe(count)))

    def _writes_call(self, form: _Form, count: int) -> bool:
        """Whether a call comes out. Arguments that print as a Python dict were expected as text."""
        return "CallProbe" in (text := self._text(form, count)) and "{'word'" not in text


def probe(count: int) -> Conversation:
    """A probe conversation: the first `count` of a question, a call, its result and the answer."""
    field = {"type": "string", "description": "A word."}
    parameters = {"type": "object", "properties": {"word": field}, "required": ["word"]}
    tool = {"name": "find", "description": "ToolProbe", "parameters": parameters}
    call = {"type": "function", "function": {"name": "find", "arguments": {"word": "CallProbe"}}}
    messages: list[Message] = [
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "find", "content": JsonText('{"result": "ResultProbe"}')},
        {"role": "assistant", "content": "Found."},
    ]
    return Conversation(messages[:count], [{"type": "function", "function": tool}])


def _give_ids(messages: list[Message], pattern: str) -> None:
    """Numbers the calls whose ids do not match. Results with no id answer the calls in order."""
    renamed: dict[str, str] = {}
    waiting: list[str] = []
    count = 0
    for message in messages:
        for call in message.get("tool_calls") or ():
            count += 1
            if not re.fullmatch(pattern, old := str(call.get("id", ""))):
                new = f"call{count:05}" if pattern != ".+" else f"call_{count}"
                renamed[old] = call["id"] = new
            waiting.append(call["id"])
        if message["role"] == "tool" and waiting:
            given = message.get("tool_call_id")
            answered = waiting[0] if given is None else renamed.get(str(given), given)
            message["tool_call_id"] = answered
            waiting = [identifier for identifier in waiting if identifier != answered]
