"""The engine for rollouts: it is given new weights at every step, and its tokens are trained on.

Its layout and its sizes follow from the run, and never from the memory that happens to be free. So
it compiles a few programs once, and a run that is resumed draws the same bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxtrain.core.types import Shape
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation import weights
from jaxtrain.models.generation.engine import CACHE_SHARE, Engine
from jaxtrain.models.generation.geometry import Geometry, usual_geometry
from jaxtrain.models.generation.paged_cache import PagedCache
from jaxtrain.models.generation.sampling import RolloutSampler
from jaxtrain.models.generation.tower_passes import with_places
from jaxtrain.models.layers.weights import Module
from jaxtrain.parallel.offload import shard_bytes
from kernels_pallas.paged_attention import Call


@dataclass(frozen=True)
class Demand:
    """What a run asks of the engine at every step. A call may ask for more, or for less."""

    prompts: int
    group_size: int
    """The requests for each prompt, which follow one another."""
    length: int
    """The most tokens of a sequence, with its prompt."""
    routes: bool = False
    """Whether each token's experts are recorded."""
    patches: int = 0
    """The most patches in a prompt's pictures. With 0, a vision tower is left out."""


class RolloutEngine(Engine):
    """An engine that is planned from a model's shapes, and has no weights until `update`.

    Args:
      memory: the bytes that each device has beside the training state. If the weights take at most
        half of it, they are gathered once for each update, and otherwise for every token.
    """

    _sampler = RolloutSampler

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        dtype: str,
        demand: Demand,
        memory: int,
        *,
        choose_backend: Callable[[list[Call]], str] = lambda calls: "auto",
        geometry: Geometry | None = None,
    ) -> None:
        self._demand, self._group_size = demand, demand.group_size
        self._config, self._dtype, model = model.config, dtype, self._needed(model)
        self._transposes = weights.should_transpose(model, mesh, memory)
        whole = weights.gathered_mesh(mesh)
        self._shapes = weights.decoding_shapes(model, dtype, self._transposes, whole)
        self.gathers = 2 * weights.copied_bytes(model, self._shapes) <= memory
        """Whether the weights are whole along the axes of data parallelism."""
        if not self.gathers:
            self._shapes = weights.decoding_shapes(model, dtype, self._transposes, mesh, keeps=True)
        self.weight_bytes = weights.copied_bytes(model, self._shapes)
        """The bytes on each device of the weights that it does not share with the model."""
        self._memory = int(CACHE_SHARE * max(memory - self.weight_bytes, 0))
        mesh, geometry = whole if self.gathers else mesh, geometry or usual_geometry(mesh)
        self._build(self._shapes, mesh, choose_backend, geometry, demand.routes)
        if vision := self._config.vision:
            form = vision.picture_format()
            self._make_room(
                demand.patches
                if form.resize == "native"
                else min(demand.patches, form.grid(1, 1).patches)
            )
        self.release()

    def update(self, model: nnx.Module) -> None:
        super().update(self._needed(model))
        self.programs.weights = weights.placed(self.programs.weights, self._weight_shapes())

    @property
    def cache_bytes(self) -> int:
        """The KV cache's bytes on each device."""
        cache, tokens = self._new_cache()
        pools = self.programs.pool_shapes(cache.sizes_for(tokens))
        return sum(map(shard_bytes, jax.tree.leaves(pools)))

    def lower(self) -> dict[str, jax.stages.Lowered]:
        """The programs that prefill and that decode a full batch, and the tower's largest.

        They need no real device.
        """
        cache, tokens = self._new_cache()
        geometry, programs, sizes = cache.geometry, self.programs, cache.sizes_for(tokens)
        held = self._weight_shapes(), programs.pool_shapes(sizes)
        prefill = cache.idle_inputs(geometry.prefill_rows, geometry.prefill_length, sizes)
        decode = cache.idle_inputs(geometry.decode_rows(geometry.slots), 1, sizes)
        sampler = self._sampler.of({}, len(decode.first), (), self._config.vocab_size or 0)
        stops = np.zeros(8, np.int32)
        lowered = {}
        if self.tower:
            lowered["tower"], pictures = self.tower.lower(held[0], self._demand.patches, prefill)
            prefill = with_places(
                prefill._replace(pictures=pictures), {}, self._config, is_prefill=True
            )
            decode = with_places(decode, {}, self._config, is_prefill=False)
        return lowered | {
            "prefill": programs.prefill_program.lower(*held, prefill),
            "decode": programs.decode_program.lower(*held, decode, sampler, stops, np.int32(1)),
        }

    def _open_cache(self, requests: int, batch_size: int | None) -> tuple[PagedCache, Geometry]:
        if self._cache is None or not self._cache.is_idle:
            self._cache, self.programs.pools = None, []
            cache, tokens = self._new_cache()
            cache.allocate(tokens)
            self._cache = cache
        return self._cache, self._cache.geometry

    def _new_cache(self) -> tuple[PagedCache, int]:
        """A cache with no pools yet, and the tokens that all its slots could come to hold."""
        demand, geometry = self._demand, self._geometry
        groups = math.ceil(demand.prompts / self.programs.replicas)
        geometry = replace(geometry, slots=min(geometry.slots, groups * demand.group_size))
        cache = PagedCache(self.programs, geometry, self._memory, demand.length)
        pages = math.ceil(demand.length / geometry.page_size)
        # One more, for a cached prefix that is being forked.
        return cache, (cache.geometry.slots + 1) * pages * geometry.page_size

    def _needed(self, model: Module) -> Module:
        return model if self._demand.patches else weights.without_tower(model)

    def _weight_shapes(self) -> list[Shape]:
        return jax.tree.leaves(nnx.state(self._shapes))
