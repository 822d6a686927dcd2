"""Renders a conversation that has pictures. Its text has one token for each, with its markers."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import accumulate, count

from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.data.chat.escaping import SEPARATOR, SpecialTokens
from jaxtrain.data.chat.parts import joining_parts, shown, taking_pictures
from jaxtrain.data.chat.renderer import Chat, ChatOptions
from jaxtrain.data.chat.template import Rendering, Span, Template, TemplateError
from jaxtrain.data.example_types import BREAK, PICTURE, Conversation, Message

_SHAPES_KEPT = 4096
_END_OF_A_TEXT = re.compile(rf"(?<=[^\s{PICTURE}{BREAK}])(?=\s*{BREAK}(?!{PICTURE}))")

_Shape = tuple[tuple[str, int], ...]
"""Each message's role, and its number of pictures."""


def has_parts(conversation: Conversation) -> bool:
    """Whether a message's content is a list of parts, as it is where there is a picture."""
    return any(type(message["content"]) is list for message in conversation.messages)


class PictureChat(Chat):
    """A chat template for conversations with pictures. No message can spell a picture's tokens."""

    def __init__(
        self,
        source: str,
        named: Mapping[str, str],
        added: Mapping[str, bool],
        options: ChatOptions,
        form: PictureFormat,
        token: str,
    ) -> None:
        """`token` is the text of `form.token`."""
        super().__init__(source, named, added, options)
        self._token, self._placeholder = token, form.placeholder or token
        self._written = form.before + token + form.after
        self._places = re.compile(f"{PICTURE}|{re.escape(self._placeholder)}")
        self._keeps_order = lru_cache(_SHAPES_KEPT)(self._probe_order)

    @cached_property
    def template(self) -> Template:
        return taking_pictures(self._text_template, self._placeholder)

    @property
    def takes_prefix(self) -> bool:
        return True

    @property
    def preamble(self) -> str:
        """The Jinja with which the template writes a processor's image parts as it is done here."""
        if self.template is not self._text_template:
            return ""
        return joining_parts(self._placeholder, as_part=self._is_for_parts)

    @cached_property
    def picture_tokens(self) -> SpecialTokens:
        """A picture's token, its placeholder, and the added tokens that are written around it."""
        pictured, bare = (shown(self.template, f"{mark}AskProbe") for mark in (PICTURE, ""))
        written = self._written + self._placeholder
        own = (t for t in self._added if t in written or (t in pictured and t not in bare))
        tokens = {self._token, *(token for token in own if not token.isalnum())}
        # Escaping a placeholder as a whole would leave the tokens inside it as they are.
        is_made_of_them = any(token in self._placeholder for token in tokens)
        return SpecialTokens(tokens if is_made_of_them else {*tokens, self._placeholder})

    def plain(self, text: str) -> str:
        """A text that takes no template, with each `PICTURE` as the model knows a picture."""
        return self.picture_tokens.escaped(text).replace(PICTURE, self._written)

    def write(
        self,
        conversation: Conversation,
        note: Callable[[str], None],
        is_prompt: bool = False,
        adds_end: bool = True,
    ) -> tuple[Conversation, Rendering]:
        """As `Chat.write`. Refuses a rendering that lacks, repeats or reorders a picture."""
        between = "" if self.template is self._text_template else BREAK
        flat = conversation._replace(messages=[_as_text(m, between) for m in conversation.messages])
        written, rendering = super().write(flat, note, is_prompt, adds_end)
        given, found = _count(flat.messages), rendering.text.count(self._token)
        if _count(written.messages) != given:
            raise TemplateError(
                "is not given the system message under data.ignore=[system], and that has a "
                "picture; move the picture to the user's turn"
            )
        if found != given:
            roles = {m["role"] for m in flat.messages if PICTURE in m["content"]} - {"user"}
            move = f"move those of the {min(roles)} to the user's turn, or " if roles else ""
            raise TemplateError(
                f"writes {self._placeholder} {found} time(s) for {given} picture(s); {move}set "
                "data.chat_template to one that writes each picture once"
            )
        shape = tuple((m["role"], m["content"].count(PICTURE)) for m in written.messages)
        if given > 1 and not self._keeps_order(shape, is_prompt):
            raise TemplateError(
                "writes the pictures in another order than the record has them; put them in one "
                "turn of the user's, or set data.chat_template"
            )
        return written, rendering

    def render(self, conversation: Conversation, is_prompt: bool = False) -> Rendering:
        escape = self.picture_tokens.escaped
        # Nor can two texts spell a token together.
        messages = [
            m | {"content": _END_OF_A_TEXT.sub(SEPARATOR, m["content"])}
            if BREAK in (m.get("content") or "")
            else m
            for m in conversation.messages
        ]
        safe = conversation._replace(
            messages=escape(messages),
            tools=escape(conversation.tools),
            template_args=escape(conversation.template_args),
        )
        text, turns, marked = super().render(safe, is_prompt)
        found = [*self._places.finditer(text)]
        starts = [place.start() for place in found]
        growth = [0, *accumulate(len(self._written) - len(place[0]) for place in found)]

        def moved(spans: list[Span]) -> list[Span]:
            edges = [edge + growth[bisect_left(starts, edge)] for span in spans for edge in span]
            return [*zip(edges[::2], edges[1::2], strict=True)]

        return Rendering(self._written.join(self._places.split(text)), moved(turns), moved(marked))

    def _probe_order(self, shape: _Shape, is_prompt: bool) -> bool:
        """Whether numbers that follow the pictures come out in order. Pictures all look alike."""
        numbers = count()
        messages = [
            {"role": role, "content": "".join(f"{PICTURE}Shot{next(numbers)}x" for _ in range(own))}
            if own
            else {"role": role, "content": "Text"}
            for role, own in shape
        ]
        try:
            text = self.render(Conversation(messages), is_prompt).text
        except TemplateError:  # It insists on more than roles and texts, such as a tool's call.
            return True
        found = [*map(int, re.findall(r"Shot(\d+)x", text))]
        return found == sorted(found)


def _as_text(message: Message, between: str) -> Message:
    """The message with its parts joined, and `PICTURE` for each picture and nothing else."""
    if type(content := message["content"]) is list:
        texts = (PICTURE if p["type"] == "image" else _unmarked(p["text"]) for p in content)
        return message | {"content": between.join(texts)}
    return message | {"content": _unmarked(content)}


def _unmarked(text: str) -> str:
    return text.replace(PICTURE, "\ufffd").replace(BREAK, "\ufffd")


def _count(messages: list[Message]) -> int:
    return sum(message["content"].count(PICTURE) for message in messages)
