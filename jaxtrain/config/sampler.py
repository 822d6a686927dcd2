"""Builds the engine that samples a run's rollouts."""

from collections.abc import Callable

from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation.rollouts import Demand, RolloutEngine
from kernels_pallas.paged_attention import Call


def rollout_engine(
    model: Decoder,
    mesh: Mesh,
    config: Config,
    memory: int,
    choose_backend: Callable[[list[Call]], str] = lambda calls: "auto",
) -> RolloutEngine:
    """The run's engine, with `memory` bytes on each device. The model may have only shapes."""
    prompts, routes = config.train.batch_size, bool(config.grpo and config.grpo.replay_routing)
    group_size, data = config.train.sequences // prompts, config.data
    demand = Demand(prompts, group_size, data.seq_len, routes, data.patches or 0)
    dtype = config.train.dtype
    return RolloutEngine(model, mesh, dtype, demand, memory, choose_backend=choose_backend)
