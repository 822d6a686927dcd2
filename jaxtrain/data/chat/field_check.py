"""Checks that a chat template renders every field of a conversation, or says what it loses.

The check is a second rendering with a unique word in each field. Searching the real text would not
do, since a short one, such as "4", is found somewhere anyway.
"""

import json
import re
from collections.abc import Callable

from jaxtrain.data.chat.reasoning import KEY, split_think
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.example_types import BREAK, PICTURE, Conversation, Message
from jaxtrain.data.readers.metadata import is_metadata

_PROBE = re.compile(r"Probe\d+x\d+x")
_STRUCTURES_KEPT = 4096
_NOT_TEXT = ("role", "weight", "tool_calls", "tool_call_id")

_EARLIER = "have reasoning that the chat template leaves out by design, as that of earlier turns"
_BESIDE_CALL = "have text beside a tool call, which the chat template leaves out by design"


class FieldCheck:
    """Checks conversations against one template, and caches the result for each structure."""

    def __init__(
        self, render: Callable[[Conversation, bool], str], ignoring: Callable[[str], str]
    ) -> None:
        """`render` also takes `add_generation_prompt`. `ignoring` suggests a `data.ignore`."""
        self._render, self._ignoring = render, ignoring
        self._written: dict[int, set[str] | None] = {}

    def check(
        self, conversation: Conversation, text: str, is_prompt: bool, note: Callable[[str], None]
    ) -> None:
        """Raises `TemplateError` for a field that `text` lacks, unless that is by design."""
        messages = conversation.messages
        written = self._probe(conversation, is_prompt)
        # Most conversations have only roles and texts, all of which are written as they are.
        is_plain = all(len(m) == 2 and m["content"] in text for m in messages)
        if is_plain and written is not None and len(written) == len(messages):
            return

        def is_written(index: int, number: int, value: str) -> bool:
            return _contains(text, value) if written is None else _word(index, number) in written

        for index, message in enumerate(messages):
            role, calls = message["role"], message.get("tool_calls") or ()
            for number, call in enumerate(calls, len(message)):
                if not is_written(index, number, name := call["function"]["name"]):
                    raise TemplateError(
                        f"leaves out the call of {name} in message {index + 1}; give each call "
                        "a turn of its own with no text, or set data.chat_template"
                    )
            for number, (key, value) in enumerate(message.items()):
                if key in _NOT_TEXT or _is_blank(value):
                    continue
                is_shown = isinstance(value, str) and is_written(index, number, value)
                if key == KEY and role == "assistant":
                    if not (is_shown and _contains(text, value)):
                        note(_EARLIER)
                elif key == "content" and is_shown:
                    _check_text(message, text, note)
                elif key == "content" and calls:
                    note(_BESIDE_CALL)
                elif key == "content":
                    ignore = f", or {self._ignoring(role)} to leave it out"
                    choice = ignore if role == "system" else ""
                    raise TemplateError(
                        f"leaves out message {index + 1}, which is the {role}'s; set "
                        f"data.chat_template to one that has a place for it{choice}"
                    )
                elif is_shown or is_metadata(key, value) or _names_a_call(message, key, messages):
                    continue
                elif warning := self._check_field(conversation, index, key, is_prompt):
                    note(warning)

    def _probe(self, conversation: Conversation, is_prompt: bool) -> set[str] | None:
        """The probe words that are rendered, or None if the template insists on the real texts."""
        messages, tools, arguments, _ = conversation
        structure = hash((*map(_structure, messages), bool(tools), repr(arguments), is_prompt))
        if structure not in self._written:
            if len(self._written) == _STRUCTURES_KEPT:
                self._written.clear()
            messages = [_with_words(m, index) for index, m in enumerate(messages)]
            text = self._try(conversation._replace(messages=messages), is_prompt)
            self._written[structure] = None if text is None else {*_PROBE.findall(text)}
        return self._written[structure]

    def _check_field(
        self, conversation: Conversation, index: int, key: str, is_prompt: bool
    ) -> str | None:
        """Refuses an unrendered field with no effect. Returns a note if it has one when last."""
        if self._matters(conversation, index, key, is_prompt):
            return None
        so_far = conversation._replace(messages=conversation.messages[: index + 1])
        if not self._matters(so_far, index, key, is_prompt=False):
            raise TemplateError(
                f"does not use the field {json.dumps(key):.80} of message {index + 1}; set "
                f"{self._ignoring(key)} to leave it out, or data.chat_template to one that does"
            )
        return f"have a {json.dumps(key):.80} that the chat template leaves out of earlier turns"

    def _matters(self, conversation: Conversation, index: int, key: str, is_prompt: bool) -> bool:
        """Whether the text changes when the field is removed, or given another value."""
        messages = conversation.messages
        value = messages[index][key]
        variants = [{k: v for k, v in messages[index].items() if k != key}]
        if isinstance(value, int | float):
            variants.append(messages[index] | {key: type(value)(not value)})
        text = self._try(conversation, is_prompt)
        return any(
            self._try(conversation._replace(messages=changed), is_prompt) != text
            for changed in ([*messages[:index], m, *messages[index + 1 :]] for m in variants)
        )

    def _try(self, conversation: Conversation, is_prompt: bool) -> str | None:
        try:
            return self._render(conversation, is_prompt)
        except TemplateError:
            return None


def _check_text(message: Message, text: str, note: Callable[[str], None]) -> None:
    """Counts what the template cuts from, or changes in, a message that it has a place for."""
    if _contains(text, content := message["content"]):
        return
    thought, answer = split_think(content) if message["role"] == "assistant" else ("", content)
    if not _contains(text, thought):
        note(_EARLIER)
    if not _contains(text, answer):
        note(f"have text from the {message['role']} that the chat template edits")


def _contains(text: str, value: str) -> bool:
    """Whether the value is there: as it is, as a JSON string, or with other white space."""
    if (value := value.strip()) in text:
        return True
    if PICTURE in value or BREAK in value:
        return all(_contains(text, piece) for piece in value.replace(BREAK, PICTURE).split(PICTURE))
    spellings = (value, json.dumps(value, ensure_ascii=False)[1:-1], json.dumps(value)[1:-1])
    squeezed = "".join(text.split())
    return any("".join(spelling.split()) in squeezed for spelling in spellings)


def _names_a_call(message: Message, key: str, messages: list[Message]) -> bool:
    """Whether the field is a tool result's `name`, which repeats that of its rendered call."""
    calls = (call for m in messages for call in m.get("tool_calls") or ())
    is_result = message["role"] == "tool" and key in ("name", "tool_name")
    return is_result and any(call["function"]["name"] == message[key] for call in calls)


def _is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def _structure(message: Message) -> tuple[object, ...]:
    """All of a message that decides which of its texts a template writes."""
    fields = (
        (key, bool(value.strip()) if isinstance(value, str) else repr(value))
        for key, value in message.items()
        if key != "tool_calls"
    )
    return message["role"], len(message.get("tool_calls") or ()), *fields


def _word(index: int, number: int) -> str:
    return f"Probe{index}x{number}x"


def _with_words(message: Message, index: int) -> Message:
    probe = {
        key: _word(index, number) if isinstance(value, str) and value.strip() else value
        for number, (key, value) in enumerate(message.items())
    } | {key: message[key] for key in _NOT_TEXT if key in message}
    if calls := message.get("tool_calls"):
        probe["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"word": _word(index, number)}}}
            for number, call in enumerate(calls, len(message))
        ]
    return probe
