"""An entry of `grpo.rewards`."""

from pydantic import model_validator

from jaxtrain.core.section import Section, Text
from jaxtrain.core.types import Json


class RewardConfig(Section):
    """A reward and its weight. In a config, a name alone stands for `{name: name}`."""

    name: Text
    weight: float = 1.0
    args: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, tree: object) -> object:
        return {"name": tree} if isinstance(tree, str) else tree
