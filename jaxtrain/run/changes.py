"""What differs between a run's record and the config and inputs that it is given again."""

from typing import NamedTuple

from jaxtrain.config import Config
from jaxtrain.config.load import validate
from jaxtrain.config.schema import amend
from jaxtrain.config.tree import Tree
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.user_source import Dataset
from jaxtrain.models.families.rotary import MultimodalSections
from jaxtrain.optim import groups
from jaxtrain.run.run_dir import Record

_STATE_KEYS = (
    *("model.", "lora.", "train.freeze", "train.objective", "islands.name", "islands.overlap"),
    *(f"optimizer.{key}" for key in (*groups.STATE_KEYS, "groups.layout")),
    *("precision.scaling", "precision.frozen", "precision.weights", "data.new_token"),
    *("precision.published", "distill.teacher"),
)
LOAD_BALANCING_KEYS = ("balance_loss", "balance_form", "router_z_loss", "capacity_factor")
DATA_ORDER_KEYS = (
    *("run.seed", "data.seq_len", "data.patches", "data.pack"),
    *("data.stream", "data.shuffle_buffer"),
)
"""The keys that give the position in the data its meaning."""
_PICTURE_SIZE_KEYS = ("model.vision.min_pixels", "model.vision.max_pixels")
# Each of these brings other keys with it, the first ones first.
_LEADING = (
    *("model.pretrained", "model.family", "train.objective"),
    *("optimizer.name", "schedule.name", "islands.name", "averaging.name"),
)
_REWARD_KEYS = ("rewards", "environment", "max_turns", "max_tokens", "eval_temperature")
"""The keys of `grpo` that give `eval_reward` its meaning."""
_WITH_NEW_DEFAULTS = (("islands", "outer_momentum"), ("model", "balance_form"))


class Change(NamedTuple):
    key: str
    old: object
    new: object
    is_asked: bool
    """Whether a user changed this key itself, and not one that it is derived from."""


def changes(record: Record, config: Config, asked: Tree) -> list[Change]:
    """Each key that differs from the recorded config, with those that a user changed first."""
    before, now = _settings(validate(record["config"])), _settings(config)
    given, once_given = _flatten(asked), _flatten(record.get("asked", {}))

    def rank(key: str) -> tuple:
        leading = _LEADING.index(key) if key in _LEADING else len(_LEADING)
        return leading, given.get(key) is None, key

    keys = (key for key in before | now if key != "run.dir" and before.get(key) != now.get(key))
    found = [
        Change(key, before.get(key), now.get(key), _is_asked(key, given, once_given))
        for key in sorted(keys, key=rank)
    ]
    return sorted(found, key=lambda change: not change.is_asked)


def _is_asked(key: str, given: Tree, once_given: Tree) -> bool:
    """Whether the key is or was given. Null stands for a derived value, such as a size."""
    return given.get(key) is not None or once_given.get(key) is not None


def with_former_defaults(config: Config, record: Record) -> Config:
    """`config` with the recorded value of each key that it leaves out and whose default is new."""
    for name, key in _WITH_NEW_DEFAULTS if record else ():
        section, recorded = getattr(config, name), (record["config"].get(name) or {}).get(key)
        if recorded is None or getattr(section, key, recorded) == recorded:
            continue
        if key not in section.model_fields_set or (name, key) in config.keys_of_pretrained:
            config = amend(config, **{name: {key: recorded}})
    # Earlier releases left out a published model's MTP layers, and their runs go on without.
    is_brought = ("model", "mtp_layers") in config.keys_of_pretrained
    if record and is_brought and not record["config"]["model"].get("mtp_layers"):
        config = amend(config, model={"mtp_layers": 0})
    # So it is with its vision tower.
    is_brought = ("model", "vision") in config.keys_of_pretrained
    if record and is_brought and not record["config"]["model"].get("vision"):
        recorded = record["config"]["model"]
        keys = ("vision", *(key for key in MultimodalSections.KEYS if hasattr(config.model, key)))
        config = amend(config, model={key: recorded.get(key) for key in keys})
    return config


def alters_state(change: Change, config: Config) -> bool:
    """Whether the change gives the weights or the optimizer's state another meaning."""
    if (key := change.key) == "model.mtp_loss":  # At 0, the layers have no optimizer state.
        return not (change.old and change.new)
    if key == "grpo.beta":  # At 0, the run has kept no reference model.
        return not change.old
    if key == "model.bias_rate":  # Any other router has a bias only while that moves.
        return getattr(config.model, "router", None) != "sigmoid"
    if key == "model.max_positions":
        return getattr(config.model, "learns_positions", True)
    if key in _PICTURE_SIZE_KEYS:  # They change the data, and no weight.
        return False
    if key == "precision.skip":
        return bool(config.precision.first_set("scaling", "frozen", "published"))
    return key.startswith(_STATE_KEYS) and key.removeprefix("model.") not in LOAD_BALANCING_KEYS


def alters_scores(change: Change, config: Config) -> bool:
    """Whether the scores by which checkpoints are ranked no longer compare with earlier ones."""
    if (best := config.checkpoint.keep_best) and best.metric.startswith("task/"):
        return change.key in ("eval.limit", "eval.num_fewshot", "eval.chat")
    section, _, key = change.key.partition(".")
    if section == config.train.objective:
        return key in _REWARD_KEYS if config.grpo else True
    return change.key == "eval.max_rows"


def has_other_held_out(record: Record, corpus: Corpus | Dataset) -> bool:
    """Whether the held-out data has changed. Earlier releases recorded none, so theirs has not."""
    return bool(record.get("eval_data", corpus.eval_digest) != corpus.eval_digest)


def changes_as_asked(record: Record, config: Config, asked: Tree) -> list[Change]:
    """As `changes`, for a config whose warm-up is resolved, with a ratio shown as it was given."""
    return [_as_asked(change, record, asked) for change in changes(record, config, asked)]


def _as_asked(change: Change, record: Record, asked: Tree) -> Change:
    """`change` in terms of `warmup_ratio` if that was given. A record has only the steps."""
    ratio = asked["schedule"].get("warmup_ratio")
    if change.key != "schedule.warmup_steps" or ratio is None:
        return change
    old = _flatten(record.get("asked", {})).get("schedule.warmup_ratio")
    return Change("schedule.warmup_ratio", old, ratio, True)


def _settings(config: Config) -> Tree:
    layout = groups.state_settings(config.optimizer)
    patches = config.data.patches or None  # Earlier releases recorded none.
    own = {"optimizer.groups.layout": layout, "data.patches": patches}
    return _flatten(config.model_dump()) | own


def _flatten(tree: Tree) -> Tree:
    flat = {f"{name}.{k}": v for name, section in tree.items() for k, v in (section or {}).items()}
    if isinstance(vision := flat.get("model.vision"), dict):
        flat |= {"model.vision": vision.get("tower")} | _flatten({"model.vision": vision})
    return flat
