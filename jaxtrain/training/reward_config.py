"""An entry of `grpo.rewards`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from jaxtrain.core.errors import suggest
from jaxtrain.core.section import Section, Text
from jaxtrain.core.types import Json
from jaxtrain.core.user_code import is_import_path

BUNDLED = {
    "exact_match": "jaxtrain.training.rl.bundled_rewards:ExactMatch",
    "format": "jaxtrain.training.rl.bundled_rewards:Format",
    "math": "jaxtrain.training.rl.math_reward:MathReward",
}
"""The import path of each reward that comes with jaxtrain."""
ENVIRONMENT = "environment"
"""The name of the reward that `grpo.environment` gives."""

_SYNONYMS = {"math_verify": "math", "accuracy": "math", "exact": "exact_match"}


class RewardConfig(Section):
    """A reward and its weight. In a config, a name alone stands for `{name: name}`."""

    name: Text | None = None
    """`exact_match`, `format`, `math`, `environment`, or a function as `file.py:name`."""
    model: Text | None = None
    """In place of `name`, a [reward model](reward-models.md): a run, a folder or a hub name."""
    weight: float = 1.0
    """What its scores are multiplied by in the sum. With 0 they are only reported."""
    args: Json | None = None
    """Keyword arguments for the function, or for what makes it. For a model, overrides."""
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 120.0
    """The seconds that one call of the function may take."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, tree: object) -> object:
        return {"name": tree} if isinstance(tree, str) else tree

    @model_validator(mode="after")
    def _names_one_reward(self) -> Self:
        if (self.name is None) == (self.model is None):
            raise ValueError("give one of name and model, as in {name: exact_match, weight: 2}")
        if self.name and self.name != ENVIRONMENT and not is_import_path(self.path):
            hint = suggest(self.name, [*BUNDLED, ENVIRONMENT], _SYNONYMS)
            raise ValueError(
                "a reward of your own is named as file.py:function, and a reward model as "
                f"{{model: NAME}}; no bundled one is called {self.name!r:.80}: {hint}"
            )
        unused = ("timeout",) if self.model else ("args", "timeout")
        if not self.path and (key := self.first_set(*unused)):
            raise ValueError(f"{key} is for a function, and not for {self.source}; remove it")
        return self

    @property
    def source(self) -> str:
        """The reward as the config names it."""
        return self.name or self.model or ""

    @property
    def path(self) -> str:
        """The function's import path. It is empty for a model and for the environment."""
        return "" if self.name in (None, ENVIRONMENT) else BUNDLED.get(self.source, self.source)
