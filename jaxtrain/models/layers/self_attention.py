"""Causal self-attention on projected heads: by flash attention kernels, or on the KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxtrain.core.batch import PADDING
from jaxtrain.models.layers.context import Context
from jaxtrain.models.layers.dropout import dropout
from jaxtrain.models.layers.kv_cache import ALL_TOKENS, CacheSpec, KVCache
from jaxtrain.models.layers.linear import Linear
from jaxtrain.models.layers.mixer import SequenceMixer, replicated_kv_heads
from jaxtrain.models.layers.weights import weight
from jaxtrain.parallel.context_attention import STRATEGIES, Sinks, all_gather_kv
from jaxtrain.parallel.rules import constrain, mesh_axes, per_device, shards, spec
from kernels_pallas import paged_attention as paged
from kernels_pallas.attention import Mask, attention
from kernels_pallas.softmax import capped

Projected = tuple[jax.Array, jax.Array, jax.Array]
"""Queries, keys and values, `[tokens, heads, features]`."""

_HEAD_AXES = ("batch", None, "heads", None)
_POOL_NAMES = {"pages": "rows", "heads": "heads", "tokens": "sequence"}
_POOL_AXES = [tuple(map(_POOL_NAMES.get, axes)) for axes in paged.POOL_AXES]


def effective_window(window: int | None, length: int) -> int | None:
    """The sliding window, or None if it covers the sequence, which spares the kernels work."""
    return window if window and window < length else None


def windowed(mask: Mask, offsets: jax.Array, window: int | None, is_chunked: bool) -> Mask:
    """A causal document mask with a layer's window. `offsets` are as in `Context`.

    To the kernels each chunk is a document, whose id is the index of its first token.
    """
    if not (window and is_chunked):
        return replace(mask, window=window)
    index = jnp.arange(offsets.shape[1]) if mask.q_positions is None else mask.q_positions
    ids = jnp.where(mask.q_segments == PADDING, PADDING, index - offsets % window)
    return replace(mask, window=window, q_segments=ids, kv_segments=ids)


class SelfAttention(SequenceMixer):
    """Softmax attention, with a KV cache and context parallelism. Subclasses project.

    Args:
      soft_cap: a score `s` becomes `soft_cap * tanh(s / soft_cap)`.
      has_sinks: each head learns a score that takes a share of the softmax and adds no value.
      is_chunked: a window, if the layer has one, does not slide. Documents are cut into chunks
        of that size, and a token sees its own chunk.
    """

    out: Linear

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        kv_dims: Sequence[int],
        scale: float,
        dropout: float,
        *,
        soft_cap: float | None = None,
        has_sinks: bool = False,
        is_chunked: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.kv_dims = heads, kv_heads, kv_dims
        self.scale, self.dropout, self.soft_cap = scale, dropout, soft_cap
        self.is_chunked = is_chunked
        self.sinks = nnx.data(weight(jnp.zeros(heads, jnp.float32), "heads") if has_sinks else None)

    def mix(self, projected: Projected, context: Context, site: jax.Array | int) -> jax.Array:
        """With a KV cache, keys and values may be None: another layer has appended its own."""
        q, k, v = jax.tree.map(context.by_sequence, projected)
        sinks = None if self.sinks is None else self.sinks[...].astype(jnp.float32)
        if cache := context.cache:
            mixed = self._attend_to_cache(q, k, v, sinks, cache, context.execution.paged_attention)
            return mixed.reshape(len(projected[0]), -1)

        execution, heads, ids = context.execution, spec(*_HEAD_AXES), spec("batch", None)
        devices = execution.context_parallel.devices
        window = effective_window(self.window, k.shape[1] * devices)
        mask = windowed(context.mask, context.offsets, window, self.is_chunked)
        if self.dropout and context.dropout_keys is not None:
            if devices > 1:
                k, v, mask = per_device(all_gather_kv, *[(heads, heads, ids)] * 2)(k, v, mask)
            drop = partial(dropout, rate=self.dropout, keys=context.dropout_keys, site=site)
            mixed = self._attend_with_dropout(q, k, v, mask, sinks, drop)
        else:
            strategy = str(execution.context_strategy)
            attend = STRATEGIES[strategy].attend if devices > 1 else attention
            options: dict[str, Any] = {"scale": self.scale, "soft_cap": self.soft_cap}

            def kernel(qkv: Projected, mask: Mask, sinks: Sinks) -> jax.Array:
                return attend(*qkv, mask, sinks=sinks, backend=execution.attention, **options)

            mixed = per_device(kernel, (heads, ids, spec("heads")), heads)((q, k, v), mask, sinks)
        return mixed.reshape(len(projected[0]), -1)

    def output(self, mixed: jax.Array) -> jax.Array:
        return self.out(mixed)

    @property
    def reach(self) -> int:
        return self.window or ALL_TOKENS

    def cache_specs(self, pages: int, page_size: int, dtype: DTypeLike) -> list[CacheSpec]:
        shapes = paged.pool_shapes(
            pages, page_size, replicated_kv_heads(self.kv_heads), *self.kv_dims
        )
        return [
            CacheSpec(shape, dtype, names) for shape, names in zip(shapes, _POOL_AXES, strict=True)
        ]

    def paged_call(self, page_size: int, dtype: str) -> paged.Call:
        """One device's call of the paged attention kernel, on the ambient mesh."""
        heads, kv_heads = (
            n // shards("heads") for n in (self.heads, replicated_kv_heads(self.kv_heads))
        )
        (key_dim, value_dim), page_size = self.kv_dims, page_size // shards("sequence")
        sizes = (heads, kv_heads, key_dim, value_dim, page_size)
        return paged.Call(*sizes, dtype, has_sinks=self.sinks is not None, **self._paged_options())

    def _paged_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("window", "is_chunked", "scale", "soft_cap")}

    def _attend_to_cache(
        self, q: jax.Array, k: jax.Array, v: jax.Array, sinks: Sinks, cache: KVCache, backend: str
    ) -> jax.Array:
        """Appends to the cache, and attends to it. The context axis splits every page."""
        axes = mesh_axes("sequence")
        options: dict[str, Any] = self._paged_options() | {"axis_name": axes, "backend": backend}

        def attend(qkv: Projected, sinks: Sinks, pools: list[jax.Array], by_row: tuple) -> tuple:
            (q, k, v), (keys, values), (rows, horizons) = qkv, pools, by_row
            if k is not None:
                keys, values = paged.append(keys, values, k, v, *rows, axis_name=axes)
            mixed = paged.paged_attention(
                q, keys, values, *rows, sinks=sinks, horizons=horizons, **options
            )
            return mixed, [keys, values]

        heads, pools = spec("rows", None, "heads", None), [spec(*names) for names in _POOL_AXES]
        sharded = per_device(attend, (heads, spec("heads"), pools, spec("rows")), (heads, pools))
        mixed, cache.pools = sharded((q, k, v), sinks, cache.pools, (cache.rows, cache.horizons))
        return mixed

    def _attend_with_dropout(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, sinks: Sinks, drop: Callable
    ) -> jax.Array:
        """Attention with dropout on its probabilities. No kernel has that, so all are formed."""
        (batch, length, heads, _), keys = q.shape, k.shape[1]
        k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
        products = jnp.einsum("bqhd,bkhd->bqhk", q, k, preferred_element_type=jnp.float32)
        visible, lowest = mask.dense(batch, length, keys)[:, :, None], jnp.finfo(jnp.float32).min
        scores = jnp.where(visible, capped(self.scale * products, self.soft_cap), lowest)
        weights = jax.nn.softmax(scores)
        if sinks is not None:
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1) - sinks)[..., None]
        kept = constrain(drop(weights.reshape(-1, heads, keys)), "batch", "heads", None)
        return jnp.einsum("bqhk,bkhd->bqhd", kept.reshape(weights.shape).astype(v.dtype), v)
