"""Checks a call and hands it to a back end."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from kernels_pallas.choice import choose
from kernels_pallas.cross_entropy.call import Shard, check_head
from kernels_pallas.cross_entropy.skipping import Front
from kernels_pallas.divergence import portable, reference
from kernels_pallas.divergence.call import Blend, Head, Sums, Weights

BACKENDS: dict[str, Callable[..., Sums]] = {
    "portable": portable.share,
    "reference": reference.share,
}
"""In order of preference. Each gives one device's share of the sums."""


def resolve_backend(name: str) -> str:
    """`name`, or for "auto" the first back end. Each serves every call."""
    return choose("divergence", name, dict.fromkeys(BACKENDS))


def divergence(
    student: Head,
    teacher: Head,
    targets: jax.Array,
    weights: jax.Array,
    target_weights: jax.Array,
    blend: Blend,
    *,
    vocab_size: int | None = None,
    vocab_axis: str | tuple[str, ...] = (),
    backend: str = "auto",
) -> Sums:
    """The weighted sums of a student's divergence from a teacher, and of its cross-entropy.

    This works on one device's arrays: on a mesh, call it inside `jax.shard_map`. Only the student
    has gradients. A token with no weight in either sum is skipped.

    Args:
      student, teacher: they have the same tokens and rows of their tables, and any dims.
      targets: int32 `[tokens]`. One outside the vocabulary makes the cross-entropy NaN, unless its
        weight there is 0.
      weights, target_weights: `[tokens]`, for the divergence and for the cross-entropy.
      vocab_size, vocab_axis: as in `cross_entropy`.
      backend: "portable" or "reference". "auto" is the first.
    """
    for head in (student, teacher):
        check_head(head.hidden, head.table, head.soft_cap, targets)
    if (rows := len(student.table)) != len(teacher.table):
        raise ValueError(f"expected tables of equal rows; found {rows} and {len(teacher.table)}")
    if not weights.shape == target_weights.shape == targets.shape:
        raise ValueError(
            f"expected weights {targets.shape}, as targets; found {weights.shape} and "
            f"{target_weights.shape}"
        )
    shard, share = Shard(rows, vocab_size, vocab_axis), BACKENDS[resolve_backend(backend)]
    front = Front((weights != 0) | (target_weights != 0))
    student, teacher = (replace(x, hidden=front.moved(x.hidden)) for x in (student, teacher))
    labels = shard.labels(front.moved(targets))._replace(wanted=front.count)
    both = Weights(*(front.moved(x).astype(jnp.float32) for x in (weights, target_weights)))
    teacher, both = jax.lax.stop_gradient((teacher, both))
    sums = jax.lax.psum(share(blend, shard.axes, student, teacher, labels, both), shard.axes)
    spoiler = jnp.where((shard.is_stray(targets) & (target_weights != 0)).any(), jnp.nan, 0.0)
    spoilers = blend.sums(jnp.float32(0), spoiler)
    logged = jax.lax.stop_gradient((sums.divergence, sums.cross_entropy + spoiler))
    return Sums(sums.loss + spoilers.loss, *logged)
