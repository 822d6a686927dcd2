"""A module's random streams. They are no part of a run's state: each step keys them anew."""

import re
from typing import Any, NamedTuple
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

_IN_A_BLOCK = re.compile(r"blocks\.(\d+)\.")


class RowDropout(nnx.Dropout):
    """Draws each example's mask from that example's key, whatever batch it is part of."""

    @classmethod
    def adopt(cls, layer: nnx.Dropout) -> None:
        """One that is stacked, or that shares its stream, stays as it is."""
        if type(layer) is nnx.Dropout and layer.rngs is not None and not layer.rngs.key.shape:
            layer.rngs = nnx.RngStream(0, tag=layer.rng_collection)
            layer.rngs.key.set_metadata(by_row=True)
            object.__setattr__(layer, "__class__", cls)

    def __call__(self, inputs: Any, *, deterministic: Any = None, rngs: Any = None) -> jax.Array:
        def drop(x: jax.Array, rngs: Any) -> jax.Array:
            return nnx.Dropout.__call__(self, x, deterministic=deterministic, rngs=rngs)

        stream: Any = self.rngs
        if rngs is not None or (self.deterministic if deterministic is None else deterministic):
            return drop(inputs, rngs)
        keys = jax.vmap(jax.random.fold_in, (0, None))(stream.key[...].ravel(), stream.count[...])
        stream.count[...] += 1
        if len(inputs) % len(keys) or {0, -inputs.ndim} & {*self.broadcast_dims}:
            return drop(inputs, keys[0])
        by_row = inputs.reshape(len(keys), -1, *inputs.shape[1:])
        return jax.vmap(drop)(by_row, keys).reshape(inputs.shape)


class Stream(NamedTuple):
    """One variable of a stream: its key, or its count of draws."""

    name: str
    shape: tuple[int, ...]
    is_key: bool
    by_row: bool

    @classmethod
    def of(cls, name: str, variable: nnx.RngState) -> "Stream":
        by_row = variable.get_metadata().get("by_row", False)
        return cls(name, variable.shape, isinstance(variable, nnx.RngKey), by_row)

    def value(self, keys: jax.Array | None, shift: Any = 0) -> jax.Array:
        """From each row's key. `shift` is added to a block's number, for one that stands in."""
        if not self.is_key:
            return jnp.zeros(self.shape, jnp.uint32)
        block = _IN_A_BLOCK.match(self.name)
        place = np.uint32(crc32(self.name[block.end() if block else 0 :].encode()))
        layer = int(block[1]) + 1 + shift if block else 0

        def own(key: jax.Array) -> jax.Array:
            return jax.random.fold_in(jax.random.fold_in(key, place), layer)

        if keys is not None and self.by_row:
            return jax.vmap(own)(keys)
        key = own(jax.random.key(0) if keys is None else keys[0])
        return jax.random.split(key, self.shape) if self.shape else key
