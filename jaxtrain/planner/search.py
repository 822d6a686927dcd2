"""Finds the fastest layout that fits on each kind of mesh, the best first.

Whatever saves memory costs time. So this is a best-first search over optimistic step times: it
replaces the best candidate with its full estimate, or with variants that need less memory.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import count, islice

import jax

from jaxtrain.core.errors import UserError
from jaxtrain.parallel.rules import ISLAND
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.cluster import Cluster
from jaxtrain.planner.estimate import Estimate, Estimator
from jaxtrain.planner.hardware import Hardware
from jaxtrain.planner.memory import host_bytes
from jaxtrain.planner.sampling import Sampling, most_tokens
from jaxtrain.planner.space import Space
from jaxtrain.planner.speed import Speed
from jaxtrain.planner.workload import Workload, uncovered
from kernels_pallas.attention import resolve_backend
from kernels_pallas.attention.api import BACKENDS

MARGIN = 1.05
"""The factor by which a memory estimate is raised before it is compared with the device's."""
_HOST_SHARE = 0.8
_TRIES = 20
"""How many fitting layouts may fail a run's checks before the set keys are taken to allow none."""


class Search:
    def __init__(self, work: Workload, cluster: Cluster, gpus: int, processes: int = 0) -> None:
        """By default there is a process for each host."""
        config, self.work, self.cluster, self.gpus = work.config, work, cluster, gpus
        islands = config.islands.count if config.islands else 1
        if setting := uncovered(config):
            raise UserError(f"the planner does not cover {setting}")
        if gpus % islands:
            raise UserError(f"islands.count={islands} does not divide the {gpus} device(s)")
        processes = processes or math.ceil(gpus / cluster.host.gpus)
        self.space = Space(work, cluster, gpus // islands, processes)
        self._is_mosaic = self.attention(Grid(), config.data.seq_len, "auto") == "mosaic"
        machine = Hardware(cluster)
        sampling = Sampling(work, machine, cluster.gpu) if most_tokens(config) else None
        self.estimate = Estimator(work, Speed(work, machine, self._is_fused), sampling)

    def ranked(self, margin: float = MARGIN) -> Iterator[Estimate]:
        room, space, estimate = self.cluster.gpu.usable_bytes / margin, self.space, self.estimate
        queue: list[tuple[float, int, Grid | Choice | Estimate]] = []
        order, seen, done = count(), set[Choice](), set[Grid]()

        def offer(choices: Iterator[Choice]) -> None:
            for choice in (choice for choice in choices if choice not in seen):
                seen.add(choice)
                heapq.heappush(queue, (estimate.lower_bound(choice), next(order), choice))

        for grid in self._roomy_grids(room):
            heapq.heappush(queue, (estimate.grid_lower_bound(grid), next(order), grid))
        while queue:
            item = heapq.heappop(queue)[2]
            if isinstance(item, Grid):
                offer(space.choices(item) if item.kind not in done else iter(()))
            elif isinstance(item, Estimate):
                if item.choice.grid.kind not in done and space.checked(item.choice):
                    done.add(item.choice.grid.kind)
                    yield item
            elif item.grid.kind in done:
                continue
            elif (found := self._if_it_fits(item, room)) is None:
                if self._may_fit(space.thriftiest(item), room):
                    offer(space.thriftier(item))
            else:
                heapq.heappush(queue, (found.seconds, next(order), found))

    def has_room(self, margin: float) -> bool:
        """Whether `ranked` would give anything."""
        room, space = self.cluster.gpu.usable_bytes / margin, self.space
        choices = (c for grid in self._roomy_grids(room) for c in space.choices(grid))
        fitting = (choice for choice in choices if self._may_fit(space.thriftiest(choice), room))
        return any(map(space.checked, islice(fitting, _TRIES))) and any(self.ranked(margin))

    def has_layout(self) -> bool:
        """Whether any layout would pass a run's checks, memory aside."""
        choices = (choice for grid in self.space.grids() for choice in self.space.choices(grid))
        return any(map(self.space.checked, choices))

    def why_no_layout(self) -> str:
        config, obstacle = self.work.config, self.space.obstacle
        return (
            f"no mesh of {self.gpus} device(s) divides the model and "
            f"{config.train.sequences_key}={config.train.sequences}, with the keys that are set"
        ) + (f"; on one, {obstacle}" if obstacle else "")

    def _roomy_grids(self, room: float) -> Iterator[Grid]:
        for grid in self.space.grids():
            layer = self.work.share("layer", grid)
            data = grid.data if grid.pipeline == 1 else 1  # ZeRO may split the weights.
            if layer.stored * self.work.layers / grid.pipeline / data < room:
                yield grid

    def _may_fit(self, choice: Choice, room: float) -> bool:
        rank = self.estimate.approximate_rank(choice)
        return sum(self.estimate.device_bytes(choice, rank).values()) <= room

    def _if_it_fits(self, choice: Choice, room: float) -> Estimate | None:
        host = self.cluster.host
        on_host = host.memory_gib * 2**30 * _HOST_SHARE / min(host.gpus, self.gpus)
        rank = self.estimate.approximate_rank(choice)
        if not self._may_fit(choice, room) or host_bytes(self.work, choice, rank) > on_host:
            return None
        if self.space.holds_keys and not self.space.checked(choice):
            return None
        try:
            found = self.estimate(choice)
        except UserError as error:
            self.space.obstacle = self.space.obstacle or str(error)
            return None
        return found if found.peak <= room and found.host <= on_host else None

    def attention(self, grid: Grid, tokens: int, strategy: str) -> str | None:
        """The least preferred back end of the text's layers, in a microbatch of so many tokens."""
        config, model, mesh = self.work.config, self.work.model, self.space.mesh(grid)
        if config.train.attention != "auto":
            return config.train.attention
        size = tokens * grid.shards("batch") // config.data.seq_len * mesh.shape.get(ISLAND, 1)
        with jax.sharding.use_abstract_mesh(mesh):
            strategy = model.context_strategy("auto", "auto") if strategy == "auto" else strategy
            calls = model.attention_calls(
                size, config.data.seq_len, config.train.dtype, strategy, config.data.patches
            )
            chosen = (resolve_backend("auto", call) for call in calls if call.causal)
            return max(chosen, key=[*BACKENDS].index, default=None)

    def _is_fused(self, grid: Grid, tokens: int, strategy: str) -> bool:
        """Whether attention is flash attention. Ours serves all layouts or none, and cuDNN some."""
        if self._is_mosaic or not self.cluster.gpu.target.is_nvidia:
            return self._is_mosaic
        return self.attention(grid, tokens, strategy) in ("cudnn", None)


def fewest_gpus(work: Workload, cluster: Cluster, margin: float = MARGIN) -> int | None:
    """The fewest GPUs on which some layout fits, in whole hosts, and round counts beyond 64."""
    each, islands = cluster.host.gpus, work.config.islands.count if work.config.islands else 1
    hosts = sorted({*range(1, 65), *(odd << shift for odd in (1, 3, 5, 7) for shift in range(10))})
    weights = work.share("layer", Grid()).stored * work.layers
    for gpus in (*range(1, each), *(n * each for n in hosts)):
        is_possible = gpus % islands == 0 and gpus <= (cluster.links[-1].gpus or gpus)
        is_enough = is_possible and gpus * cluster.gpu.usable_bytes > weights
        if is_enough and Search(work, cluster, gpus).has_room(margin):
            return gpus
    return None
