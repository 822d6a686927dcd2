"""A batch's patches as the sequences of a tower, and its results as the batch's picture tokens."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import PADDING
from jaxtrain.core.pictures import Pictures
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.parallel.context_parallel import ContextParallel
from jaxtrain.parallel.rules import constrain

_STREAM = 2**31 - 1
"""Tells the patches' keys for dropout from the tokens'."""


class Patches(NamedTuple):
    """The fields of `Pictures`, cut and padded to `TowerConfig.sequences`.

    A class token has the place after its picture's patches, in which `places` is 0. Attention
    knows no order, and there it parts no merged square.
    """

    pixels: jax.Array
    segments: jax.Array
    places: jax.Array
    keys: jax.Array | None = None
    """`[tokens]`, in the blocks' order: the keys of the adapters' dropout."""

    @classmethod
    def of(cls, pictures: Pictures, config: TowerConfig, keys: jax.Array | None) -> Self:
        """`keys` has one for each of the batch's sequences, or is None for no dropout."""
        rows, room = pictures.segments.shape
        count, length = config.sequences(room)

        def cut(x: jax.Array) -> jax.Array:
            return constrain(x.reshape(rows * count, -1, *x.shape[2:]), "rows")

        def padded(x: jax.Array, value: int = 0) -> jax.Array:
            widths = [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]
            return jnp.pad(x, widths, constant_values=value)

        segments = cut(pictures.segments)
        if config.tower == "clip":
            segments = jnp.hstack([segments, segments[:, :1]])
        pixels, places = (padded(cut(x)) for x in (pictures.pixels, pictures.places))
        patches = cls(pixels, padded(segments, PADDING), places)
        if keys is None:
            return patches
        # By place and not by splitting, so that no key depends on the padding that a mesh needs.
        fold = jax.vmap(jax.random.fold_in, (None, 0))
        keys = jax.vmap(lambda key: fold(jax.random.fold_in(key, _STREAM), jnp.arange(count)))(keys)
        keys = jax.vmap(fold, (0, None))(keys.ravel(), jnp.arange(length))
        return patches._replace(keys=patches.by_token(keys))

    def by_token(self, x: jax.Array) -> jax.Array:
        """`[sequences, length, ...]` to `[tokens, ...]`, in the blocks' order."""
        return constrain(ContextParallel.of_mesh().split(x).reshape(-1, *x.shape[2:]), "batch")

    def by_row(self, x: jax.Array, config: TowerConfig, rows: int, room: int) -> jax.Array:
        """A projector's `[tokens, dim]` to `[rows, picture tokens, dim]`, as `sources` counts."""
        parallel, count = ContextParallel.of_mesh(), len(self.segments)
        x = parallel.unsplit(x, pieces=count * parallel.devices)
        x = constrain(constrain(x, "rows").reshape(count, -1, x.shape[1]), "rows")
        own = rows * room // count // config.merge**2
        parts = [x[:, own : own + 1]] * (config.tower == "clip") + [x[:, :own]]
        x = jnp.hstack(parts)[:, int(config.skips_first) :]
        return constrain(x.reshape(rows, -1, x.shape[2]), "rows")
