"""Writes plain conversations of one shape by filling in a layout, which is learnt once.

A shape is the roles and, under a template that trims, the white space around each text. Its layout
is what the whole path from the chat template to the loss mask gives for stand-ins. It serves only
where the result must be the same: the template has not looked into a text, and no text has a string
that is searched for.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from jaxtrain.data.chat.renderer import Chat
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.chat.watching import FIRST_STAND_IN, SPELT_STAND_IN, STAND_IN, WatchingSandbox
from jaxtrain.data.example_types import Conversation
from jaxtrain.data.reading import Reading
from jaxtrain.data.tokenization.loss_mask import MaskedText, masked_chat
from jaxtrain.data.tokenization.tokenizer import Tokenizer

_SIGHTINGS = 4
"""A shape is learnt once it has come so often, since that takes as long as a few renderings."""
_SHAPES_KEPT, _MOST_MESSAGES, _MOST_SPACE = 4096, 256, 16

_role, _content = itemgetter("role"), itemgetter("content")

_Spaces = tuple[tuple[str, str], ...]
_Searches = list[tuple[str, Callable[[str], object]]]


class _Layout(NamedTuple):
    parts: list[str]
    """The template's own text, with a place for a message's text at each odd index."""
    spans: list[tuple[int, int, int, int]] | None
    """For the start and the end of each: its offset without the texts, and the texts before it."""
    end_tokens: Sequence[str]
    suffix: Sequence[int] | None
    notes: list[str]
    searches: _Searches
    first_chars: set[str]
    """What a text must not start with, since it might finish a string that is searched for."""
    last_chars: set[str]
    keeps_space: bool
    """Whether a text may have white space at its ends."""

    def fill(self, texts: list[str]) -> MaskedText | None:
        """The conversation with these texts, or None if it might be written in another way."""
        parts, spans, end_tokens, suffix, _, searches, first_chars, last_chars, _ = self
        joined = "".join(texts)
        for char, search in searches:
            if char in joined and search(joined):
                return None
        if (first_chars or last_chars) and any(
            text[0] in first_chars or text[-1] in last_chars for text in texts
        ):
            return None
        parts = parts.copy()
        parts[1::2] = texts
        if spans is None:
            return MaskedText("".join(parts), None, end_tokens, suffix)
        before = [0, *accumulate(map(len, texts))]
        own = [(start + before[i], end + before[j]) for start, i, end, j in spans]
        return MaskedText("".join(parts), own, end_tokens, suffix)


class ChatLayouts:
    """Gives what `masked_chat` does, for one tokenizer and one objective."""

    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._tokenizer, self._reading = tokenizer, reading
        self._layouts: dict[Hashable, _Layout | int | None] = {}
        """By shape: its layout, or how often it has come so far, or None if it has no layout."""

    def write(self, side: Conversation, trained: int, note: Callable[[str], None]) -> MaskedText:
        messages, tools, arguments, pictures = side
        # Each message has a role and a text, so the sum shows that none has more.
        is_plain = sum(map(len, messages)) == 2 * len(messages) <= 2 * _MOST_MESSAGES
        is_plain = is_plain and tools is None and not (arguments or pictures)
        texts = [*map(_content, messages)] if is_plain else []
        if texts and all(texts) and not any(map(str.isspace, texts)):
            layout = self._layout(roles := tuple(map(_role, messages)), (), trained)
            if layout and not layout.keeps_space and (bare := [*map(str.strip, texts)]) != texts:
                spaces = tuple(map(_spaces, texts, bare))
                is_short = all(len(before + after) <= _MOST_SPACE for before, after in spaces)
                layout, texts = self._layout(roles, spaces, trained) if is_short else None, bare
            if layout and (masked := layout.fill(texts)):
                for text in layout.notes:
                    note(text)
                return masked
        return masked_chat(self._tokenizer.chat_for(side), side, trained, self._reading, note)

    def _layout(self, roles: tuple[str, ...], spaces: _Spaces, trained: int) -> _Layout | None:
        if not isinstance(known := self._layouts.get(key := (roles, spaces, trained), 0), int):
            return known
        if len(self._layouts) >= _SHAPES_KEPT:
            self._layouts.clear()
        layout = self._learn(*key) if (is_due := known + 1 >= _SIGHTINGS) else None
        self._layouts[key] = layout if is_due else known + 1
        return layout

    @cached_property
    def _watched(self) -> Chat:
        return self._tokenizer.chat_for(Conversation([])).in_sandbox(WatchingSandbox)

    def _learn(self, roles: tuple[str, ...], spaces: _Spaces, trained: int) -> _Layout | None:
        if "tool" in roles:  # They may take another template.
            return None
        stand_ins = [chr(FIRST_STAND_IN + index) for index in range(len(roles))]
        texts = map(str.join, stand_ins, spaces) if spaces else stand_ins
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
        notes: list[str] = []
        try:
            chat, sandbox = self._watched, self._watched.template.sandbox
            assert isinstance(sandbox, WatchingSandbox)
            sandbox.forget()
            text, spans, end_tokens, suffix, _ = masked_chat(
                chat, Conversation(messages), trained, self._reading, notes.append
            )
            # The texts are also searched before the template has them.
            wholes = (text, *(message["content"] for message in messages))
            searches = {(whole, frozenset(chat.sought)) for whole in wholes}
        except TemplateError:  # Its message may quote a text.
            return None
        if sandbox.has_looked or STAND_IN.findall(text) != stand_ins or SPELT_STAND_IN in text:
            return None
        searches |= {(whole, frozenset([string])) for whole, string in sandbox.searches}
        between, places = STAND_IN.split(text), [*map(text.index, stand_ins)]

        def without_texts(offset: int) -> tuple[int, int]:
            return offset - (count := bisect_left(places, offset)), count

        # The end of a span is found past white space, so there must be other text before it.
        has_ends = all(STAND_IN.split(text[:end])[-1].strip() for _, end in spans or ())
        return _Layout(
            [part for own in between for part in ("", own)][1:],
            None if spans is None else [(*without_texts(a), *without_texts(b)) for a, b in spans],
            end_tokens,
            suffix,
            notes,
            _searches(frozenset().union(*(sought for _, sought in searches))),
            set().union(*(_edge_chars(*search, 1) for search in searches)),
            set().union(*(_edge_chars(*search, -1) for search in searches)),
            has_ends and not sandbox.has_trimmed,
        )


def _spaces(text: str, bare: str) -> tuple[str, str]:
    """The white space before and after the `bare` text."""
    start = text.index(bare[0])
    return text[:start], text[start + len(bare) :]


@lru_cache(16)
def _searches(sought: frozenset[str]) -> _Searches:
    """A search for the strings of each first character, which is many times faster than one."""
    patterns: dict[str, list[str]] = {}
    for string in sorted(sought):
        patterns.setdefault(string[0], []).append(re.escape(string))
    return [(char, re.compile("|".join(own)).search) for char, own in patterns.items()]


def _edge_chars(whole: str, sought: frozenset[str], step: int) -> set[str]:
    """A text's first characters, or with `step` -1 its last, that would go on a sought string."""
    before = STAND_IN.split(whole[::step])[:-1]
    return set().union(*(_next_chars(own, i > 0, sought, step) for i, own in enumerate(before)))


@lru_cache(1024)
def _next_chars(own: str, follows_text: bool, sought: frozenset[str], step: int) -> set[str]:
    return {
        string[at]
        for string in (each[::step] for each in sought)
        for at in range(1, len(string))
        if own.endswith(string[:at]) or (follows_text and string[:at].endswith(own))
    }
