"""The rollouts that have been sampled and are yet to be trained on, which a checkpoint holds.

Each is kept under its prompts' indices in the data. A run that comes to other prompts, after a
rollback or with another batch size, finds no use for it and samples anew.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.pictures import PICTURES, Pictures
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import Problem
from jaxtrain.data.streams.snapshot import Arrays, Snapshot, state_of
from jaxtrain.monitor.metrics import Row
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.rewards import Pending


@dataclass
class Sampled:
    """A batch's episodes. Their rewards are not saved, so a checkpoint need not wait for them."""

    indices: list[int]
    episodes: list[Episode]
    scores: Pending | None = None


class Held(NamedTuple):
    """A batch on which further steps are to be taken."""

    indices: list[int]
    batch: TextBatch
    metrics: Row


def to_arrays(held: Held | None, ahead: Sampled | None, identity: str) -> Arrays:
    """What is saved under `source/`. `identity` stands for the settings that made it."""
    state: Json = {}
    if held:
        state["held"] = [held.indices, held.batch, held.metrics]
    if ahead:
        routes = [episode.routes for episode in ahead.episodes if episode.routes is not None]
        state["ahead"] = {
            "indices": ahead.indices,
            # As text, since a model may write anything, even what a snapshot takes for an array.
            "episodes": json.dumps([*map(_plain, ahead.episodes)]),
            "routes": np.concatenate(routes) if routes else None,
        }
    return Snapshot(state | {"identity": identity}).arrays() if state else {}


def from_arrays(
    arrays: Arrays, identity: str, problems: Callable[[Sequence[int]], list[Problem]]
) -> tuple[Held | None, Sampled | None]:
    """What `to_arrays` was given, or nothing if the settings are no longer the same."""
    state, held, ahead = state_of(arrays) if arrays else {}, None, None
    if state.get("identity") != identity:
        return None, None
    if "held" in state:
        indices, (*arrays_by_token, extras), metrics = state["held"]
        if PICTURES in extras:
            extras[PICTURES] = Pictures(*extras[PICTURES])
        held = Held(indices, TextBatch._make([*arrays_by_token, extras]), metrics)
    if saved := state.get("ahead"):
        plain, prompts = json.loads(saved["episodes"]), problems(saved["indices"])
        size, start = len(plain) // len(prompts), 0
        for own in plain:
            if (count := own["routes"]) is not None:
                own["routes"], start = saved["routes"][start : start + count], start + count
        episodes = [Episode(prompts[at // size], **own) for at, own in enumerate(plain)]
        ahead = Sampled(saved["indices"], episodes)
    return held, ahead


def _plain(episode: Episode) -> Json:
    """An episode without its problem, which follows from the data, and with its routes' length."""
    own = {each.name: getattr(episode, each.name) for each in fields(episode)}
    del own["problem"]
    return own | {"routes": None if episode.routes is None else len(episode.routes)}
