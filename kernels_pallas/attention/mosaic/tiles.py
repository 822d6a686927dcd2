"""Tile sizes for each pair of head and value dims."""

from dataclasses import dataclass

from kernels_pallas.attention.call import Call
from kernels_pallas.hopper import CONSUMERS
from kernels_pallas.target import Target
from kernels_pallas.tuned import Tune


@dataclass(frozen=True)
class Tiles:
    """How one kernel cuts up the scores.

    Attributes:
      rows: the tokens that a thread block holds throughout: queries, or keys for dK and dV.
      columns: the tokens of the other side that it takes in each step.
      stages: for each of the kernel's rings, how many steps' operands it holds.
    """

    rows: int
    columns: int
    stages: tuple[int, ...] = (2,)

    @property
    def swizzle_bytes(self) -> int:
        """The widest swizzle, in 16-bit elements, that divides a step's columns."""
        return 64 if self.columns % 64 else 128


@dataclass(frozen=True)
class Tiling:
    """The Hopper kernels' choices, for a `Tune`. All fit in shared memory, and spill nothing."""

    forward: list[Tiles]
    dq: list[Tiles]
    dkv: list[Tiles]

    def __post_init__(self) -> None:
        # With one stage the forward kernel would wait for a slot that it has yet to release.
        for each in (*self.forward, *self.dq, *self.dkv):
            if each.rows % (64 * CONSUMERS) or each.columns % 32 or min(each.stages) < 2:
                raise ValueError(
                    f"rows must be a multiple of {64 * CONSUMERS}, columns a multiple of 32 and "
                    f"stages at least 2; found {each}"
                )


TILINGS = {
    (64, 64): Tiling(
        forward=[
            Tiles(128, 128, stages=(4, 4)),
            Tiles(128, 128, stages=(2, 3)),
            Tiles(128, 192, stages=(3, 4)),
            Tiles(256, 64, stages=(4, 4)),
        ],
        dq=[
            Tiles(128, 128, stages=(4, 4)),
            Tiles(128, 128, stages=(2, 2)),
            Tiles(128, 64, stages=(6, 6)),
            Tiles(256, 64, stages=(4, 4)),
        ],
        dkv=[
            Tiles(128, 128, stages=(4,)),
            Tiles(128, 128, stages=(2,)),
            Tiles(128, 64, stages=(6,)),
        ],
    ),
    (128, 128): Tiling(
        forward=[
            Tiles(128, 128, stages=(2, 3)),
            Tiles(128, 128, stages=(2, 2)),
            Tiles(128, 64, stages=(4, 5)),
        ],
        dq=[Tiles(128, 128, stages=(2, 2)), Tiles(128, 64, stages=(4, 4))],
        dkv=[Tiles(128, 64, stages=(4,)), Tiles(128, 64, stages=(2,))],
    ),
    (192, 128): Tiling(
        forward=[Tiles(128, 64, stages=(3, 4)), Tiles(128, 64, stages=(2, 3))],
        dq=[Tiles(128, 64, stages=(3, 3)), Tiles(128, 64, stages=(2, 2))],
        dkv=[Tiles(128, 64, stages=(3,)), Tiles(128, 64, stages=(2,))],
    ),
    (256, 256): Tiling(
        forward=[Tiles(128, 64, stages=(2, 2)), Tiles(128, 32, stages=(4, 5))],
        dq=[Tiles(128, 32, stages=(2, 3)), Tiles(128, 32, stages=(2, 2))],
        dkv=[Tiles(128, 32, stages=(2,))],
    ),
}
"""Keyed by `(head_dim, value_dim)`."""


def padded_dims(call: Call) -> tuple[int, int]:
    """The head and value dims at which the kernels take a call.

    An encoder's heads, such as SigLIP's of 72, are filled up with zeros, which change no score.
    That may at most double the work.
    """
    dims = (call.head_dim, call.value_dim)
    fitting = [n for n in (64, 128) if n // 2 < call.head_dim == call.value_dim <= n]
    return (fitting[0], fitting[0]) if fitting and not call.causal else dims


def tiles_of(kernel: str, head_dim: int, value_dim: int, is_capped: bool, tune: Tune) -> Tiles:
    choices = getattr(TILINGS[head_dim, value_dim], kernel)
    if is_capped:  # A soft cap takes more registers, which not every choice has to spare.
        return next(each for each in choices if kernel != "dkv" or each.columns <= 64)
    return tune(f"flash_attention_{kernel} {head_dim}x{value_dim}", choices)


MMA_TILES = {
    (64, 64): {"forward": Tiles(128, 32), "dq": Tiles(128, 32), "dkv": Tiles(64, 64)},
    (128, 128): {"forward": Tiles(64, 64), "dq": Tiles(64, 32), "dkv": Tiles(64, 32)},
}
"""For GPUs with no wgmma: the largest that spill no registers."""


def mma_tiles(kernel: str, dim: int, target: Target) -> Tiles:
    if (kernel, dim) == ("dkv", 128) and not target.is_ampere:
        return Tiles(64, 16)  # Blackwell's code takes a few more registers.
    return MMA_TILES[dim, dim][kernel]
