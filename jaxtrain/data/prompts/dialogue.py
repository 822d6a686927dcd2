"""A conversation that grows as ids: the model's are read, and others' turns are appended.

What the model sampled is never rendered again, since a template may rewrite earlier turns, and
other ids may spell the same text. The template is shown stand-ins for the model's turns, and only
what it writes after the last one is kept.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxtrain.core.picture_format import Grid
from jaxtrain.core.types import Json
from jaxtrain.data.cache import hash_of
from jaxtrain.data.chat.call_check import Schemas
from jaxtrain.data.chat.call_format import MalformedCall, shared_start
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.example_types import Conversation, Message
from jaxtrain.data.tokenization.pictures import Pictured, expanded
from jaxtrain.data.tokenization.tokenizer import Tokenizer

_RESERVED = re.compile("[\ufdd0-\ufdd5\ud800-\udfff]")
"""The characters that escape or hide tokens or mark pictures, and those that no tokenizer takes."""


class Turn(NamedTuple):
    """What the model wrote."""

    message: Message
    fault: str | None = None
    """Why its tool calls cannot be run. The message then has their text, and no calls."""


class Dialogue:
    """A prompt with its tools. Episodes may share one. Methods raise `TemplateError`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Conversation,
        opening: str | list[Message],
        grids: Sequence[Grid] = (),
    ) -> None:
        """`opening` is added to the prompt: text to the user's last turn, and messages after it.

        `grids` are those of the prompt's pictures.
        """
        self._tokenizer, self._chat = tokenizer, tokenizer.chat_for(prompt)
        self.prompt = _opened(prompt, opening)
        if all(turn["role"] == "system" for turn in self.prompt.messages):
            raise TemplateError("has nothing to ask: neither the record nor reset gives a prompt")
        escaped = _opened(prompt, self._as_text(opening))
        self._written, rendering = self._chat.write(escaped, lambda _: None, is_prompt=True)
        ids = (tokenizer.encode if self._chat.takes_prefix else self._encode)(rendering.text)
        form = tokenizer.picture_format
        self.ids, self.starts = expanded(ids, grids, form) if form else Pictured(ids, [])
        self._calls = self._chat.calls if prompt.tools else None
        self._schemas = Schemas(prompt.tools or ())

    def read(self, ids: Sequence[int]) -> Turn:
        """The message of a turn's ids, which lack their stop token."""
        text = self._tokenizer.decode(ids)
        thought, is_closed, said = text.partition(self._chat.reasoning_end)
        content, calls, fault = said if is_closed else text, list[Json](), None
        try:
            content, calls = self._calls_in(content)
        except MalformedCall as error:
            fault = str(error)
        message: Message = {"role": "assistant", "content": self._plain(content)}
        if is_closed:
            message["reasoning_content"] = self._plain(thought).removeprefix("<think>").strip()
        return Turn(message | ({"tool_calls": calls} if calls else {}), fault)

    def ids_after(self, messages: Sequence[Message], stop_id: int) -> list[int]:
        """The ids from the model's stop token up to its next turn.

        Args:
          messages: all that have followed the prompt, up to the answers to the model's last turn.
        """
        last = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
        # No observation can hold a hash of itself.
        mark = f"Said{hash_of([*map(str, messages[last:])])}"
        shown = [
            _stand_in(each, mark if at == last else ".", messages[at + 1])
            if each["role"] == "assistant"
            else self._as_text([each])[0]
            for at, each in enumerate(messages)
        ]
        alone = self._after(mark, shown[: last + 1], is_prompt=False)
        followed = self._after(mark, shown, is_prompt=True)
        shared = len(shared_start(alone, followed))
        found = [(followed.index(t), t) for t in self._chat.turn_tokens if t in followed]
        at, end = min(found, default=(len(followed), ""))
        if followed[shared:at].strip():  # The template ends turns with no token.
            return self._encode(followed[shared:])
        # After the token, text is split as it is in the whole conversation.
        ids = self._encode(followed[at:])
        ids = ids[len(self._encode(end)) - 1 :]
        return ids if ids[0] != stop_id and self._chat.ends.opens_turn(end) else ids[1:]

    def _calls_in(self, text: str) -> tuple[str, list[Json]]:
        if self._calls is None:
            return text, []
        content, found = self._calls.read(text, self._schemas.text_keys)
        for call in found:
            self._schemas.check(**call)
        return content, [{"type": "function", "function": call} for call in found]

    def _after(self, mark: str, messages: list[Message], is_prompt: bool) -> str:
        whole = self._written._replace(messages=self._written.messages + messages)
        _, is_found, after = self._chat.render(whole, is_prompt).text.rpartition(mark)
        if not is_found:
            raise TemplateError("leaves out the assistant's earlier turns")
        return after

    def _as_text(self, value: Any) -> Any:
        """An environment's text or messages, in which nothing can become a special token."""
        clean = json.loads(_RESERVED.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
        return self._chat.outside_markers.escaped(clean)

    def _plain(self, text: str) -> str:
        return self._tokenizer.control_tokens.pattern.sub("", text).strip()

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_batch([text])[0].tolist()


def _opened(prompt: Conversation, opening: str | list[Message]) -> Conversation:
    turns, content = prompt.messages, opening
    if isinstance(opening, list) or not opening:
        return prompt._replace(messages=[*turns, *(opening or [])])
    if turns and turns[-1]["role"] == "user":
        *turns, last = turns
        is_text = isinstance(last["content"], str)
        content = last["content"] + (opening if is_text else [{"type": "text", "text": opening}])
    return prompt._replace(messages=[*turns, {"role": "user", "content": content}])


def _stand_in(turn: Message, words: str, answer: Message) -> Message:
    """A turn with the same calls, by whose names a template may head their results."""
    names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    if not names and answer["role"] == "tool":
        names = [answer["name"]]
    if not names:
        return {"role": "assistant", "content": words}
    calls = [
        {"type": "function", "function": {"name": n, "arguments": {"a": words}}} for n in names
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
