"""Reads a config: a file, those that it extends, and overrides."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from jaxtrain.config import auto
from jaxtrain.config.asked import as_own_config
from jaxtrain.config.combinations import check_combinations
from jaxtrain.config.messages import explain
from jaxtrain.config.overrides import apply_override
from jaxtrain.config.rl_checks import DROPOUTS
from jaxtrain.config.schema import Config
from jaxtrain.config.trained import with_new_parts_trained
from jaxtrain.config.tree import Kind, Tree, extended, merge, read_tree
from jaxtrain.core.errors import UserError
from jaxtrain.models import pretrained
from jaxtrain.models.peft import sections as peft
from jaxtrain.models.peft.adapter import PeftAdapter
from jaxtrain.models.pretrained_packing import published_packing
from jaxtrain.optim import OptimizerConfig, groups
from jaxtrain.optim.base import Group
from jaxtrain.training.objectives.registry import compares_replies

# A wheel carries the configs inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
_FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
_ALTERNATIVES = {
    "train": ("steps", "epochs"),
    "data": ("eval", "eval_fraction"),
    "schedule": ("warmup_steps", "warmup_ratio"),
}


def _without_superseded(base: Tree, later: Tree) -> Tree:
    """`base` without the keys whose alternative `later` sets, such as steps for epochs."""
    base = dict(base)
    for name, pair in _ALTERNATIVES.items():
        old, new = base.get(name), later.get(name)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            continue
        # Holding out nothing is no alternative to `data.eval`, while a warm-up of 0 is one.
        if any(new.get(key) or (name == "schedule" and new.get(key) == 0) for key in pair):
            base[name] = {key: value for key, value in old.items() if key not in pair}
    return base


def _extend(base: Tree, later: Tree) -> Tree:
    return auto.extend(_without_superseded(base, later), later)


CONFIGS = Kind("config", _FOLDER, "model:, data: and train:", _extend, as_own_config)


def load_config(name: str | Path | Tree, overrides: Sequence[str] = ()) -> Config:
    """Reads and validates a config. It imports none of the code that the config names.

    Args:
      name: a YAML file, the name of a bundled config, or a dict of sections.
      overrides: each `section.key=value`, with the value in YAML, or as typed for text.

    Raises:
      UserError: with the key that is wrong, and the fix.

    Example:
      >>> import jaxtrain
      >>> config = jaxtrain.load_config({"extends": "quickstart"}, ["optimizer.lr=3e-4"])
      >>> config.optimizer.lr
      0.0003
    """
    if isinstance(name, dict):
        path, tree = Path("run"), extended(name, Path(), CONFIGS)
    else:
        tree = read_tree(path := CONFIGS.locate(str(name)), CONFIGS)
    tree = with_overrides(tree, overrides)
    if tree.get("run") is None:
        tree["run"] = {}
    if not isinstance(tree["run"], dict) or "dir" in tree["run"]:
        return with_pretrained(tree)
    tree["run"]["dir"] = f"runs/{path.stem}".replace("$", "$$")
    config = with_pretrained(tree)
    config.run.model_fields_set.remove("dir")  # So that a default can be told from a choice.
    return config


def with_overrides(tree: Tree, overrides: Sequence[str]) -> Tree:
    given: Tree = {}
    for override in overrides:
        apply_override(given, override)
    asks_planner = auto.is_auto(given) and not auto.is_auto(tree)
    tree = merge(
        {}, _without_superseded(auto.without_layout(tree) if asks_planner else tree, given)
    )
    for override in overrides:
        apply_override(tree, override)
    return tree


def with_pretrained(tree: Tree) -> Config:
    """The config, with the keys and the tokenizer that `model.pretrained` and `lora.init` bring."""
    tree = _with_base(tree)
    given, data = tree.get("model"), tree.get("data") or {}
    if not (name := _text(given, "pretrained")):
        joined = {"model": pretrained.with_joined_tower(given)} if isinstance(given, dict) else {}
        return with_new_parts_trained(validate(tree | joined))
    assert isinstance(given, dict)
    # Dropout would be noise in every margin between replies, and a sampler or a reference has none.
    objective = _text(tree.get("train"), "objective")
    compares = compares_replies(objective) or objective == "grpo"
    defaults: Tree = dict.fromkeys(DROPOUTS if compares else (), 0.0)
    head = {"head": "score"} if objective == "reward" and not given.get("head") else {}
    sections = {"model": pretrained.complete(defaults | given | head)}
    init, brought = _text(tree.get("lora"), "init"), set[tuple[str, str]]()
    if isinstance(data, dict) and data.get("tokenizer") is None and not data.get("source"):
        own = {k: v for k, v in peft.data_section(name, init).items() if data.get(k) is None}
        data, brought = data | own, {("data", key) for key in ("tokenizer", *own)}
    if packing := _packing(tree, name, sections["model"]):
        tree = tree | {"precision": (tree.get("precision") or {}) | {"published": packing}}
        brought.add(("precision", "published"))
    if init:
        lora = ({"dropout": 0.0} if compares else {}) | tree["lora"]
        asked = validate(tree | sections | {"data": data, "lora": lora})
        adapter = PeftAdapter(init, pretrained.read_config(name, asked.decoder.ignore))
        model = sections["model"] = peft.model_section(adapter, sections["model"], given)
        assert asked.lora is not None
        sections["lora"] = peft.lora_section(adapter, asked.lora, model)
    brought |= {(each, key) for each in sections for key in sections[each] if key not in tree[each]}
    config = validate(tree | sections | {"data": data})
    config.keys_of_pretrained.update(brought)
    return with_new_parts_trained(config)


def _packing(tree: Tree, name: str, model: Tree) -> Tree | None:
    """`precision.published`, for a quantised model of which a part may be frozen."""
    precision, train = (tree.get(section) or {} for section in ("precision", "train"))
    if not (isinstance(precision, dict) and isinstance(train, dict)):
        return None
    is_chosen = any(precision.get(key) for key in ("frozen", "widen", "published"))
    if is_chosen or (tree.get("lora") is None and not train.get("freeze")):
        return None
    return published_packing(name, pretrained.ignored_keys(model))


def _with_base(tree: Tree) -> Tree:
    """The tree with a PEFT adapter as `lora.init`, and its base model as `model.pretrained`."""
    model, lora = tree.get("model") or {}, tree.get("lora") or {}
    if not (isinstance(model, dict) and isinstance(lora, dict)):
        return tree
    name, init = _text(model, "pretrained"), _text(lora, "init")
    if name and name != init and peft.is_peft_adapter(name):
        if init:
            raise UserError(f"model.pretrained={name} is an adapter, and so is lora.init; drop one")
        name, init = None, name
    if not init:
        return tree
    if not name:
        name = peft.found_base(init)
    return tree | {"model": model | {"pretrained": name}, "lora": lora | {"init": init}}


def _text(section: object, key: str) -> str | None:
    value = section.get(key) if isinstance(section, dict) else None
    return value if isinstance(value, str) and value else None


def validate(tree: Tree) -> Config:
    """The config of a tree, whose sections are checked alone and then against each other."""
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    check_combinations(config)
    for at, group in enumerate(config.optimizer.groups):
        _check_group(f"optimizer.groups.{at}", tree, config.optimizer, group)
    return config


def _check_group(key: str, tree: Tree, outer: OptimizerConfig, group: Group) -> None:
    """Validates a parameter group as if it were the `optimizer` section."""
    own = groups.settings(outer, group)
    for name in {"clip_norm", "groups", "perturbation"}.intersection(group.model_extra or ()):
        raise UserError(f"{key}.{name} is for all weights together; set optimizer.{name}")
    if (own["name"] == "zo_sgd") != (outer.name == "zo_sgd"):
        raise UserError(
            f"{key}.name: zo_sgd has no backward pass, so it is for all weights or none"
        )
    try:
        Config.model_validate(tree | {"optimizer": own})
    except ValidationError as error:
        raise UserError(explain(error).replace("optimizer.", f"{key}.")) from None
