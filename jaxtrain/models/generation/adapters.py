"""Adapters in generation: several in one batch, as in Punica (Chen et al., 2023)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.models.layers.linear import Adapter, Linear, LoraAdapter
from jaxtrain.models.layers.matmuls import gathered_axis
from jaxtrain.models.layers.vocabulary import Vocabulary
from jaxtrain.models.layers.weights import Float32Param, Module, dotted, names_of, weight
from jaxtrain.parallel.rules import constrain


class StackedAdapters(Adapter):
    """One layer's part of several adapters. Each row of a batch gathers its own factors (BGMV).

    Ranks are padded to the largest. Entry 0 changes nothing, and nor does that of an adapter which
    does not target the layer.
    """

    def __init__(self, layer: Linear, adapters: Sequence[LoraAdapter | None]) -> None:
        (inputs, outputs), names = layer.kernel.shape, names_of(layer.kernel)
        given = {at: each for at, each in enumerate(adapters, 1) if each}
        size, rank = len(adapters) + 1, max(each.a.shape[1] for each in given.values())
        a, b = jnp.zeros((size, inputs, rank)), jnp.zeros((size, rank, outputs))
        gains = jnp.ones((size, outputs))
        for at, each in given.items():
            a = a.at[at, :, : each.a.shape[1]].set(each.a[...])
            b = b.at[at, : each.a.shape[1]].set(each.scale * each.b[...])
            if (gain := each.gain_on(layer.kernel.get_value(), jnp.float32)) is not None:
                gains = gains.at[at].set(gain)

        def sharded(x: jax.Array, *axes: str | None, kind: type = nnx.Param) -> nnx.Param:
            return weight(constrain(x, None, *axes), None, *axes, kind=kind)

        self.a, self.b = sharded(a, names[0], None), sharded(b, None, names[1])
        self.gains: nnx.Param | None = nnx.data(None)
        if any(each.magnitude is not None for each in given.values()):
            self.gains = sharded(gains, gathered_axis(names[1]), kind=Float32Param)
        self.index: jax.Array | None = nnx.data(None)
        """Each row's adapter, which `select` sets. Without it the model is its base."""

    def __call__(self, x: jax.Array, y: jax.Array, layer: Linear) -> jax.Array:
        if (index := self.index) is None:
            return y
        a, b = (factor[...][index].astype(x.dtype) for factor in (self.a, self.b))
        rows = y.reshape(len(index), -1, y.shape[1]) + x.reshape(len(index), -1, x.shape[1]) @ a @ b
        if self.gains is not None:
            rows *= self.gains[...][index, None]
        return rows.reshape(y.shape).astype(y.dtype)


def stack(model: Module, adapters: Sequence[dict[str, LoraAdapter]]) -> Module:
    """The model with these adapters, each by its layers' paths, numbered from 1.

    It shares the model's weights. The ambient mesh shards the stacks.
    """
    model = _copy(model)
    for keys, layer in [*nnx.iter_modules(model)]:
        if any(own := [each.get(dotted(keys)) for each in adapters]):
            assert isinstance(layer, Linear)
            layer.adapter = _stacked(layer, own)
    return model


def count(model: nnx.Module) -> int:
    """How many adapters are stacked on the model."""
    return next((each.a.shape[0] - 1 for each in _stacks(model)), 0)


def adapts_pictures(model: nnx.Module) -> bool:
    """Whether any stacked adapter is on the vision tower or its projector."""
    layers = nnx.iter_modules(model)
    stacked = (keys for keys, each in layers if isinstance(each, StackedAdapters))
    return any(keys[0] in ("tower", "projector") for keys in stacked)


def select(model: nnx.Module, index: jax.Array) -> None:
    """Within a trace, gives each row of the batch an adapter. `index` is int32 `[rows]`."""
    for each in _stacks(model):
        each.index = index


def prepare(model: Module) -> Module:
    """The model with what would be recomputed for every token done once.

    That is DoRA's norms, and the sum of the head and its adapter. Other weights are shared.
    """
    if not any(isinstance(each, LoraAdapter) for _, each in nnx.iter_modules(model)):
        return model
    model = _copy(model)
    is_tied = getattr(model, "output", None) is None
    for keys, layer in [*nnx.iter_modules(model)]:
        if not isinstance(adapter := getattr(layer, "adapter", None), LoraAdapter):
            continue
        is_head = dotted(keys) == ("embedding" if is_tied else "output")
        if isinstance(layer, Vocabulary) and is_head:
            layer.table = weight(_head_table(layer), *names_of(layer.table))
            layer.adapter = None
        elif adapter.magnitude is not None:
            gain = _gain(layer)
            adapter.gain, adapter.magnitude = weight(gain, *names_of(adapter.magnitude)), None
    return model


_stacked = jax.jit(StackedAdapters)
_head_table = jax.jit(Vocabulary.head_table)


@jax.jit
def _gain(layer: Linear | Vocabulary) -> jax.Array | None:
    assert isinstance(layer.adapter, LoraAdapter)
    if isinstance(layer, Vocabulary):
        return layer.adapter.gain_on(layer.table[...].T, jnp.float32, axis=1)
    return layer.adapter.gain_on(layer.kernel.get_value(), jnp.float32)


def _stacks(model: nnx.Module) -> list[StackedAdapters]:
    return [each for _, each in nnx.iter_modules(model) if isinstance(each, StackedAdapters)]


def _copy(model: Module) -> Module:
    return jax.tree.map(lambda x: x, model)
