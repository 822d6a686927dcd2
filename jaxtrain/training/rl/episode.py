"""One rollout: what followed a prompt, as the ids that were sampled."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from jaxtrain.core.pictures import Picture
from jaxtrain.data.example_types import Message, Problem
from jaxtrain.data.store.verifying import decoding_threads
from jaxtrain.models.generation.request import Reply
from jaxtrain.parallel.hosts import together


@dataclass(eq=False)
class Episode:
    problem: Problem
    draw: int
    """Tells its random draws from every other episode's. It follows from its place in the data."""
    prompt_ids: list[int]
    """The problem's, with whatever an environment has added before the first turn."""
    ids: list[int] = field(default_factory=list)
    """All that followed: the sampled ids with their stop tokens, and an environment's turns."""
    is_sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """The sampler's for each id, at its temperature, and 0 for an environment's."""
    entropies: list[float] = field(default_factory=list)
    """Those of the distributions that the ids were drawn from, and 0 for an environment's."""
    routes: np.ndarray | None = None
    """The sampler's experts for all ids but the last, the prompt's too: `[ids, layers, k]`."""
    completion: str | list[Message] = ""
    """As a reward gets it: text after a prompt of text, and messages after messages."""
    is_truncated: bool = False
    reward: float | None = None
    """The environment's, if it gave any."""
    failure: str | None = None
    """How its environment failed. It then has no score, and may have no ids."""
    turns: int = 0
    """The model's."""
    begins_thinking: bool = False
    """Whether the chat template had opened `<think>` for the model's last turn."""
    moved_starts: list[int] | None = None
    """Where the pictures begin in `prompt_ids`, if an environment has had the prompt rewritten."""

    @property
    def starts(self) -> list[int]:
        """The index of each picture's first token."""
        return self.moved_starts or [picture.start for picture in self.problem.pictures]

    def add_turn(self, reply: Reply) -> None:
        """Appends what the model sampled after all the ids so far."""
        self.ids += reply.ids
        self.is_sampled += [True] * len(reply.ids)
        self.logprobs += reply.logprobs
        self.entropies += reply.entropies
        self.is_truncated = reply.finish_reason != "stop"
        self.turns += 1
        if (routes := reply.routes) is not None:
            # The earlier tokens keep the experts with which their successors were drawn.
            kept = routes[:0] if self.routes is None else self.routes
            self.routes = np.concatenate([kept, routes[len(kept) :]])

    def add_observation(self, ids: list[int]) -> None:
        """Appends an environment's ids, which are not trained on."""
        self.ids += ids
        self.is_sampled += [False] * len(ids)
        self.logprobs += [0.0] * len(ids)
        self.entropies += [0.0] * len(ids)


def pictures_by_problem(episodes: Iterable[Episode]) -> dict[int, list[Picture]]:
    """Decodes each problem's pictures once, by the `id` of their tuple. All processes call it."""
    distinct = {id(own): own for each in episodes if (own := each.problem.pictures)}

    def decode() -> dict[int, list[Picture]]:
        with ThreadPoolExecutor(decoding_threads()) as pool:
            begun = {key: [pool.submit(each.read) for each in own] for key, own in distinct.items()}
            return {key: [each.result() for each in own] for key, own in begun.items()}

    return together(decode) if distinct else {}
