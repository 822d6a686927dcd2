"""The text of the tokens that follow a prompt, and the stop strings in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxtrain.data.tokenization.tokenizer import Tokenizer

_BROKEN = "\ufffd"
"""What part of a character decodes as. With byte fallback, so does the whole of its run."""


def reply_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """A reply's text without special tokens, but for the tags around reasoning and answers."""
    return tokenizer.decode(index for index in ids if index not in tokenizer.control_ids)


@dataclass(frozen=True)
class Continuation:
    tokenizer: Tokenizer
    prompt: Sequence[int]
    stops: Sequence[str] = ()

    def text(self, ids: list[int]) -> str:
        """The text of `ids`, up to the first stop string."""
        text = self._decode(ids)
        return text[: min((text.find(s) for s in self.stops if s in text), default=len(text))]

    def has_stop(self, ids: list[int]) -> bool:
        """Whether the latest tokens spell a stop string. Each token has at least a byte."""
        longest = max(len(stop.encode()) for stop in self.stops)
        for count in range(longest + 1, longest + 5):  # One of these starts between characters.
            tail = self.tokenizer.decode(ids[-count:]) if count <= len(ids) else self._decode(ids)
            if not tail.startswith(_BROKEN):
                break
        return any(stop in tail for stop in self.stops)

    def settled(self, ids: list[int]) -> str:
        """The text that no later token changes: less half a character or half a stop string."""
        text = self.text(ids).rstrip(_BROKEN)
        starts = (n for s in self.stops for n in range(1, len(s)) if text.endswith(s[:n]))
        return text[: len(text) - max(starts, default=0)]

    def _decode(self, ids: list[int]) -> str:
        known, whole = self.tokenizer.decode(self._lead), self.tokenizer.decode(self._lead + ids)
        return whole[len(known) :] if whole.startswith(known) else self.tokenizer.decode(ids)

    @cached_property
    def _lead(self) -> list[int]:
        """The prompt's last token of whole characters. With none before it, a space may be lost."""
        whole = ([t] for t in reversed(self.prompt) if _BROKEN not in self.tokenizer.decode([t]))
        return next(whole, [])
