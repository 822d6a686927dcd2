"""Tells whether a field that is not read only repeats what the example has."""

import re

from jaxtrain.data.example_types import Completion, Conversation, Example, Preference, text_of

_OPENING_CHARS = 40


def is_duplicate(value: object, example: Example) -> bool:
    """Whether `value` is the text of one of the example's turns, or a list of such turns."""
    if isinstance(value, list):
        return all(isinstance(t, dict) and is_duplicate(t.get("content"), example) for t in value)
    return isinstance(value, str) and value.strip() in [text.strip() for _, text in _turns(example)]


def has_the_question(text: str, example: Example) -> bool:
    """Whether `text` is one of the example's questions: formatted, truncated or respelt."""
    letters = _letters(text)
    return any(
        asked[:_OPENING_CHARS] in letters or letters[:_OPENING_CHARS] in asked
        for role, said in _turns(example)
        if role == "user" and (asked := _letters(said.strip().partition("\n")[0]) or _letters(said))
    )


def _turns(example: Example) -> list[tuple[str, str]]:
    if isinstance(example, Preference):
        return _turns(example.chosen) + _turns(example.rejected)
    if isinstance(example, Completion):
        return [("user", example.prompt), ("assistant", example.completion)]
    if isinstance(example, Conversation):
        return [(turn["role"], text_of(turn["content"])) for turn in example.messages]
    return []


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text).casefold()
