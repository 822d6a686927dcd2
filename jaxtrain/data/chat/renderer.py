"""Renders a conversation with a chat template, and checks that nothing in it is lost."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from jaxtrain.core.types import Json
from jaxtrain.data.chat.assistant_spans import AssistantSpans
from jaxtrain.data.chat.call_format import CallFormat
from jaxtrain.data.chat.escaping import SEPARATOR, SPELT_SEPARATOR, SpecialTokens, unescaped
from jaxtrain.data.chat.field_check import FieldCheck
from jaxtrain.data.chat.headers import COMMANDS
from jaxtrain.data.chat.parts import taking_text
from jaxtrain.data.chat.reasoning import TAGS, Policy, Reasoning
from jaxtrain.data.chat.sandbox import Sandbox
from jaxtrain.data.chat.template import HIDDEN, Rendering, Template, TemplateError
from jaxtrain.data.chat.tools import ToolUse, uses_tools
from jaxtrain.data.chat.turn_ends import TurnEnds
from jaxtrain.data.example_types import Conversation, Message

_BUILT_IN = r"""{% for message in messages %}
{{ message.role | capitalize ~ ":\n" ~ message.content ~ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
Assistant:
{% endif %}
"""

_PROBE: list[Message] = [
    {"role": "system", "content": "SystemProbe"},
    {"role": "user", "content": "AskProbe"},
    {"role": "assistant", "content": "SayProbe"},
    {"role": "user", "content": "NextProbe"},
    {"role": "assistant", "content": "LastProbe"},
]
_USUAL_MARKER = re.compile(r"im_(start|end)|of.?(text|turn)|eot_id|header_id|user|assistant|system")
"""Matches the turn markers that a base model's tokenizer has, though no template uses them."""


def built_in_template(beginning: str) -> str:
    return (f"{{{{ {json.dumps(beginning)} -}}}}\n" if beginning else "") + _BUILT_IN


class ChatOptions(NamedTuple):
    """The keys of the `data` section that decide how a conversation is written."""

    template_args: Mapping[str, object]
    reasoning: Policy
    ignore: Collection[str]

    def ignoring(self, name: str) -> str:
        """The setting that ignores `name` as well, for an error to suggest."""
        return f"data.ignore=[{','.join([*self.ignore, name[:80]])}]"


class Chat:
    """A chat template, with all that adapts a conversation to it. Methods raise `TemplateError`."""

    def __init__(
        self, source: str, named: Mapping[str, str], added: Mapping[str, bool], options: ChatOptions
    ) -> None:
        """`named` has `eos_token` and the like. `added` says which added tokens are special."""
        self.source, self._named, self._added, self._options = source, named, added, options
        self._field_check = FieldCheck(lambda *given: self.render(*given).text, options.ignoring)

    @cached_property
    def template(self) -> Template:
        return self._text_template

    @cached_property
    def _text_template(self) -> Template:
        return taking_text(Template(self.source, {**self._named, **self._options.template_args}))

    @property
    def _is_for_parts(self) -> bool:
        return self._text_template.source != self.source

    @property
    def takes_prefix(self) -> bool:
        """Whether its text gets the tokenizer's BOS if it has none, as a processor's text does."""
        return self._is_for_parts

    def in_sandbox(self, kind: type[Sandbox]) -> "Chat":
        """A copy whose template runs in another kind of sandbox."""
        copy = Chat(self.source, self._named, self._added, self._options)
        copy.template = Template(self.template.source, self.template.variables, kind)
        return copy

    @cached_property
    def sought(self) -> set[str]:
        """All that `write` and `replies` search a conversation of plain texts for.

        A new search in either must be listed here, or conversations that are filled into a layout
        will not be put through it.
        """
        ends, headers = self.ends, self.replies.usual_headers
        tokens = (*self._all_markers.tokens, *self._written_ends, ends.inner_token)
        escapes = (SEPARATOR[0], SPELT_SEPARATOR, HIDDEN[0])
        trailer = ends.trailer if ends.trailer.strip() else ""
        edges = (each for edge in (*headers, trailer) for each in (edge, edge.strip()))
        return {*filter(None, (*tokens, self._leading_bos, *escapes, *edges, *TAGS, *COMMANDS))}

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens at which the assistant's turn is over, after an answer or a tool call."""
        # Probing for calls compiles the preambles, under which a call mostly ends as an answer.
        has_own = "tool_calls" in self.source or not self.ends.end_token
        call = self.ends.call_token if has_own else None
        return (*self.ends.answer_tokens, *filter(None, [call]))

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The tokens with which the template may end an assistant's turn, the last or not."""
        return {
            *self.stop_tokens,
            *filter(None, [self.ends.end_token, self._named.get("eos_token")]),
        }

    @cached_property
    def reasoning_end(self) -> str:
        """What a model writes between its reasoning and its answer."""
        between = self._reasoning.sample().partition("ThinkProbe")[2].partition("SayProbe")[0]
        return "</think>" if "</think>" in between else between.strip() or "</think>"

    @cached_property
    def outside_markers(self) -> SpecialTokens:
        """What an environment's text must not spell: any special token, and the template's own."""
        source = self.tool_use.template.source
        own = (t for t, is_special in self._added.items() if is_special or t in source)
        return SpecialTokens({token for token in own if not token.isalnum()})

    def needs_preambles(self, conversation: Conversation) -> bool:
        """Whether the template has no place for some of the conversation's use of tools."""
        return uses_tools(conversation) and self.tool_use.needs_preambles(conversation)

    def write(
        self,
        conversation: Conversation,
        note: Callable[[str], None],
        is_prompt: bool = False,
        adds_end: bool = True,
    ) -> tuple[Conversation, Rendering]:
        """The conversation as it is rendered, and its text. Refuses to lose a field unnoticed.

        With `is_prompt`, the text ends with the generation prompt. With `adds_end`, a last reply
        that the template ends with no token gets one.
        """
        messages = self._reasoning.gather(self._without_repeated_ends(conversation.messages), note)
        if "system" in self._options.ignore:
            messages = [message for message in messages if message["role"] != "system"]
        if not messages:
            raise TemplateError("has no message left under data.ignore=[system]")
        conversation = Conversation(messages, conversation.tools, self._args(conversation, note))
        try:
            rendering = self.render(conversation, is_prompt)
        except TemplateError as error:
            if messages[0]["role"] != "system" or self._takes_system:
                raise
            raise TemplateError(
                f"{error}; set {self._options.ignoring('system')} to leave out system messages, "
                "or data.chat_template to one that takes them"
            ) from None
        self._field_check.check(conversation, unescaped(rendering.text), is_prompt, note)
        if not is_prompt and messages[-1]["role"] == "assistant":
            self._reasoning.check_closed(rendering.text)
            if adds_end and not self.ends.end_token:
                rendering = self._with_end(rendering, messages[-1], note)
        return conversation, rendering

    def is_formatted(self, prompt: str) -> bool:
        """Whether a text is this template's own output, up to the assistant's header."""
        header = self.replies.header.strip()
        return bool(self._turn_markers.pattern.search(header)) and prompt.rstrip().endswith(header)

    def render(self, conversation: Conversation, is_prompt: bool = False) -> Rendering:
        """The text of a conversation as `write` gives it, with no check."""
        template = self.template
        conversation = self._reasoning.place(self._with_system(conversation))
        if uses_tools(conversation):
            template, conversation = self.tool_use.template, self.tool_use.form.apply(conversation)
        # The assistant may write the template's other tokens, as when its calls are spelt out.
        messages = [
            (self._turn_markers if m["role"] == "assistant" else self._all_markers).escaped(m)
            for m in conversation.messages
        ]
        tools = self._turn_markers.escaped(conversation.tools)
        return template.render(conversation._replace(messages=messages, tools=tools), is_prompt)

    def _args(self, conversation: Conversation, note: Callable[[str], None]) -> Json:
        """The record's own template variables. One that the template lacks must be false."""
        given = conversation.template_args or {}
        arguments = {name: v for name, v in given.items() if name not in self._options.ignore}
        for name, value in arguments.items():
            if value and name not in self.template.names:
                raise TemplateError(
                    f"takes no {name:.80}, which the record's chat_template_kwargs sets; set "
                    f"{self._options.ignoring(name)} to leave it out, or data.chat_template"
                )
            if name not in self.template.names:
                note(f"switch off {name:.80}, which the chat template does not have")
        return {name: v for name, v in arguments.items() if name in self.template.names}

    def _without_repeated_ends(self, messages: list[Message]) -> list[Message]:
        """The messages without a BOS or an end token that the template would write again."""
        bare = [
            m | {"content": _without_ends(m["content"], self._written_ends)}
            if m["role"] == "assistant"
            else m
            for m in messages
        ]
        if (bos := self._leading_bos) and bare[0]["content"].startswith(bos):
            bare[0] = bare[0] | {"content": bare[0]["content"].removeprefix(bos)}
        return bare

    def _with_end(
        self, rendering: Rendering, last: Message, note: Callable[[str], None]
    ) -> Rendering:
        """Adds the next turn's marker, or else EOS, so that a model learns to stop."""
        eos = self._named.get("eos_token")
        if eos and rendering.text.rstrip().endswith(eos):
            return rendering
        call = self.ends.call_token if last.get("tool_calls") else None
        if not (end := call or self.ends.next_token or eos):
            raise TemplateError("ends turns with no token, and there is no EOS; set data.eos_token")
        note(f"were ended with {end}, since the chat template ends the last turn with no token")
        return rendering._replace(text=rendering.text + end)

    def _with_system(self, conversation: Conversation) -> Conversation:
        """Moves the system message into the user's last, if the template does so in a prompt.

        Mistral's templates do, and leave it out of a finished conversation.
        """
        first, *rest = conversation.messages
        if first["role"] != "system" or (separator := self._system_separator) is None:
            return conversation
        users = [index for index, message in enumerate(rest) if message["role"] == "user"]
        if not users or rest[-1]["role"] == "user":
            return conversation
        last = rest[users[-1]]
        rest[users[-1]] = last | {"content": first["content"] + separator + last["content"]}
        return conversation._replace(messages=rest)

    @cached_property
    def _system_separator(self) -> str | None:
        """The white space between the merged messages, or None if the template merges none."""
        prompt = self.template.try_render(Conversation(_PROBE[:-1]), add_generation_prompt=True)
        separator = re.search(r"SystemProbe(\s*)NextProbe", prompt)
        is_lost = "SystemProbe" not in self.template.try_render(Conversation(_PROBE))
        return separator[1] if separator and is_lost else None

    @cached_property
    def _takes_system(self) -> bool:
        """False if the template refuses a conversation only because of its system message."""
        render = self.template.try_render
        return bool(render(Conversation(_PROBE)) or not render(Conversation(_PROBE[1:])))

    @cached_property
    def _plain_text(self) -> str:
        """A rendering that shows what the template puts around turns."""
        render = self.template.try_render
        return render(Conversation(_PROBE), True) or render(Conversation(_PROBE[1:]), True)

    @cached_property
    def _leading_bos(self) -> str | None:
        """The BOS, if the template starts with it and it is not also what opens a turn."""
        bos, text = self._named.get("bos_token"), self._plain_text
        return bos if bos and text.startswith(bos) and text.count(bos) == 1 else None

    @cached_property
    def _written_ends(self) -> tuple[str, ...]:
        ends = self._named.get("eos_token"), self.ends.end_token, *self.ends.answer_tokens
        return tuple(filter(None, ends))

    @cached_property
    def _turn_markers(self) -> SpecialTokens:
        return self._markers(self._plain_text or self.source, "")

    @cached_property
    def _all_markers(self) -> SpecialTokens:
        return self._markers(self._plain_text or self.source, self.source)

    def _markers(self, text: str, source: str) -> SpecialTokens:
        """The added tokens in `text`, the special ones in `source`, and the usual markers.

        Tags around reasoning belong to a message's text, so they are not among them.
        """
        tokens = [self._named.get(f"{role}_token", "") for role in ("bos", "eos", "pad")]
        for token, is_special in self._added.items():
            if token in text or (is_special and (token in source or _USUAL_MARKER.search(token))):
                tokens.append(token)
        return SpecialTokens({t for t in tokens if not t.isalnum() and "think" not in t.lower()})

    @cached_property
    def _reasoning(self) -> Reasoning:
        return Reasoning(self.template, self._options.reasoning)

    @cached_property
    def tool_use(self) -> ToolUse:
        return ToolUse(self.template)

    @cached_property
    def ends(self) -> TurnEnds:
        return TurnEnds(self.render, self._added, self._all_markers, self._reasoning.sample)

    @cached_property
    def calls(self) -> CallFormat:
        return CallFormat(self.render, self.turn_tokens)

    @cached_property
    def replies(self) -> AssistantSpans:
        return AssistantSpans(self.render, self.ends, self._all_markers)


def _without_ends(text: str, ends: tuple[str, ...]) -> str:
    while end := next((end for end in ends if text.rstrip().endswith(end)), None):
        text = text.rstrip().removesuffix(end)
    return text
