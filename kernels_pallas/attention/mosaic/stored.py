"""When the backward pass stores the scores' gradient, and how much room that takes.

dQ needs that gradient, which the dK/dV kernel has just formed. Forming it again takes two matmuls.
Storing it takes 2 bytes to write and 2 to read for each score, in tiles that one thread block
writes and one reads, so no block waits for another and every sum keeps its order.

By an H100's published rates, the two matmuls and dQ's own take 1.3 µs of an SM for 128 × 64 scores
at dim 128, and reading those 0.75 µs. At dim 64 the matmuls take 0.65 µs, and nothing is gained.
"""

import numpy as np

from kernels_pallas.attention.call import Call
from kernels_pallas.attention.mosaic.tiles import padded_dims
from kernels_pallas.tuned import Tune, tuned

TILE = 128
"""The keys and the queries of a tile that is stored whole or not at all."""
_DIMS = ((128, 128), (192, 128))
_MOST_BYTES = 9 * 2**28
"""2.25 GiB: enough for 32 heads on one causal sequence of 8,192 tokens."""


def fits(call: Call) -> bool:
    """Whether it can pay, and has room. With a soft cap, dK and dV have no registers to spare."""
    return padded_dims(call) in _DIMS and call.soft_cap is None and size(call) <= _MOST_BYTES


def is_chosen(call: Call, tune: Tune = tuned) -> bool:
    """Whether this call stores it, on Hopper."""
    return fits(call) and tune(choice_name(call), ["stored", "twice"]) == "stored"


def choice_name(call: Call) -> str:
    """What a `Tune` is asked: whether the scores' gradient is "stored", or formed "twice"."""
    head_dim, value_dim = padded_dims(call)
    return f"flash_attention_backward {head_dim}x{value_dim}"


def size(call: Call) -> int:
    """The bytes that are set aside. Only tiles that the documents leave visible are touched."""
    return call.batch * call.heads * int(most_visits(call).sum()) * TILE * TILE * 2


def most_visits(call: Call) -> np.ndarray:
    """For each tile of keys, the most tiles of queries that it visits, whatever the mask's ids."""
    keys, queries = (np.arange(0, length, TILE) for length in (call.kv_len, call.q_len))
    behind = queries - keys[:, None]
    may_see = np.ones(behind.shape, bool)
    if call.causal and not (call.positions or call.ahead):
        may_see &= behind >= 0
    if call.window is not None and not call.positions:
        may_see &= (behind if call.causal else np.abs(behind)) - (TILE - 1) < call.window
    return np.maximum(may_see.sum(1), 1)  # Keys that no query sees visit one too: see `Visits`.
