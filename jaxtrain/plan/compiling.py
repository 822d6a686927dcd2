"""Compiles the real step for a mesh, whose devices need not be there, and reads its memory."""

from collections import Counter
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxtrain.batch import TextBatch
from jaxtrain.build import build_step
from jaxtrain.config import Config
from jaxtrain.parallel.shelves import ShelvedShape
from jaxtrain.plan.rehearsal import Rehearsal, Wings, device_peak
from jaxtrain.stages.step import StagedStep
from jaxtrain.stages.streamed import StreamedStep


class Compiled(NamedTuple):
    peaks: list[int]
    """Bytes on a device of each rank."""
    programs: Counter[jax.stages.Compiled]
    """How often each runs in a step, over all ranks."""


def compile_config(config: Config, mesh: Mesh, options: dict[str, Any], **parts: Any) -> Compiled:
    """`parts` are those of `build_step`."""
    # A sharding on absent devices loses its kind of memory, and one on an abstract mesh does not.
    of_state: Any = mesh.abstract_mesh if config.memory.offload_optimizer else mesh
    step = build_step(config, of_state, **parts)
    rows, seq_len = config.train.batch_size, config.data.seq_len
    batch = TextBatch.abstract(rows, seq_len, step.batch_sharding.update(mesh=mesh))
    return compile_step(step, batch, options)


def compile_step(step: Any, batch: Any, options: dict[str, Any]) -> Compiled:
    if not isinstance(step, StagedStep):
        program = step.lower(batch).compile(options)
        return Compiled([device_peak(program)], Counter([program]))
    rehearsal = Rehearsal(step.fabric.whole, step.fabric.lane_axes, options)
    step = step.on(rehearsal, *[Wings(rehearsal)] * isinstance(step, StreamedStep))  # type: ignore[attr-defined]

    def made(like: Any) -> Any:
        return like if isinstance(like, ShelvedShape) else rehearsal.make(like)

    step(*jax.tree.map(made, (step.shapes, batch)))
    return Compiled(rehearsal.peaks, rehearsal.runs)
