"""The vision tower in generation: it runs ahead of prefill, whose chunks then read its features.

One pass takes the next pictures of every replica. Their features stay on that replica's devices,
and the next pass comes once no sequence can go on with them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import PICTURES, Pictures, Placed, with_pictures
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.generation.geometry import picture_room
from jaxtrain.models.generation.paged_cache import Row
from jaxtrain.models.generation.programs import Inputs, Programs
from jaxtrain.models.generation.scheduler import Slot
from jaxtrain.models.generation.shown import Run
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.models.towers.placing import Features
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.rules import constrain, spec
from kernels_pallas.attention import Call

ChooseAttention: TypeAlias = Callable[[list[Call]], str]

_SIZES = 4
"""How many sizes of a pass there are, up to the usual one. Each is compiled."""


class _Wanted(NamedTuple):
    adapter: int
    run: Run


class TowerPasses:
    """The tower's programs, and the features of its latest pass.

    Args:
      patches: how many a pass takes on each replica, unless one picture has more.
      is_adapted: whether the features depend on a request's adapter.
    """

    def __init__(
        self, programs: Programs, mesh: Mesh, vision: TowerConfig, patches: int, is_adapted: bool
    ) -> None:
        self._programs, self._form = programs, vision.picture_format()
        self._patches, self._is_adapted = patches, is_adapted
        self._execution = programs.execution
        self.choose_attention: ChooseAttention | None = None
        """It is asked once, before the first pass, so that text pays for no trial."""
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            by_row, dtype = NamedSharding(mesh, spec("rows")), self._execution.dtype
            self._calls = vision.attention_calls(programs.replicas, self._room(patches), dtype)
        self.tower_program = jit_on(mesh, self._tower, by_row)
        self.gather_program = jit_on(mesh, self._gather, by_row)
        self.clear()

    def clear(self) -> None:
        self._features: Features | None = None
        self._held: list[dict[int, dict[int, int]]] = [{} for _ in range(self._programs.replicas)]
        """For each replica, by adapter and by digest, where a picture's features begin."""

    def held(self, replica: int, slot: Slot) -> Collection[int]:
        """The digests of the pictures whose features the slot can read."""
        return self._starts(replica, slot)

    def prepare(self, replicas: Sequence[Sequence[Slot]]) -> int:
        """Runs the tower, unless a slot can go on with what is held. Gives the pictures it took."""
        wanted = [list[_Wanted]() for _ in replicas]
        for replica, slots in enumerate(replicas):
            for slot in slots:
                runs = [] if slot.source else slot.reply.shown.after(slot.blocks.length)
                if runs and runs[0].digest in self.held(replica, slot):
                    return 0
                wanted[replica] += [_Wanted(self._adapter(slot), run) for run in runs]
        return self._run(wanted) if any(wanted) else 0

    def of_rows(
        self, rows: Mapping[int, Row], size: int, length: int
    ) -> tuple[Features, np.ndarray] | None:
        """The features at a prefill's tokens, and those tokens' `Pictures.sources`."""
        if self._features is None:
            return None
        sources = np.full((size * len(self._held), length), PADDING, np.int32)
        for at, (slot, first, _, count) in rows.items():
            for run in slot.reply.shown.after(first):
                places = np.arange(max(run.start, first), min(run.end, first + count))
                if len(places):
                    start = self._starts(at // size, slot)[run.digest]
                    sources[at, places - first] = start + places - run.start
        own = np.where(sources == PADDING, PADDING, np.arange(length, dtype=np.int32))
        return self.gather_program(self._features, sources), own

    def lower(
        self, weights: list[Shape], patches: int, prefill: Inputs
    ) -> tuple[jax.stages.Lowered, PyTree]:
        """A full pass with room for so many patches, and the shapes of a prefill's `pictures`."""
        inputs = self._inputs([[]] * len(self._held), self._room(max(patches, self._patches)))
        lowered = self.tower_program.lower(weights, *inputs)
        features = jax.eval_shape(self.gather_program, lowered.out_info, prefill.tokens)
        return lowered, (features, prefill.tokens)

    def _room(self, patches: int) -> int:
        """The size of a pass that has this many patches on its fullest replica."""
        return picture_room(self._form, max(patches, self._patches >> (_SIZES - 1)))

    def _inputs(self, rows: Sequence[Sequence[_Wanted]], room: int) -> tuple[Pictures, np.ndarray]:
        """A pass's pictures, with a row for each replica, and each row's adapter."""
        placed = [[Placed(each.run.picture, ()) for each in row] for row in rows]
        nothing = np.zeros((len(rows), 0), np.int32)
        text = TextBatch(nothing, None, nothing, nothing, None)
        pictures = with_pictures(text, placed, room, self._form).extras[PICTURES]
        adapters = np.array([row[0].adapter if row else 0 for row in rows], np.int32)
        return pictures._replace(sources=None, spans=None, positions=None), adapters

    def _run(self, wanted: Sequence[Sequence[_Wanted]]) -> int:
        if self.choose_attention:
            self._execution = replace(self._execution, attention=self.choose_attention(self._calls))
            self.choose_attention = None
        most = self._room(max(self._patches, *(_patches(own[:1]) for own in wanted)))
        rows = [_first_that_fit(own, most) for own in wanted]
        self.clear()
        inputs = self._inputs(rows, self._room(max(map(_patches, rows))))
        self._features = self.tower_program(self._programs.weights, *inputs)
        for held, row in zip(self._held, rows, strict=True):
            start = 0
            for adapter, run in row:
                held.setdefault(adapter, {})[run.digest] = start
                start += run.end - run.start
        return sum(map(len, rows))

    def _starts(self, replica: int, slot: Slot) -> dict[int, int]:
        return self._held[replica].get(self._adapter(slot), {})

    def _adapter(self, slot: Slot) -> int:
        return slot.adapter if self._is_adapted else 0

    def _tower(self, weights: list[jax.Array], pictures: Pictures, adapter: jax.Array) -> Features:
        pictures = jax.tree.map(lambda x: constrain(x, "rows"), pictures)
        model = self._programs.model(weights, adapter)
        return model.encode_pictures(pictures, self._execution)

    def _gather(self, features: Features, sources: jax.Array) -> Features:
        """The features in the shape of a prefill, which so is compiled once for all passes."""
        index = constrain(jnp.maximum(sources, 0).reshape(len(self._held), -1), "rows")
        take = jax.vmap(lambda own, at: own[at])
        return tuple(take(x, index).reshape(*sources.shape, -1) for x in features)


def with_places(
    inputs: Inputs, rows: Mapping[int, Row], config: DecoderConfig, is_prefill: bool
) -> Inputs:
    """The inputs with what pictures change in RoPE and in the mask."""
    if config.has_multi_axis_rope:
        inputs = inputs._replace(lags=np.zeros((*inputs.tokens.shape, 3), np.int32))
        for at, (slot, first, *_) in rows.items():
            inputs.lags[at] = slot.reply.shown.lags(first, inputs.tokens.shape[1])
    if config.has_two_way_pictures and is_prefill:
        inputs = inputs._replace(horizons=np.zeros_like(inputs.first))
        for at, (slot, first, *_) in rows.items():
            inputs.horizons[at] = slot.reply.shown.horizon(first)
    return inputs


def _first_that_fit(wanted: Sequence[_Wanted], room: int) -> list[_Wanted]:
    """One replica's row: the distinct pictures that have the first's adapter, while they fit."""
    distinct = {each.run.digest: each for each in wanted if each.adapter == wanted[0].adapter}
    ends = np.cumsum([each.run.picture.grid.patches for each in distinct.values()])
    return [*distinct.values()][: np.searchsorted(ends, room, "right")]


def _patches(row: Sequence[_Wanted]) -> int:
    return sum(each.run.picture.grid.patches for each in row)
