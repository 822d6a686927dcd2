"""One rollout: what followed a prompt, as the ids that were sampled."""

from dataclasses import dataclass, field

import numpy as np

from jaxtrain.data.example_types import Message, Problem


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
