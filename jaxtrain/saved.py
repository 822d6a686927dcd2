"""A model to use: that of a run's checkpoint, or a published one."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxtrain.checkpoint.reading import read_progress, read_tree
from jaxtrain.config import Config
from jaxtrain.config.load import validate, with_overrides, with_pretrained
from jaxtrain.errors import UserError, either
from jaxtrain.files import explain_os_errors, user_path
from jaxtrain.folder import RunFolder
from jaxtrain.hub import Repository
from jaxtrain.models.hf.weights import PretrainedWeights
from jaxtrain.train.state import TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    name: str
    config: Config
    """Its tokenizer is the saved one, and its mesh is not the run's."""
    assets: Repository
    run: RunFolder | None = None
    checkpoint: Path | None = None

    def state(self, shapes: TrainState) -> TrainState:
        """The weights that `shapes` has, placed as it says, with no optimizer state."""
        shapes = shapes._replace(step=None, optimizer=None)  # type: ignore[arg-type]
        if self.run and self.checkpoint:
            constants = {k: v for k, v in shapes.parts()[1].items() if v}
            changing = read_tree(self.checkpoint / "state", {"params": shapes.params})
            return shapes._replace(**changing, **read_tree(self.run.constants, constants))
        return shapes._replace(params=PretrainedWeights(self.config.model, shapes.params).load())

    def mesh(self, is_for_decoding: bool = False) -> Mesh:
        """Decoding would gather FSDP's shards for every token, so it splits the heads instead."""
        mesh, model = self.config.mesh, self.config.model
        if is_for_decoding and not mesh.model_fields_set:
            sizes = (jax.local_device_count(), model.heads, model.mlp_dim)
            mesh = mesh.model_copy(
                update={"tensor": math.gcd(*sizes, model.kv_heads * model.head_dim)}
            )
        return mesh.build(jax.devices())


def open_model(name: str, overrides: Sequence[str], keys: Sequence[str]) -> SavedModel:
    """`name` is a run folder, one of its checkpoints, a model's folder or a hub name.

    `keys` are patterns for those that `overrides` may set: the ones that the command honours.
    """
    with explain_os_errors(f"read {name:.200}", UserError):
        run, checkpoint = _find_checkpoint(name)
    keys = keys if run else (*keys, "model.*")
    for key in (override.partition("=")[0] for override in overrides if "=" in override):
        if not any(fnmatchcase(key, pattern) or pattern == f"{key}.*" for pattern in keys):
            raise UserError(f"{key} has no effect here; use {either(keys) if keys else 'no keys'}")
    if not run:
        tree = with_overrides({"model": {"pretrained": name}, "train": {"steps": 1}}, overrides)
        if not isinstance(tree["model"], dict) or tree["model"].get("pretrained") != name:
            raise UserError(f"model.pretrained is {name} here; set the model's other keys singly")
        return SavedModel(name, validate(with_pretrained(tree)), Repository(name))

    assert checkpoint is not None
    log.info("Using step %d of %s", read_progress(checkpoint)["step"], run.path)
    tree, assets = run.read_record()["config"], Repository(str(run.assets))
    tree |= {"mesh": {}, "dpo": None if _changes_objective(overrides) else tree["dpo"]}
    tree["train"] |= {"steps": 1, "epochs": None, "attention": "auto"}
    if any(override.startswith("data.eval=") for override in overrides):
        tree["data"]["eval_fraction"] = None
    tree |= {"profile": None}
    if assets.find("tokenizer.json"):
        tree["data"] |= {"tokenizer": str(run.assets), "eos_token": None, "chat_template": None}
    return SavedModel(name, validate(with_overrides(tree, overrides)), assets, run, checkpoint)


def _changes_objective(overrides: Sequence[str]) -> bool:
    return any(o.startswith("train.objective=") and not o.endswith("=dpo") for o in overrides)


def _find_checkpoint(name: str) -> tuple[Any, Path | None]:
    path = user_path(name)
    if (
        path.name.isdecimal()
        and path.is_dir()
        and (path.resolve().parents[1] / "run.json").exists()
    ):
        return RunFolder(str(path.resolve().parents[1])), path
    if not (path / "run.json").is_file():
        return None, None
    run = RunFolder(name)
    if not (steps := [int(p.name) for p in run.checkpoints.glob("*") if p.name.isdecimal()]):
        raise UserError(f"{name} has no checkpoint yet; wait for one, or lower checkpoint.every")
    return run, run.checkpoints / str(max(steps))
