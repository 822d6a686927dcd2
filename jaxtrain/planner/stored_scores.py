"""The memory of attention's backward pass on Hopper, where it stores the scores' gradient."""

from dataclasses import replace
from functools import cache

from jaxtrain.models.decoder_config import AttentionShape
from jaxtrain.planner.choice import Choice
from jaxtrain.planner.workload import Workload
from kernels_pallas.attention import Call
from kernels_pallas.attention.mosaic import stored


def stored_score_bytes(work: Workload, choice: Choice) -> int:
    """The most that a layer stores. `context` is taken to split the heads, as in Ulysses."""
    grid, length = choice.grid, work.config.data.seq_len
    rows = work.tokens(choice) * grid.context // length
    sizes = (rows, length, max(work.model.heads // grid.tensor // grid.context, 1))
    layers = set(work.attention) if work.width == 2 else ()
    ahead = bool(work.vision and work.vision.two_way)
    return max((_bytes(layer, *sizes, grid.context > 1, ahead) for layer in layers), default=0)


@cache
def _bytes(
    layer: AttentionShape, rows: int, length: int, heads: int, positions: bool, ahead: bool
) -> int:
    shapes = (rows, length, length, heads, heads, layer.key_dim, layer.value_dim)
    call = Call(*shapes, "bfloat16", True, layer.window, True, positions, soft_cap=layer.soft_cap)
    call = replace(call, ahead=ahead)
    return stored.size(call) if stored.fits(call) else 0
