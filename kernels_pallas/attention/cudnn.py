"""NVIDIA's fused attention, through `jax.nn.dot_product_attention`.

cuDNN knows causal masks and causal windows, and on a B200 it is given packed documents by `ragged`.
Any other mask reaches it as a dense bias.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from kernels_pallas.attention import ragged
from kernels_pallas.attention.call import Call
from kernels_pallas.attention.flash import RESIDUALS
from kernels_pallas.attention.mask import Mask
from kernels_pallas.target import Target

_MAX_BIAS_ELEMENTS = 2**30

Kernel = Callable[..., jax.Array]


def why_not(call: Call, target: Target) -> str | None:
    if not target.is_nvidia:
        return f"it needs an NVIDIA GPU, and the device is {target.kind}"
    if call.dtype not in ("bfloat16", "float16"):
        return f"it needs bfloat16 or float16, and the inputs are {call.dtype}"
    if call.needs_lse:
        return "its log-sum-exp is not differentiable"
    if call.soft_cap is not None or call.has_sinks:
        return f"JAX's interface to it takes no {'sinks' if call.has_sinks else 'soft cap'}"
    widest = 256 if target.is_hopper else 128
    if call.head_dim != call.value_dim or call.head_dim % 8 or call.head_dim > widest:
        return (
            f"it needs equal head and value dims that are a multiple of 8 up to {widest}, "
            f"and they are {call.head_dim} and {call.value_dim}"
        )
    if ragged.serves(call, target):
        return None if ragged.room(call) > 1 else "it would need a workspace of more than 8 GiB"
    if not _knows_mask(call):
        if call.q_len % 2 or call.kv_len % 2:
            return f"this mask needs even lengths, and they are {call.q_len} and {call.kv_len}"
        if call.batch * call.q_len * call.kv_len > _MAX_BIAS_ELEMENTS:
            return "it would take this mask as a dense bias of more than 2 GiB"
    return None


def workspace(call: Call, target: Target) -> int:
    """The bytes that it may take for the mask: a dense bias, or room for each document."""
    is_ragged = ragged.serves(call, target)
    return ragged.workspace(call) if is_ragged else 2 * call.batch * call.q_len * call.kv_len


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    scale: float,
    soft_cap: None = None,
    sinks: None = None,
    *,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> tuple[jax.Array, None]:
    """The output, and no log-sum-exp. "xla" runs the same translation of the mask with no GPU."""
    assert soft_cap is None and sinks is None, "why_not refuses these"
    call = Call.of(q, k, v, mask)
    if ragged.serves(call, Target.current()):
        return ragged.attend(q, k, v, mask, scale), None
    visible = sees_any = window = None
    if not _knows_mask(call):
        visible = mask.dense(call.batch, call.q_len, call.kv_len)
        sees_any = visible.any(-1, keepdims=True)
        # An empty softmax is NaN there. Such a query sees everything, and is zeroed below.
        visible = (visible | ~sees_any)[:, None]
    elif call.window is not None:
        window = (call.window - 1, 0)
    kernel = partial(
        jax.nn.dot_product_attention,
        scale=scale,
        is_causal=call.causal and _is_square(call),
        local_window_size=window,
        implementation=implementation,
    )
    out = _with_named_residuals(kernel, q, k, v, visible)
    return out if sees_any is None else jnp.where(sees_any[..., None], out, 0), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_named_residuals(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None
) -> jax.Array:
    """JAX names nothing that cuDNN's backward pass reads, so remat would repeat the forward one."""
    return kernel(q, k, v, mask=visible)


def _forward(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None
) -> tuple[jax.Array, Callable[[jax.Array], tuple]]:
    out, pull_back = jax.vjp(partial(kernel, mask=visible), q, k, v)
    named, (batch, q_len, heads, _) = checkpoint_name(out, RESIDUALS), q.shape

    def name(residual: jax.Array) -> jax.Array:
        """The kernel's results are the output and the log-sum-exp. The rest are its operands."""
        if residual.shape == (batch, heads, q_len):
            return checkpoint_name(residual, RESIDUALS)
        return named if residual is out else residual

    return named, jax.tree.map(name, pull_back)


_with_named_residuals.defvjp(_forward, lambda _, pull_back, dout: (*pull_back(dout), None))


def _is_square(call: Call) -> bool:
    return call.q_len == call.kv_len and not (call.positions or call.ahead)


def _knows_mask(call: Call) -> bool:
    return not call.segments and (_is_square(call) if call.causal else call.window is None)
