"""The loss mask: decides which tokens of an example are trained on."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from jaxtrain.data.chat.renderer import Chat
from jaxtrain.data.chat.template import Rendering, Span
from jaxtrain.data.example_types import IGNORE_INDEX, Completion, Conversation, Preference, Tokens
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
    """The ids that end plain text, which also takes a prefix. None under a chat template."""


class BoundaryError(Exception):
    """A span's edge cannot be matched with a token boundary."""


def masked_texts(
    example: Completion | Conversation | Preference,
    reading: Reading,
    tokenizer: Tokenizer,
    note: Callable[[str], None],
) -> list[MaskedText]:
    """An example's texts: one for each side that is read. `note` takes warnings."""
    sides: list[Completion | Conversation]
    if not isinstance(example, Preference):
        sides, shared = [example], 0
    else:
        sides = [_as_given(side, tokenizer) for side in example]
        turns = (side.messages for side in sides if isinstance(side, Conversation))
        shared = len(list(takewhile(lambda p: p[0] == p[-1], zip(*turns, strict=False))))
    found, are_compared = [], len(sides) == 2 and (reading.sides == 2 or reading.takes_labels)
    for side in sides if are_compared else sides[:1]:
        if isinstance(side, Completion):
            found.append(_plain(side, reading, tokenizer))
            continue
        chat = tokenizer.chat_for(side)
        written, rendering = chat.write(side, note, adds_end=not reading.inputs_last_token)
        if chat.needs_preambles(side):
            note(TOOLS_NOTE)
        if reading.trains_prompts:
            found.append(MaskedText(rendering.text, _all_but_unweighted(chat, written, rendering)))
            continue
        # Counted from the end, since a system message may have been left out.
        own = len(side.messages) - shared
        first = len(written.messages) - (own if are_compared else max(own, 1))
        spans = [
            span
            for index, spans in chat.replies.find(written, rendering, note).items()
            if index >= first and written.messages[index].get("weight") != 0
            for span in spans
        ]
        found.append(MaskedText(rendering.text, spans, _end_tokens(chat)))
    return found


def _end_tokens(chat: Chat) -> tuple[str, ...]:
    return (*chat.stop_tokens, *filter(None, [chat.ends.inner_token]))


def _as_given(side: Completion | Conversation, tokenizer: Tokenizer) -> Completion | Conversation:
    """A side of a pair, as plain text if its prompt has been through the chat template already."""
    if isinstance(side, Conversation) and not side.tools and len(side.messages) == 2:
        prompt, reply = side.messages
        is_text = prompt.keys() == reply.keys() == {"role", "content"}
        if is_text and tokenizer.chat_for(side).is_formatted(prompt["content"]):
            return Completion(prompt["content"], reply["content"])
    return side


def _plain(example: Completion, reading: Reading, tokenizer: Tokenizer) -> MaskedText:
    text = example.prompt + example.completion
    spans = None if reading.trains_prompts else [(len(example.prompt), len(text))]
    return MaskedText(text, spans, suffix=tokenizer.suffix_for(example.completion, is_reply=True))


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


def windows(sample: MaskedText, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """For each edge of a span, the window of text before it whose token count locates the edge.

    The library has no character offsets from 1.0 on. A window starts at the last span's end
    token where it can, so that a long conversation is not tokenised once for each turn.
    """
    anchor, tokens = 0, [token for token in sample.end_tokens if token in tokenizer.separators]
    for start, end in sample.spans or ():
        yield anchor, start
        yield anchor, end
        if token := next((t for t in tokens if sample.text.endswith(t, start, end)), None):
            anchor = end - len(token)
        elif sample.text.startswith(tuple(tokens), end):
            anchor = end


def with_labels(sample: MaskedText, encoded: Iterator[np.ndarray], tokenizer: Tokenizer) -> Tokens:
    """A text's ids and labels. `encoded` yields the ids of the text, then those of its `windows`.

    A token that lies partly in a span is trained on, as in transformers.
    """
    ids = next(encoded).astype(np.int64)
    labels = ids if sample.spans is None else np.full_like(ids, IGNORE_INDEX)
    edges = list(windows(sample, tokenizer))
    anchor = base = end = last_edge = 0
    for at, edge in edges[1::2]:
        if at != anchor:  # The window starts with the last span's last token, or just after it.
            anchor, base = at, end - (at < last_edge)
        last_edge = edge
        start = base + _count_before(next(encoded), ids[base:], tokenizer)[0]
        end = base + sum(_count_before(next(encoded), ids[base:], tokenizer))
        labels[start:end] = ids[start:end]
    if sample.suffix is None:
        return Tokens(ids, labels)
    prefix = np.array(tokenizer.prefix_for(ids), np.int64)
    suffix = np.array(sample.suffix, np.int64)
    labels = np.concatenate([np.full_like(prefix, IGNORE_INDEX), labels, suffix])
    return Tokens(np.concatenate([prefix, ids, suffix]), labels)


def common_prefix(ids: np.ndarray, others: np.ndarray) -> int:
    """The length of the common prefix of two arrays."""
    length = min(len(ids), len(others))
    differs = ids[:length] != others[:length]
    return int(differs.argmax()) if differs.any() else length


def _count_before(part: np.ndarray, whole: np.ndarray, tokenizer: Tokenizer) -> tuple[int, bool]:
    """How many tokens of `whole` lie within its prefix `part`, and whether one more straddles."""
    same = common_prefix(part, whole)
    rest = "".join(tokenizer.spell(part[same:]))
    for count in range(same, len(whole) + 1):
        if not rest:
            return count, False
        token = "".join(tokenizer.spell(whole[count : count + 1]))
        if token.startswith(rest) and token != rest:
            return count, True
        if not (token and rest.startswith(token)):
            break
        rest = rest[len(token) :]
    raise BoundaryError(
        f"cannot tell which tokens are trained on after {tokenizer.decode(part[-8:])!r}, since "
        "the tokenizer rewrites the text there; start the reply with a space or a new line"
    )
