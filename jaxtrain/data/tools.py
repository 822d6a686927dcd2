"""Keeps tools in the conversation when a chat template has no place for them.

Each remedy is Jinja that goes before the template and rewrites `messages`. So an exported
template renders tools as training did, whichever library runs it.
"""

from collections.abc import Mapping

from jaxtrain.data.examples import Conversation, Message
from jaxtrain.data.template import Template, TemplateError

_CALLS = r"""{# Writes tool calls into the assistant's text. #}
{% set plain = namespace(messages=[], text="") %}
{% for m in messages %}
  {% set plain.text = m.content or "" %}
  {% for c in m.tool_calls or [] %}
    {% set json = {"name": c.function.name, "arguments": c.function.arguments} | tojson %}
    {% set plain.text = plain.text ~ (plain.text and "\n") %}
    {% set plain.text = plain.text ~ "<tool_call>" ~ json ~ "</tool_call>" %}
  {% endfor %}
  {% set m = {"role": m.role, "content": plain.text} if m.tool_calls else m %}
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


def with_tools(source: str, variables: Mapping[str, str]) -> str:
    """The template, behind a remedy for each thing that it drops or fails on."""
    field = {"type": "string", "description": "A word."}
    parameters = {"type": "object", "properties": {"word": field}, "required": ["word"]}
    tool = {"name": "find", "description": "ToolProbe", "parameters": parameters}
    call = {"name": "find", "arguments": {"word": "CallProbe"}}
    identifier = "abcdef123"  # Mistral's templates insist on nine characters.
    messages: list[Message] = [
        {"role": "user", "content": "Find it."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "id": identifier, "function": call}],
        },
        {"role": "tool", "name": "find", "tool_call_id": identifier, "content": "ResultProbe"},
        {"role": "assistant", "content": "Found."},
    ]
    for remedy, count, probe in (
        (_TOOLS, 1, "ToolProbe"),
        (_CALLS, 2, "CallProbe"),
        (_RESULTS, 4, "ResultProbe"),
    ):
        conversation = Conversation(messages[:count], [{"type": "function", "function": tool}])
        try:
            is_shown = probe in Template(source, variables).render(conversation).text
        except TemplateError:
            is_shown = False
        source = source if is_shown else remedy + source
    return source
