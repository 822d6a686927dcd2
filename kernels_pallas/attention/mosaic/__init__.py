"""Flash attention in Pallas Mosaic GPU: with wgmma on Hopper, and `mma.sync` on other GPUs.

The kernels are checked in the Pallas interpreter and compiled for A100s, H100s and B200s. They have
not run on a GPU. They are imported on first use, because Pallas is slow to import.
"""

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from kernels_pallas import hopper
from kernels_pallas.attention import blocks, flash
from kernels_pallas.attention.call import Call
from kernels_pallas.attention.mask import Mask
from kernels_pallas.attention.mosaic import stored
from kernels_pallas.attention.mosaic.scoring import Scoring
from kernels_pallas.attention.mosaic.tiles import MMA_TILES, TILINGS, padded_dims, tiles_of
from kernels_pallas.target import Target
from kernels_pallas.tuned import Tune, tuned

if TYPE_CHECKING:
    from kernels_pallas.attention.mosaic.launch import Interpret


def why_not(call: Call, target: Target) -> str | None:
    """Why these kernels cannot serve the call, or None if they can."""
    if not (target.is_hopper or _takes_mma(target)):
        return f"it needs an NVIDIA GPU, Ampere or newer; found {target.kind}"
    if reason := hopper.why_not_in_mosaic(call.dtype):
        return reason
    served = TILINGS if target.is_hopper else MMA_TILES
    if (dims := padded_dims(call)) not in served:
        return f"it needs head and value dims of {' or '.join(map(str, served))}; found {dims}"
    return None


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    *,
    tune: Tune = tuned,
    sized_as: Call | None = None,
) -> flash.Outputs:
    """`reference.attend`, differentiable, for a call that `why_not` accepts.

    With `sized_as` it takes the kernels that that call would, so that a small one can check them.
    """
    ahead, back = (partial(each, soft_cap=soft_cap, tune=tune) for each in (forward, backward))
    return flash.attend(ahead, partial(back, sized_as=sized_as), q, k, v, mask, scale, sinks)


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    soft_cap: float | None = None,
    *,
    interpret: "Interpret" = False,
    tune: Tune = tuned,
) -> flash.Outputs:
    """A `flash.Forward`.

    `interpret`, True or a `plgpu.InterpretGPUParams`, runs it on the CPU, from JAX 0.12.1.
    """
    from kernels_pallas.attention.mosaic import kernel_forward, mma_kernels

    call, (sign, size) = Call.of(q, k, v, mask), _sign_and_size(scale)
    q, k, v = _padded(call, q, k, v)
    operands = (q if sign == 1 else q * sign, k, v, mask, Scoring(size, soft_cap))
    if _takes_mma(target := Target.current()):
        out, lse = mma_kernels.out_and_lse(*operands, target, interpret)
    else:
        tiles = tiles_of("forward", q.shape[3], v.shape[3], soft_cap is not None, tune)
        out, lse = kernel_forward.out_and_lse(*operands, tiles, interpret)
    return out[..., : call.value_dim], lse


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    dout: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    soft_cap: float | None = None,
    *,
    interpret: "Interpret" = False,
    tune: Tune = tuned,
    sized_as: Call | None = None,
) -> flash.Gradients:
    """A `flash.Backward`. It uses no atomics, so its sums are always taken in the same order."""
    from kernels_pallas.attention.mosaic import kernel_dkv, kernel_dq, kernel_dq_stored, mma_kernels

    call = Call.of(q, k, v, mask, soft_cap=soft_cap)
    q, k, v, dout = _padded(call, q, k, v, dout)
    variant = (q.shape[3], v.shape[3], soft_cap is not None)
    sign, size = _sign_and_size(scale)
    # A query that sees nothing has scores of -inf, and taking an lse of -inf from those gives NaN.
    lse = jnp.where(jnp.isneginf(lse), 0.0, lse)
    operands = (q if sign == 1 else q * sign, k, v, mask, dout, lse, delta, Scoring(size, soft_cap))
    if _takes_mma(target := Target.current()):
        dq, dk, dv = mma_kernels.gradients(*operands, target, interpret)
    elif stored.is_chosen(sized_as or call, tune):
        tiles = tiles_of("dkv", *variant, tune)
        dq, dk, dv = kernel_dq_stored.gradients(*operands, tiles, interpret)
    else:
        dq = kernel_dq.q_gradient(*operands, tiles_of("dq", *variant, tune), interpret)
        dk, dv = kernel_dkv.kv_gradients(*operands, tiles_of("dkv", *variant, tune), interpret)
    dq = dq if sign == 1 else dq * sign
    return dq[..., : call.head_dim], dk[..., : call.head_dim], dv[..., : call.value_dim]


def _padded(call: Call, *operands: jax.Array) -> tuple[jax.Array, ...]:
    """Each pass pads for itself, so that what is saved between them keeps its own size."""
    if (dims := padded_dims(call)) == (call.head_dim, call.value_dim):
        return operands
    return tuple(blocks.pad(x, 3, dims[0]) for x in operands)


def _takes_mma(target: Target) -> bool:
    """Ampere and Blackwell have no wgmma."""
    return target.is_ampere or target.has_block_scaling


def _sign_and_size(scale: float) -> tuple[int, float]:
    """Splits a scale into 1, -1 or 0, which multiplies q exactly, and a positive float32."""
    if abs(scale) < float(jnp.finfo(jnp.float32).tiny):
        return 0, 1.0
    return (1 if scale > 0 else -1), abs(float(scale))
