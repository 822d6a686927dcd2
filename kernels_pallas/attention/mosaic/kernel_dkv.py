"""The dK and dV kernel. Its tiles are transposed: rows are keys, and columns are queries.

Tiling: a thread block holds 128 keys of one KV head, 64 for each consumer, and takes 64 queries of
one query head a step (128 at dim 64). It visits every query head of its group, so the group's sum
stays in registers. A step is four wgmmas: the scores and the weights' gradient together, dV while
the scores' gradient is formed, then dK. The consumers run freely.

Shared memory, at dim 128: K and V 64 KiB, and 4 stages of Q and dO 128 KiB. At dim 64: 32 KiB and
128 KiB. Ids and statistics add up to 10 KiB. dK and dV leave through K's and V's buffers.

Barriers, beyond those of `launch`: there is one ring. A consumer waits on its `loaded` at the start
of a step, and arrives on its `released`, which the producer waits on, after the last wgmma.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.attention.mask import Mask
from kernels_pallas.attention.mosaic import registers
from kernels_pallas.attention.mosaic.launch import Arrays, Consumer, Interpret, Output, launch
from kernels_pallas.attention.mosaic.memory import Ref
from kernels_pallas.attention.mosaic.registers import COLUMNS, LOG2_E
from kernels_pallas.attention.mosaic.schedule import Schedule
from kernels_pallas.attention.mosaic.tiles import Tiles

_Gradients = tuple[jax.Array, jax.Array]


@partial(jax.jit, static_argnames=("scale", "tiles", "interpret"))
def kv_gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    dout: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    scale: float,
    tiles: Tiles,
    interpret: Interpret,
) -> _Gradients:
    """`scale` must be positive and `lse` finite."""
    results = launch(
        "flash_attention_dkv",
        partial(_consume, scale=scale),
        Schedule.of(q, k, mask, tiles, rows_are_queries=False),
        held={"k": k, "v": v},
        streamed=[{"q": q, "dout": dout, "lse": lse * LOG2_E, "minus_delta": -delta}],
        outputs={
            "dk": Output(jax.ShapeDtypeStruct(k.shape, k.dtype), through="k"),
            "dv": Output(jax.ShapeDtypeStruct(v.shape, v.dtype), through="v"),
        },
        interpret=interpret,
    )
    return results["dk"], results["dv"]


def _consume(consumer: Consumer, scale: float) -> Arrays:
    k, v, (queries,) = consumer.held["k"], consumer.held["v"], consumer.rings
    shape = consumer.tile_shape

    def advance(step: jax.Array, gradients: _Gradients, masked: bool) -> _Gradients:
        slot = queries.wait(step)

        def by_query(name: str) -> jax.Array:
            return registers.spread(registers.load(slot[name], COLUMNS), COLUMNS, shape)

        def multiply(accumulators: tuple[Ref, Ref, Ref, Ref]) -> None:
            scores, dweights, dk, dv = accumulators
            plgpu.wgmma(scores, k, registers.transposed(slot["q"]))
            plgpu.wgmma(dweights, v, registers.transposed(slot["dout"]))
            exponent = registers.result(scores, still_running=1) * (scale * LOG2_E)
            weights = jnp.exp2(exponent - by_query("lse"))
            plgpu.wgmma(dv, weights.astype(v.dtype), slot["dout"])
            dscores = weights * registers.result(dweights, still_running=1)
            plgpu.wgmma(dk, dscores.astype(k.dtype), slot["q"])

        # Starting dweights at -delta, and not at 0, saves a subtraction for each element.
        starts = (consumer.bias(slot, masked), by_query("minus_delta"), *gradients)
        _, _, dk, dv = pl.run_state(multiply)(tuple(map(plgpu.ACC.init, starts)))
        queries.release(step, loaded_registers=True)
        return dk, dv

    dk, dv = consumer.walk(advance, (registers.zeros(k.shape), registers.zeros(v.shape)))
    return {"dk": dk * scale, "dv": dv}
