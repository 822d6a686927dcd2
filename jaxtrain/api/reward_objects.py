"""Names the rewards and the environment that a program gives as objects, as a config would."""

import sys
from collections.abc import Mapping
from functools import reduce

from jaxtrain.core.errors import UserError

_KEYS = ("grpo.rewards", "grpo.environment")


def with_names(tree: object, key: str = "") -> object:
    """A config or overrides, with an import path for each such function or class."""
    if isinstance(tree, Mapping):
        return {name: with_names(each, f"{key}{name}.") for name, each in tree.items()}
    if not key.startswith(_KEYS) or ".args." in key:
        return tree
    if isinstance(tree, list | tuple):
        return [with_names(each, key) for each in tree]
    return _import_path(key.rstrip("."), tree) if callable(tree) else tree


def _import_path(key: str, given: object) -> str:
    """A run records its rewards by name, and is resumed only with the same, so each needs one."""
    module, name = getattr(given, "__module__", ""), getattr(given, "__qualname__", "")
    parts = name.split(".")
    if reduce(lambda at, part: getattr(at, part, None), parts, sys.modules.get(module)) is given:
        return f"{module}:{name}"
    for name, value in vars(sys.modules["__main__"]).items():
        if value is given and not name.startswith("_"):  # A notebook keeps its outputs in _1, _2...
            return f"__main__:{name}"
    raise UserError(
        f"{key} has {given!r:.80}, which has no name that the run could record; define it, or "
        "assign it to a name, at the top level of your script or notebook"
    )
