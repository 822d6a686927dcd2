"""Decides which tokens of an example are trained on."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from jaxtrain.data.examples import IGNORED, Completion, Conversation, Preference, Tokens
from jaxtrain.data.template import Span
from jaxtrain.data.tokenizers import Tokenizer

TOOLS_NOTE = (
    "use tools, for which the chat template has no place, so they are written into the messages "
    "as <tools>, <tool_call> or <tool_response>"
)


class Passage(NamedTuple):
    """Text that is tokenised in one call."""

    text: str
    spans: list[Span] | None
    """The characters that are trained on, in order. None for all."""
    end_token: str | None = None
    """What most spans end with."""
    is_plain: bool = False
    """Whether it takes a document's prefix and suffix, which a chat template writes itself."""


class BoundaryError(Exception):
    pass


def passages(
    example: Completion | Conversation | Preference,
    objective: str,
    tokenizer: Tokenizer,
    note: Callable[[str], None],
) -> list[Passage]:
    """Two for a pair under `dpo`, and otherwise one. `note` takes what the user should know."""
    if isinstance(example, Completion):
        text = example.prompt + example.completion
        spans = None if objective == "lm" else [(len(example.prompt), len(text))]
        return [Passage(text, spans, is_plain=True)]

    sides, shared = [example] if isinstance(example, Conversation) else list(example), 0
    if objective == "dpo":
        pairs = zip(*(side.messages for side in sides), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    found, notes = [], set()
    for side in sides if objective == "dpo" else sides[:1]:
        chat = tokenizer.chat_for(side)
        rendering = chat.render(side)
        notes |= {TOOLS_NOTE} if chat.needs_remedies(side) else set()
        notes |= {
            f"have text from the {message['role']} that the chat template leaves out or rewrites"
            for message in side.messages
            if (message.get("content") or "").strip() not in rendering.text
        }
        if objective == "lm":
            found.append(Passage(rendering.text, None))
            continue
        spans = [
            span
            for index, spans in chat.replies(side, rendering).items()
            if index >= shared and side.messages[index].get("weight") != 0
            for span in spans
        ]
        if not chat.end_token:
            notes.add("have turns that the chat template ends with no special token")
        found.append(Passage(rendering.text, spans, chat.end_token))
    for text in notes:
        note(text)
    return found


def windows(passage: Passage, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """For each edge of a span, the stretch of text before it whose tokens tell its place.

    The library has no character offsets from 1.0 on. A stretch starts at the last span's end
    token where it can, so that a long conversation is not tokenised once for each turn.
    """
    anchor, token = 0, passage.end_token or ""
    for start, end in passage.spans or ():
        yield anchor, start
        yield anchor, end
        if token in tokenizer.separators and passage.text.endswith(token, start, end):
            anchor = end - len(token)


def label(passage: Passage, encoded: Iterator[np.ndarray], tokenizer: Tokenizer) -> Tokens:
    """`encoded` gives the ids of the text, and then those of its `windows`.

    A token that lies partly in a span is trained on, as in transformers.
    """
    ids = next(encoded).astype(np.int64)
    labels = ids if passage.spans is None else np.full_like(ids, IGNORED)
    stretches = list(windows(passage, tokenizer))
    anchor = base = end = 0
    for at, _ in stretches[::2]:
        anchor, base = at, base if at == anchor else end - 1
        start = base + _count_before(next(encoded), ids[base:], tokenizer)[0]
        end = base + sum(_count_before(next(encoded), ids[base:], tokenizer))
        labels[start:end] = ids[start:end]
    if not passage.is_plain:
        return Tokens(ids, labels)
    prefix = np.array(tokenizer.prefix_for(ids), np.int64)
    suffix = np.array(tokenizer.suffix, np.int64)
    if np.array_equal(labels[len(ids) - len(suffix) :], suffix):
        suffix = suffix[:0]
    labels = np.concatenate([np.full_like(prefix, IGNORED), labels, suffix])
    return Tokens(np.concatenate([prefix, ids, suffix]), labels)


def _count_before(part: np.ndarray, whole: np.ndarray, tokenizer: Tokenizer) -> tuple[int, bool]:
    """How many of a text's tokens lie within a start of it, and whether one more straddles."""
    same = min(len(part), len(whole))
    if (differs := part[:same] != whole[:same]).any():
        same = int(differs.argmax())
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
