"""Compiles the real step for a mesh, which may be compile-only, and reads its peak memory."""

from collections import Counter
from typing import Any, NamedTuple, cast

import jax
from jax.sharding import Mesh
from jax.stages import CompilerOptions

from jaxtrain.config import Config
from jaxtrain.config.build import build_abstract_state, build_step
from jaxtrain.config.sampler import rollout_engine
from jaxtrain.config.text_batches import abstract_text
from jaxtrain.core.batch import Batch
from jaxtrain.core.types import Shape
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.mtp import without_mtp
from jaxtrain.parallel.offload import OffloadedShape, fullest_device_bytes
from jaxtrain.planner.dry_run import DryRun, FakeOffload, device_peak
from jaxtrain.training.pipeline.staged import StagedEngine
from jaxtrain.training.step import Step


class Compiled(NamedTuple):
    peaks: list[int]
    """Bytes on a device of each rank."""
    programs: Counter[jax.stages.Compiled]
    """How often each runs in a step, over all ranks."""


def compile_config(
    config: Config, mesh: Mesh, options: CompilerOptions, batch: Batch | None = None, **parts: Any
) -> Compiled:
    """Compiles the step for a batch's shapes, by default text. `parts` go to `build_step`."""
    # A sharding loses its memory kind on compile-only devices, and keeps it on an abstract mesh.
    of_state: Any = mesh.abstract_mesh if config.memory.offload_optimizer else mesh
    step = build_step(config, of_state, **parts)
    batch = batch or abstract_text(config, config.train.sequences)
    sharding = step.batch_sharding.update(mesh=mesh)
    return compile_step(step, jax.tree.map(lambda x: x.update(sharding=sharding), batch), options)


def compile_sampler(config: Config, mesh: Mesh, options: CompilerOptions, room: int) -> int:
    """The peak bytes on a device with so much room, while it samples rollouts."""
    step = build_step(config, mesh.abstract_mesh if config.memory.offload_optimizer else mesh)
    held, model = fullest_device_bytes(step.shapes), build_abstract_state(config, mesh).model()
    engine = rollout_engine(cast(Decoder, without_mtp(model)), mesh, config, room - held)
    memories: list[Any] = [x.compile(options).memory_analysis() for x in engine.lower().values()]
    temporaries = max(memory.temp_size_in_bytes for memory in memories)
    return held + engine.weight_bytes + engine.cache_bytes + temporaries


def compile_step(step: Step, batch: Batch, options: CompilerOptions) -> Compiled:
    if not isinstance(engine := step.engine, StagedEngine):
        program = step.lower(batch).compile(options)
        return Compiled([device_peak(program)], Counter([program]))
    dry_run = DryRun(engine.mesh, engine.meshes.lane_axes, options)
    step = step.on(dry_run, FakeOffload(dry_run))

    def made(like: Shape) -> Shape:
        return like if isinstance(like, OffloadedShape) else dry_run.make(like)

    step(*jax.tree.map(made, (step.shapes, batch)))
    return Compiled(dry_run.peaks, dry_run.runs)
