"""How a weight multiplies."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.layers.weights import names_of, weight
from jaxtrain.parallel.rules import Names, constrain

OUTPUTS = "linear_outputs"
"""The name under which a `jax.checkpoint` policy can save every matmul's result."""


class Linear(nnx.Module):
    """`x @ kernel`. One of the kernel's two axes is named "embed"."""

    def __init__(self, shape: tuple[int, int], names: Names, std: float, rngs: nnx.Rngs) -> None:
        self.kernel = weight(std * jax.random.normal(rngs.params(), shape), *names)

    def __call__(self, x: jax.Array) -> jax.Array:
        return checkpoint_name(_matmul(x, self.kernel[...], names_of(self.kernel)), OUTPUTS)


def _at_rest(x: jax.Array, feature: str | None) -> jax.Array:
    """The residual stream is split by tokens, and a layer's inner activations by features."""
    return constrain(x, "tokens", None) if feature == "embed" else constrain(x, "batch", feature)


def _gathered(x: jax.Array, feature: str | None) -> jax.Array:
    return constrain(_at_rest(x, feature), "batch", None if feature == "embed" else feature)


def _gathered_kernel(kernel: jax.Array, names: Names, dtype: jnp.dtype) -> jax.Array:
    shards = constrain(kernel.astype(dtype), *names)
    return constrain(shards, *(None if name == "embed" else name for name in names))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: jax.Array, kernel: jax.Array, names: Names) -> jax.Array:
    """The backward pass is written out for two reasons.

    It keeps only shards, and gathers them again. And it sums the kernel's gradient over tokens
    and devices in float32, where autodiff would round each device's part to `x`'s dtype first.
    """
    return _at_rest(_gathered(x, names[0]) @ _gathered_kernel(kernel, names, x.dtype), names[1])


def _matmul_backward(
    names: Names, operands: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = operands
    dy = _gathered(dy, names[1])
    dx = jnp.einsum("to,io->ti", dy, _gathered_kernel(kernel, names, x.dtype))
    dkernel = jnp.einsum(
        "ti,to->io", _gathered(x, names[0]), dy, preferred_element_type=jnp.float32
    )
    return _at_rest(dx, names[0]), constrain(dkernel, *names).astype(kernel.dtype)


_matmul.defvjp(lambda x, kernel, names: (_matmul(x, kernel, names), (x, kernel)), _matmul_backward)
