"""Gives a chat template its messages' contents as lists of parts, where it needs them.

Contents stay text up to the template, with one character for each picture and one between parts.
A preamble of Jinja makes the parts, so that it can follow those of `tools.py`, which rewrite text.
"""

import json
import re

from jaxtrain.data.chat.template import Template
from jaxtrain.data.example_types import BREAK, PICTURE, Conversation

_TEXT = r"""{# Makes each text a content part. #}
{% set typed = namespace(messages=[]) %}
{% for m in messages %}
  {% set m = dict(m, content=[{"type": "text", "text": m.content}]) if m.content is string else m %}
  {% set typed.messages = typed.messages + [m] %}
{% endfor %}
{% set messages = typed.messages %}
"""

_PICTURES = r"""{# Makes content parts of each text that has a picture or a break. #}
{% set typed = namespace(messages=[], parts=[]) %}
{% for m in messages %}
  {% set whole = m.content if m.content is string else "" %}
  {% set texts = whole.replace("PICTURE", "BREAKPICTUREBREAK").split("BREAK") %}
  {% set typed.parts = [] %}
  {% for text in texts if text and texts[1:] %}
    {% set part = {"type": "image"} if text == "PICTURE" else {"type": "text", "text": text} %}
    {% set typed.parts = typed.parts + [part] %}
  {% endfor %}
  {% set typed.messages = typed.messages + [dict(m, content=typed.parts) if typed.parts else m] %}
{% endfor %}
{% set messages = typed.messages %}
""".replace("PICTURE", PICTURE).replace("BREAK", BREAK)

_JOINED = r"""{# Writes content parts as text, with a placeholder for each picture. #}
{% set joined = namespace(messages=[], text="") %}
{% for m in messages %}
  {% set joined.text = "" %}
  {% set parts = m.content if m.content and m.content is not string else [] %}
  {% for part in parts %}
    {% set joined.text = joined.text ~ (part.text if part.type == "text" else PLACEHOLDER) %}
  {% endfor %}
  {% set joined.messages = joined.messages + [dict(m, content=joined.text) if parts else m] %}
{% endfor %}
{% set messages = joined.messages %}
"""

_READS_PARTS = re.compile(r"""['".]text\b""")
_PRINTED_PART = re.compile(r"""Probe\\?['"]}""")


def taking_text(template: Template) -> Template:
    """The template, with a preamble if it takes text only in parts, as LLaVA's does."""
    if not _READS_PARTS.search(template.source) or shown(template, "AskProbe"):
        return template
    adapted = Template(_TEXT + template.source, template.variables)
    return adapted if shown(adapted, "AskProbe") else template


def taking_pictures(template: Template, placeholder: str) -> Template:
    """The template, with a preamble if it writes `placeholder` for an image part."""
    adapted = Template(_PICTURES + template.source, template.variables)
    return adapted if placeholder in shown(adapted, f"{PICTURE}AskProbe") else template


def joining_parts(placeholder: str, as_part: bool) -> str:
    """A preamble by which a template for text shows pictures. With `as_part`, it gets one part."""
    return _JOINED.replace("PLACEHOLDER", json.dumps(placeholder)) + (_TEXT if as_part else "")


def shown(template: Template, question: str) -> str:
    """The text of a question that has AskProbe and of its answer, or none if either is lost."""
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "SayProbe"}]
    text = template.try_render(Conversation(turns))
    is_whole = "AskProbe" in text and "SayProbe" in text and not _PRINTED_PART.search(text)
    return text if is_whole else ""
