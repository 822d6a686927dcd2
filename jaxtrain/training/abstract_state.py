"""A model's structure and its state's shapes and shardings, and how the first state is drawn."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import PyTree, Shape
from jaxtrain.core.user_code import describe
from jaxtrain.models.layers.rng_streams import RANDOM, GroupedRngs, StreamSpec
from jaxtrain.models.layers.weights import (
    Buffer,
    GradientBuffer,
    dotted,
    is_idle,
    is_mutable,
    named_weights,
    names_of,
)
from jaxtrain.models.lora import first_magnitudes
from jaxtrain.models.plain_module import methods_of
from jaxtrain.models.precision.quantised import cast, is_packed
from jaxtrain.parallel.distributed_optimizer import spread
from jaxtrain.parallel.rules import Names, by_whole_experts, even_spec, spec
from jaxtrain.training.memory import MemoryConfig, on_host, split_over_data
from jaxtrain.training.state import Params, TrainState, weights_key

MakeModel = Callable[..., nnx.Module]
"""Builds a model from `nnx.Rngs`."""


class AbstractState:
    """A model and its training state on a mesh, with no memory behind them.

    Args:
      freeze: from the paths of all weights to those that are not trained.
      teacher: another model on the same mesh, whose weights the state keeps too.
    """

    shapes: TrainState
    """Each leaf's shape, dtype and sharding."""
    names: dict[str, Names]
    """Each weight's logical axes."""
    statistics: list[str]
    """The buffers that a forward pass changes, such as batch statistics."""
    gradients: dict[str, Shape]
    """The gradients' shapes: those of `params`, and of any `GradientBuffer`."""
    updates: dict[str, Shape]
    """The shapes in which the optimizer works on `params`."""

    def __init__(
        self,
        make_model: MakeModel,
        optimizer: optax.GradientTransformation,
        mesh: Mesh,
        freeze: Callable[[list[str]], Collection[str]],
        keeps_reference: bool,
        memory: MemoryConfig,
        keeps_average: bool,
        teacher: "AbstractState | None" = None,
    ) -> None:
        self._make_model, self._optimizer, self._freeze = make_model, optimizer, freeze
        self._keeps_reference, self._keeps_average = keeps_reference, keeps_average
        self._mesh, self._memory, self.teacher = mesh, memory, teacher
        shapes = jax.eval_shape(self._trace)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            shapes = self._sharded(shapes, mesh)

        def under_zero(stage: int, tree: PyTree) -> PyTree:
            is_split = memory.zero >= stage and mesh.shape["data"] > 1
            return jax.tree.map(split_over_data, tree) if is_split else tree

        def offload(path: tuple, like: Shape) -> Shape:
            return on_host(like) if self.owner(path) in offloaded and like.ndim else like

        offloaded = memory.offloaded(shapes.params)
        wide = {k: x.update(dtype=jnp.float32) for k, x in self.differentiated(shapes).items()}
        self.gradients = under_zero(2, wide)
        self.updates = under_zero(1, {name: wide[name] for name in shapes.params})
        moments = jax.tree.map_with_path(offload, under_zero(1, shapes.optimizer))
        like_weights = ("params", "frozen", "reference", "average")
        stored = {k: under_zero(3, getattr(shapes, k)) for k in like_weights}
        stored["teacher"] = teacher.shapes.weights if teacher else None
        self.shapes = shapes._replace(optimizer=moments, **stored)

    @property
    def depends_on_microbatches(self) -> bool:
        """Whether the model has batch statistics, or random streams that are not per example."""
        drawn = (issubclass(each.kind, nnx.RngKey) and not each.is_fixed for each in self._streams)
        return bool(self.statistics) or any(drawn)

    def with_blocks(self, kept: Sequence[int]) -> "AbstractState":
        """The same model with only these blocks, which are numbered anew."""

        def make(rngs: nnx.Rngs) -> nnx.Module:
            model: Any = self._make_model(rngs)
            model.blocks = nnx.List([model.blocks[layer] for layer in kept])
            return model

        def freeze(paths: list[str]) -> list[str]:
            return [path for path in paths if original_path(path, kept) in self.shapes.frozen]

        keeps = self._keeps_reference, self._memory, self._keeps_average, self.teacher
        return AbstractState(make, self._optimizer, self._mesh, freeze, *keeps)

    def owner(self, path: tuple) -> str | None:
        """The weight that a leaf of the state belongs to. The teacher's belong to none."""
        if jax.tree_util.GetAttrKey("teacher") in path:
            return None
        return next((k.key for k in path if getattr(k, "key", None) in self._paths), None)

    def differentiated(self, state: TrainState) -> Params:
        """The weights by which the loss is differentiated."""
        return state.params | {name: state.buffers[name] for name in self.gradient_buffers}

    def model(
        self,
        weights: Params | None = None,
        keys: jax.Array | None = None,
        shift: jax.Array | int = 0,
        salt: int = 0,
    ) -> Any:
        """The module with these weights, or with shapes for them.

        With each example's key it is in training mode. `shift` and `salt` are `StreamSpec`'s.
        """
        streams = {each.name: each.value(keys, shift, salt) for each in self._streams}
        values = (self.shapes.weights if weights is None else weights) | streams
        by_path = {self._paths[name]: value for name, value in values.items()}
        graph = self._evaluating if keys is None else self._training
        return nnx.merge(graph, nnx.traversals.unflatten_mapping(by_path))

    def draw(
        self, seed: jax.Array, given: Params, groups: Iterable[Iterable[int]] = ()
    ) -> TrainState:
        """The first state, but for the `given` weights. It is to be traced.

        A program that needs one of the `groups` of blocks can leave the others undrawn.
        """
        key = weights_key(seed)
        model = self._make_model(GroupedRngs(key, groups) if groups else nnx.Rngs(key))
        return without(self._new_state(named_weights(model), given), given)

    def initializer(self, given: Collection[str] = ()) -> jax.stages.Wrapped:
        """`draw` as one program, in which each device draws its own shards."""
        shardings = jax.tree.map(lambda like: like.sharding, without(self.shapes, given))
        return jax.jit(self.draw, out_shardings=shardings)

    def completed(self, drawn: TrainState, given: Params) -> TrainState:
        """A state from `draw`, with the `given` weights too."""
        fields = {name: getattr(self.shapes, name) for name in ("params", "buffers", "frozen")}
        return drawn._replace(**fields).with_weights(drawn.weights | given)

    def _trace(self) -> TrainState:
        model = self._make_model(nnx.Rngs(0))
        self.kind, (self._training, state) = type(model), nnx.split(model)
        model.eval()
        self._evaluating, self._axes = nnx.graphdef(model), methods_of(model).weight_axes
        flat = {dotted(path): each for path, each in nnx.to_flat_state(state)}
        self._paths = {dotted(path): path for path, _ in nnx.to_flat_state(state)}
        drawn = [name for name, each in flat.items() if isinstance(each, RANDOM)]
        self._streams = [StreamSpec.of(name, flat.pop(name)) for name in drawn]
        self.names = {name: names_of(each) for name, each in flat.items()}
        self.statistics = [name for name, each in flat.items() if is_mutable(each)]
        self.gradient_buffers = [k for k, each in flat.items() if isinstance(each, GradientBuffer)]
        return self._new_state(flat, {})

    def _sharded(self, shapes: TrainState, mesh: Mesh) -> TrainState:
        weights = shapes.weights
        for name, like in weights.items():
            if name not in shapes.buffers and not is_packed(like):
                self.names[name] = self._axes(name, like.shape, self.names[name])
        del self._axes  # It holds the traced model.
        axes = {name: by_whole_experts(w.shape, self.names[name]) for name, w in weights.items()}

        def place(path: tuple, leaf: Shape) -> Shape:
            # A leaf of the optimizer's state is sharded as its weight is, if it has that shape.
            if (owner := self.owner(path)) is None:
                split = spread(())
            elif is_packed(weights[owner]):
                split = even_spec(leaf.shape, *axes[owner])
            else:
                mirrors = leaf.shape == weights[owner].shape
                split = spec(*axes[owner]) if mirrors else spread(leaf.shape)
            return Shape(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, split))

        return jax.tree.map_with_path(place, shapes)

    def _new_state(self, variables: dict[str, nnx.Variable], given: Params) -> TrainState:
        params = {path: _value(path, variable) for path, variable in variables.items()} | given
        params |= first_magnitudes(params) | given
        paths = [path for path in params if not isinstance(variables[path], GradientBuffer)]
        bare = [path for path in paths if not isinstance(variables[path], nnx.Variable)]
        # A frozen layer's batch statistics go on moving, as it goes on using each batch's.
        chosen = (k for k in self._freeze(paths) if isinstance(variables[k], nnx.Param | Buffer))
        idle = (path for path in paths if is_idle(variables[path]))
        frozen = {path: params.pop(path) for path in sorted({*chosen, *bare, *idle})}
        reference = jax.tree.map(jnp.copy, params) if self._keeps_reference else {}
        buffers = {k: params.pop(k) for k in [*params] if not isinstance(variables[k], nnx.Param)}
        step, moments = jnp.zeros((), jnp.int32), self._optimizer.init(cast(params, jnp.float32))
        average = jax.tree.map(jnp.copy, params) if self._keeps_average else None
        return TrainState(step, params, moments, buffers, frozen, reference, average)


def original_path(path: str, kept: Sequence[int] | None) -> str:
    """The path that a weight had before `with_blocks`."""
    if not (kept and path.startswith("blocks.")):
        return path
    _, layer, rest = path.split(".", 2)
    return f"blocks.{kept[int(layer)]}.{rest}"


def without(state: TrainState, names: Collection[str]) -> TrainState:
    """The state with these weights left out, and with no teacher."""
    rest = {k: v for k, v in state.weights.items() if k not in names}
    return state.with_weights(rest)._replace(teacher=None)


def _value(name: str, variable: object) -> PyTree:
    value = variable.get_value() if isinstance(variable, nnx.Variable) else variable
    if is_packed(value):
        return value
    is_param = isinstance(variable, nnx.Param)
    if isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        kinds = (jnp.floating,) if is_param else (jnp.number, jnp.bool)
        if any(jnp.issubdtype(jnp.result_type(value), kind) for kind in kinds):
            return jnp.asarray(value, jnp.result_type(value))
    wanted = "floats" if is_param else "numbers"
    raise UserError(f"the model's {name} is {describe(value)}; it must be one array of {wanted}")
