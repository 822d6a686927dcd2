"""The arguments and the results of a call."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """One model's logits, `hidden @ table.T` under any soft cap, not yet multiplied out."""

    hidden: jax.Array
    """`[tokens, dim]`. Its dtype is that of the matmuls, which accumulate in float32."""
    table: jax.Array
    """`[vocab, dim]`."""
    soft_cap: float | None = field(default=None, metadata={"static": True})


class Sums(NamedTuple):
    """float32 sums over the tokens. The last two are for logging, and have no gradient."""

    loss: jax.Array
    divergence: jax.Array
    cross_entropy: jax.Array


@dataclass(frozen=True)
class Blend:
    """What the loss is, for a teacher's distribution `p` and a student's `q`.

    Attributes:
      beta: 0 is `KL(p || q)` and 1 is `KL(q || p)`. Between them it is the generalised
        Jensen-Shannon divergence of GKD (arXiv:2306.13649), `beta KL(p || m) + (1 - beta)
        KL(q || m)`, where `m = beta p + (1 - beta) q`.
      temperature: divides both models' capped logits in the divergence, which is not scaled back.
      cross_entropy: the weight of the student's cross-entropy, which has no temperature.
    """

    beta: float = 0.0
    temperature: float = 1.0
    cross_entropy: float = 0.0

    def __post_init__(self) -> None:
        is_finite = 0 < self.temperature < math.inf and 0 <= self.cross_entropy < math.inf
        if not (is_finite and 0 <= self.beta <= 1):
            raise ValueError(
                "expected a beta from 0 to 1, a positive temperature and a weight of 0 or more; "
                f"found {self}"
            )

    def sums(self, divergence: jax.Array, cross_entropy: jax.Array) -> Sums:
        """The loss that these two make, beside them."""
        loss = divergence + self.cross_entropy * cross_entropy if self.cross_entropy else divergence
        return Sums(loss, *jax.lax.stop_gradient((divergence, cross_entropy)))


class Weights(NamedTuple):
    """Each token's weight in the two sums, float32 `[tokens]`."""

    divergence: jax.Array
    cross_entropy: jax.Array
