"""A model's weights in the form, and in the layout, that decodes fastest."""

from collections.abc import Sequence
from functools import partial

import jax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxtrain.core.types import PyTree, Shape
from jaxtrain.models.decoder import Decoder
from jaxtrain.models.generation import adapters
from jaxtrain.models.layers.linear import Linear
from jaxtrain.models.layers.matmuls import Transposed
from jaxtrain.models.layers.weights import Module, cast_matrices, named_weights, names_of
from jaxtrain.parallel.offload import shard_bytes
from jaxtrain.parallel.rules import GATHERED, even_spec


def for_decoding(model: Module, dtype: str, transposes: bool) -> Module:
    """A copy with what would be done for every token done once. Unchanged weights are shared."""
    model = cast_matrices(adapters.prepare(model), dtype)
    for _, layer in nnx.iter_modules(model) if transposes else ():
        if isinstance(layer, Linear) and layer.recipe is None:
            kernel = layer.kernel.get_value()
            if isinstance(kernel, jax.Array):
                layer.kernel.set_value(Transposed(kernel.T))
    return model


def without_tower(model: Module) -> Module:
    """The model with the same arrays, less any vision tower and projector."""
    if isinstance(model, Decoder) and model.tower:
        model = nnx.clone(model)
        model.tower = model.projector = None
    return model


def should_transpose(model: nnx.Module, mesh: Mesh, memory: int) -> bool:
    """Whether to keep a transposed copy, which is faster on one CPU, if the cache has room."""
    size = sum(w.size * w.dtype.itemsize for w in jax.tree.leaves(nnx.state(model)))
    return mesh.size == 1 and mesh.devices.flat[0].platform == "cpu" and 2 * size < memory


def gathered_mesh(mesh: Mesh) -> Mesh:
    """The same devices, on which FSDP shards no weight and a pipeline's ranks are replicas."""
    if mesh.size == 1:
        return mesh
    sizes = {**mesh.shape, GATHERED: 1}
    sizes |= {"pipeline": 1, "data": sizes["pipeline"] * sizes["data"]}
    grid = mesh.devices.reshape(tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def decoding_shapes(
    model: Module, dtype: str, transposes: bool, mesh: Mesh, keeps: bool = False
) -> Module:
    """The shapes of `for_decoding`, sharded by the mesh's rules or, with `keeps`, as they were."""
    bare = jax.tree.map(lambda w: Shape(w.shape, w.dtype), model)
    shapes = jax.eval_shape(partial(for_decoding, dtype=dtype, transposes=transposes), bare)
    kept = _arrays(model) if keeps else {}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        for name, variable in named_weights(shapes).items():
            leaves, structure = jax.tree.flatten(variable.get_value())
            specs = [w.sharding.spec for w in kept.get(name, ())]
            specs = specs or [even_spec(w.shape, *names_of(variable)) for w in leaves]
            pairs = zip(leaves, specs, strict=True)
            sharded = [w.update(sharding=NamedSharding(mesh, spec)) for w, spec in pairs]
            variable.set_value(jax.tree.unflatten(structure, sharded))
    return shapes


def copied_bytes(model: nnx.Module, shapes: nnx.Module) -> int:
    """The bytes on each device of those of the `decoding_shapes` that are not the model's own."""
    own, total = _arrays(model), 0
    for name, variable in named_weights(shapes).items():
        parts = jax.tree.leaves(value := variable.get_value())
        forms = [[(w.dtype, shard_bytes(w)) for w in each] for each in (parts, own.get(name, ()))]
        if isinstance(value, Transposed) or forms[0] != forms[1]:
            total += sum(map(shard_bytes, parts))
    return total


def placed(weights: Sequence[jax.Array], shapes: Sequence[Shape]) -> list[jax.Array]:
    """The weights with the shapes' shardings. Those that lie so already are not copied."""
    pairs = dict(enumerate(zip(weights, (like.sharding for like in shapes), strict=True)))
    moves = {at: to for at, (w, to) in pairs.items() if not w.sharding.is_equivalent_to(to, w.ndim)}
    moved = jax.jit(_same, out_shardings=moves)({at: weights[at] for at in moves}) if moves else {}

    def relabelled(weight: jax.Array, sharding: NamedSharding) -> jax.Array:
        shards = [shard.data for shard in weight.addressable_shards]
        return jax.make_array_from_single_device_arrays(weight.shape, sharding, shards)

    return [moved[at] if at in moved else relabelled(*pair) for at, pair in pairs.items()]


def _same(tree: PyTree) -> PyTree:
    return tree


def _arrays(model: nnx.Module) -> dict[str, list[PyTree]]:
    """Each weight's arrays. A quantised one has several."""
    return {name: jax.tree.leaves(variable) for name, variable in named_weights(model).items()}
