"""The planner in a run: it chooses the layout for `mesh: auto`, and refuses one that cannot fit."""

import logging
import math
import shlex
from collections import Counter
from typing import Any

import jax

from jaxtrain.config import Config, auto
from jaxtrain.config.load import validate
from jaxtrain.errors import DoesNotFit, UserError
from jaxtrain.models.decoder import Decoder
from jaxtrain.parallel.hosts import from_primary, together
from jaxtrain.parallel.shelves import ShelvedShape, is_on_devices
from jaxtrain.plan import present
from jaxtrain.plan.choice import Choice, Grid
from jaxtrain.plan.cluster import Cluster, load_cluster
from jaxtrain.plan.compiling import compile_step
from jaxtrain.plan.search import Search, fewest_gpus
from jaxtrain.plan.workload import Workload
from jaxtrain.run.refit import full_devices, remaining_islands
from jaxtrain.stages.step import StagedStep
from jaxtrain.train.step import Step, WholeStep

log = logging.getLogger(__name__)

_DOUBT = 1.3
"""An estimate that is this far below a device's memory needs no word from the compiler."""


def planned(config: Config) -> Config:
    """With the fastest layout that is estimated to fit. All processes call it."""
    has_shrunk = full_devices() > jax.device_count()
    if has_shrunk:  # The microbatches were counted for more devices.
        kept = auto.held_keys(config).keys() - {
            "train.microbatches" * (not config.pipeline.actions)
        }
        config = _left_to_planner(remaining_islands(config), kept)

    def choose() -> Any:
        cluster = load_cluster(name) if (name := config.mesh.cluster) else present.guess_cluster()
        search = _search(config, cluster)
        if best := next(search.ranked(), None):
            log.info("Planned %s, for an estimated %.2f GiB", best.choice, best.peak / 2**30)
            return best.choice
        raise (DoesNotFit if has_shrunk else UserError)(f"mesh=auto: {_why_none(search)}")

    grid, *others = from_primary(choose)
    return Choice(Grid(*grid), *others).applied(config)


def check_fit(config: Config, step: Step, batch: Any) -> None:
    """Refuses a step that needs more than a device has. All processes call it."""
    if (limit := from_primary(present.device_limit)) is None:
        return
    needed, source = _state_bytes(step), "its weights and optimizer state alone take"
    work = _workload(config, step)
    if needed <= limit and _can_compile(step):
        if from_primary(lambda: _estimate(work) * _DOUBT if work else needed * 4) <= limit:
            return
        peaks = together(lambda: compile_step(step, batch, {}).peaks)
        needed, source = from_primary(lambda: max(peaks)), "its compiled step takes"
    if needed > limit:
        raise UserError(
            f"this run cannot fit: {source} {needed / 2**30:.3g} GiB on a device, which has "
            f"{limit / 2**30:.3g} GiB. {from_primary(lambda: _what_would_fit(config, work))}"
        )


def _left_to_planner(config: Config, kept: Any = ()) -> Config:
    tree = auto.without_layout(config.model_dump(), but=kept)
    return validate(tree | {"mesh": tree["mesh"] | {"auto": True}})


def _search(config: Config, cluster: Cluster) -> Search:
    return Search(Workload(config), cluster, jax.device_count(), jax.process_count())


def _why_none(search: Search) -> str:
    if not search.has_layout():
        return search.why_no_layout()
    reason = f"no layout fits the memory of these {search.gpus} device(s)"
    if search.cluster.gpu.target.platform == "cpu":
        return f"{reason}; stream the state with memory.stream=disk, or see jaxtrain plan for GPUs"
    fewest = fewest_gpus(search.work, search.cluster)
    return f"{reason}; " + f"use {fewest} of them, or " * bool(fewest) + "set memory.stream=host"


def _what_would_fit(config: Config, work: Workload | None) -> str:
    if work is None:
        return "Raise train.microbatches, set train.remat=full, or shard over more devices"
    search = _search(_left_to_planner(config), present.guess_cluster())
    for best in search.ranked():
        if best.choice != _choice(config):
            resets = auto.keys_in(config.model_dump(exclude_defaults=True))
            overrides = shlex.join(best.choice.overrides(resets))
            return f"With an estimated {best.peak / 2**30:.3g} GiB, this would: {overrides}"
    return _why_none(search).capitalize()


def _workload(config: Config, step: Step) -> Workload | None:
    """None for what the planner does not cover."""
    blueprint = step.blueprint
    is_known = config.memory.stream == "none" and blueprint.kind is Decoder
    return Workload(config, blueprint) if is_known else None


def _choice(config: Config) -> Choice:
    return Choice.of(config, jax.device_count() // (config.islands.count if config.islands else 1))


def _estimate(work: Workload) -> float:
    search = Search(work, present.guess_cluster(), jax.device_count(), jax.process_count())
    return search.estimate(_choice(work.config)).peak


def _can_compile(step: Step) -> bool:
    """A process cannot compile another's stage."""
    return isinstance(step, WholeStep) or (
        isinstance(step, StagedStep) and jax.process_count() == 1
    )


def _state_bytes(step: Step) -> int:
    """On the fullest device."""
    by_mesh = Counter[Any]()
    for like in jax.tree.leaves(step.shapes):
        if not isinstance(like, ShelvedShape) and is_on_devices(like):
            size = math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize
            by_mesh[like.sharding.mesh] += size
    return max(by_mesh.values(), default=0)
