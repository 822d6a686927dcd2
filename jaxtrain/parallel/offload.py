"""Offloaded arrays, and the stores that hold them: the host's memory, or a file.

Each process keeps its own shards, once each. One thread writes and one reads, and neither calls a
collective.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jaxtrain.core.allocator import release_free_memory
from jaxtrain.core.types import PyTree, Shape

HOST = "pinned_host"
_TURNS_BETWEEN_TRIMS = 4
"""Memory that is handed back to the system costs page faults when it is next used."""


@dataclass(frozen=True)
class Shard:
    """One device's shard of an offloaded array. It is freed with its last reference."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], ArrayLike]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)


@dataclass(frozen=True)
class PlacedShard:
    """A shard and its place in the array, as a `jax.Shard` has them."""

    index: tuple[slice, ...]
    data: Shard
    devices: list[jax.Device]


class OffloadedArray:
    """An array in a store. It answers as a `jax.Array` does for its shape and its shards."""

    def __init__(self, array: jax.Array, shards: Future) -> None:
        self.shape, self.dtype, self.sharding = array.shape, array.dtype, array.sharding
        self.ndim, self.size, self._shards = array.ndim, array.size, [shards]

    @property
    def addressable_shards(self) -> list[PlacedShard]:
        """This process's shards, once each. It waits until they are written."""
        if not self._shards:
            raise RuntimeError("this array was consumed by a step")
        return self._shards[0].result()

    def fetch(self) -> jax.Array:
        parts = []
        for shard in self.addressable_shards:
            values = shard.data.read()
            parts += [jax.device_put(values, device) for device in shard.devices]
        array = jax.make_array_from_single_device_arrays(self.shape, self.sharding, parts)
        return array.block_until_ready()

    def delete(self) -> None:
        self._shards.clear()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.fetch(), dtype)


class OffloadedShape(jax.ShapeDtypeStruct):
    """The shape of an array that belongs in a store."""

    __slots__ = ("store",)
    store: "OffloadStore"


class OffloadStore(ABC):
    def __init__(self) -> None:
        self._writer, self._reader = (ThreadPoolExecutor(1, name) for name in ("write", "read"))
        self._writing: list[Future] = []

    @abstractmethod
    def _keep(self, shard: jax.Array) -> Callable[[], ArrayLike]:
        """Copies one device's array, and returns the function that gives it back."""

    def reserve(self, shapes: Iterable[Shape]) -> None:  # noqa: B027
        """Takes the room for arrays of these shapes now, if it can be taken, or refuses."""

    def shape_of(self, like: jax.ShapeDtypeStruct) -> OffloadedShape:
        shape = OffloadedShape(like.shape, like.dtype, sharding=like.sharding)
        object.__setattr__(shape, "store", self)
        return shape

    def put(self, tree: PyTree) -> PyTree:
        """Offloads a tree, once the last is written, so that the devices hold at most this one."""

        def one(array: jax.Array) -> OffloadedArray:
            self._writing.append(self._writer.submit(self._write, array))
            return OffloadedArray(array, self._writing[-1])

        self.wait()
        return jax.tree.map(one, tree)

    def wait(self) -> None:
        while self._writing:
            self._writing.pop().result()

    def in_turn(self, trees: Iterable[PyTree]) -> Iterator[PyTree]:
        """Fetches each tree to the devices, with the next one on its way."""
        coming: list[Future] = []
        for turn, tree in enumerate(trees):
            if turn % _TURNS_BETWEEN_TRIMS == 0:
                release_free_memory()
            coming.append(self._reader.submit(fetched, tree))
            if len(coming) > 1:
                yield coming.pop(0).result()
        while coming:
            yield coming.pop(0).result()

    def _write(self, array: jax.Array) -> list:
        copies: dict[str, list] = {}
        for shard in array.addressable_shards:
            copies.setdefault(repr(shard.index), []).append(shard)
        return [
            PlacedShard(
                first.index,
                Shard(first.data.shape, array.dtype, self._keep(first.data)),
                [first.device, *(other.device for other in others)],
            )
            for first, *others in copies.values()
        ]


class HostStore(OffloadStore):
    def _keep(self, shard: jax.Array) -> Callable[[], ArrayLike]:
        kept = jax.device_put(shard, shard.sharding.with_memory_kind(HOST)).block_until_ready()
        return lambda: jax.device_put(kept, kept.sharding.with_memory_kind("device"))


def fetched(tree: PyTree) -> PyTree:
    """The tree with every leaf on the devices."""

    def one(leaf: PyTree) -> PyTree:
        if isinstance(leaf, OffloadedArray):
            return leaf.fetch()
        is_away = isinstance(leaf, jax.Array) and not is_on_devices(leaf)
        return _brought(leaf) if is_away else leaf

    return jax.tree.map(one, tree)


@jax.jit
def _brought(array: jax.Array) -> jax.Array:
    """Outside a program, a CPU cannot copy what another program has left on the host."""
    return jax.device_put(array, jax.memory.Space.Device)


def shard_bytes(like: Shape | jax.Array) -> int:
    return math.prod(like.sharding.shard_shape(like.shape)) * like.dtype.itemsize


def fullest_device_bytes(shapes: PyTree) -> int:
    """The bytes of a tree of arrays on the fullest device. A pipeline's ranks each have a mesh."""
    by_mesh = Counter[Mesh]()
    for like in jax.tree.leaves(shapes):
        if is_on_devices(like):
            by_mesh[like.sharding.mesh] += shard_bytes(like)
    return max(by_mesh.values(), default=0)


def is_on_devices(leaf: jax.Array | OffloadedArray | Shape) -> bool:
    is_in_store = isinstance(leaf, OffloadedArray | OffloadedShape)
    return not is_in_store and leaf.sharding.memory_kind != HOST


def at_rest(array: jax.Array, like: jax.ShapeDtypeStruct) -> PyTree:
    """`array`, which is sharded as `like` is, in its store if it has one."""
    return like.store.put(array) if isinstance(like, OffloadedShape) else array


def from_shards(like: Shape, shard: Callable[..., np.ndarray]) -> jax.Array:
    """Builds a global array. `shard` is called only for this process's shards, if it has any."""
    if not like.sharding.addressable_devices:
        return jax.make_array_from_single_device_arrays(
            like.shape, like.sharding, [], dtype=like.dtype
        )
    return at_rest(jax.make_array_from_callback(like.shape, like.sharding, shard, like.dtype), like)
