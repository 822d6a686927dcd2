"""An online softmax along a run of pages, which the TMA fetches by the page table.

Tiling: a thread block is one warpgroup. It has one KV head of one row, up to 64 of the queries that
meet that head, and one split of the pages that they see (Flash-Decoding; Dao et al., 2023). It
takes a page a step. Decoding fills few of wgmma's 64 rows, but waits for memory all the same. Rows
do not mix, so the others are neither loaded nor stored.

Shared memory, at dim 128: Q 16 KiB, 2 stages of a page's keys and values 64 KiB, and the float32
output 32 KiB, so two blocks share an SM, and one computes while the other waits. At dim 64 there
are 3 stages, and 72 KiB in all. Dims of (192, 128) take 136 KiB, and of 256 take 224.

Barriers: the warpgroup starts its own copies. It waits on `q_loaded` once, and on a slot's `loaded`
in each step. Both wgmmas have finished when a step ends, and only then is its slot filled again.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import hopper
from kernels_pallas.hopper import registers
from kernels_pallas.hopper.registers import LOG2_E, ROWS
from kernels_pallas.hopper.ring import Ref, divide, swizzled
from kernels_pallas.hopper.softmax import Softmax
from kernels_pallas.paged_attention.call import Call, extent
from kernels_pallas.paged_attention.pool import Sequences
from kernels_pallas.tuned import Tune

_QUERIES = 64
_LEAST_PAGES = 4
"""In a split of a full table. With fewer, a block's start and its output outweigh its pages."""


class _Shared(NamedTuple):
    q: Ref
    keys: Ref
    values: Ref
    out: Ref
    q_loaded: Ref
    loaded: Ref


def splits_for(call: Call, q_shape: tuple[int, ...], width: int, tune: Tune) -> int:
    """Decoding takes several blocks for each SM, since its rows are uneven and some are idle."""
    rows, kv_heads, queries, _ = q_shape
    name = f"paged_attention {call.head_dim}x{call.value_dim}"
    for_each_sm = tune(name, (8, 4, 2, 16)) if queries == call.group else 2
    splits = for_each_sm * hopper.sms() // (rows * kv_heads * pl.cdiv(queries, _QUERIES))
    return max(min(splits, width // _LEAST_PAGES), 1)


@partial(jax.jit, static_argnames=("call", "splits", "interpret"))
def attend(
    call: Call,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    sequences: Sequences,
    splits: int,
    interpret: plgpu.InterpretGPUParams | None,
) -> tuple[jax.Array, jax.Array]:
    """Each split's output and log-sum-exp."""
    rows, kv_heads, queries, _ = q.shape
    height, tiles = min(pl.cdiv(queries, 8) * 8, _QUERIES), pl.cdiv(queries, _QUERIES)
    q = jnp.pad(q, [(0, 0), (0, 0), (0, tiles * height - queries), (0, 0)])
    stages = 3 if call.head_dim == 64 else 2
    shared = _Shared(
        q=swizzled((_QUERIES, call.head_dim), q.dtype),
        keys=swizzled((stages, *keys.shape[2:]), q.dtype),
        values=swizzled((stages, *values.shape[2:]), q.dtype),
        out=swizzled((_QUERIES, call.value_dim), jnp.dtype("float32")),
        q_loaded=plgpu.Barrier(),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    )
    out, lse = plgpu.kernel(
        partial(_block, call, height),
        out_type=[
            jax.ShapeDtypeStruct((splits, *q.shape[:3], call.value_dim), jnp.float32),
            jax.ShapeDtypeStruct((splits, rows, kv_heads, tiles * _QUERIES), jnp.float32),
        ],
        scratch_types=[shared],
        grid=(splits * rows * kv_heads * tiles,),
        grid_names=("block",),
        kernel_name="paged_attention",
        # No reduction crosses warps, and with scratch for one, two blocks would not fit an SM.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=interpret,
    )(q, keys, values, sequences._replace(offset=sequences.offset[None]))
    return out[:, :, :, :queries], lse[:, :, :, :queries]


def _block(
    call: Call,
    height: int,
    q: Ref,
    keys: Ref,
    values: Ref,
    sequences: Sequences,
    out: Ref,
    lse: Ref,
    shared: _Shared,
) -> None:
    # Tiles vary fastest, so that blocks which run together find each other's pages in L2.
    rest, tile = divide(lax.axis_index("block"), q.shape[2] // height)
    rest, head = divide(rest, call.kv_heads)
    split, row = divide(rest, q.shape[0])
    mine, filled = pl.ds(tile * height, height), pl.ds(0, height)
    plgpu.copy_gmem_to_smem(q.at[row, head, mine], shared.q.at[filled], shared.q_loaded)

    first, offset = sequences.firsts[row], sequences.offset[0]
    low, high = (lax.div(tile * height + end, call.group) for end in (0, height - 1))
    horizon = None if sequences.horizons is None else sequences.horizons[row]
    count = jnp.minimum(sequences.counts[row], high + 1) - low
    real = (first + low, extent(first + low, count, horizon))
    begin, spans = call.visible_spans(*real)
    share = lax.div(spans + out.shape[0] - 1, out.shape[0])
    begin, steps = begin + split * share, jnp.clip(spans - split * share, 0, share)
    stages = shared.loaded.shape[0]

    def page_of(step: jax.Array) -> jax.Array:
        page = sequences.table[row, lax.rem(begin + step, sequences.table.shape[1])]
        return jnp.clip(page, 0, keys.shape[0] - 1)  # An address follows it.

    def fill(slot: jax.Array, page: jax.Array) -> None:
        for pool, slots in ((keys, shared.keys), (values, shared.values)):
            plgpu.copy_gmem_to_smem(pool.at[page, head], slots.at[slot], shared.loaded.at[slot])

    def advance(step: jax.Array, state: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        mixed, softmax = state
        slot, start = lax.rem(step, stages), (begin + step) * call.span + offset
        upcoming = page_of(step + stages)  # Read early, so that the step hides its latency.
        plgpu.barrier_wait(shared.loaded.at[slot])
        _clear_unseen(shared.values.at[slot], start, partial(call.any_sees, *real))
        shape = (_QUERIES, call.page_size)
        scores = call.scores(
            registers.dot((shared.q, shared.keys.at[slot]), onto=registers.zeros(shape))
        )
        query, key = registers.indices(shape)
        visible = call.sees(
            first + lax.div(tile * height + query, call.group), start + key, horizon
        )
        softmax, weights, shrink = softmax.absorb(jnp.where(visible, scores, -jnp.inf), LOG2_E)
        mixed *= registers.spread(shrink, ROWS, mixed.shape)
        mixed = registers.dot((weights.astype(q.dtype), shared.values.at[slot]), onto=mixed)
        pl.when(step + stages < steps)(lambda: fill(slot, upcoming))
        return mixed, softmax

    pl.loop(0, jnp.minimum(steps, stages))(lambda step: fill(step, page_of(step)))
    plgpu.barrier_wait(shared.q_loaded)
    nothing = (registers.zeros(shared.out.shape), Softmax.empty(_QUERIES))
    mixed, softmax = lax.fori_loop(0, steps, advance, nothing)

    shared.out[...], lse[split, row, head, pl.ds(tile * _QUERIES, _QUERIES)] = softmax.finish(mixed)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(shared.out.at[filled], out.at[split, row, head, mine])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _clear_unseen(page: Ref, start: jax.Array, is_seen: Callable[[jax.Array], jax.Array]) -> None:
    """Zeroes the values that no query sees, since a weight of 0 would not stop a NaN."""

    @pl.when(~(is_seen(start) & is_seen(start + page.shape[0] - 1)))
    def _() -> None:
        token, _ = registers.indices(page.shape)
        held = plgpu.load(page, layout=plgpu.Layout.WGMMA)
        page[...] = jnp.where(is_seen(start + token), held, 0)
        plgpu.commit_smem()
