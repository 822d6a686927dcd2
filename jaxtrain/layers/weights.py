"""Parameters that carry logical axis names."""

import jax
from flax import nnx

from jaxtrain.parallel.rules import Names


def weight(value: jax.Array, *names: str | None) -> nnx.Param:
    """A parameter with one logical name for each axis. The step that owns it places it."""
    return nnx.Param(value, out_sharding=names, eager_sharding=False)


def names_of(variable: nnx.Variable) -> Names:
    """The names that `weight` was given; none for a parameter that is never split."""
    return tuple(variable.get_metadata().get("out_sharding") or ())


def named_weights(module: nnx.Module) -> dict[str, nnx.Variable]:
    """By path, such as "blocks.0.attention.q.kernel"."""
    return {dotted(path): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def dotted(path: tuple) -> str:
    return ".".join(map(str, path))
