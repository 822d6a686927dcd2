"""Continuous batching: a sequence that finishes gives its slot to the next request at once.

The loop admits requests, prefills their prompts in chunks, and takes several decode steps in each
dispatch (Orca, Yu et al., 2022; Flover, Yao et al., 2023).
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxtrain.core.errors import RunError, UserError
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation import adapters
from jaxtrain.models.generation.geometry import (
    Geometry,
    power_at_least,
    round_up,
    usual_geometry,
)
from jaxtrain.models.generation.paged_cache import PagedCache, Row
from jaxtrain.models.generation.programs import Programs
from jaxtrain.models.generation.request import (
    NOT_FINITE,
    Reply,
    Request,
    open_replies,
    token_budget,
)
from jaxtrain.models.generation.sampling import Sampler, settings_in_use
from jaxtrain.models.generation.tower_passes import ChooseAttention, TowerPasses, with_places
from jaxtrain.models.generation.weights import for_decoding, should_transpose
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.self_attention import SelfAttention
from jaxtrain.parallel.token_dispatch import MoeConfig
from kernels_pallas.paged_attention import Call

CACHE_SHARE = 0.8
"""The share of free memory that the KV cache may grow to. The rest is for activations."""


@dataclass
class Stats:
    """What a call has computed."""

    prefilled: int = 0
    """Tokens of prompts. A prefix that is shared counts once."""
    pictures: int = 0
    """The pictures that the vision tower took."""
    decoded: int = 0
    slot_steps: int = 0
    """The tokens that the decode steps would have made with every slot busy."""


class Engine:
    """Generates from a built-in decoder. It keeps its programs and prefix cache between calls.

    Args:
      free_memory: gives the bytes that are free on each device. All processes must agree on them.
      choose_backend: names the back end for these calls of the paged attention kernel.
      choose_attention: the same for a vision tower's attention, which by default is portable.
    """

    _sampler = Sampler
    _group_size = 8
    """The requests in a row that are likely to share a prompt, and so go to one replica."""

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        dtype: str,
        free_memory: Callable[[], int],
        *,
        choose_backend: Callable[[list[Call]], str] = lambda calls: "auto",
        choose_attention: ChooseAttention | None = None,
        geometry: Geometry | None = None,
    ) -> None:
        self._config, self._dtype, self._free_memory = model.config, dtype, free_memory
        self._transposes = should_transpose(model, mesh, free_memory())
        prepared = for_decoding(model, dtype, self._transposes)
        self._build(prepared, mesh, choose_backend, geometry or usual_geometry(mesh))
        if self.tower:
            self.tower.choose_attention = choose_attention

    def _build(
        self,
        model: Decoder,
        mesh: Mesh,
        choose_backend: Callable[[list[Call]], str],
        geometry: Geometry,
        routes: bool = False,
    ) -> None:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self._usual = self._geometry = geometry = geometry.on_mesh()
            layers = [b.attention for b in model.blocks if isinstance(b.attention, SelfAttention)]
            calls = [layer.paged_call(geometry.page_size, self._dtype) for layer in layers]
            if model.tower and self._config.has_two_way_pictures:
                calls = [replace(call, has_horizons=True) for call in calls]
        execution = Execution(
            attention="portable",
            linear_attention="portable",
            context_strategy=None,
            moe=MoeConfig(kernel="portable"),
            dtype=self._dtype,
            paged_attention=choose_backend(calls),
        )
        self._adapters = adapters.count(model)
        self.programs = Programs(model, mesh, execution, geometry.page_size, geometry.steps, routes)
        self.tower: TowerPasses | None = None
        if model.tower and (vision := self._config.vision):
            is_adapted = adapters.adapts_pictures(model)
            self.tower = TowerPasses(self.programs, mesh, vision, geometry.patches, is_adapted)
        self._cache: PagedCache | None = None
        self._has_pictures = False
        """Whether this call has any. If not, it runs the programs of a model with no tower."""
        self.stats = Stats()

    def update(self, model: nnx.Module) -> None:
        """Takes new weights of the same structure, and forgets what the old ones had cached."""
        self.release()
        prepared = for_decoding(model, self._dtype, self._transposes)
        self.programs.weights = jax.tree.leaves(nnx.state(prepared))

    def release(self) -> None:
        """Frees the KV cache and the weights. `update` makes the engine ready again."""
        self._cache, self.programs.pools, self.programs.weights = None, [], []
        if self.tower:
            self.tower.clear()

    def generate(
        self,
        requests: Sequence[Request],
        stop_ids: Collection[int] = (),
        batch_size: int | None = None,
    ) -> Iterator[Reply]:
        """Yields a reply each time that it has grown, or is refused. Its last time, it has ended.

        At most `batch_size` sequences run at a time, rounded up to the same on each replica.
        """
        self._has_pictures = bool(self.tower) and any(request.pictures for request in requests)
        self._make_room(max((p.grid.patches for r in requests for p, _ in r.pictures), default=0))
        cache, geometry = self._open_cache(len(requests), batch_size)
        self.stats = stats = Stats()
        vision = self._config.vision if self.tower else None
        replies = open_replies(requests, lambda request: self._budget(request, cache), vision)
        refused = [reply for reply in replies if reply.finish_reason]
        if accepted := [reply for reply in replies if not reply.finish_reason]:
            cache.submit(accepted)
        in_use = settings_in_use([reply.request.sampling for reply in accepted])
        yield from refused
        while self.stats is stats and self._cache is cache and not cache.is_idle:
            self._admit(cache, geometry.slots)
            if not self._prefill(cache):
                yield from self._decode(cache, geometry, in_use, stop_ids)
        if not all(reply.finish_reason for reply in replies):
            raise RunError("the model was used again before this generation had ended")

    def _make_room(self, patches: int) -> None:
        """Widens prefill for a two-way picture of this size. A window's pages depend on that."""
        if patches and (vision := self._config.vision) and vision.two_way:
            wider = self._usual.holding(vision.picture_format().tokens(patches))
            if wider.prefill_rows > self._geometry.prefill_rows:
                self._geometry, self._cache = wider, None

    def _open_cache(self, requests: int, batch_size: int | None) -> tuple[PagedCache, Geometry]:
        """The cache, and this call's geometry. The last call's cache serves if it has the slots."""
        replicas, cache = self.programs.replicas, self._cache
        most = -(-batch_size // replicas) if batch_size else self._geometry.slots
        slots = min(most, power_at_least(-(-requests // replicas), 8))
        # A call that was interrupted may have lost the pools, which it donates.
        if cache is None or not cache.is_idle or cache.asked_slots < slots:
            self._cache, self.programs.pools = None, []
            memory = int(CACHE_SHARE * self._free_memory())
            self._cache = cache = PagedCache(
                self.programs, replace(self._geometry, slots=slots), memory
            )
        return cache, replace(cache.geometry, slots=min(slots, cache.geometry.slots))

    def _budget(self, request: Request, cache: PagedCache) -> int:
        if not 0 <= request.adapter <= self._adapters:
            raise UserError(
                f"there is no adapter {request.adapter}; the model has {self._adapters}"
            )
        budget = token_budget(self._config, request.prompt, request.sampling)
        cache.check_fit(len(request.prompt), budget)
        return budget

    def _admit(self, cache: PagedCache, slots: int) -> None:
        """Fills the free slots. A request goes where it can share most, or else where room is."""
        while cache.waiting:
            share = len(cache.waiting) + sum(len(replica.slots) for replica in cache.replicas)
            most = min(slots, round_up(-(-share // len(cache.replicas)), self._group_size))
            free = [r for r in cache.replicas if len(r.slots) < most and not r.is_full]
            if not free:
                return
            reply = cache.waiting.popleft()
            offers = [(replica, replica.offer(reply)) for replica in free]
            replica, slot = max(offers, key=lambda offer: (offer[1].shared, -len(offer[0].slots)))
            replica.admit(slot)

    def _prefill(self, cache: PagedCache) -> bool:
        """Computes one chunk of the prompts, if any is left."""
        size, length = cache.geometry.prefill_rows, cache.geometry.prefill_length
        tower = self.tower if self._has_pictures else None
        if tower:
            self.stats.pictures += tower.prepare([replica.slots for replica in cache.replicas])
        plans = [
            replica.plan_prefill(size, length, partial(tower.held, at) if tower else None)
            for at, replica in enumerate(cache.replicas)
        ]
        rows: dict[int, Row] = {}
        for replica, plan in enumerate(plans):
            runs = [
                (slot, first, slot.reply.tokens[first : first + count], count)
                for slot, total in plan
                for start in [slot.blocks.length]
                for first, count in slot.reply.shown.rows(start, start + total, length, size)
            ]
            rows |= dict(enumerate(runs, replica * size))
        if not rows:  # Any slot that is left waits for a picture whose slot was just preempted.
            return not all(slot.is_prefilled for each in cache.replicas for slot in each.slots)
        inputs = cache.inputs(rows, size, length)
        if tower:
            inputs = with_places(inputs, rows, self._config, is_prefill=True)
            inputs = inputs._replace(pictures=tower.of_rows(rows, size, length))
        routes = self.programs.prefill(inputs)
        if routes is not None:
            for at, (slot, *_, count) in rows.items():
                slot.blocks.routes += [*routes[at, :count]]
        for scheduler, plan in zip(cache.replicas, plans, strict=True):
            scheduler.prefilled(plan)
        self.stats.prefilled += sum(count for *_, count in rows.values())
        return True

    def _decode(
        self,
        cache: PagedCache,
        geometry: Geometry,
        in_use: Sequence[str],
        stop_ids: Collection[int],
    ) -> list[Reply]:
        """Takes the next decode steps of every running sequence."""
        plans = [replica.plan_decode(geometry.steps) for replica in cache.replicas]
        size = geometry.decode_rows(max(map(len, plans)))
        rows: dict[int, Row] = {
            replica * size + at: (slot, slot.blocks.length, slot.reply.tokens[-1:], count)
            for replica, plan in enumerate(plans)
            for at, (slot, count) in enumerate(plan)
        }
        inputs = cache.inputs(rows, size, 1)
        if self._has_pictures:
            inputs = with_places(inputs, rows, self._config, is_prefill=False)
        replies = {at: slot.reply for at, (slot, *_) in rows.items()}
        sampler = self._sampler.of(replies, len(inputs.first), in_use, self._config.vocab_size or 0)
        stops = np.array([*stop_ids, *[NOT_FINITE] * (8 - len(stop_ids) % 8)], np.int32)
        # While requests wait, the steps end as soon as a slot is free.
        counts, results, routes = self.programs.decode(
            inputs, sampler, stops, len(rows) if cache.waiting else 1
        )
        for at, (slot, *_) in rows.items():
            reply, replica = slot.reply, cache.replicas[at // size]
            known, drawn = reply.length, [each[at, : counts[at]] for each in results]
            reply.extend(drawn, stop_ids)
            if routes is not None:
                slot.blocks.routes += [*routes[at, : counts[at]]]
                reply.take_routes(slot.blocks.routes)
            replica.decoded(slot, known, drawn[0].tolist())
        self.stats.decoded += int(counts.sum())
        self.stats.slot_steps += int(counts.max()) * geometry.slots * len(plans)
        return list(replies.values())
