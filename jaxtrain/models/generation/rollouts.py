"""The engine's mode for rollouts, which are trained on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RolloutMode:
    """What a run asks of the engine at every step."""

    sequences: int
    """The requests of a usual call. More wait for a slot."""
    length: int
    """The most tokens of a sequence, with its prompt."""
    routes: bool = False
    """Whether each token's experts are recorded."""
