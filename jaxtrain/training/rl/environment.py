"""The protocol of an environment."""

from typing import Any, Protocol

from jaxtrain.data.example_types import Message

Observation = str | list[str] | list[Message] | None
"""Text, a text for each tool call, or messages of the roles `user` and `tool`."""


class Environment(Protocol):
    """What the model takes turns with under `grpo.environment`. Each episode has an instance.

    It may also have `tools`, a list of JSON schemas that is read after `reset`, and `close()`.
    Any of its methods may be `async`.

    Example:
      >>> class Echo:
      ...     def reset(self, word, **columns):
      ...         self.word = word
      ...         return f"Say {word}."
      ...
      ...     def step(self, message):
      ...         is_right = message["content"] == self.word
      ...         return "Try again.", float(is_right), is_right
      >>> Echo().reset(word="yes")
      'Say yes.'
    """

    def reset(self, **columns: Any) -> Observation:
        """Begins an episode with the record's columns. What it returns is added to the prompt."""

    def step(self, message: Message) -> tuple[Observation, float | None, bool]:
        """Answers the model's turn with an observation, a reward or None, and whether to end."""
