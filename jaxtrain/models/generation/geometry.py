"""The sizes that the engine's programs are compiled for. Each takes few values."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from jax.sharding import Mesh

from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.models.layers.kv_cache import STATE
from jaxtrain.parallel.rules import shards


@dataclass(frozen=True)
class Geometry:
    """How work is cut on one data-parallel replica."""

    slots: int
    """The most sequences that run at a time."""
    page_size: int
    prefill_rows: int
    prefill_length: int
    steps: int
    """The most decode steps in one dispatch."""
    expected_reply: int
    """The tokens of each reply that the first pools have room for. They grow as they fill."""
    row_step: int = 1
    """A batch's rows are a multiple of this."""
    patches: int = 1024
    """The patches in a pass of the vision tower, unless one picture has more."""

    def on_mesh(self) -> Self:
        """This for the ambient mesh, whose `context` devices each hold a part of every page."""
        step = shards("tokens") // shards("rows")
        return replace(
            self,
            page_size=self.page_size * shards("sequence"),
            prefill_rows=round_up(self.prefill_rows, step),
            row_step=step,
        )

    def holding(self, tokens: int) -> Self:
        """This with a prefill that has room for a two-way picture of so many tokens, and text."""
        rows = power_at_least(-(-tokens // self.prefill_length), 2) + self.prefill_rows // 2
        return replace(self, prefill_rows=max(self.prefill_rows, round_up(rows, self.row_step)))

    def decode_rows(self, running: int) -> int:
        """The rows of a decode step. The batch shrinks as a call's last sequences finish."""
        return round_up(min(power_at_least(max(running, 2), 8), self.slots), self.row_step)

    @property
    def kept(self) -> int:
        """The most entries in the prefix cache: a conversation for each slot, and a few more."""
        return self.slots + 4

    def pages_of(self, reach: int, length: int) -> int:
        """The most pages that a sequence holds at once on its way to this length."""
        if reach == STATE:
            return 1
        at_once = max(self.prefill_rows * self.prefill_length, self.steps)
        return min(-(-length // self.page_size), (reach + at_once - 2) // self.page_size + 2)

    def pool_sizes(self, reaches: Collection[int], tokens: int) -> dict[int, int]:
        """The pages of each reach's pool for this many tokens, or as many as could ever be held."""
        sequences, pages = self.slots + self.kept, max(tokens // self.page_size, 1)
        most = {reach: sequences * self.pages_of(reach, tokens) for reach in reaches}
        return {reach: most[reach] if reach == STATE else min(most[reach], pages) for reach in most}


ON_CPU = Geometry(
    slots=32, page_size=32, prefill_rows=8, prefill_length=16, steps=8, expected_reply=128
)
"""A CPU's matmuls reach their peak at about 100 tokens, and what is idle costs in full."""
ON_ACCELERATOR = Geometry(
    slots=128,
    page_size=64,
    prefill_rows=16,
    prefill_length=128,
    steps=16,
    expected_reply=2048,
    patches=2**14,
)


def usual_geometry(mesh: Mesh) -> Geometry:
    return ON_CPU if mesh.devices.flat[0].platform == "cpu" else ON_ACCELERATOR


def picture_room(form: PictureFormat, patches: int) -> int:
    """Room for at least so many patches, in one of few sizes."""
    unit = form.merge**2 if form.resize == "native" else form.grid(1, 1).patches
    return unit * power_at_least(-(-patches // unit), 2)


def round_up(number: int, step: int) -> int:
    return number + -number % step


def power_at_least(number: int, base: int) -> int:
    power = 1
    while power < number:
        power *= base
    return power
