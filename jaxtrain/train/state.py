"""A run's state: one tree with no layout in it, and where its leaves go on a mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxtrain.layers.weights import names_of
from jaxtrain.parallel.rules import spec

Params = dict[str, jax.Array]
"""float32 weights by path, such as "blocks.0.attention.q.kernel"."""

MakeModel = Callable[[nnx.Rngs], nnx.Module]

_WEIGHTS, _DROPOUT = range(2)


class TrainState(NamedTuple):
    step: jax.Array
    """Steps taken, skipped ones included."""
    params: Params
    optimizer: optax.OptState


class Blueprint:
    """A model's structure and its state's shapes and shardings, with no memory behind them."""

    def __init__(
        self, make_model: MakeModel, optimizer: optax.GradientTransformation, mesh: Mesh
    ) -> None:
        self._make_model, self._optimizer = make_model, optimizer
        variables: dict[str, Any] = {}

        def trace() -> TrainState:
            model = make_model(nnx.Rngs(0))
            self._graph, state = nnx.split(model)
            self._paths = {_name(path): path for path, _ in nnx.to_flat_state(state)}
            variables.update({_name(path): names_of(v) for path, v in nnx.to_flat_state(state)})
            return self._new_state(model)

        shapes = jax.eval_shape(trace)

        def place(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            # A leaf of the optimizer's state lies where the parameter that it mirrors does.
            owner = next((k.key for k in path if getattr(k, "key", None) in variables), None)
            mirrors = owner is not None and leaf.shape == shapes.params[owner].shape
            sharding = NamedSharding(mesh, spec(*variables[owner]) if owner and mirrors else spec())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.shapes: TrainState = jax.tree.map_with_path(place, shapes)
        self.shardings: TrainState = jax.tree.map(lambda leaf: leaf.sharding, self.shapes)

    def model(self, params: Params) -> Any:
        """The module that has these weights."""
        by_path = {self._paths[name]: value for name, value in params.items()}
        return nnx.merge(self._graph, nnx.traversals.unflatten_mapping(by_path))

    def initializer(self) -> Any:
        """A jitted function from a seed to the first state. Each device draws only its shards."""

        def init(seed: jax.Array) -> TrainState:
            key = jax.random.fold_in(jax.random.key(seed), _WEIGHTS)
            return self._new_state(self._make_model(nnx.Rngs(key)))

        return jax.jit(init, out_shardings=self.shardings)

    def _new_state(self, model: nnx.Module) -> TrainState:
        params = {_name(path): v[...] for path, v in nnx.to_flat_state(nnx.state(model))}
        return TrainState(jnp.zeros((), jnp.int32), params, self._optimizer.init(params))


def dropout_keys(seed: int, step: jax.Array, rows: int) -> jax.Array:
    """One key for each row of the global batch at `step`."""
    stream = jax.random.fold_in(jax.random.key(seed), _DROPOUT)
    return jax.random.split(jax.random.fold_in(stream, step), rows)


def _name(path: tuple) -> str:
    return ".".join(map(str, path))
