"""The linear layer, with its LoRA adapter and its low-precision recipe."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxtrain.models.layers import amax_history
from jaxtrain.models.layers.dropout import dropout
from jaxtrain.models.layers.fp8_matmuls import matmuls_fp8
from jaxtrain.models.layers.matmuls import (
    Kernel,
    Transposed,
    gathered_axis,
    matmul,
    matmul_transposed,
)
from jaxtrain.models.layers.weights import Module, names_of, weight
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.models.precision.scaling import Fp8, LowPrecision
from jaxtrain.parallel.rules import Names, constrain

OUTPUTS = "linear_outputs"
"""The name under which a `jax.checkpoint` policy can save every matmul's result."""
_FIRST_SITE = 2**30
"""Adapters' sites of dropout lie beyond those of the model's own."""


class Adapter(nnx.Module):
    """A change to what a linear layer computes, which leaves its kernel as it is."""

    def __call__(self, x: jax.Array, y: jax.Array, layer: "Linear") -> jax.Array:
        """The layer's output before its bias, given its input `x` and `y = x @ kernel`."""
        raise NotImplementedError


class LoraAdapter(Adapter):
    """LoRA's update to a kernel, `scale * a @ b` (Hu et al., 2021). It starts at 0.

    With a `magnitude` it is DoRA (Liu et al., 2024): each column of the updated kernel is scaled
    to that length.
    """

    def __init__(self, a: jax.Array, outputs: int, names: Names, scale: float) -> None:
        *stack, _, rank = a.shape
        self.a = weight(a, *names[:-1], None)
        self.b = weight(jnp.zeros((*stack, rank, outputs)), *names[:-2], None, names[-1])
        self.scale, self.dropout = scale, 0.0
        self.magnitude: nnx.Param | None = nnx.data(None)
        self.gain: nnx.Param | None = nnx.data(None)
        """`magnitude` over the columns' norms, which takes its place in generation."""
        self.keys: jax.Array | None = nnx.data(None)
        """Each token's key for dropout, in the copy that `with_dropout` makes."""

    def __call__(self, x: jax.Array, y: jax.Array, layer: "Linear") -> jax.Array:
        dropped = dropout(x, self.dropout, self.keys, site=0)
        change = _apply(self.scale * _apply(dropped, self.a), self.b)
        if (gain := self.gain_on(layer.kernel.get_value(), x.dtype)) is None:
            return y + change
        # As in PEFT, all that the adapter adds is computed from the input after dropout.
        plain = y if dropped is x else _apply(dropped, layer.kernel, layer.recipe)
        return (y - plain + gain * (plain + change)).astype(y.dtype)

    def gain_on(self, kernel: Kernel, dtype: DTypeLike, axis: int = 0) -> jax.Array | None:
        """DoRA's float32 factor for each column, or with `axis=1` for each row. LoRA has none."""
        if self.magnitude is None:
            return None if self.gain is None else self.gain[...]
        matrix = kernel.unpacked(dtype) if is_packed(kernel) else kernel
        matrix, a, b = (jnp.asarray(w, dtype) for w in (matrix, self.a[...], self.b[...]))
        matrix, a, b = (matrix.T, b.T, a.T) if axis else (matrix, a, b)
        norms = jax.lax.stop_gradient(_column_norms(matrix, a, self.scale * b.astype(jnp.float32)))
        gain = jnp.where(norms > 0, self.magnitude[...] / jnp.where(norms > 0, norms, 1), 1)
        return constrain(gain, *names_of(self.magnitude))


def _column_norms(kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """The norms of the columns of `kernel + a @ b`, with no other array of the kernel's size."""
    dot = partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    crossed = 2 * dot(a.T, kernel) + dot(dot(a.T, a), b)
    squares = jnp.square(kernel.astype(jnp.float32)).sum(axis=0) + (crossed * b).sum(axis=0)
    return jnp.sqrt(jnp.maximum(squares, 0))


def dropping(module: nnx.Module) -> list[LoraAdapter]:
    """A module's adapters that have dropout."""
    found = (each for _, each in nnx.iter_modules(module) if isinstance(each, LoraAdapter))
    return [adapter for adapter in found if adapter.dropout]


def with_dropout(module: Module, keys: jax.Array | None, site: jax.Array | int) -> Module:
    """A copy of a token-wise module, whose adapters each drop the inputs of tokens with `keys`."""
    if keys is None or not dropping(module):
        return module
    module, fold = jax.tree.map(lambda x: x, module), jax.vmap(jax.random.fold_in, (0, None))
    keys = fold(keys, _FIRST_SITE + site)
    for index, adapter in enumerate(dropping(module)):
        adapter.keys = fold(keys, index)
    return module


class Linear(nnx.Module):
    """`x @ kernel + bias`. FSDP shards the kernel's axis that is named "embed"."""

    takes_gathered = True
    """Whether a scan over layers may give it a kernel that is already `Gathered`."""

    def __init__(
        self, shape: tuple[int, int], names: Names, std: float, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        self.kernel = weight(std * jax.random.normal(rngs.params(), shape), *names)
        self.bias = nnx.data(weight(jnp.zeros(shape[1]), gathered_axis(names[1])) if bias else None)
        self.adapter: Adapter | None = nnx.data(None)
        self.recipe: LowPrecision | None = None
        self.scale_history: amax_history.AmaxHistory | None = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.finish(x, _apply(x, self.kernel, self.recipe, self.scale_history))

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """The output, given `y = x @ kernel`."""
        if self.adapter is not None:
            y = self.adapter(x, y, self)
        if self.bias is not None:
            y = (y + self.bias[...]).astype(x.dtype)  # In float32, and so is its gradient's sum.
        return checkpoint_name(y, OUTPUTS)


def apply_together(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """The outputs of layers that share an input, which FP8 then casts once."""
    kernels = [layer.kernel for layer in layers]
    is_decoding = any(isinstance(kernel.get_value(), Transposed) for kernel in kernels)
    if not is_decoding and all(isinstance(layer.recipe, Fp8) for layer in layers):
        products = _in_fp8(x, kernels, [layer.scale_history for layer in layers])
        return [layer.finish(x, y) for layer, y in zip(layers, products, strict=True)]
    return [layer(x) for layer in layers]


def _in_fp8(
    x: jax.Array, kernels: list[nnx.Param], histories: list[amax_history.AmaxHistory | None]
) -> list[jax.Array]:
    bins = [None if history is None else history[...] for history in histories]
    return matmuls_fp8(x, [each.get_value() for each in kernels], bins, (*map(names_of, kernels),))


def _apply(
    x: jax.Array,
    kernel: nnx.Param,
    recipe: LowPrecision | None = None,
    history: amax_history.AmaxHistory | None = None,
) -> jax.Array:
    if isinstance(value := kernel.get_value(), Transposed):
        return matmul_transposed(x, value.values, x.dtype)
    if isinstance(recipe, Fp8):
        return _in_fp8(x, [kernel], [history])[0]
    return matmul(x, kernel.get_value(), names_of(kernel), recipe)
