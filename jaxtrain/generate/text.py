"""Prompts and conversations, as text."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtrain.data.tokenizers import Tokenizer
from jaxtrain.errors import UserError
from jaxtrain.generate.config import Sampling
from jaxtrain.generate.decoding import Generator


@dataclass(frozen=True)
class Writer:
    generator: Generator
    tokenizer: Tokenizer
    stop_ids: Collection[int]
    sampling: Sampling

    def encode(self, prompt: str, history: list[dict[str, str]] | None = None) -> list[int]:
        """With a `history`, even an empty one, the prompt is the user's next turn."""
        if any("\ud800" <= c <= "\udfff" for c in prompt):
            raise UserError("a prompt is not UTF-8 text; check the terminal's encoding")
        if history is None:
            return self.tokenizer.encode_prompt(prompt)
        return self.tokenizer.encode_chat([*history, {"role": "user", "content": prompt}])

    def complete(self, prompts: Sequence[list[int]], batch_size: int) -> Iterator[dict[str, Any]]:
        """Each prompt's `completion`, and its `tokens`."""
        for first in range(0, len(prompts), batch_size):
            batch = prompts[first : first + batch_size]
            steps = list(self.generator(batch, self.sampling, self.stop_ids, first))
            for row, prompt in enumerate(batch):
                tokens = [new[row] for new in steps if row in new]
                yield {"completion": self._after(prompt, tokens), "tokens": tokens}

    def stream(self, prompt: list[int], turn: int = 0) -> Iterator[str]:
        """One completion, in pieces as it comes."""
        tokens: list[int] = []
        shown = 0
        for new in self.generator([prompt], self.sampling, self.stop_ids, turn):
            tokens += new.values()
            whole = self._after(prompt, tokens).rstrip("\ufffd")  # The rest of it may follow.
            yield whole[shown:]
            shown = max(shown, len(whole))
        yield self._after(prompt, tokens)[shown:]

    def _after(self, prompt: list[int], tokens: list[int]) -> str:
        """Decoded behind the prompt's end, since a tokenizer may drop a text's first space."""
        known = self.tokenizer.decode(prompt[-8:])
        whole = self.tokenizer.decode(prompt[-8:] + tokens)
        return whole[len(known) :] if whole.startswith(known) else self.tokenizer.decode(tokens)
