"""How a stack of matrices, one for each expert, multiplies rows that are sorted by expert."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp

from kernels_pallas.grouped_matmul import grouped_matmul, grouped_outer

_RANK_STEP = 64
"""The Mosaic kernel serves widths that are multiples of this."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """`kernel + a @ b`, `[experts, inputs, outputs]`, where LoRA's `a` and `b` may be absent.

    In bfloat16 a young adapter's change is below the rounding of the kernel and of its product.
    So it joins the kernel's matmul as further inputs, and the two meet in the float32 sum.
    """

    kernel: jax.Array
    a: jax.Array | None = None
    b: jax.Array | None = None
    may_copy: bool = field(default=True, metadata={"static": True})
    """False in generation, whose few rows would not pay for a copy of every expert."""

    def with_padded_rank(self) -> Self:
        if self.a is None or self.b is None or not self.may_copy:
            return self
        none, more = (0, 0), (0, -self.a.shape[2] % _RANK_STEP)
        a, b = jnp.pad(self.a, (none, none, more)), jnp.pad(self.b, (none, more, none))
        return replace(self, a=a, b=b)

    def multiply(self, x: jax.Array, sizes: jax.Array, backend: str) -> jax.Array:
        matmul = partial(grouped_matmul, sizes=sizes, backend=backend)
        if self.a is None or self.b is None:
            return matmul(x, self.kernel)
        low = matmul(x, self.a)
        if not self.may_copy:
            return matmul(x, self.kernel) + matmul(low, self.b)
        return matmul(jnp.hstack([x, low]), jnp.concatenate([self.kernel, self.b], axis=1))

    def pull_back(
        self, x: jax.Array, dy: jax.Array, sizes: jax.Array, backend: str
    ) -> tuple[jax.Array, Self]:
        """The gradients of `x`, and in float32 of the matrices."""
        matmul = partial(grouped_matmul, sizes=sizes, backend=backend)
        outer = partial(grouped_outer, sizes=sizes, backend=backend)
        dx, dkernel = matmul(dy, self.kernel, transposed=True), outer(x, dy)
        if self.a is None or self.b is None:
            return dx, replace(self, kernel=dkernel)
        dlow = matmul(dy, self.b, transposed=True)
        dx += matmul(dlow, self.a, transposed=True)
        return dx, replace(self, kernel=dkernel, a=outer(x, dlow), b=outer(matmul(x, self.a), dy))
