"""A layout's memory and time over a whole step."""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.memory import (
    Bytes,
    Rank,
    deferred_bytes,
    device_bytes,
    host_bytes,
    saved_bytes,
    state_bytes,
)
from jaxtrain.planner.sampling import Sampling
from jaxtrain.planner.speed import Seconds, Speed, total
from jaxtrain.planner.tower import saved_by_tower
from jaxtrain.planner.workload import Workload
from jaxtrain.training.pipeline.config import PipelineConfig
from jaxtrain.training.pipeline.plan import build_schedule, check_pipeline, split_stages
from jaxtrain.training.pipeline.schedule import Schedule
from jaxtrain.training.pipeline.schedules.request import Request
from jaxtrain.training.pipeline.simulate import Cost, simulate
from jaxtrain.training.pipeline.simulate import total as summed


class Estimate(NamedTuple):
    choice: Choice
    memory: Bytes
    """The bytes on the fullest device, by kind."""
    host: float
    """The bytes that a device offloads to its host."""
    time: dict[str, float]
    """Seconds of a step, on the busiest device."""
    sampling: Bytes
    """As `memory`, while rollouts are sampled, if any are."""

    @property
    def peak(self) -> float:
        return max(sum(self.memory.values()), sum(self.sampling.values()))

    @property
    def seconds(self) -> float:
        return sum(self.time.values())


class Estimator:
    def __init__(self, work: Workload, speed: Speed, sampling: Sampling | None = None) -> None:
        self.work, self.speed, self._sampling = work, speed, sampling
        self._parts, self._stages = cache(self._parts_of), cache(self._stages_of)

    def __call__(self, choice: Choice) -> Estimate:
        """A layout's estimate. A pipeline is simulated, with the stages that a run would have."""
        if choice.is_pipelined:
            ranks, time = self._simulated(choice)
        else:
            ranks, time = [self.approximate_rank(choice)], self.approximate_time(choice)
        memories = (self.device_bytes(choice, rank) for rank in ranks)
        fullest = max(memories, key=lambda kinds: sum(kinds.values()))
        host = max(host_bytes(self.work, choice, rank) for rank in ranks)
        sampling = Bytes()
        if self._sampling:
            state = state_bytes(self.work, choice, ranks[0])
            sampling = state | self._sampling.bytes(choice, sum(state.values()))
        time = {k: v for k, v in (time | self._sampling_time(choice)).items() if v > 0}
        return Estimate(choice, fullest, host, time, sampling)

    def device_bytes(self, choice: Choice, rank: Rank) -> Bytes:
        axes = choice.grid.axes("experts") if self.work.sparse else ()
        return device_bytes(self.work, choice, rank, self.speed.machine.domains(choice.grid, axes))

    def lower_bound(self, choice: Choice) -> float:
        """An optimistic step time in seconds, by which the search orders its candidates."""
        return sum((self.approximate_time(choice) | self._sampling_time(choice)).values())

    def grid_lower_bound(self, grid: Grid) -> float:
        """An optimistic step time on a mesh: one microbatch's time, and the least bubble."""
        most = self.work.batch_size // grid.shards("rows")
        idle = _bubble(Choice(grid, microbatches=most, schedule="zbv")) / most
        choice = Choice(grid, "ulysses", keep_gathered=grid.pipeline > 1)
        layer = sum(total(self.speed.layer(choice)))
        return layer * math.ceil(self.work.layers / grid.pipeline) * (1 + idle)

    def approximate_rank(self, choice: Choice) -> Rank:
        """The first rank's layers and activations, if the stages were split evenly."""
        work, ranks, own = self.work, choice.grid.pipeline, choice.own_stages
        layers, waiting = work.layers / ranks, min(ranks, choice.microbatches)
        if choice.schedule == "interleaved":
            waiting = min(choice.microbatches, ranks + (ranks - 1) // own)
        held = waiting * (layers * saved_bytes(work, choice) + saved_by_tower(work, choice))
        return Rank(layers, held, is_last=ranks == 1 or choice.schedule == "zbv")

    def approximate_time(self, choice: Choice) -> dict[str, float]:
        """The step's seconds by kind, with a pipeline's bubble from its paper's formula."""
        first, layer, last = parts = self._parts(_in_a_part(choice))
        ranks, layers = choice.grid.pipeline, self.work.layers
        times = [sum(total(part)) for part in parts]
        whole = times[0] + layers * times[1] + times[2]
        time = self._spent(choice, (1 / ranks, layers / ranks, 1 / ranks), first, layer, last)
        if ranks > 1:
            slowest = max(math.ceil(layers / ranks) * times[1], whole / ranks)
            time["bubble"] = (slowest - whole / ranks) * choice.microbatches
            time["bubble"] += whole / ranks * _bubble(choice)
        return time

    def _sampling_time(self, choice: Choice) -> dict[str, float]:
        if not self._sampling:
            return {}
        state = state_bytes(self.work, choice, self.approximate_rank(choice))
        return {"sampling": self._sampling.seconds(choice, sum(state.values()))}

    def _simulated(self, choice: Choice) -> tuple[list[Rank], dict[str, float]]:
        """Simulates enough microbatches to fill the pipeline twice, and extrapolates the rest."""
        work, ranks, parts = self.work, choice.grid.pipeline, self._parts(_in_a_part(choice))
        keys = {key: getattr(choice, key) for key in ("schedule", "stages_per_rank")}
        config = work.config.pipeline.model_copy(update=keys)
        layers, schedule = self._stages(config, ranks, choice.remat, choice.microbatches)

        saved = saved_bytes(work, choice)
        growth = deferred_bytes(work, choice) - saved
        first = Cost(*total(parts[0]), saved_by_tower(work, choice))
        last = Cost(*total(parts[2]), 0)
        each = Cost(*total(parts[1]), saved, growth)
        costs = [summed([each] * len(stage)) for stage in layers]
        costs[0] = summed([costs[0], first])
        costs[-1] = summed([costs[-1], last])
        run = simulate(schedule, costs, self.speed.transfer(choice))

        shares = [_share(schedule, layers, rank) for rank in range(ranks)]
        busiest = run.busy.index(max(run.busy))
        time = self._spent(choice, shares[busiest], *parts) | {"bubble": run.time - max(run.busy)}
        held = zip(shares, run.peaks, strict=True)
        return [Rank(n, peak, bool(a), bool(z)) for (a, n, z), peak in held], time

    def _spent(
        self, choice: Choice, counts: tuple[float, ...], *parts: Seconds
    ) -> dict[str, float]:
        time = Counter(self.speed.ending(choice, counts[1]))
        for count, part in zip(counts, parts, strict=True):
            for kind, passes in part.items():
                time[kind] += sum(passes) * count * choice.microbatches  # type: ignore[assignment]
        return dict(time)

    def _parts_of(self, choice: Choice) -> tuple[Seconds, Seconds, Seconds]:
        return self.speed.first(choice), self.speed.layer(choice), self.speed.last(choice)

    def _stages_of(self, config: PipelineConfig, ranks: int, remat: str, count: int) -> tuple:
        check_pipeline(config, ranks, count, self.work.layers)
        layers, flops = split_stages(config, ranks, *self.work.part_costs(remat, count))
        if not (config.actions or config.schedule in ("gpipe", "breadth_first")):
            count = min(count, 2 * ranks)
        return layers, build_schedule(config, Request(ranks, count, flops, config.memory_limit))


def _bubble(choice: Choice) -> float:
    """The microbatches for which a rank waits, where all passes take the same time."""
    waits = choice.grid.pipeline - 1
    if choice.schedule == "zbv":  # It needs twice the ranks to fill its first wait.
        return (waits + max(0, 2 * waits + 1 - choice.microbatches)) / 6
    return waits / 3 if choice.schedule == "zero_bubble" else waits / choice.own_stages


def _in_a_part(choice: Choice) -> Choice:
    """The layout without the keys that do not change a layer's time, as a cache key."""
    schedule = {"zbv": "zero_bubble", "interleaved": "1f1b"}.get(choice.schedule, choice.schedule)
    return choice._replace(schedule=schedule, stages_per_rank=None, offload_optimizer=0.0)


def _share(schedule: Schedule, layers: tuple[range, ...], rank: int) -> tuple[int, int, int]:
    """How many of the first part, of the layers and of the last part a rank has."""
    places = schedule.placement
    own = sum(len(stage) for stage, place in zip(layers, places, strict=True) if place == rank)
    return places[0] == rank, own, places[-1] == rank
