"""Finds the fastest layout that fits on each kind of mesh, the best first.

Whatever saves memory costs time. So the search starts from hopeful estimates, always takes up the
most hopeful, and replaces it with one that is truer or with those that need less memory.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import jax

from jaxtrain.config import Config
from jaxtrain.errors import UserError
from jaxtrain.plan.choice import Choice, Grid
from jaxtrain.plan.cluster import Cluster
from jaxtrain.plan.estimate import Estimate, Estimator
from jaxtrain.plan.hardware import Hardware
from jaxtrain.plan.memory import device_bytes, host_bytes
from jaxtrain.plan.space import Space
from jaxtrain.plan.speed import Speed
from jaxtrain.plan.workload import Workload
from kernels_pallas.attention import resolve_backend

MARGIN = 1.05
"""By which an estimate of memory is raised before it is held against the device's."""
_HOST_SHARE = 0.8
_MOST_GPUS = 2**15


class Search:
    def __init__(self, work: Workload, cluster: Cluster, gpus: int, processes: int = 0) -> None:
        """By default there is a process for each host."""
        config, self.work, self.cluster, self.gpus = work.config, work, cluster, gpus
        islands = config.islands.count if config.islands else 1
        if config.memory.stream != "none":
            raise UserError("the planner does not cover memory.stream; set that to none")
        if gpus % islands:
            raise UserError(f"islands.count={islands} does not divide the {gpus} device(s)")
        processes = processes or math.ceil(gpus / cluster.host.gpus)
        self.space = Space(work, cluster, gpus // islands, processes)
        self.attention = self._attention(config)
        """The back end that a device would use, if the model has any attention."""
        speed = Speed(work, Hardware(cluster), self.attention in ("mosaic", "cudnn"))
        self.estimate = Estimator(work, speed)

    def ranked(self, margin: float = MARGIN) -> Iterator[Estimate]:
        room, space, estimate = self.cluster.gpu.usable_bytes / margin, self.space, self.estimate
        queue: list[tuple[float, int, Any]] = []
        order, seen, done = count(), set[Choice](), set[Grid]()

        def offer(choices: Iterator[Choice]) -> None:
            for choice in (choice for choice in choices if choice not in seen):
                seen.add(choice)
                heapq.heappush(queue, (estimate.hope(choice), next(order), choice))

        for grid in self._roomy_grids(room):
            heapq.heappush(queue, (estimate.hope_for_grid(grid), next(order), grid))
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
        is_likely = any(self._may_fit(space.thriftiest(choice), room) for choice in choices)
        return is_likely and any(self.ranked(margin))

    def has_layout(self) -> bool:
        """Whether any would pass a run's checks, memory aside."""
        choices = (choice for grid in self.space.grids() for choice in self.space.choices(grid))
        return any(map(self.space.checked, choices))

    def why_no_layout(self) -> str:
        config, obstacle = self.work.config, self.space.obstacle
        return (
            f"no mesh of {self.gpus} device(s) divides the model and "
            f"train.batch_size={config.train.batch_size}, with the keys that are set"
        ) + f"; on one, {obstacle}" * bool(obstacle)

    def _roomy_grids(self, room: float) -> Iterator[Grid]:
        for grid in self.space.grids():
            layer = self.work.share("layer", grid)
            data = grid.data if grid.pipeline == 1 else 1  # ZeRO may split the weights.
            if layer.stored * self.work.layers / grid.pipeline / data < room:
                yield grid

    def _may_fit(self, choice: Choice, room: float) -> bool:
        rank = self.estimate.sketched_rank(choice)
        return sum(device_bytes(self.work, choice, rank).values()) <= room

    def _if_it_fits(self, choice: Choice, room: float) -> Estimate | None:
        host = self.cluster.host
        on_host = host.memory_gib * 2**30 * _HOST_SHARE / min(host.gpus, self.gpus)
        rank = self.estimate.sketched_rank(choice)
        if not self._may_fit(choice, room) or host_bytes(self.work, choice, rank) > on_host:
            return None
        try:
            found = self.estimate(choice)
        except UserError as error:
            self.space.obstacle = self.space.obstacle or str(error)
            return None
        return found if found.peak <= room and found.host <= on_host else None

    def _attention(self, config: Config) -> str | None:
        with jax.sharding.use_abstract_mesh(self.space.mesh(Grid())):
            rows, length = config.islands.count if config.islands else 1, config.data.seq_len
            calls = config.decoder.attention_calls(rows, length, config.train.dtype, "")
            try:
                return resolve_backend(config.train.attention, calls[0]) if calls else None
            except ValueError as error:
                raise UserError(f"train.attention: {error}; use auto") from None


def fewest_gpus(work: Workload, cluster: Cluster, margin: float = MARGIN) -> int | None:
    """On which some layout fits, in whole hosts beyond the first."""
    each, islands = cluster.host.gpus, work.config.islands.count if work.config.islands else 1
    most = min(cluster.links[-1].gpus or _MOST_GPUS, _MOST_GPUS)
    weights = work.share("layer", Grid()).stored * work.layers
    for gpus in (*range(1, each), *range(each, most + 1, each)):
        is_possible = gpus % islands == 0 and gpus * cluster.gpu.usable_bytes > weights
        if is_possible and Search(work, cluster, gpus).has_room(margin):
            return gpus
    return None
