"""The compiled programs of generation, and the pools of the KV cache that they update in place."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxtrain.core.activity import activity
from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import PICTURES, Pictures
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation import adapters
from jaxtrain.models.generation.sampling import Sampler
from jaxtrain.models.layers.context import Context, Execution
from jaxtrain.models.layers.kv_cache import CacheSpec, KVCache, Rows
from jaxtrain.models.layers.moe import MoE
from jaxtrain.models.layers.rope import DOCUMENT_LENGTHS
from jaxtrain.models.layers.router import ROUTES_DTYPE, routes_of
from jaxtrain.models.predictions import Predictions
from jaxtrain.models.protocol import forward
from jaxtrain.models.towers.placing import FEATURES
from jaxtrain.parallel.compiler import jit_on
from jaxtrain.parallel.rules import constrain, per_device, shards, spec

Pools = list[list[jax.Array]]
"""Each layer's pools."""

_IN_ORDER = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
"""A decode step's operations are too small to gain from running side by side."""


class Inputs(NamedTuple):
    """A batch of rows, as `Rows` describes them. A replica's rows are together."""

    tokens: PyTree
    """int32 `[rows, length]`."""
    first: PyTree
    counts: PyTree
    """In decoding, the most tokens to generate."""
    adapter: PyTree
    lengths: PyTree
    """Each sequence's tokens so far, by which LongRoPE chooses its frequencies for the dispatch."""
    tables: dict[int, PyTree]
    """The page table of each reach."""
    lags: PyTree = None
    """int32 `[rows, length, 3]`: how far multi-axis RoPE's positions are behind the tokens' own."""
    horizons: PyTree = None
    """In a prefill with two-way pictures, as `KVCache` has them."""
    pictures: PyTree = None
    """In a prefill, each row's pictures' features, and the `Pictures.sources` that index them."""


class _Decoding(NamedTuple):
    step: jax.Array
    inputs: Inputs
    batch: tuple[TextBatch, Context]
    """Made in the step before, or XLA would compute RoPE's angles again in every layer."""
    sampler: Sampler
    pools: Pools
    results: list[jax.Array]
    """The sampler's, each `[rows, steps]`."""
    routes: jax.Array | None


class Programs:
    """A decoder with its KV cache. Every process makes the same calls, with the same arguments."""

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        execution: Execution,
        page_size: int,
        steps: int,
        routes: bool = False,
    ) -> None:
        self._mesh, self.execution, self._steps = mesh, execution, steps
        routers = [block.mlp.router for block in model.blocks if isinstance(block.mlp, MoE)]
        self._routes = (len(model.blocks), routers[0].routing.top_k) if routes and routers else None
        """The shape of a token's experts, if they are recorded."""
        self._graph, state = nnx.split(model)
        self.weights, self._structure = jax.tree.flatten(state)
        mixers = [block.attention for block in model.blocks]
        # A block with no mixer has no pools, so any reach that exists serves for it.
        self.reaches = [(mixer or next(filter(None, mixers))).reach for mixer in mixers]
        ropes = (mixer.rope for mixer in mixers if mixer and mixer.rope)
        self.switch = next((rope.switch for rope in ropes if rope.switch), None)
        """The length past which a sequence's whole cache must be computed anew, if there is one."""
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.replicas = shards("rows")
            sizes = (self.replicas, page_size, execution.dtype)
            self._pages = [mixer.cache_specs(*sizes) if mixer else [] for mixer in mixers]
            everywhere = NamedSharding(mesh, spec())
        shardings = jax.tree.map(lambda pool: pool.sharding, self._one_page())
        self.pools: Pools = []
        self.prefill_program = jit_on(mesh, self._prefill, (everywhere, shardings), donated=1)
        self.decode_program = jit_on(
            mesh, self._decode, (everywhere, shardings), donated=1, cpu_options=_IN_ORDER
        )
        self._copy_program = jit_on(mesh, self._copy, shardings, donated=0)

    def pool_shapes(self, sizes: Mapping[int, int]) -> list[list[Shape]]:
        """Each layer's pools, with this many pages of each reach on each replica."""

        def pool(page: CacheSpec, size: int) -> Shape:
            sharding = NamedSharding(self._mesh, spec(*page.names))
            return Shape((self.replicas * size, *page.shape[1:]), page.dtype, sharding=sharding)

        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
            layers = zip(self.reaches, self._pages, strict=True)
            return [[pool(page, sizes[reach]) for page in layer] for reach, layer in layers]

    def page_bytes(self) -> dict[int, int]:
        """The bytes on each device of one page of each reach, in all its layers."""
        sizes = dict.fromkeys(self.reaches, 0)
        for reach, layer in zip(self.reaches, self._one_page(), strict=True):
            for pool in layer:
                sizes[reach] += (
                    math.prod(pool.sharding.shard_shape(pool.shape)) * pool.dtype.itemsize
                )
        return sizes

    def grow(self, sizes: Mapping[int, int]) -> None:
        """Grows the pools to `pool_shapes(sizes)`, a layer at a time."""
        pools: list[list[PyTree]] = self.pools or [[None] * len(layer) for layer in self._pages]
        for layer, shapes in zip(pools, self.pool_shapes(sizes), strict=True):
            layer[:] = [_grown(*each, self.replicas) for each in zip(layer, shapes, strict=True)]
        self.pools = pools

    def copy(self, sources: dict[int, np.ndarray], targets: dict[int, np.ndarray]) -> None:
        """Copies pages, `[replicas, count]` of each reach. A target out of range is skipped."""
        self.pools = self._copy_program(self.pools, sources, targets)

    def prefill(self, inputs: Inputs) -> np.ndarray | None:
        """Caches the rows' tokens, and gives any recorded experts, `[rows, length, layers, k]`."""
        routes, self.pools = self.prefill_program(self.weights, self.pools, inputs)
        with activity.waiting():
            jax.block_until_ready(self.pools)
            return jax.device_get(routes)

    def decode(
        self, inputs: Inputs, sampler: Sampler, stop_ids: np.ndarray, least: int
    ) -> tuple[np.ndarray, list[np.ndarray], np.ndarray | None]:
        """Takes decode steps while at least `least` rows go on.

        Returns:
          How many tokens each row drew, each of the sampler's results, `[rows, steps]`, and any
          recorded experts of the steps' inputs, `[rows, steps, layers, k]`.
        """
        arguments = (self.weights, self.pools, inputs, sampler, stop_ids, np.int32(least))
        outputs, self.pools = self.decode_program(*arguments)
        with activity.waiting():
            first, results, routes = jax.device_get(outputs)
        return first - inputs.first, results, routes

    def model(self, weights: list[jax.Array], adapter: jax.Array) -> Decoder:
        """Within a trace, the decoder with each row's adapter."""
        model = nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights), copy=True)
        adapters.select(model, adapter)
        return model

    def _prefill(
        self, weights: list[jax.Array], pools: Pools, inputs: Inputs
    ) -> tuple[jax.Array | None, Pools]:
        model = self.model(weights, constrain(inputs.adapter, "batch"))
        return self._forward(model, pools, inputs, self._batch(model, inputs))[1:]

    def _decode(
        self,
        weights: list[jax.Array],
        pools: Pools,
        inputs: Inputs,
        sampler: Sampler,
        stop_ids: jax.Array,
        least: jax.Array,
    ) -> tuple[PyTree, Pools]:
        model = self.model(weights, constrain(inputs.adapter, "batch"))

        def step(now: _Decoding) -> _Decoding:
            one = now.inputs._replace(counts=jnp.minimum(now.inputs.counts, 1))
            predictions, chosen, pools = self._forward(model, now.pools, one, now.batch)
            drawn, *_ = found = now.sampler(predictions.last_logits(), one.first)
            left = jnp.where(jnp.isin(drawn, stop_ids), 0, now.inputs.counts - one.counts)
            inputs = one._replace(tokens=drawn[:, None], first=one.first + one.counts, counts=left)
            results = [
                x.at[:, now.step].set(new) for x, new in zip(now.results, found, strict=True)
            ]
            routes = jax.tree.map(
                lambda x, new: x.at[:, now.step].set(new[:, 0]), now.routes, chosen
            )
            batch, sampler = self._batch(model, inputs), now.sampler.after(drawn)
            return _Decoding(now.step + 1, inputs, batch, sampler, pools, results, routes)

        logits = Shape((len(inputs.first), model.config.vocab_size), jnp.float32)
        kinds = jax.eval_shape(type(sampler).__call__, sampler, logits, inputs.first)
        empty = [jnp.zeros((*kind.shape, self._steps), kind.dtype) for kind in kinds]
        shape = self._routes and (len(inputs.first), self._steps, *self._routes)
        routes = jnp.zeros(shape, ROUTES_DTYPE) if shape else None
        batch = self._batch(model, inputs)
        start = _Decoding(jnp.int32(0), inputs, batch, sampler, pools, empty, routes)
        end = jax.lax.while_loop(lambda now: (now.inputs.counts > 0).sum() >= least, step, start)
        return (end.inputs.first, end.results, end.routes), end.pools

    def _batch(self, model: Decoder, inputs: Inputs) -> tuple[TextBatch, Context]:
        by_row = (inputs.tokens, inputs.first, inputs.counts, inputs.lengths)
        tokens, first, counts, lengths = (constrain(x, "batch") for x in by_row)
        index = jnp.arange(tokens.shape[1], dtype=jnp.int32)
        is_real = index < counts[:, None]
        positions = jnp.where(is_real, first[:, None] + index, 0)
        segments = jnp.where(is_real, 0, jnp.int32(PADDING))
        extras = {DOCUMENT_LENGTHS: jnp.broadcast_to(lengths[:, None], tokens.shape)}
        batch = placed = TextBatch(tokens, None, positions, segments, None, extras)
        if inputs.lags is not None:  # For the context alone: `embed` would look for features.
            by_axis = positions[..., None] - constrain(inputs.lags, "batch")
            pictures = Pictures(None, None, None, None, 0 * positions, by_axis)
            placed = batch._replace(extras=extras | {PICTURES: pictures})
        context = replace(model.context(placed, None, self.execution), offsets=positions)
        if inputs.pictures is not None:
            features, sources = jax.tree.map(lambda x: constrain(x, "rows"), inputs.pictures)
            pictures = Pictures(None, None, None, sources, None, None)
            batch = batch._replace(extras=extras | {PICTURES: pictures, FEATURES: features})
        return batch, context

    def _forward(
        self, model: Decoder, pools: Pools, inputs: Inputs, batch: tuple[TextBatch, Context]
    ) -> tuple[Predictions, jax.Array | None, Pools]:
        caches = tuple(
            KVCache(layer, Rows(inputs.tables[reach], inputs.first, inputs.counts), inputs.horizons)
            for reach, layer in zip(self.reaches, pools, strict=True)
        )
        context = replace(batch[1], caches=caches)
        predictions, aux = forward(model, batch[0], context, self.execution)
        routes = context.by_sequence(routes_of(aux)) if self._routes else None
        return predictions, routes, [cache.pools for cache in caches]

    def _copy(self, pools: Pools, sources: dict[int, PyTree], targets: dict[int, PyTree]) -> Pools:
        @partial(jax.jit, static_argnums=0)  # So that like layers are traced once.
        def copy(page: CacheSpec, pool: jax.Array, *indices: jax.Array) -> jax.Array:
            def local(pool: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
                return pool.at[target[0]].set(pool[source[0]], mode="drop")

            names = spec(*page.names)
            return per_device(local, (names, spec("rows"), spec("rows")), names)(pool, *indices)

        return [
            [copy(*each, sources[reach], targets[reach]) for each in zip(pages, layer, strict=True)]
            for reach, pages, layer in zip(self.reaches, self._pages, pools, strict=True)
        ]

    def _one_page(self) -> list[list[Shape]]:
        return self.pool_shapes(dict.fromkeys(self.reaches, 1))


@partial(jax.jit, static_argnums=(1, 2))
def _grown(pool: jax.Array | None, shape: Shape, replicas: int) -> jax.Array:
    """A pool of this shape, in which each replica's pages begin with those that it had."""
    by_replica = (replicas, -1, *shape.shape[1:])
    grown = jnp.zeros(shape.shape, shape.dtype).reshape(by_replica)
    if pool is not None:
        grown = grown.at[:, : len(pool) // replicas].set(pool.reshape(by_replica))
    return jax.lax.with_sharding_constraint(grown.reshape(shape.shape), shape.sharding)
