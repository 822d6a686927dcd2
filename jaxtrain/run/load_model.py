"""Opens a model to evaluate, generate with or export: a run's checkpoint, or a published one.

A run folder never runs code: a command imports only what its own arguments name.
"""

import logging
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import jax
from jax.sharding import Mesh

from jaxtrain.checkpoint.reading import read_constants
from jaxtrain.config import Config
from jaxtrain.config.load import validate, with_overrides, with_pretrained
from jaxtrain.config.trained import new_parts
from jaxtrain.config.tree import Tree
from jaxtrain.core.errors import UserError, either
from jaxtrain.core.hub import Repository
from jaxtrain.data.readers.keys import normalized
from jaxtrain.data.readers.picture_parts import PICTURE_KEYS
from jaxtrain.models.families.base import Family
from jaxtrain.models.peft.config import PeftConfig
from jaxtrain.models.peft.sections import found_base, is_peft_adapter, tokenizer_of
from jaxtrain.models.peft.weights import open_weights
from jaxtrain.models.pretrained import ignored_keys, read_config
from jaxtrain.models.pretrained_packing import published_packing
from jaxtrain.models.vision.base import VisionConfig
from jaxtrain.parallel.hosts import together
from jaxtrain.parallel.mesh import has_bfloat16
from jaxtrain.run.adapting import check_no_lost_weight
from jaxtrain.run.assets import published_assets
from jaxtrain.run.changes import LOAD_BALANCING_KEYS
from jaxtrain.run.find_checkpoint import StoredStep, find_step
from jaxtrain.run.run_dir import RunFolder
from jaxtrain.run.vocab_checks import check_no_new_tokens, check_tokenizer
from jaxtrain.training.objectives.registry import POST_TRAINING
from jaxtrain.training.state import TrainState

log = logging.getLogger(__name__)

_UNKNOWN = "FILE.py:NAME"


@dataclass(frozen=True)
class SavedModel:
    name: str
    config: Config
    """The run's, with the saved tokenizer, and without its layout, its optimizer or its code."""
    assets: Repository
    stored: StoredStep | None = None
    is_averaged: bool = False

    @property
    def run(self) -> RunFolder | None:
        return self.stored.run if self.stored else None

    @property
    def is_reward_model(self) -> bool:
        return self.config.is_decoder and self.config.decoder.head is not None

    def check_is_reward_model(self) -> None:
        if not self.is_reward_model:
            raise _no_reward_model(self.name)

    def state(self, shapes: TrainState) -> TrainState:
        """The whole model's weights, sharded as `shapes` says. All processes call it."""
        if stored := self.stored:
            advice = "name the model that the run trained"
            together(lambda: check_no_lost_weight(stored.checkpoint, shapes.weights, advice))
        return together(lambda: self.read(shapes))

    def read(self, shapes: TrainState) -> TrainState:
        """The weights that `shapes` has, sharded as it says, with no optimizer state."""
        shapes = shapes._replace(step=None, optimizer=None)  # type: ignore[arg-type]
        if self.stored:
            # On other data than the run's, a tower may be frozen where the run trained it.
            shapes = shapes.with_weights(self.stored.read_weights(shapes, self.is_averaged))
            others = {name: own for name, own in shapes.parts()[1].items() if name != "frozen"}
            return shapes._replace(**read_constants(self.stored.store, others))
        source = open_weights(self.config.decoder, self.config.lora, shapes.weights)
        return shapes.with_weights(source.load())

    def mesh(self, is_for_decoding: bool = False) -> Mesh:
        """The device mesh. Decoding is tensor parallel, since FSDP would gather for every token."""
        section, model = self.config.mesh, self.config.model
        if is_for_decoding and section.pipeline != 1:
            raise UserError("a reply is made a token at a time, in no pipeline; use mesh.tensor")
        if not (is_for_decoding and isinstance(model, Family)):
            return section.build(jax.devices())
        if not section.model_fields_set:
            sizes = (model.heads, *model.tensor_sizes().values(), getattr(model, "expert_dim", 0))
            tower = (vision.heads, vision.mlp_dim, model.dim) if (vision := model.vision) else ()
            tensor = math.gcd(jax.local_device_count(), *sizes, *tower)
            section = section.model_copy(update={"tensor": tensor})
        with jax.sharding.use_abstract_mesh((mesh := section.build(jax.devices())).abstract_mesh):
            model.check_mesh()
        return mesh


def open_model(
    name: str,
    overrides: Sequence[str],
    keys: Sequence[str],
    is_averaged: bool = False,
    command: Sequence[str] = (),
) -> SavedModel:
    """Opens a run folder, one of its checkpoints, or a model's or an adapter's folder or hub name.

    Args:
      keys: patterns for the keys that the command honours, which `overrides` may set.
      command: as it was typed, for the refusal of a run whose own code `overrides` does not name.
    """
    stored = find_step(name)
    keys = keys if stored else (*keys, "model.*", "precision.widen")
    for key in (override.partition("=")[0] for override in overrides if "=" in override):
        if not _is_among(key, keys):
            raise UserError(f"{key} has no effect here; use {either(keys) if keys else 'no keys'}")
    if not stored:
        saved = _open_published(name, overrides)
    else:
        log.info("Using step %d of %s", stored.checkpoint.label.progress.step, stored.run.path)
        config = _config_of(stored.run, overrides, keys, command)
        saved = SavedModel(name, config, Repository(str(stored.run.assets)), stored)
        check_tokenizer(config.data, saved.assets)
    check_no_new_tokens(saved.config.data)
    arrays = stored.checkpoint.grids if stored and is_averaged else ()
    if is_averaged and not any(path.startswith("average/") for path in arrays):
        raise UserError(f"--average needs a run with the averaging section, and {name} has none")
    return replace(saved, config=saved.config.with_dtype(has_bfloat16()), is_averaged=is_averaged)


def is_only_for_training(key: str) -> bool:
    """Whether a key of the `model` section leaves the outputs in evaluation as they are."""
    others = ("padding_token", "bias_rate", "mtp_layers", "mtp_loss")
    return key in (*LOAD_BALANCING_KEYS, *others) or "dropout" in key


def _open_published(name: str, overrides: Sequence[str]) -> SavedModel:
    adapter = name if is_peft_adapter(name) else None
    own = {"lora": {"init": name}} if adapter else {"model": {"pretrained": name}}
    tree = with_overrides(own | {"train": {"steps": 1}}, overrides)
    if not (
        adapter or (isinstance(tree["model"], dict) and tree["model"].get("pretrained") == name)
    ):
        raise UserError(f"model.pretrained is {name} here; set the model's other keys singly")
    if _has_score_head(name, adapter, tree):
        tree["train"] = {"objective": "reward"} | tree["train"]
    elif tree["train"].get("objective") == "reward":
        raise _no_reward_model(name)
    config = with_pretrained(tree)
    if not adapter and (parts := new_parts(config)):
        raise UserError(
            f"model.vision would give {name} a {parts[0]} that is not trained; leave it out, or "
            "train the joined model and name that run"
        )
    is_plain = not (adapter or config.precision.widen)
    if is_plain and (packing := published_packing(name, config.decoder.ignore)):
        # Nothing is trained here, and only frozen layers keep their codes.
        precision = (tree.get("precision") or {}) | {"published": packing}
        # Those of multi-token prediction are frozen already, unless they are left out.
        train = tree["train"] | {"freeze": [k for k in packing["layers"] if k[:4] != "mtp."]}
        config = with_pretrained(tree | {"train": train, "precision": precision})
    assert config.pretrained is not None
    check_tokenizer(config.data, Repository(tokenizer_of(config.pretrained, adapter)))
    return SavedModel(name, config, published_assets(config.pretrained, adapter))


def _has_score_head(name: str, adapter: str | None, tree: Tree) -> bool:
    """Whether a published model, or an adapter or its base, is a reward model."""
    if adapter and PeftConfig.read(Repository(adapter)).has_score_head:
        return True
    model = section if isinstance(section := tree.get("model"), dict) else {}
    base = given if isinstance(given := model.get("pretrained"), str) else found_base(name)
    return read_config(base, ignored_keys(model)).head is not None


def _no_reward_model(name: str) -> UserError:
    return UserError(
        f"{name} is no reward model, so it has no head that gives a score; train one from it with "
        "train.objective=reward, or name a sequence classifier with one label"
    )


def _is_among(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) or pattern == f"{key}.*" for pattern in patterns)


def _config_of(
    run: RunFolder, overrides: Sequence[str], keys: Sequence[str], command: Sequence[str]
) -> Config:
    """The run's recorded config with the overrides, less its layout, its optimizer and its code."""
    if not run.assets.is_dir():
        raise UserError(f"{run.assets} is missing; copy the run's whole folder")
    tree, assets = run.read_record()["config"], Repository(str(run.assets))
    kept = run.read_record().get("records", {})  # The run's copy of records that a program gave.
    tree["data"] |= {key: str(run.path / name).replace("$", "$$") for key, name in kept.items()}
    trained, given = validate(tree), dict(override.partition("=")[::2] for override in overrides)
    if unnamed := {k: v for k, v in _own_code(trained) if _is_among(k, keys) and k not in given}:
        raise UserError(_how_to_name(unnamed, trained, command))
    if given.get("train.objective") == "reward" and not trained.reward:
        raise _no_reward_model(str(run.path))
    if given.get("train.objective", "grpo") != "grpo":  # The batch no longer counts prompts.
        tree["train"]["batch_size"] = trained.train.sequences
    tree["model"].pop("factory", None)
    if "model.factory" not in given:
        tree["model"].pop("args", None)
    tree["train"] |= {"hooks": (), "objective": trained.train.text_objective}
    tree["data"]["source"] = "images" if trained.data.source == "images" else None
    tree |= {"mesh": {}, "pipeline": {}, "memory": {}, "moe": None, "profile": None}
    tree |= {"optimizer": {}, "schedule": {}, "islands": None, "averaging": None}
    tree["precision"] = tree.get("precision", {}) | {"scaling": "current", "history": None}
    tree["checkpoint"] |= {"memory": None, "disk": None, "keep_best": None}
    tree["train"] |= {"steps": 1, "epochs": None, "attention": "auto"}
    tree["train"] |= {"linear_attention": "auto", "cross_entropy": "auto", "z_loss": 0.0}
    tree["train"]["mlp"] = "reference"  # Its kernel serves only passes with a gradient.
    tree |= {name: None for name in POST_TRAINING if given.get("train.objective", name) != name}
    tree |= {"eval": {"max_rows": tree["eval"].get("max_rows")}, "sample": None}
    if "data.eval" in given:  # These were chosen for other data.
        tree["data"]["eval_fraction"] = tree["data"]["patches"] = tree["eval"]["max_rows"] = None
    is_for_prompts = not _is_among("data.eval", keys)
    if is_for_prompts or "data.eval" in given:  # These were for the run's own pictures.
        tree["data"] |= {"image_folder": None, "image_urls": False}
    if is_for_prompts and getattr(trained.model, "vision", None):
        ignored = trained.data.ignore
        tree["data"]["ignore"] = [key for key in ignored if normalized(key) not in PICTURE_KEYS]
    if assets.find("tokenizer.json") and given.get("data.source", "null") == "null":
        tree["data"] |= {"tokenizer": assets.name, "eos_token": None, "chat_template": None}
    return validate(with_overrides(tree, overrides))


def _own_code(trained: Config) -> Iterator[tuple[str, str]]:
    """The key and the import path of each part of the user's that a run cannot be used without."""
    model, train, data = trained.model, trained.train, trained.data
    if model.family == "custom":
        yield "model.factory", model.factory or _UNKNOWN
    has_own_loss = train.objective != train.text_objective  # A built-in decoder also has `lm`.
    if isinstance(model, VisionConfig) or (has_own_loss and model.family == "custom"):
        yield "train.objective", train.objective if has_own_loss else _UNKNOWN
    if data.source != "images" and (data.source or data.train is None):
        yield "data.source", data.source or _UNKNOWN


def _how_to_name(code: dict[str, str], trained: Config, command: Sequence[str]) -> str:
    """A refusal that shows `command` with the code named, and what that would be called with."""
    lines = [
        "this run was trained with code that is not jaxtrain's, and a command imports only what "
        "its own arguments name. If you trust that code, "
        + ("run:" if command else "give these overrides:"),
        "  " + shlex.join([*command, *(f"{key}={path}" for key, path in code.items())]),
    ]
    if _UNKNOWN in code.values():
        lines.append(f"For {_UNKNOWN}, name what the run's program gave to jaxtrain.")
    paths = [each for each in (trained.data.train, trained.data.eval) if each]
    given = {"model.factory": getattr(trained.model, "args", None), "data.source": paths}
    return "\n".join(lines + [f"{k} is called with {given[k]}." for k in code if given.get(k)])
