"""Learns from a chat template which tokens end the assistant's turn, and so stop generation."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property

from jaxtrain.data.chat.escaping import SpecialTokens
from jaxtrain.data.chat.template import Rendering, TemplateError
from jaxtrain.data.chat.tools import probe
from jaxtrain.data.example_types import Conversation, Message

Render = Callable[[Conversation, bool], Rendering]
"""Renders a conversation, with the generation prompt or without."""

ASK: list[Message] = [{"role": "user", "content": "AskProbe"}]
GO_ON: list[Message] = [
    {"role": "assistant", "content": "SayProbe"},
    {"role": "user", "content": "Next"},
    {"role": "assistant", "content": "LastProbe"},
]


class TurnEnds:
    """The tokens that end an answer, a conversation's last answer and a tool call."""

    end_token: str | None = None
    """What the template writes after the assistant's text, in a turn that is not the last."""
    next_token: str | None = None
    """If it writes none, as GLM's does not, the marker that opens the user's next turn."""
    trailer: str = ""
    """What follows `end_token` in the turn."""

    def __init__(
        self,
        render: Render,
        tokens: Collection[str],
        markers: SpecialTokens,
        with_reasoning: Callable[[], str],
    ) -> None:
        """`tokens` can end a turn. `with_reasoning` renders ThinkProbe, and then SayProbe."""
        self._render, self._markers, self._with_reasoning = render, markers, with_reasoning
        self._last_token: str | None = None
        text, turns, _ = self._try(Conversation(ASK + GO_ON))
        start, end = turns[0] if turns else (0, 0)
        _, is_found, after = text[start:end].partition("SayProbe")
        between = text.partition("SayProbe")[2].partition("Next")[0]
        after = after if is_found else between
        if found := [token for token in tokens if token in after]:
            self.end_token = min(found, key=lambda token: (after.index(token), -len(token)))
            self.trailer = after.partition(self.end_token)[2]
            if self.end_token not in (ending := text.partition("LastProbe")[2]):
                self._last_token = self._opening(ending)
        else:
            self.next_token = self._opening(between)

    @cached_property
    def inner_token(self) -> str | None:
        """The `end_token`, if a model goes on after it: gpt-oss ends its reasoning with it too."""
        if not (self.end_token and self._last_token):
            return None
        between = self._with_reasoning().partition("ThinkProbe")[2].partition("SayProbe")[0]
        return self.end_token if self.end_token in between else None

    @cached_property
    def answer_tokens(self) -> tuple[str, ...]:
        """The tokens with which a model ends an answer."""
        found = self.end_token, self.next_token, self._last_token
        return tuple(token for token in found if token and token != self.inner_token)

    @cached_property
    def call_token(self) -> str | None:
        """The token with which a model ends its calls, and waits for their results."""
        text, turns, _ = self._try(probe(4))
        start, end = turns[0] if turns else (0, 0)
        _, is_found, after = text[start:end].partition("CallProbe")
        if "ResultProbe" in after:
            return self.result_tokens[0] if self.result_tokens else None
        if not is_found:
            return None
        if not self.end_token:
            return self._opening(text[end:])
        if self.end_token in after or self._opening(text[end:]) == self.end_token:
            return self.end_token
        last = self._markers.pattern.findall(after)[-1:]
        if not last or not after.rstrip().endswith(last[0]):
            return None
        # A marker that closes each of a turn's calls, as DeepSeek-R1's does, ends no turn.
        (ask, call), tools, *_ = probe(2)
        twice = call | {"tool_calls": call["tool_calls"] * 2}
        text, turns, _ = self._try(Conversation([ask, twice], tools))
        return None if any(text.count(last[0], *turn) > 1 for turn in turns) else last[0]

    @cached_property
    def holds_results(self) -> bool:
        """Whether a tool's result is written as part of the assistant's turn, as by Gemma 4's."""
        return bool(self._turn_with_result(probe(4)))

    @cached_property
    def result_tokens(self) -> tuple[str, str] | None:
        """The markers that open and close each result inside the assistant's turn."""
        for arrange in (_as_messages, _as_field):
            once, twice = (
                self._markers.pattern.findall(self._turn_with_result(arrange(count)))
                for count in (1, 2)
            )
            # The two differ first where one result is closed and the next is opened.
            at = next((i for i, marker in enumerate(twice) if once[i : i + 1] != [marker]), 0)
            if at and once.count(twice[at]) == once.count(twice[at - 1]) == 1:
                return twice[at], twice[at - 1]
        return None

    def opens_turn(self, token: str) -> bool:
        """Whether a token at which the model stops also opens what follows, as GLM's do."""
        return not self.end_token or token in (self.result_tokens or ())[:1]

    def _turn_with_result(self, conversation: Conversation) -> str:
        text, turns, _ = self._try(conversation)
        return next((text[a:b] for a, b in turns if "ResultProbe" in text[a:b]), "")

    def _opening(self, text: str) -> str | None:
        marker = self._markers.pattern.match(text.lstrip())
        return marker[0] if marker else None

    def _try(self, conversation: Conversation) -> Rendering:
        # The conversation at hand may still be one that the template takes.
        with suppress(TemplateError):
            return self._render(conversation, False)
        return Rendering("", [], [])


def _as_messages(count: int) -> Conversation:
    (ask, call, result, answer), tools, *_ = probe(4)
    return Conversation([ask, call, *[result] * count, answer], tools)


def _as_field(count: int) -> Conversation:
    (ask, call), tools, *_ = probe(2)
    results = [{"name": "find", "response": "ResultProbe"}] * count
    return Conversation([ask, call | {"tool_responses": results}], tools)
