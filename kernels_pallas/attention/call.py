"""Everything static about one attention call: what a back end needs to accept or refuse it."""

from dataclasses import dataclass

import jax

from kernels_pallas.attention.mask import Mask
from kernels_pallas.softmax import check_softmax


@dataclass(frozen=True)
class Call:
    """The shapes on one device, the dtype, and which parts of the mask and softmax are in use."""

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    causal: bool = False
    window: int | None = None
    segments: bool = False
    positions: bool = False
    needs_lse: bool = False
    soft_cap: float | None = None
    has_sinks: bool = False
    ahead: bool = False

    @classmethod
    def of(
        cls,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: Mask,
        needs_lse: bool = False,
        soft_cap: float | None = None,
        sinks: jax.Array | None = None,
    ) -> "Call":
        """Describes a call, and raises `ValueError` if its arguments do not fit together."""
        _check_operands(q, k, v)
        _check_mask(mask, batch=q.shape[0], q_len=q.shape[1], kv_len=k.shape[1])
        check_softmax(soft_cap, sinks, heads=q.shape[2])
        return cls(
            batch=q.shape[0],
            q_len=q.shape[1],
            kv_len=k.shape[1],
            heads=q.shape[2],
            kv_heads=k.shape[2],
            head_dim=q.shape[3],
            value_dim=v.shape[3],
            dtype=q.dtype.name,
            causal=mask.causal,
            window=mask.window,
            segments=mask.q_segments is not None,
            positions=mask.q_positions is not None,
            needs_lse=needs_lse,
            soft_cap=soft_cap,
            has_sinks=sinks is not None,
            ahead=mask.q_ahead is not None,
        )


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    found = f"found q {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4 or 0 in (*q.shape, *k.shape, *v.shape):
        raise ValueError(f"q, k and v must be non-empty [batch, length, heads, dim]; {found}")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
        raise ValueError(f"q and k must share batch and dim, k and v all but dim; {found}")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"the key heads must divide the query heads; {found}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype; found {q.dtype}, {k.dtype}, {v.dtype}")


def _check_mask(mask: Mask, batch: int, q_len: int, kv_len: int) -> None:
    if mask.window is not None and mask.window < 1:
        raise ValueError(f"window must be at least 1, or None; found {mask.window}")
    for part in ("segments", "positions"):
        pair = (getattr(mask, f"q_{part}"), getattr(mask, f"kv_{part}"))
        found = [None if x is None else (x.shape, x.dtype.name) for x in pair]
        expected = [((batch, q_len), "int32"), ((batch, kv_len), "int32")]
        if found not in (expected, [None, None]):
            raise ValueError(f"q_{part} and kv_{part} must be {expected} or None; found {found}")
    if (ahead := mask.q_ahead) is None:
        return
    if not mask.causal:
        raise ValueError("q_ahead widens a causal mask; set causal=True, or leave it out")
    if (given := (ahead.shape, ahead.dtype.name)) != expected[0]:
        raise ValueError(f"q_ahead must be {expected[0]} or None; found {given}")
