"""A conversation's text under a chat template, and where in it the assistant speaks."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from jaxtrain.data.examples import Conversation
from jaxtrain.data.template import Rendering, Span, Template, TemplateError
from jaxtrain.data.tools import uses_tools, with_tools

_BUILT_IN = r"""{% for message in messages %}
{{ message.role | capitalize ~ ":\n" ~ message.content ~ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
Assistant:
{% endif %}
"""

_UNSURE = (
    "does not show where each of the assistant's turns lies; give data.chat_template a copy with "
    "{% generation %} and {% endgeneration %} around the text and end token of each"
)


def built_in_template(beginning: str) -> str:
    return (f"{{{{ {json.dumps(beginning)} -}}}}\n" if beginning else "") + _BUILT_IN


class _Frame(NamedTuple):
    """What a template puts around the assistant's text."""

    header: str | None
    """None if it could not be told."""
    end_token: str | None
    trailer: str
    """Follows the end token."""


class Chat:
    """Its methods raise `TemplateError`."""

    def __init__(self, source: str, variables: Mapping[str, str], tokens: Collection[str]) -> None:
        """`tokens` are those that can end a turn."""
        self.source, self._variables, self._tokens = source, variables, tokens

    @cached_property
    def source_with_tools(self) -> str:
        return with_tools(self.source, self._variables)

    @property
    def end_token(self) -> str | None:
        return self._frame.end_token

    def needs_remedies(self, conversation: Conversation) -> bool:
        return uses_tools(conversation) and self.source_with_tools != self.source

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> Rendering:
        template = self._template_with_tools if uses_tools(conversation) else self._template
        return template.render(conversation, add_generation_prompt)

    def replies(self, conversation: Conversation, rendering: Rendering) -> dict[int, list[Span]]:
        """For the index of each assistant's message, its text, its tool calls and its end token.

        The places come from watching the template run. Searching its output instead would go
        wrong when it rewrites a message, or when a message quotes it.
        """
        text, turns, marked = rendering
        indices = [i for i, m in enumerate(conversation.messages) if m["role"] == "assistant"]
        if len(marked) == len(indices):
            found = [[span] for span in marked]
        elif len(turns) != len(indices):
            raise TemplateError(_UNSURE)
        elif marked:
            found = [[span for span in marked if a <= span[0] < b] for a, b in turns]
        else:
            found = [[self._inside(text, turn)] for turn in turns]
            if not self.end_token and indices[-1] == len(conversation.messages) - 1:
                found[-1] = [(found[-1][0][0], len(text))]  # An EOS may follow the loop.

        replies = dict(zip(indices, found, strict=True))
        for index, spans in replies.items():
            for call in conversation.messages[index].get("tool_calls") or ():
                if not any((name := call["function"]["name"]) in text[a:b] for a, b in spans):
                    raise TemplateError(f"leaves out the call of {name}; set data.chat_template")
        return replies

    def _inside(self, text: str, turn: Span) -> Span:
        (start, end), (header, _, trailer) = turn, self._frame
        if header is None or not text.startswith(header, start, end):
            raise TemplateError(_UNSURE)
        return start + len(header), end - len(trailer) * text.endswith(trailer, start, end)

    @cached_property
    def _template(self) -> Template:
        return Template(self.source, self._variables)

    @cached_property
    def _template_with_tools(self) -> Template:
        return Template(self.source_with_tools, self._variables)

    @cached_property
    def _frame(self) -> _Frame:
        """Learnt from a turn that is not the last, to which Qwen3 would add a think block."""
        roles = {"AskProbe": "user", "SayProbe": "assistant", "Next": "user", "Last": "assistant"}
        messages = [{"role": role, "content": content} for content, role in roles.items()]
        text, turns, _ = self._template.render(Conversation(messages))
        start, end = turns[0] if turns else (0, 0)
        before, is_found, after = text[start:end].partition("SayProbe")
        if not is_found:
            after = text.partition("SayProbe")[2].partition("Next")[0]
        tokens = [token for token in self._tokens if token in after]
        token = min(tokens, key=lambda token: (after.index(token), -len(token)), default=None)
        trailer = after.partition(token)[2] if token else ""

        # The header is what the model is given at inference, so no more than the generation prompt.
        plain, prompt = (
            self._template.render(Conversation(messages[:1]), p).text for p in (False, True)
        )
        given = prompt[start:] if prompt != plain or before.isspace() else before
        header, longer = sorted([before, given], key=len)
        return _Frame(header if is_found and longer.startswith(header) else None, token, trailer)
