"""Moving operands between global and shared memory.

An operand's rank gives its layout: `[batch, length, heads, dim]` for a matrix,
`[batch, heads, length]` for a statistic such as lse, and `[batch, length]` for ids.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.attention.mosaic.tiles import CONSUMERS

Ref = Any
"""A Pallas reference to memory or to a barrier or, outside a kernel, the type of one."""

Refs = dict[str, Ref]
Step = jax.Array | int

# wgmma reads 16-bit operands as 8 rows of 128 bytes, swizzled to spread them over the banks.
_FOR_WGMMA = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


def token_axis(operand: Any) -> int:
    return 2 if len(operand.shape) == 3 else 1


def buffers(operand: Any, count: int, tokens: int) -> Ref:
    """Shared memory for `count` runs of `tokens` tokens from one head of an operand."""
    if len(operand.shape) == 4:
        return plgpu.SMEM((count, tokens, operand.shape[3]), operand.dtype, transforms=_FOR_WGMMA)
    return plgpu.SMEM((count, tokens), operand.dtype)


class Span(NamedTuple):
    """A run of tokens in one head of one sequence."""

    batch: jax.Array
    head: jax.Array
    start: jax.Array
    length: int

    def of(self, operand: Ref) -> Ref:
        tokens = pl.ds(self.start, self.length)
        match len(operand.shape):
            case 4:
                return operand.at[self.batch, tokens, self.head]
            case 3:
                return operand.at[self.batch, self.head, tokens]
            case _:
                return operand.at[self.batch, tokens]


class Ring(NamedTuple):
    """Slots that the producer fills and both consumers read. Step `n` uses slot `n % stages`.

    Each slot has two barriers. `loaded` completes when every operand's copy has landed, and the
    consumers wait on it. `released` completes when both consumers have finished with the slot, and
    the producer waits on it before every fill but the slot's first. Neither can therefore run a
    phase ahead of a warpgroup that waits on it.
    """

    slots: Refs
    loaded: Ref
    released: Ref

    @classmethod
    def holding(cls, operands: dict[str, jax.Array], stages: int, tokens: int) -> "Ring":
        return cls(
            {name: buffers(x, stages, tokens) for name, x in operands.items()},
            loaded=plgpu.Barrier(num_arrivals=len(operands), num_barriers=stages),
            released=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
        )

    def fill(self, step: Step, operands: Refs, span: Span) -> None:
        slot = self._slot(step)
        pl.when(step != slot)(lambda: plgpu.barrier_wait(self.released.at[slot]))
        for name, ref in self.slots.items():
            plgpu.copy_gmem_to_smem(span.of(operands[name]), ref.at[slot], self.loaded.at[slot])

    def wait(self, step: Step) -> Refs:
        """Call once for each step."""
        plgpu.barrier_wait(self.loaded.at[self._slot(step)])
        return self.at(step)

    def at(self, step: Step) -> Refs:
        slot = self._slot(step)
        return {name: ref.at[slot] for name, ref in self.slots.items()}

    def release(self, step: Step, *, loaded_registers: bool = False) -> None:
        """Call once every wgmma that reads the slot has been waited for.

        Ordinary loads from the slot need a fence as well, to order them before the next copy.
        """
        if loaded_registers:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.released.at[self._slot(step)])

    def _slot(self, step: Step) -> Step:
        stages = self.loaded.shape[0]
        return step % stages if isinstance(step, int) else lax.rem(step, jnp.int32(stages))
