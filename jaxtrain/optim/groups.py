"""Parameter groups: each has its own optimizer."""

from collections.abc import Sequence
from itertools import zip_longest

import jax
import optax
from pydantic import TypeAdapter

from jaxtrain.core.errors import UserError
from jaxtrain.core.patterns import Scope, select
from jaxtrain.core.types import Json
from jaxtrain.optim import OptimizerConfig
from jaxtrain.optim.base import BaseOptimizerConfig, Group, Layerwise, MatrixConfig, is_linear_map

_REST = "rest"
STATE_KEYS = ("name", "rank", "block_size", "factory")
"""The keys that decide the structure of an optimizer's state."""


def settings(outer: BaseOptimizerConfig, group: Group) -> Json:
    """A group's keys over the section's. With another `name` it inherits only `lr` and decay."""
    own, inherited = group.model_extra or {}, outer.model_dump(exclude={"groups"})
    if own.get("name", outer.name) != outer.name:
        inherited = {key: inherited[key] for key in ("lr", "weight_decay")}
    return inherited | own


def state_settings(outer: BaseOptimizerConfig) -> list:
    """The groups' settings that must not change on a resume."""
    members = zip(outer.groups, _members(outer), strict=True)
    return [
        {"match": [*group.match]} | member.model_dump(include={*STATE_KEYS})
        for group, member in members
    ]


def sections(config: BaseOptimizerConfig) -> list[BaseOptimizerConfig]:
    """The settings of the weights that are in no group, and then each group's."""
    return [config, *_members(config)]


def build_optimizer(
    config: BaseOptimizerConfig, traced: Sequence[Json] = (), scope: Scope = Scope.PLAIN
) -> optax.GradientTransformation:
    """The Optax transformation of a section. A weight belongs to the first group that matches.

    Args:
      traced: for each of the `sections`, arrays to take in place of some of its keys.
    """
    pairs = zip_longest(sections(config), traced)
    rest, *members = (section.model_copy(update=keys) for section, keys in pairs)
    if not members:
        built = rest.build()
        return Layerwise(*optax.with_extra_args_support(built)) if rest.is_layerwise else built

    def labels(params: dict[str, jax.Array]) -> dict[str, str]:
        found: dict[str, str] = {}
        for at, (group, member) in enumerate(zip(config.groups, members, strict=True)):
            key = f"optimizer.groups.{at}"
            if not (matched := select(group.match, params, f"{key}.match", scope)):
                continue  # It is for the tower of a run that has no pictures.
            names = matched.difference(found)
            _check_effect(key, group, member, {name: params[name] for name in names})
            found |= dict.fromkeys(names, str(at))
        return dict.fromkeys(params, _REST) | found

    rules = {str(at): member.build() for at, member in enumerate(members)}
    return optax.partition(rules | {_REST: rest.build()}, labels)


def _members(outer: BaseOptimizerConfig) -> list[BaseOptimizerConfig]:
    parse = TypeAdapter[BaseOptimizerConfig](OptimizerConfig).validate_python
    return [parse(settings(outer, group)) for group in outer.groups]


def _check_effect(key: str, group: Group, member: BaseOptimizerConfig, own: dict) -> None:
    given = group.model_extra or {}
    if not own:
        raise UserError(f"{key} matches only what earlier groups have taken; put it before them")
    if given.get("weight_decay") and all(weight.ndim < 2 for weight in own.values()):
        raise UserError(f"{key}.weight_decay is for matrices, and the group has none; remove it")
    is_for_maps = "name" in given and isinstance(member, MatrixConfig)
    if is_for_maps and not any(is_linear_map(*item) for item in own.items()):
        raise UserError(
            f"{key}.name={member.name} is for the layers' matrices, and the group has none; "
            "use adamw"
        )
