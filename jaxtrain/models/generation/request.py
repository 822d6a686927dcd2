"""A request for tokens, and its progress."""

from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import xxhash

from jaxtrain.core.errors import RunError, UserError
from jaxtrain.core.pictures import Placed
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.shown import Shown, digest
from jaxtrain.models.towers.config import TowerConfig

NOT_FINITE = -1
"""The token that stands for logits that are not finite."""

FinishReason = Literal["stop", "length", "refused"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: Sampling
    repeat: int = 0
    """Tells apart the draws of requests that are otherwise the same."""
    adapter: int = 0
    """Which of the model's stacked adapters it takes, from 1. With 0 it takes none."""
    is_complete: Callable[[list[int]], bool] | None = None
    """Whether the reply ends with these ids. It is asked after each token."""
    pictures: Sequence[Placed] = ()
    """The prompt's pictures. They stand where their `starts` say, whatever ids it has there."""

    @cached_property
    def key(self) -> np.ndarray:
        """The data of its random key, uint32 `[2]`, which follows from nothing but the request."""
        pictures = (digest(picture) for picture, _ in self.pictures)
        parts = np.array([self.sampling.seed, self.repeat, *self.prompt, *pictures], "<i8")
        return np.array(divmod(xxhash.xxh64_intdigest(parts.tobytes()), 2**32), np.uint32)


@dataclass(eq=False)
class Reply:
    """What has been generated for a request so far."""

    index: int
    """The request's place among those of its call."""
    request: Request
    budget: int = 0
    """The most tokens that it may have."""
    ids: list[int] = field(default_factory=list)
    """With the stop token, if one ended it."""
    logprobs: list[float] = field(default_factory=list)
    """Each id's log-probability under the model, before any temperature, filter or penalty.

    A rollout's are after them: they are those of the distribution that the id was drawn from.
    """
    entropies: list[float] = field(default_factory=list)
    """A rollout's: the entropy of each of those distributions."""
    routes: np.ndarray | None = None
    """At its end, any recorded experts of all `tokens` but the last: `[tokens, layers, k]`."""
    finish_reason: FinishReason | None = None
    error: str | None = None
    """Why it was refused."""
    shown: Shown = field(default_factory=Shown)
    """Where the prompt has its pictures."""
    _routed: list[np.ndarray] = field(default_factory=list)

    @cached_property
    def tokens(self) -> "array[int]":
        """The prompt and the ids. Each dispatch reads them, and NumPy reads these with no copy."""
        return array("i", [*self.request.prompt, *self.ids])

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.ids)

    @property
    def remaining(self) -> int:
        return self.budget - len(self.ids)

    def extend(self, drawn: Sequence[np.ndarray], stop_ids: Collection[int]) -> None:
        """Takes the tokens up to the one that ends it. `drawn` is each of a sampler's results."""
        for token, logprob, *entropy in zip(*(each.tolist() for each in drawn), strict=True):
            if token == NOT_FINITE:
                raise RunError("the model's logits are not finite; its weights may have diverged")
            self.tokens.append(token)
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.entropies += entropy
            is_complete = self.request.is_complete
            if token in stop_ids or (is_complete and is_complete(self.ids)):
                self.finish_reason = "stop"
                return
        if not self.remaining:
            self.finish_reason = "length"

    def take_routes(self, routes: Sequence[np.ndarray]) -> None:
        """Takes each token's experts. One that is prefilled again keeps those that it drew with."""
        self._routed += routes[len(self._routed) : self.length - 1]
        if self.finish_reason:
            self.routes, self._routed = np.stack(self._routed), []


def open_replies(
    requests: Sequence[Request], budget: Callable[[Request], int], vision: TowerConfig | None = None
) -> list[Reply]:
    """An empty reply for each request. One for which `budget` raises is refused."""
    replies = [Reply(*each) for each in enumerate(requests)]
    for reply in replies:
        try:
            reply.budget = budget(request := reply.request)
            reply.shown = Shown(request.pictures, vision, len(request.prompt))
        except UserError as error:
            reply.finish_reason, reply.error = "refused", str(error)
    return replies


def check_prompt(prompt: Sequence[int], vocab_size: int, max_positions: int | None) -> None:
    if not len(prompt):
        raise UserError("a prompt has no tokens; give it some text")
    if unknown := [token for token in (max(prompt), min(prompt)) if not 0 <= token < vocab_size]:
        raise UserError(f"a prompt has token {unknown[0]}, which the model does not know")
    if max_positions and len(prompt) > max_positions:
        raise UserError(
            f"a prompt has {len(prompt)} tokens, and the model {max_positions} positions; "
            "shorten it"
        )


def token_budget(model: DecoderConfig, prompt: Sequence[int], sampling: Sampling) -> int:
    """The most tokens that may follow a prompt. Learned positions run out, and others do not."""
    # A published model states a limit only if it has attention: Mamba-2 has no positions.
    is_limited = model.learns_positions or (model.pretrained and model.attention_layers(1))
    most = model.max_positions
    check_prompt(prompt, model.vocab_size or 0, most if is_limited else None)
    if most and model.learns_positions:
        return min(sampling.max_tokens, most + 1 - len(prompt))
    return sampling.max_tokens
