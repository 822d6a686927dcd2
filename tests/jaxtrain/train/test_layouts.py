"""The layout never changes the result."""

import itertools
import math
from functools import cache

import jax
import numpy as np
import pytest

from tests.support import tiny

FACTORS = (
    "mesh.data",
    "mesh.fsdp",
    "mesh.tensor",
    "train.microbatches",
    "train.remat",
    "train.scan",
)
PAIRWISE = [
    (2, 2, 2, 2, "none", "true"),
    (1, 1, 1, 1, "none", "false"),
    (1, 2, 2, 1, "selective", "true"),
    (2, 1, 1, 2, "selective", "false"),
    (2, 2, 1, 1, "full", "true"),
    (1, 1, 2, 2, "full", "true"),
    (2, 2, 2, 2, "full", "false"),
]
TIED = ("model.tie_embeddings=true",)
EDGES = {
    "fsdp over every device": ((1, 8, 1, 1, "none", "false"), ()),
    "more shards than key heads, tied": ((1, 2, 4, 1, "none", "false"), TIED),
}


def train(layout, model):
    """The first weights, the first raw gradients, and 20 steps' losses."""
    settings = [f"{key}={value}" for key, value in zip(FACTORS, layout, strict=True)]
    step = tiny.step("model.dropout=0.1", *model, *settings, devices=math.prod(layout[:3]))
    batches = [jax.device_put(tiny.batch(seed), step.batch_sharding) for seed in range(20)]
    state = step.init()
    weights = jax.tree.map(np.array, state.params)
    _, grads = step.gradients(state, batches[0])
    losses = []
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    for leaf, shape in zip(jax.tree.leaves(state), jax.tree.leaves(step.shapes), strict=True):
        assert leaf.sharding.is_equivalent_to(shape.sharding, leaf.ndim)
    return weights, grads, losses


@cache
def one_device(model):
    return train((1, 1, 1, 1, "none", "false"), model)


def test_the_layouts_cover_every_pair_of_settings():
    for a, b in itertools.combinations(zip(*PAIRWISE, strict=True), 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))


@pytest.mark.parametrize(
    ("layout", "model"),
    [pytest.param(row, (), id="-".join(map(str, row))) for row in PAIRWISE if row != PAIRWISE[1]]
    + [pytest.param(*case, id=name) for name, case in EDGES.items()],
)
def test_a_layout_gives_one_devices_weights_gradients_and_losses(layout, model):
    weights, grads, losses = train(layout, model)
    expected_weights, expected_grads, expected_losses = one_device(model)
    jax.tree.map(np.testing.assert_array_equal, weights, expected_weights)
    errors = tiny.relative_errors(grads, expected_grads)
    assert all(error < 1e-5 for error in errors.values()), errors
    np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1e-4)
    assert losses[-1] < losses[0] - 1


def test_bfloat16_stays_near_float32_and_keeps_float32_gradients():
    settings = ("mesh.tensor=2", "train.microbatches=2", "train.scan=true", "model.dropout=0.1")
    step = tiny.step("train.dtype=bfloat16", *settings, devices=4)
    _, grads = step.gradients(step.init(), jax.device_put(tiny.batch(), step.batch_sharding))
    assert {grad.dtype.name for grad in grads.values()} == {"float32"}
    errors = tiny.relative_errors(grads, one_device(())[1])
    assert all(1e-4 < error < 3e-2 for error in errors.values()), errors
