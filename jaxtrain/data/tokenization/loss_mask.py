"""The loss mask: decides which characters of an example are trained on."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from jaxtrain.data.chat.renderer import Chat
from jaxtrain.data.chat.template import Rendering, Span
from jaxtrain.data.example_types import Completion, Conversation, Preference
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.reading import Reading
from jaxtrain.data.tokenization.tokenizer import Tokenizer

TOOLS_NOTE = (
    "use tools, for which the chat template has no place, so they are written into the messages "
    "as <tools>, <tool_call> or <tool_response>"
)


class MaskedText(NamedTuple):
    """Text that is tokenised in one call, with the spans that are trained on."""

    text: str
    spans: list[Span] | None
    """The characters that are trained on, in order. None for all."""
    end_tokens: Sequence[str] = ()
    """The end-of-turn tokens, at one of which most spans end."""
    suffix: Sequence[int] | None = None
    """The ids that end a text that takes a prefix, as plain text does. None for any other."""
    pictures: tuple[PictureRef, ...] = ()
    """The text has one picture token for each."""


WriteChat = Callable[[Conversation, int, Callable[[str], None]], MaskedText]
"""Gives what `masked_chat` does, for a conversation, its `trained` and a `note`."""


def masked_texts(
    example: Completion | Conversation | Preference,
    reading: Reading,
    tokenizer: Tokenizer,
    write_chat: WriteChat,
    note: Callable[[str], None],
) -> list[MaskedText]:
    """An example's texts: one for each side that is read. `note` takes warnings."""
    if isinstance(example, Conversation):
        return [write_chat(example, len(example.messages), note)]
    if isinstance(example, Completion):
        return [_plain(example, reading, tokenizer)]
    sides = [_as_given(side, tokenizer) for side in example]
    turns = (side.messages for side in sides if isinstance(side, Conversation))
    shared = len(list(takewhile(lambda p: p[0] == p[-1], zip(*turns, strict=False))))
    are_compared = reading.sides == 2 or reading.takes_labels
    return [
        _plain(side, reading, tokenizer)
        if isinstance(side, Completion)
        else write_chat(side, max(len(side.messages) - shared, 0 if are_compared else 1), note)
        for side in (sides if are_compared else sides[:1])
    ]


def masked_chat(
    chat: Chat, side: Conversation, trained: int, reading: Reading, note: Callable[[str], None]
) -> MaskedText:
    """A conversation's text. Of its replies, those in its last `trained` messages are targets."""
    written, rendering = chat.write(side, note, adds_end=not reading.inputs_last_token)
    if chat.needs_preambles(side):
        note(TOOLS_NOTE)
    suffix = () if chat.takes_prefix else None
    if reading.trains_prompts:
        trained_spans = _all_but_unweighted(chat, written, rendering)
        return MaskedText(rendering.text, trained_spans, (), suffix, side.pictures)
    # Counted from the end, since a system message may have been left out.
    first = len(written.messages) - trained
    spans = [
        span
        for index, spans in chat.replies.find(written, rendering, note).items()
        if index >= first and written.messages[index].get("weight") != 0
        for span in spans
    ]
    return MaskedText(rendering.text, spans, _end_tokens(chat), suffix, side.pictures)


def _end_tokens(chat: Chat) -> tuple[str, ...]:
    return (*chat.stop_tokens, *filter(None, [chat.ends.inner_token]))


def _as_given(side: Completion | Conversation, tokenizer: Tokenizer) -> Completion | Conversation:
    """A side of a pair, as plain text if its prompt has been through the chat template already."""
    if isinstance(side, Conversation) and not side.tools and len(side.messages) == 2:
        prompt, reply = side.messages
        is_text = prompt.keys() == reply.keys() == {"role", "content"} and not side.pictures
        if is_text and tokenizer.chat_for(side).is_formatted(prompt["content"]):
            return Completion(prompt["content"], reply["content"])
    return side


def _plain(example: Completion, reading: Reading, tokenizer: Tokenizer) -> MaskedText:
    prompt, completion, pictures = example
    if pictures:
        prompt, completion = map(tokenizer.picture_chat().plain, (prompt, completion))
    text = prompt + completion
    spans = None if reading.trains_prompts else [(len(prompt), len(text))]
    return MaskedText(text, spans, (), tokenizer.suffix_for(completion, is_reply=True), pictures)


def _all_but_unweighted(
    chat: Chat, conversation: Conversation, rendering: Rendering
) -> list[Span] | None:
    """The spans that `lm` trains on: the whole text, less the turns of weight 0."""
    left_out = [i for i, message in enumerate(conversation.messages) if message.get("weight") == 0]
    if not left_out:
        return None
    replies = chat.replies.find(conversation, rendering, lambda _: None)
    edges = [0, *(e for i in left_out for span in replies[i] for e in span), len(rendering.text)]
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
