"""Reads a config: a file, those that it extends, and overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxtrain.config import auto, syntax
from jaxtrain.config.messages import explain
from jaxtrain.config.schema import Config
from jaxtrain.config.tree import Kind, Tree, extended, merge, read_tree
from jaxtrain.data.config import DataConfig
from jaxtrain.errors import UserError
from jaxtrain.hub import Repository
from jaxtrain.models import pretrained
from jaxtrain.optim import groups

# A wheel carries the configs inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
_FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
_ALTERNATIVES = {"train": ("steps", "epochs"), "data": ("eval", "eval_fraction")}


def _giving_way(base: Tree, later: Tree) -> Tree:
    """Without a key whose alternative is given later."""
    base = dict(base)
    for name, pair in _ALTERNATIVES.items():
        old, new = base.get(name), later.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and any(map(new.get, pair)):
            base[name] = {key: value for key, value in old.items() if key not in pair}
    return base


def _extend(base: Tree, later: Tree) -> Tree:
    return auto.extend(_giving_way(base, later), later)


CONFIGS = Kind("config", _FOLDER, "model:, data: and train:", _extend)


def load_config(name: str | Path | dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """The config in the file `name`, the bundled one of that name, or that of a dict.

    Each override is `section.key=value`, with the value in YAML. Raises `UserError`.
    """
    if isinstance(name, dict):
        path, tree = Path("run"), extended(name, Path(), CONFIGS)
    else:
        tree = read_tree(path := CONFIGS.locate(str(name)), CONFIGS)
    tree = with_overrides(tree, overrides)
    if tree.get("run") is None:
        tree["run"] = {}
    if isinstance(tree["run"], dict):
        tree["run"].setdefault("dir", f"runs/{path.stem}")
    return validate(with_pretrained(tree))


def with_overrides(tree: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for override in overrides:
        _apply(given, override)
    asks_planner = auto.is_auto(given) and not auto.is_auto(tree)
    tree = merge({}, _giving_way(auto.without_layout(tree) if asks_planner else tree, given))
    for override in overrides:
        _apply(tree, override)
    return tree


def with_pretrained(tree: dict[str, Any]) -> dict[str, Any]:
    """Fills in what `model.pretrained` brings: the model's other keys, and its tokenizer."""
    model, data = tree.get("model"), tree.get("data") or {}
    if not (isinstance(model, dict) and isinstance(name := model.get("pretrained"), str) and name):
        return tree
    if isinstance(train := tree.get("train"), dict) and train.get("objective") == "dpo":
        # The reference has no dropout, so any in the model would be noise in every margin.
        model = dict.fromkeys(("dropout", "attention_dropout", "embedding_dropout"), 0.0) | model
    model = pretrained.complete(model)
    if isinstance(data, dict):
        if data.get("tokenizer") is None and Repository(name).find("tokenizer.json"):
            data = data | {"tokenizer": name}
        if isinstance(most := model["max_positions"], int):
            data = {"seq_len": min(DataConfig().seq_len, most)} | data
    return tree | {"model": model, "data": data}


def validate(tree: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    for at, group in enumerate(config.optimizer.groups):
        _check_group(f"optimizer.groups.{at}", tree, config.optimizer, group)
    return config


def _check_group(key: str, tree: dict[str, Any], outer: Any, group: Any) -> None:
    """A group is checked as the section itself is, in its place."""
    own = groups.settings(outer, group)
    for name in {"clip_norm", "groups", "perturbation"}.intersection(group.model_extra):
        raise UserError(f"{key}.{name} is for all weights together; set optimizer.{name}")
    if (own["name"] == "zo_sgd") != (outer.name == "zo_sgd"):
        raise UserError(
            f"{key}.name: zo_sgd has no backward pass, so it is for all weights or none"
        )
    try:
        Config.model_validate(tree | {"optimizer": own})
    except ValidationError as error:
        raise UserError(explain(error).replace("optimizer.", f"{key}.")) from None


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = ("mesh.auto=true" if override == "mesh=auto" else override).partition("=")
    *sections, last = names = key.split(".")
    if not (equals and all(names) and text.strip()):
        raise UserError(f"expected key=value, such as train.steps=100; found {override!r}")
    for name in sections:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    tree[last] = _value(text, key)


def _value(text: str, key: str) -> Any:
    """Only a list, a mapping or a quoted string is read as YAML in full.

    A path keeps the `*`, `#` and `: ` that would mean something else in a file.
    """
    if text[0] in "[{'\"":
        return syntax.parse(text, f"the value of {key}")
    is_plain = all(c.isalnum() or c in "+-._~" for c in text.strip())
    value = syntax.parse(text, f"the value of {key}") if is_plain else text
    return text if isinstance(value, list) else value
