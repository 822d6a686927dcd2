"""Turns the Python values that `load` and `train` take into configs, overrides and data."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from jaxtrain.api.reward_objects import with_names
from jaxtrain.config import Config, load_config
from jaxtrain.config.asked import asked_tree
from jaxtrain.config.schema import amend
from jaxtrain.core.errors import UserError
from jaxtrain.core.user_code import describe
from jaxtrain.data.given_records import Records
from jaxtrain.data.hf_datasets import is_dataset, is_iterable, train_and_held_out
from jaxtrain.data.hf_pictures import without_ignored
from jaxtrain.data.streams.rows import stacked
from jaxtrain.run.sources import is_text, is_text_row
from jaxtrain.training.objectives.registry import compares_replies

Name: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = Sequence[str] | Mapping[str, object]


def as_name(argument: str, value: object) -> str:
    """A name or a path as it would be typed. A `Path` has no variables to expand."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value).replace("$", "$$")
    if not (isinstance(value, str) and value):
        raise UserError(f"{argument} must be a name or a path; found {value!r:.80}")
    return value


def as_overrides(overrides: Overrides | None) -> list[str]:
    """Overrides as `key=value`. A dict inside a dict sets its own keys, and leaves the others."""
    if isinstance(overrides, Mapping):
        return [*_flattened(_as_json("overrides", overrides))]
    given: Any = [overrides] if isinstance(overrides, str) else overrides or ()
    if not (isinstance(given, Sequence) and all(isinstance(each, str) for each in given)):
        raise UserError(
            'overrides must be like ["train.steps=100"] or {"train.steps": 100}; found '
            f"{describe(overrides):.80}. Records go in data="
        )
    return [*given]


def as_config(config: Name | Config | Mapping[str, object], overrides: Overrides = ()) -> Config:
    """The config of a name, a file, a dict of sections or another config, with the overrides."""
    overrides = as_overrides(overrides)
    if isinstance(config, Mapping):
        return load_config(_as_json("the config", config), overrides)
    if not isinstance(config, Config):
        return load_config(as_name("the config", config), overrides)
    if not overrides:
        return config
    changed = load_config(asked_tree(config), overrides)
    if "dir" not in config.run.model_fields_set and not _sets(overrides, "run.dir"):
        changed.run.model_fields_set.discard("dir")
    return changed


def with_data(
    config: Config, data: object, eval_data: object, overrides: Overrides = ()
) -> tuple[Config, object, object]:
    """The config and the sources for `open_run`. They replace the files that the config names."""
    (data, held_out), overrides = train_and_held_out("data", data), as_overrides(overrides)
    # What a config holds out beside training data of its own is replaced along with that.
    is_named = config.data.train is None and config.data.first_set("eval", "eval_fraction")
    if eval_data is None and not (is_named or _sets(overrides, "data.eval", "data.eval_fraction")):
        eval_data = held_out
    keys: dict[str, object] = {} if eval_data is None else {"eval_fraction": None}
    is_bundled = config.data.eval == "pydoc:eval" and not _sets(overrides, "data.eval")
    if data is not None and is_bundled and compares_replies(config.train.objective):
        keys["eval"] = None  # It has no replies to compare.
    sources = []
    for key, argument, given in (("train", "data", data), ("eval", "eval_data", eval_data)):
        if given is not None and _sets(overrides, f"data.{key}"):
            raise UserError(f"{argument} and the override data.{key} are both given; remove one")
        is_path = isinstance(given, str | os.PathLike)
        if given is not None:
            keys[key] = as_name(argument, given) if is_path else None
        sources.append(None if is_path else _as_source(config, argument, given))
    return amend(config, data=keys), sources[0], sources[1]


def _as_source(config: Config, argument: str, given: Any) -> object:
    """Records for the tokenizer as `Records`, and a list of other rows as arrays."""
    if is_dataset(given):
        is_whole = not (is_iterable(given) or config.data.stream) and is_text(config, given)
        if not is_whole:
            return given
        return Records.of_dataset(argument, without_ignored(given, config.data.ignore))
    if hasattr(given, "to_dict") or isinstance(given, Iterator):
        fix = 'to_dict("records")' if hasattr(given, "to_dict") else "list()"
        raise UserError(f"{argument} is {describe(given)}; make it a list of dicts, with {fix}")
    if isinstance(given, dict) and any(isinstance(x, str) for x in jax.tree.leaves(given)):
        raise UserError(f"{argument} is one dict; make it a list, with a dict for each record")
    kinds = Mapping | str if isinstance(given, tuple) else str  # Such as a data set's column.
    is_records = isinstance(given, Sequence) and all(isinstance(x, kinds) for x in given)
    if not (is_records or isinstance(given, list)):
        return given
    if not given:
        raise UserError(f"{argument} is empty; give it some records")
    # Unlike `Path.is_file`, it takes a text of any length.
    if all(isinstance(x, str | os.PathLike) and os.path.isfile(x) for x in given):  # noqa: PTH113
        raise UserError(
            f"{argument} lists files, whose names would be taken for texts; give them in the "
            f"override data.{'train' if argument == 'data' else 'eval'}"
        )
    if isinstance(given[0], Mapping) and not is_text_row(config, dict(given[0])):
        return stacked(argument, [*given])
    if config.data.stream and argument == "data":
        raise UserError("data.stream is for what is not in memory, and data is a list; remove it")
    return Records.of_list(argument, given)


def _sets(overrides: Sequence[str], *keys: str) -> bool:
    pairs = (each.partition("=")[::2] for each in overrides)
    return any(key in keys and value != "null" for key, value in pairs)


def _flattened(tree: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        # Below a section's key, a name with a dot is one name, such as a pattern of `lora.ranks`.
        is_split = isinstance(value, dict) and not ("." in prefix + name and "." in "".join(value))
        if is_split and isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        elif (prefix + name, value) == ("mesh", "auto"):
            yield "mesh=auto"
        else:
            yield f"{prefix}{name}={json.dumps(value, ensure_ascii=False)}"


def _as_json(argument: str, tree: Mapping[str, object]) -> Any:
    """The tree with only such values as YAML has."""

    def plain(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return as_name(argument, value)
        return dict(value) if isinstance(value, Mapping) else value.tolist()

    try:
        return json.loads(json.dumps(with_names(tree), default=plain))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{argument} may hold numbers, text, paths, lists and dicts, and names code as "
            f"module:name ({error})"
        ) from None
