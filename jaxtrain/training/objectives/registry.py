"""The built-in objectives that have a section of the config, which has their name."""

from collections.abc import Callable
from typing import Any

from jaxtrain.training.objectives import Objective
from jaxtrain.training.objectives.distill import Distillation
from jaxtrain.training.objectives.dpo import DirectPreference
from jaxtrain.training.objectives.grpo import GroupRelativePolicy
from jaxtrain.training.objectives.kto import KahnemanTversky
from jaxtrain.training.objectives.orpo import OddsRatio
from jaxtrain.training.objectives.pairs import PreferenceObjective
from jaxtrain.training.objectives.reward import BradleyTerry
from jaxtrain.training.objectives.simpo import SimplePreference

POST_TRAINING: dict[str, Callable[[Any], Objective]] = {
    "dpo": DirectPreference,
    "kto": KahnemanTversky,
    "orpo": OddsRatio,
    "simpo": SimplePreference,
    "reward": BradleyTerry,
    "distill": Distillation,
    "grpo": GroupRelativePolicy,
}
"""Each is made from its section."""


def compares_replies(name: object) -> bool:
    """Whether `train.objective` names a `PreferenceObjective`."""
    kind = POST_TRAINING.get(str(name))
    return isinstance(kind, type) and issubclass(kind, PreferenceObjective)


def frozen_models_of(name: str) -> tuple[str, ...]:
    """The frozen models that every run of this objective keeps, whatever its settings."""
    return getattr(POST_TRAINING.get(name), "frozen_models", ())
