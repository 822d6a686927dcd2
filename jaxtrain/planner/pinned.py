"""How much pinned host memory a process may take, which XLA must be told before it starts.

XLA's pool grows by doubling, up to its limit, and never shrinks. So a limit near the need keeps a
run from pinning twice as much, and XLA's own 64 GiB would stop a large offload.
"""

import math

from jaxtrain.config import Config
from jaxtrain.config.schema import amend
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.memory import Rank, host_bytes, saved_bytes
from jaxtrain.planner.tower import saved_by_tower
from jaxtrain.planner.workload import Workload

_XLA_DEFAULT_GIB = 64
_HOST_SHARE = 0.9
_SLACK, _STAGING_GIB = 1.15, 8
"""Room for fragmentation of the pool, and for the batches and checkpoints that pass through it."""
_LARGE_VOCABULARY = 2**18
"""Stands in for a size that only the data will give."""


def pinned_limit_gib(config: Config | None, processes: int, host: int) -> int:
    """The limit for one of `processes`, on a host of `host` bytes. It starts no JAX back end.

    Where the need cannot be known yet, as under `mesh: auto`, the limit is most of the host.
    """
    limit = _HOST_SHARE * host / 2**30
    if config and config.is_decoder and not config.mesh.auto:
        limit = min(limit, _SLACK * offloaded_bytes(config, processes) / 2**30 + _STAGING_GIB)
    return max(_XLA_DEFAULT_GIB, math.ceil(limit))


def offloaded_bytes(config: Config, processes: int) -> float:
    """What one of `processes` keeps in pinned memory, by the planner's estimate."""
    memory, train = config.memory, config.train
    if not (memory.offload_optimizer or memory.offload_activations or memory.stream == "host"):
        return 0
    vocab_size = config.decoder.vocab_size or _LARGE_VOCABULARY
    config = amend(config, model={"vocab_size": vocab_size})
    if (vision := config.decoder.vision) and config.data.patches is None:  # All may be pictures.
        config = amend(config, data={"patches": vision.merge**2 * config.data.seq_len})
    work = Workload(config)
    # The whole run on one device, whose state and activations the processes then share out.
    whole = Choice(Grid(), remat=train.remat_policy, offload_optimizer=memory.offload_optimizer)
    state = host_bytes(work, whole, Rank(work.layers, held=0))
    for part, count in {"first": 1, "layer": work.layers, "last": 1}.items():
        if memory.stream == "host":
            share = work.share(part, Grid())
            state += count * (share.stored + share.moments + 4 * share.trained)
    saved = work.layers * saved_bytes(work, whole) + saved_by_tower(work, whole)
    activations = saved if memory.offload_activations else 0
    if memory.stream == "none" and not config.is_pipelined(config.mesh.pipeline):
        activations /= train.microbatch_count
    if config.mesh.data != 1:  # Each of a host's GPUs may then hold a copy of its own.
        return math.inf if state else activations / processes
    return (state + activations) / processes
