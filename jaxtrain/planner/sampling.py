"""The memory and the time of sampling a step's rollouts, estimated by the engine's own rules."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp

from jaxtrain.config import Config
from jaxtrain.models.generation.engine import CACHE_SHARE
from jaxtrain.models.generation.geometry import ON_ACCELERATOR, ON_CPU, round_up
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.cluster import Gpu
from jaxtrain.planner.hardware import LAUNCH_SECONDS, MATMUL, Hardware
from jaxtrain.planner.memory import Bytes
from jaxtrain.planner.workload import Workload

_KERNELS = 15
"""The kernels of a layer in a decode step."""


class _Sizes(NamedTuple):
    """The sampler on one device."""

    weights: float
    """The bytes of its copy of the weights."""
    gathered: float
    """The bytes of weights that a decode step reads."""
    slots: int
    """The sequences that run at a time."""
    sequence: float
    """The bytes of the KV cache that one holds at its longest."""
    waiting: int
    """The sequences of its replica."""


def most_tokens(config: Config) -> int:
    """The most tokens that are sampled for a sequence, or 0 in a run that samples none."""
    section = config.grpo or config.distill
    return min((section and section.max_tokens) or 0, config.data.seq_len)


class Sampling:
    """The sampler takes the devices between two steps, beside the weights and the optimizer."""

    def __init__(self, work: Workload, machine: Hardware, gpu: Gpu) -> None:
        self._work, self._machine, self._room = work, machine, gpu.usable_bytes
        self._geometry = ON_CPU if gpu.target.platform == "cpu" else ON_ACCELERATOR
        self._pages = cache(self._page_bytes)

    def bytes(self, choice: Choice, state: float) -> Bytes:
        """What it adds to a device on which the state takes so many bytes."""
        sizes = self._sizes(choice, state)
        geometry, pages = replace(self._geometry, slots=sizes.slots), self._pages(choice.grid)
        tokens = (sizes.slots + 1) * round_up(self._work.config.data.seq_len, geometry.page_size)
        wanted = sum(pages[reach] * n for reach, n in geometry.pool_sizes(pages, tokens).items())
        left = max(CACHE_SHARE * (self._room - state - sizes.weights), 2 * sizes.sequence)
        return {"sampler's weights": sizes.weights, "KV cache": min(wanted, left)}

    def seconds(self, choice: Choice, state: float) -> float:
        """Its share of a step, if every completion is as long as it may be."""
        work, machine, grid = self._work, self._machine, choice.grid
        sizes, config, length = self._sizes(choice, state), work.config, most_tokens(work.config)
        flops = work.forward_flops / (grid.tensor * grid.context)
        filled = 1 - length / config.data.seq_len / 2
        reading = machine.memory(sizes.gathered + sizes.slots * sizes.sequence * filled)
        token = max(reading, machine.compute(sizes.slots * flops, config.train.dtype, MATMUL))
        stream = sizes.slots * work.model.dim * work.width
        exchanges = 4 * machine.gather(grid, ("tensor",), stream)
        token += work.layers * (_KERNELS * LAUNCH_SECONDS + exchanges)
        if sizes.gathered > sizes.weights:
            token += machine.gather(grid, ("fsdp", "data"), sizes.gathered, work.layers)
        prompts = sizes.waiting * config.train.batch_size / config.train.sequences
        prefill = prompts * (config.data.seq_len - length) * flops
        seconds = math.ceil(sizes.waiting / sizes.slots) * length * token
        seconds += machine.compute(prefill, config.train.dtype, MATMUL)
        share = config.distill.on_policy if config.distill else 1
        return seconds * share / (config.grpo.updates if config.grpo else 1)

    def _sizes(self, choice: Choice, state: float) -> _Sizes:
        work, grid, train = self._work, choice.grid, self._work.config.train
        room, parts = self._room - state, {"first": 1, "layer": work.layers, "last": 1}
        shares = [(work.share(part, grid), count) for part, count in parts.items()]
        split = sum(count * share.cast for share, count in shares)
        gathered = sum(n * s.cast * s.whole_matrices / s.matrices for s, n in shares if s.matrices)
        weights = gathered if 2 * gathered <= room else split
        replicas = grid.shards("rows") * (grid.pipeline if weights == gathered else 1)
        waiting = math.ceil(train.batch_size / replicas) * train.sequences // train.batch_size
        pages, length = self._pages(grid).items(), work.config.data.seq_len
        sequence = sum(size * self._geometry.pages_of(reach, length) for reach, size in pages)
        fitting = int(CACHE_SHARE * (room - weights) / sequence) - 1
        slots = max(1, min(self._geometry.slots, waiting, fitting))
        return _Sizes(weights, gathered, slots, sequence, waiting)

    def _page_bytes(self, grid: Grid) -> dict[int, float]:
        """The bytes on a device of one page of each reach, in all its layers."""
        sizes = defaultdict[int, float](float)
        for reach, page in self._work.cache_pages(self._geometry.page_size):
            axes = zip(page.shape, page.names, strict=False)
            shards = math.prod(math.gcd(size, grid.shards(name)) for size, name in axes)
            sizes[reach] += math.prod(page.shape) * jnp.dtype(page.dtype).itemsize / shards
        return sizes
