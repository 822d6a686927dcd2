"""What a vision tower and its projector add to a layout's memory and time, estimated.

A sequence's room for patches is taken to be full, of the largest pictures that the model takes.
"""

from functools import cache
from typing import NamedTuple

import jax

from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.parallel.mesh import AXES
from jaxtrain.planner import hardware
from jaxtrain.planner.choice import Choice, Grid
from jaxtrain.planner.hardware import Hardware
from jaxtrain.planner.workload import Workload
from jaxtrain.training.config import CHUNK_TOKENS
from kernels_pallas.attention import Call
from kernels_pallas.attention.mosaic import stored
from kernels_pallas.attention.mosaic.tiles import MMA_TILES, padded_dims


class _Sizes(NamedTuple):
    """A device's part of a microbatch. Widths are in elements for each of its patches."""

    call: Call
    patches: int
    stream: float
    inputs: float
    outputs: float
    """Those of a block's matmuls."""
    head_padding: float
    """The factor by which flash attention widens the heads."""


def saved_by_tower(work: Workload, choice: Choice) -> float:
    """The activation bytes of a microbatch that wait while the text model runs."""
    if not (vision := work.vision):
        return 0.0
    s, own = _sizes(work, vision, choice), work.pictures
    elements = own.passed_blocks * _saved_by_block(s, choice.remat)
    if own.backward:  # A merger's input, that normalised, its hidden layer, and that activated.
        elements += (1 + len(vision.deepstack_layers)) * 4 * s.stream
    features = vision.picture_format().features
    if own.passed_blocks == vision.depth:
        elements += vision.frames * features
    pixels = features * choice.grid.context * (1 if choice.is_pipelined else choice.microbatches)
    return s.patches * (elements * work.width * work.has_backward + pixels)


def in_tower(work: Workload, choice: Choice) -> float:
    """The temporary bytes of one of its blocks: in the backward pass, if that comes so far."""
    if not (vision := work.vision):
        return 0.0
    s = _sizes(work, vision, choice)
    block, heads = s.inputs + s.outputs, s.stream * s.head_padding
    if not (work.pictures.passed_blocks and work.has_backward):
        return s.patches * work.width * (block / 2 + 4 * heads)
    block = 1.75 * block - _saved_by_block(s, choice.remat)
    if choice.remat == "streamed":
        chunk = (work.config.train.chunk_tokens or CHUNK_TOKENS) * choice.grid.tensor
        block *= chunk / max(s.patches, chunk)
    gathered = 4 * s.stream * (choice.grid.context - 1)  # Keys, values and their gradients.
    scores = stored.size(s.call) if work.width == 2 and stored.fits(s.call) else 0
    return s.patches * work.width * (block + 8 * heads + gathered) + scores


def tower_seconds(
    work: Workload, vision: TowerConfig, choice: Choice, machine: Hardware
) -> tuple[float, float]:
    """A microbatch's seconds in its forward and in its backward pass."""
    s, own, grid = _sizes(work, vision, choice), work.pictures, choice.grid

    def computing(flops: float, share: float = hardware.MATMUL) -> float:
        return machine.compute(flops * s.patches / grid.tensor, s.call.dtype, share)

    mixing, stream = vision.mixing_flops(own.keys), s.patches * vision.dim * work.width
    is_fused = work.width == 2 and padded_dims(s.call) in MMA_TILES
    share = hardware.ATTENTION / s.head_padding if is_fused else hardware.UNFUSED_ATTENTION
    attention = computing(mixing, share)
    elementwise = machine.memory((s.inputs + s.outputs + 4 * s.stream) * s.patches * work.width)
    transfers = 4 * machine.gather(grid, ("tensor",), stream)
    transfers += machine.gather(grid, ("context",), 2 * stream / grid.tensor * grid.context)
    forward = computing(own.forward - vision.depth * mixing)
    forward += vision.depth * (attention + elementwise + transfers)
    backward = computing(own.backward - 2 * own.passed_blocks * mixing)
    backward += own.passed_blocks * (2.5 * attention + 2 * elementwise + transfers)
    if choice.remat in ("full", "streamed"):
        backward += forward * own.passed_blocks / max(vision.depth, 1)
    return forward, backward


def _saved_by_block(s: _Sizes, remat: str) -> float:
    saved = {"none": s.inputs + s.outputs, "selective": s.outputs + s.stream}
    return saved.get(remat, s.stream)


def _sizes(work: Workload, vision: TowerConfig, choice: Choice) -> _Sizes:
    grid, batch = choice.grid, work.batch_size // choice.microbatches
    call = _call(vision, grid, batch, work.config.data.patches, work.config.train.dtype)
    stream, hidden = vision.dim / grid.tensor, vision.mlp_dim / grid.tensor
    widths = (stream, 3 * stream + hidden, 5 * stream + hidden)
    return _Sizes(call, call.batch * call.q_len, *widths, padded_dims(call)[0] / call.head_dim)


@cache
def _call(vision: TowerConfig, grid: Grid, batch: int, patches: int, dtype: str) -> Call:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh(grid[: len(AXES)], AXES)):
        whole = vision.model_copy(update={"feature_layers": None})  # Even if it runs no block.
        return whole.attention_calls(batch, patches, dtype)[0]
