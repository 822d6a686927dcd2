"""Starts a run from a checkpoint of another."""

import logging
import math
import shutil
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config
from jaxtrain.config.load import validate
from jaxtrain.config.schema import amend
from jaxtrain.errors import UserError
from jaxtrain.fitting import check_tokenizer
from jaxtrain.folder import OF_THE_ORDER, RunFolder, changes, is_of_the_state
from jaxtrain.hub import Repository
from jaxtrain.parallel.hosts import together
from jaxtrain.run.adapting import check_average
from jaxtrain.stored import StoredStep, find_step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Branch:
    source: StoredStep
    progress: Progress
    rollbacks: list[dict[str, Any]]
    """The other run's, which give the position in the data its meaning."""

    def copy_assets(self, folder: RunFolder) -> None:
        run = self.source.run
        shutil.rmtree(folder.assets, ignore_errors=True)
        shutil.copytree(run.assets, folder.assets)
        if run.origin.exists():
            shutil.copyfile(run.origin, folder.origin)


def open_branch(name: str, config: Config, data_digest: str) -> Branch:
    """The state and the step carry over. So does the position, if the data is the same."""
    if not (source := find_step(name)):
        raise UserError(f"run.start_from={name} is neither a run folder nor one of its checkpoints")
    record = together(source.run.read_record)
    changed = changes(record, config)
    for key, (theirs, ours) in sorted(changed.items()):
        if is_of_the_state(key, config):
            raise UserError(
                f"run.start_from={name} has {key}={theirs}, and this run has {key}={ours}; make "
                "them equal, or take the weights alone with jaxtrain export and model.pretrained"
            )
    if config.is_decoder:
        check_tokenizer(config.data, Repository(str(source.run.assets)))
    progress = together(lambda: source.checkpoint.label.progress)
    theirs = validate(record["config"])
    check_average(config, theirs, progress.step)
    if config.schedule.name == "cooldown" and config.schedule.start is None:
        _check_rate(name, config, theirs, progress.step)
    if record["data"] == data_digest and not any(k.startswith(OF_THE_ORDER) for k in changed):
        past = list(record["rollbacks"])
        while past and past[-1]["position"] >= progress.examples:
            past.pop()
        return Branch(source, progress, [each | {"inherited": True} for each in past])
    log.info("The data or its order is not that of %s, so it starts from its beginning", name)
    return Branch(source, progress._replace(examples=0), [])


def with_cooldown(config: Config, record: dict[str, Any]) -> Config:
    """A cooldown that names no start has the step at which the run was branched."""
    if config.schedule.name != "cooldown" or config.schedule.start is not None:
        return config
    return amend(config, "schedule", start=record["branched_at"])


def _check_rate(name: str, config: Config, theirs: Config, step: int) -> None:
    """A branch that forgot one of the other run's settings would jump to another rate."""
    rates = [c.optimizer.lr * c.schedule.for_batch(c.train.batch_size) for c in (theirs, config)]
    rates[0] *= float(theirs.schedule.factor(jnp.int32(step), theirs.train.steps or step))
    rates[1] *= min(step / max(config.schedule.warmup_steps, 1), 1)
    if not math.isclose(*rates, rel_tol=1e-3):
        raise UserError(
            f"run.start_from={name} had a rate of {rates[0]:.4g} at step {step}, and the cooldown "
            f"would begin from {rates[1]:.4g}; change optimizer.lr, or if that is meant, set "
            f"schedule.start={step}"
        )
