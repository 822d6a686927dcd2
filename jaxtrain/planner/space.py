"""The planner's search space: the candidate meshes, and the layouts on each."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import TypeVar

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxtrain.config import Config
from jaxtrain.config.auto import held_keys
from jaxtrain.config.validate import Layout, check_abstract_layout
from jaxtrain.core.errors import UserError, divisors_of
from jaxtrain.core.types import Json
from jaxtrain.parallel.context_parallel import ContextParallel
from jaxtrain.parallel.mesh import AXES
from jaxtrain.parallel.rules import FOLDED, ISLAND
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.cluster import Cluster
from jaxtrain.planner.workload import Workload
from jaxtrain.training.config import CHUNK_TOKENS

REMATS = ("none", "selective", "full", "streamed")
_SCHEDULES = (
    ("1f1b", None),
    ("interleaved", 2),
    ("interleaved", 4),
    ("zero_bubble", None),
    ("zbv", None),
)
"""`gpipe` and `breadth_first` hold more than the first two, and are no faster."""
_OFFLOADS = (0.0, 0.5, 1.0)
_SAVERS = ("remat", "offload_optimizer", "offload_activations")
_MOST_RANKS = 32
T = TypeVar("T")


class Space:
    """The layouts of one island's devices. A key that the config sets keeps its value."""

    def __init__(self, work: Workload, cluster: Cluster, devices: int, processes: int) -> None:
        self._work, self._cluster, self._processes = work, cluster, processes
        self._config, self._devices = work.config, devices
        self._held = {name.split(".")[1]: value for name, value in held_keys(work.config).items()}
        self._is_one_program = bool(work.config.islands) or not work.has_backward
        self.holds_keys = bool(self._held)
        self.obstacle = ""
        """The reason for which the first invalid layout was refused."""

    def grids(self) -> Iterator[Grid]:
        """The meshes that divide the batch and the model's main sizes."""
        work, model, devices = self._work, self._work.model, self._devices
        ranks = range(1 + self._config.is_pipelined(1), min(model.layers, _MOST_RANKS) + 1)
        widest = max(self._cluster.links[0].gpus or devices, self._cluster.host.gpus)
        options = {
            "pipeline": [1] if self._is_one_program else ranks,
            "tensor": [n for n in divisors_of(model.heads) if n <= widest],
            "context": divisors_of(self._config.data.seq_len // 2 or 1),
            "expert": divisors_of(getattr(model, "experts", 1)),
            "fsdp": divisors_of(model.dim),
        }

        def fill(sizes: dict[str, int], left: int) -> Iterator[dict[str, int]]:
            if len(sizes) == len(options):
                yield sizes | {"data": left}
                return
            axis = [*options][len(sizes)]
            for size in self._options(axis, options[axis]):
                if left % size == 0:
                    yield from fill(sizes | {axis: size}, left // size)

        for sizes in fill({}, devices):
            can_fold = work.sparse and sizes["context"] * sizes["tensor"] > 1
            for fold in self._options("fold", [False, True] if can_fold else [False]):
                grid = Grid(**sizes, fold=fold)
                if work.batch_size % grid.shards("rows") or model.dim % grid.shards("embed"):
                    continue
                if grid.data == self._held.get("data", grid.data) and self._is_apt(grid):
                    yield grid

    def choices(self, grid: Grid) -> Iterator[Choice]:
        """The layouts on a mesh, each with the least activation checkpointing and offload."""
        try:
            strategies = self._strategies(grid)
        except UserError as error:
            self.obstacle = self.obstacle or str(error)
            return
        counts = [*divisors_of(self._work.batch_size // grid.shards("rows"))]
        pipelines: list[tuple] = [("1f1b", None, False)]
        zeros = range(4 if grid.data > 1 else 1)
        if grid.pipeline > 1:
            kept = self._options("keep_gathered", [False, True] if grid.fsdp > 1 else [False])
            pipelines = [(*schedule, keeps) for schedule in self._schedules(grid) for keeps in kept]
            zeros, counts = zeros[:1], [n for n in counts if n >= grid.pipeline] or counts[-1:]
        elif self._config.is_pipelined(1):
            held = self._config.pipeline
            pipelines = [(held.schedule, held.stages_per_rank, held.keep_gathered)]
        savers: Json = {key: self._held.get(key, Choice._field_defaults[key]) for key in _SAVERS}
        if savers["offload_activations"] and "remat" not in self._held:
            savers["remat"] = "selective"
        counts = [n for n in self._options("microbatches", counts) if self._divides(grid, n)]
        for strategy, count, (name, stages, keeps), zero in product(
            strategies, counts, pipelines, self._options("zero", zeros)
        ):
            yield Choice(grid, strategy, count, "", name, stages, keeps, zero)._replace(**savers)

    def thriftier(self, choice: Choice) -> Iterator[Choice]:
        """The layouts that save memory in one more way than `choice`. None is faster."""
        work, held = self._work, self._held
        if work.has_backward and "remat" not in held and choice.remat != "streamed":
            remat = REMATS[REMATS.index(choice.remat) + 1]
            if remat != "streamed" or work.tokens(choice) > CHUNK_TOKENS * choice.grid.tensor:
                yield choice._replace(remat=remat)
        if "zero" not in held and choice.is_pipelined and choice.grid.data > 1 and not choice.zero:
            yield choice._replace(zero=1)
        if self._cluster.gpu.target.platform == "cpu" or self._is_one_program:
            return
        if "offload_optimizer" not in held and not choice.is_pipelined:
            for share in [share for share in _OFFLOADS if share > choice.offload_optimizer][:1]:
                yield choice._replace(offload_optimizer=share)
        is_timely = choice.is_pipelined or self._config.train.scan
        can_offload = is_timely and choice.remat != "none" and not choice.offload_activations
        if can_offload and "offload_activations" not in held:
            yield choice._replace(offload_activations=True)

    def thriftiest(self, choice: Choice) -> Choice:
        return self.thriftiest(less) if (less := next(self.thriftier(choice), None)) else choice

    def checked(self, choice: Choice) -> tuple[Config, Layout] | None:
        """A layout's config and execution, if it passes all of a run's checks."""
        try:
            config = choice.applied(self._config)
            return config, check_abstract_layout(config, self.mesh(choice.grid), self._processes)
        except UserError as error:
            self.obstacle = self.obstacle or str(error)
            return None

    def mesh(self, grid: Grid) -> AbstractMesh:
        islands, target = self._config.islands, self._cluster.gpu.target
        sizes = {ISLAND: islands.count} if islands else {}
        sizes |= {axis: getattr(grid, axis) for axis in AXES} | ({FOLDED: 1} if grid.fold else {})
        device = AbstractDevice(device_kind=target.kind, num_cores=None, platform=target.platform)
        types = (AxisType.Auto,) * len(sizes)
        return AbstractMesh((*sizes.values(),), (*sizes,), types, abstract_device=device)

    def _is_apt(self, grid: Grid) -> bool:
        """Whether to search a mesh. In a pipeline, FSDP spans nothing, one link, or all it can."""
        if self._held.get("zero") and grid.data == 1:
            return False
        if 1 in (grid.pipeline, grid.fsdp) or self._held.keys() & {"data", "fsdp"}:
            return True
        shards = grid.shards("embed")
        fills_link = any(shards * grid.tensor == link.gpus for link in self._cluster.links)
        return fills_link or math.gcd(self._work.model.dim // shards, grid.data) == 1

    def _strategies(self, grid: Grid) -> list[str]:
        """The context parallel strategies to try. Raises `UserError` if the mesh does not fit."""
        config, model = self._config, self._work.model
        with jax.sharding.use_abstract_mesh(self.mesh(grid)):
            model.check_mesh()
            if vision := self._work.vision:
                vision.check_mesh(model.dim)
            ContextParallel.of_mesh().check(config.data.seq_len)
            if grid.context == 1 or not self._work.attending:
                return self._options("context_strategy", ["auto"])
            first = model.context_strategy(config.mesh.context_strategy, config.train.attention)
        leaves_host = grid.context * grid.tensor > self._cluster.host.gpus
        others = ["ring"] if first == "ulysses" and leaves_host else []  # It overlaps its sends.
        return self._options("context_strategy", [first, *others])

    def _schedules(self, grid: Grid) -> list[tuple[str, int | None]]:
        if "schedule" in self._held:
            return [(self._held["schedule"], self._held.get("stages_per_rank"))]
        most = self._work.model.layers // grid.pipeline
        fitting = (Choice(grid, schedule=name, stages_per_rank=own) for name, own in _SCHEDULES)
        return [
            (each.schedule, each.stages_per_rank) for each in fitting if each.own_stages <= most
        ]

    def _divides(self, grid: Grid, microbatches: int) -> bool:
        return self._work.batch_size % (grid.shards("rows") * microbatches) == 0

    def _options(self, key: str, free: Sequence[T]) -> list[T]:
        return [self._held[key]] if key in self._held else list(free)
