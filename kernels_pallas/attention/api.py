"""Checks a call and hands it to a back end."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from kernels_pallas.attention import cudnn, mosaic, portable, reference
from kernels_pallas.attention.call import Call
from kernels_pallas.attention.mask import Mask
from kernels_pallas.choice import choose
from kernels_pallas.target import Target


class Backend(NamedTuple):
    """`attend` takes the arguments of `reference.attend`, for a call that `why_not` accepts."""

    attend: Callable[..., tuple]
    why_not: Callable[[Call, Target], str | None] = lambda call, target: None
    as_for: Callable[[Call], dict[str, object]] = lambda call: {}
    """The keywords of `attend` by which a smaller call takes the kernels that this one would."""
    sees_ahead: bool = False
    """Whether `attend` honours `Mask.q_ahead`. One that did not would silently stay causal."""

    def obstacle(self, call: Call, target: Target) -> str | None:
        if call.ahead and not self.sees_ahead:
            return "its causal mask lets no query see ahead, as a picture's tokens do"
        return self.why_not(call, target)


BACKENDS = {
    "mosaic": Backend(
        mosaic.attend, mosaic.why_not, lambda call: {"sized_as": call}, sees_ahead=True
    ),
    "cudnn": Backend(cudnn.attend, cudnn.why_not),
    "portable": Backend(portable.attend, sees_ahead=True),
    "reference": Backend(reference.attend, sees_ahead=True),
}
"""In order of preference. The reference forms every score, so it runs only by name."""


def eligible_backends(call: Call) -> list[str]:
    """The back ends that can serve `call` on the ambient mesh's devices, the preferred first."""
    target = Target.current()
    return [
        name
        for name, backend in BACKENDS.items()
        if name != "reference" and backend.obstacle(call, target) is None
    ]


def resolve_backend(name: str, call: Call) -> str:
    """`name`, or for "auto" the first that is eligible. Raises if `name` cannot serve `call`."""
    target = Target.current()
    return choose(
        "attention", name, {each: b.obstacle(call, target) for each, b in BACKENDS.items()}
    )


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`softmax(scale * q @ k.T) @ v` over the pairs that `mask` leaves visible.

    This works on one device's arrays: on a mesh, call it inside `jax.shard_map`.

    Args:
      q: `[batch, q_len, heads, head_dim]`.
      k: `[batch, kv_len, kv_heads, head_dim]`. Head `h` reads `h // (heads // kv_heads)`.
      v: `[batch, kv_len, kv_heads, value_dim]`.
      mask: by default every query sees every key.
      scale: by default `head_dim ** -0.5`.
      soft_cap: a scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`, as in Gemma 2.
      sinks: float32 `[heads]`, finite and differentiable, as in gpt-oss. Each is the score of one
        more key, which all its head's queries see and whose value is 0. It is not scaled or capped.
      backend: "mosaic", "cudnn", "portable" or "reference". "auto" is the first that is
        eligible; `choose_backend` measures instead.

    Returns:
      `[batch, q_len, heads, value_dim]`, which is 0 for a query that sees nothing.
    """
    return _dispatch(q, k, v, mask, scale, soft_cap, sinks, backend, needs_lse=False)[0]


def attention_with_lse(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """As `attention`, and the scores' log-sum-exp, by which results over parts of the keys merge.

    The log-sum-exp is float32 `[batch, heads, q_len]`, differentiable, and -inf for a query
    that sees nothing. It counts the sinks, so give those to one part alone.
    """
    return _dispatch(q, k, v, mask, scale, soft_cap, sinks, backend, needs_lse=True)


def _dispatch(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask | None,
    scale: float | None,
    soft_cap: float | None,
    sinks: jax.Array | None,
    backend: str,
    needs_lse: bool,
) -> tuple:
    mask = mask or Mask()
    call = Call.of(q, k, v, mask, needs_lse, soft_cap, sinks)
    scale = call.head_dim**-0.5 if scale is None else float(scale)
    return BACKENDS[resolve_backend(backend, call)].attend(q, k, v, mask, scale, soft_cap, sinks)
