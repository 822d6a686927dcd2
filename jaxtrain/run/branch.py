"""Starts a run from a checkpoint of another."""

import logging
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config
from jaxtrain.config.load import validate
from jaxtrain.config.tree import Tree
from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.core.types import Json
from jaxtrain.parallel.hosts import together
from jaxtrain.run.adapting import check_average
from jaxtrain.run.changes import DATA_ORDER_KEYS, alters_state, changes
from jaxtrain.run.find_checkpoint import StoredStep, find_step
from jaxtrain.run.run_dir import Record, RunFolder
from jaxtrain.run.stages import is_free_in_stage, is_new_stage
from jaxtrain.run.vocab_checks import check_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The checkpoint that `run.start_from` names. All processes look it up, when first needed."""

    name: str | None

    @cached_property
    def source(self) -> StoredStep | None:
        return find_step(self.name) if self.name else None

    @cached_property
    def record(self) -> Record:
        """The record of its run, or an empty one."""
        return together(self.source.run.read_record) if self.source else {}


@dataclass(frozen=True)
class Branch:
    source: StoredStep
    progress: Progress
    rollbacks: list[Json]
    """The other run's rollbacks, without which its position in the data has no meaning."""
    record: Record
    """The other run's record."""
    has_new_data: bool
    is_new_stage: bool = False
    """Whether other weights are trained, so that only the weights and the step carry over."""

    def copy_assets(self, folder: RunFolder) -> None:
        run = self.source.run
        shutil.copytree(run.assets, folder.assets, dirs_exist_ok=True)
        if run.read_origin():
            shutil.copyfile(run.origin, folder.origin)


def open_branch(
    origin: Origin, config: Config, asked: Tree, data_digests: Collection[str]
) -> Branch:
    """A new run's start at `origin`. Its position in the data carries over if that is the same."""
    name, source, record = origin.name, origin.source, origin.record
    if not source:
        raise UserError(f"run.start_from={name} is neither a run folder nor one of its checkpoints")
    changed, before = changes(record, config, asked), validate(record["config"])
    is_stage = is_new_stage(config, before)
    for change in changed:
        is_free = is_stage and is_free_in_stage(change, config, before)
        if alters_state(change, config) and not is_free:
            key, theirs, ours, _ = change
            raise UserError(
                f"run.start_from={name} has {key}={theirs}, and this run has {key}={ours}; make "
                "them equal, or take the weights alone with jaxtrain export and model.pretrained"
            )
    check_tokenizer(config.data, Repository(str(source.run.assets)))
    progress = together(lambda: source.checkpoint.label.progress)
    check_average(config, None if is_stage else before.averaging, progress.step)
    if is_stage:
        log.info("Other weights are trained than in %s, so the optimizer starts anew", name)
        return Branch(source, progress._replace(examples=0), [], record, True, is_new_stage=True)
    is_new = record["data"] not in data_digests
    if not is_new and not any(change.key.startswith(DATA_ORDER_KEYS) for change in changed):
        past = list(record["rollbacks"])
        while past and past[-1]["position"] >= progress.examples:
            past.pop()
        inherited = [each | {"inherited": True} for each in past]
        return Branch(source, progress, inherited, record, False)
    log.info("The data or its order is not that of %s, so it starts from its beginning", name)
    return Branch(source, progress._replace(examples=0), [], record, is_new)
