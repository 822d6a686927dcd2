"""Fits a run to its machine: chooses the layout for `mesh: auto`, and refuses what has no room."""

import logging
import shlex
import shutil
from collections.abc import Collection
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxtrain.checkpoint.manager import Checkpoints
from jaxtrain.checkpoint.part import Progress
from jaxtrain.config import Config, auto
from jaxtrain.config.load import validate
from jaxtrain.config.validate import check_layout
from jaxtrain.core.batch import Batch
from jaxtrain.core.errors import DoesNotFit, UserError
from jaxtrain.core.types import PyTree
from jaxtrain.parallel.hosts import from_primary, together
from jaxtrain.parallel.offload import fullest_device_bytes
from jaxtrain.planner import present
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.cluster import Cluster, load_cluster
from jaxtrain.planner.compiling import compile_step
from jaxtrain.planner.search import MARGIN, Search, fewest_gpus
from jaxtrain.planner.workload import Workload, uncovered
from jaxtrain.run.refit import full_devices, refit, remaining_islands
from jaxtrain.run.reward_model import reward_model_sizes
from jaxtrain.training.pipeline.staged import StagedEngine
from jaxtrain.training.step import Step

log = logging.getLogger(__name__)

_HEADROOM = 1.3
"""A step is compiled to check its memory unless the device has this much more than its estimate."""


def lay_out(config: Config) -> tuple[Config, Mesh]:
    """The config with its layout for these devices, and the mesh."""
    config = planned(config) if config.mesh.auto else refit(config)
    check_layout(config, mesh := config.build_mesh(jax.devices()))
    return config, mesh


def early_layout(config: Config) -> tuple[Config, Mesh] | None:
    """`lay_out`, if that needs nothing of the data."""
    is_known = config.data.has_seq_len and config.data.source != "images"
    return lay_out(config) if is_known and not config.mesh.auto else None


def planned(config: Config) -> Config:
    """The config with the fastest layout that is estimated to fit. All processes call it."""
    if _has_shrunk():  # The microbatches were counted for more devices.
        freed = () if config.pipeline.actions else ("train.microbatches",)
        config = _left_to_planner(remaining_islands(config), auto.held_keys(config).keys() - freed)

    def choose() -> Choice | str:
        cluster = load_cluster(name) if (name := config.mesh.cluster) else present.guess_cluster()
        cluster.check_links(jax.device_count())
        search = _search(config, cluster)
        if not (best := next(search.ranked(), None)):
            return _why_none(search)
        log.info("Planned %s, for an estimated %.2f GiB", best.choice, best.peak / 2**30)
        return best.choice

    if isinstance(chosen := from_primary(choose), str):
        raise _refusal(f"mesh=auto: {chosen}")
    return Choice(Grid(*chosen[0]), *chosen[1:]).applied(config)


def check_fit(config: Config, step: Step, batch: Batch) -> None:
    """Refuses a step that needs more than a device has. All processes call it."""
    if (limit := from_primary(present.device_limit)) is None:
        return
    needed, source = fullest_device_bytes(step.shapes), "its weights and optimizer state alone take"
    estimated = from_primary(lambda: _estimate(config, step))
    at_most = estimated * _HEADROOM if estimated else needed * 4
    if needed <= limit < at_most and _can_compile(config, step):
        peaks = together(lambda: compile_step(step, batch, {}).peaks)
        needed, source = from_primary(lambda: max(peaks)), "its compiled step takes"
    if needed > limit:
        advice = "Raise train.microbatches, set train.remat=full, or shard over more devices"
        if estimated:
            advice = from_primary(lambda: _what_would_fit(config, max(MARGIN, needed / estimated)))
        raise _refusal(
            f"this run cannot fit: {source} {needed / 2**30:.3g} GiB on a device, which has "
            f"{limit / 2**30:.3g} GiB. {advice}"
        )


def _has_shrunk() -> bool:
    return full_devices() > jax.device_count()


def _refusal(message: str) -> UserError:
    return DoesNotFit(message) if _has_shrunk() else UserError(message)


def _left_to_planner(config: Config, kept: Collection[str] = ()) -> Config:
    tree = auto.without_layout(config.model_dump(), but=kept)
    return validate(tree | {"mesh": tree["mesh"] | {"auto": True}}).with_teacher(config.teacher)


def _search(config: Config, cluster: Cluster) -> Search:
    work = Workload(config, None, reward_model_sizes(config))
    return Search(work, cluster, jax.device_count(), jax.process_count())


def _why_none(search: Search, margin: float = MARGIN) -> str:
    if not search.has_layout():
        return search.why_no_layout()
    reason = f"no layout fits the memory of these {search.gpus} device(s)"
    if search.cluster.gpu.target.platform == "cpu":
        return f"{reason}; stream the state with memory.stream=disk, or see jaxtrain plan for GPUs"
    fewest = fewest_gpus(search.work, search.cluster, margin)
    return f"{reason}; {f'use {fewest} of them, or ' if fewest else ''}set memory.stream=host"


def _what_would_fit(config: Config, margin: float) -> str:
    search = _search(_left_to_planner(config), present.guess_cluster())
    if not (best := next(search.ranked(margin), None)):
        reason = _why_none(search, margin)
        return reason[0].upper() + reason[1:]
    overrides = best.choice.overrides(auto.keys_in(config.model_dump(exclude_defaults=True)))
    return f"With an estimated {best.peak / 2**30:.3g} GiB, this would: {shlex.join(overrides)}"


def _estimate(config: Config, step: Step) -> float | None:
    """The estimated peak bytes on a device, or None for what the planner does not cover."""
    if uncovered(config) or len(step.abstract.model().blocks) != config.decoder.layers:
        return None
    devices, work = jax.device_count(), Workload(config, step.abstract)
    choice = Choice.of(config, devices // (config.islands.count if config.islands else 1))
    return Search(work, present.guess_cluster(), devices).estimate(choice).peak


def _can_compile(config: Config, step: Step) -> bool:
    """Whether this process can compile the whole step: no other's stage, and no islands."""
    if isinstance(step.engine, StagedEngine):
        return jax.process_count() == 1
    return config.islands is None


def check_room(config: Config, checkpoints: Checkpoints, step: Step, progress: Progress) -> None:
    """Refuses a disk with no room for the kept checkpoints, and one more that is being written."""
    store, last, every = checkpoints.shared.store, config.train.steps or 0, config.checkpoint.every
    if not isinstance(path := store.path, Path) or progress.step == last:
        return
    coming = 1 + ((last - 1) // every - progress.step // every if every else 0)
    held = checkpoints.held[checkpoints.shared.name]
    replaceable = len(set(held).difference(checkpoints.retention.kept))
    count = min(coming, max(1, (config.checkpoint.keep or 1) + 1 - replaceable))
    changing, constants = map(_bytes, step.shapes.parts())
    needed = count * changing + (0 if held else constants)
    free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    if needed > free:
        raise UserError(
            f"{count} more checkpoint(s) need {needed / 1e9:.3g} GB in {path}, which has "
            f"{free / 1e9:.3g} GB left; make room, lower checkpoint.keep, or set checkpoint.dir"
        )


def _bytes(shapes: PyTree) -> int:
    return sum(like.size * like.dtype.itemsize for like in jax.tree.leaves(shapes))
