"""What every optimizer must do, given the same well-conditioned gradients."""

import re
from functools import cache
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtrain.checkpoint.part import Progress
from jaxtrain.config.schema import variants
from jaxtrain.optim.galore import scale_by_galore
from jaxtrain.optim.groups import build_optimizer
from jaxtrain.parallel.mesh import MeshConfig
from tests.support import papers, tiny
from tests.support.storage import Storage
from tests.support.weights import first_state

STEPS = 7
# With the usual epsilon, Adam's first update is the sign of a sum that may be nearly 0.
REFRESHED = "eps: 0.01, refresh_every: 3"
OPTIMIZERS = {
    "adamw": "b1: 0.8, b2: 0.7, eps: 0.01",
    "sgd": "",
    "zo_sgd": "",
    "lion": "b1: 0.8",
    "adafactor": "decay_power: 0.7",
    "lamb": "",
    "adamw8bit": "",
    "muon": "momentum: 0.8, iterations: 4",
    "shampoo": f"{REFRESHED}, block_size: 12",
    "soap": f"{REFRESHED}, block_size: 12",
    "galore": f"{REFRESHED}, rank: 4, scale: 0.5",
    "apollo": f"{REFRESHED}, rank: 4",
    "apollo_mini": REFRESHED,
}
# A few moments lie within float32's rounding of the edge between two 8-bit codes.
TOLERANCES = {"adamw8bit": 1e-3}
SHARDED = ("mesh.fsdp=2", "mesh.tensor=2")
PIPELINE, REPLICAS = (
    (*SHARDED, "mesh.pipeline=2", "train.microbatches=2"),
    (*SHARDED, "mesh.data=2"),
)
EXPERTS = ("model.family=mixtral", "model.experts=4", "model.expert_dim=16", "mesh.expert=2")
FURTHER = [
    ("muon", (*REPLICAS, "memory.zero=1")),
    ("muon", (*SHARDED, *EXPERTS, "model.layers=1")),
    ("soap", (*REPLICAS, "memory.stream=host", "model.layers=1")),
    ("shampoo", (*REPLICAS, "memory.offload_optimizer=1", "model.layers=1")),
    ("galore", (*SHARDED, *EXPERTS, "model.layers=1")),
    ("adamw8bit", (*REPLICAS, "memory={stream: host, zero: 3}", "model.layers=1")),
]


def settings(name):
    section = f"{{name: {name}, lr: 0.02, weight_decay: 0.3, clip_norm: null, {OPTIMIZERS[name]}}}"
    return f"optimizer={section}", "schedule={name: constant}"


@cache
def gradients(name, shape):
    return np.random.default_rng(crc32(name.encode())).standard_normal((STEPS, *shape), np.float32)


def given(grads, count, params=None):
    return {k: jnp.asarray(gradients(k, g.shape))[count] for k, g in grads.items()}, count + 1


GIVEN = optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), given)


def assert_follows_its_paper(config, first, last):
    moves = {k: np.asarray(last[k], np.float64) - w for k, w in first.items()}
    expected = {
        k: papers.trained(config, k, w, gradients(k, w.shape)) - w for k, w in first.items()
    }
    errors = tiny.relative_errors(moves, expected)
    assert max(errors.values()) < TOLERANCES.get(config.name, 1e-4), errors


def alone(transformation, params):
    @jax.jit
    def take(params, state):
        updates, state = transformation.update(params, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(transformation.init)(params)
    for _ in range(STEPS):
        params, state = take(params, state)
    return params


def weights():
    shapes = {"a.table": (9, 8), "a.scale": (8,), "b.up": (13, 20), "b.down": (20, 13)}
    shapes["b.experts"] = (3, 8, 10)
    return {k: gradients("first", shape)[0] / 4 for k, shape in shapes.items()}


def test_the_contract_covers_every_optimizer():
    assert {each.model_fields["name"].default for each in variants("optimizer")} == {
        *OPTIMIZERS,
        "custom",
    }


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_on_one_device_it_follows_its_paper(name):
    config = tiny.config(*settings(name)).optimizer
    last = alone(optax.chain(GIVEN, config.build()), weights())
    assert_follows_its_paper(config, weights(), last)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradients_of_0_leave_only_the_decay(name):
    transformation = optax.chain(
        optax.set_to_zero(), tiny.config(*settings(name)).optimizer.build()
    )
    last = alone(transformation, weights())
    assert all(np.isfinite(weight).all() for weight in last.values())
    np.testing.assert_array_equal(last["a.scale"], weights()["a.scale"])
    shrunk = 0.98 if name == "lamb" else 1 - 0.02 * 0.3
    np.testing.assert_allclose(last["b.up"], weights()["b.up"] * shrunk**STEPS, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(pytest.param(x, REPLICAS if x == "zo_sgd" else PIPELINE, id=x) for x in OPTIMIZERS),
        *FURTHER,
    ],
)
@pytest.mark.sweep(*(name for name, _ in FURTHER))
def test_sharded_it_does_the_same_and_resumes_to_the_same_bits(name, layout, tmp_path, monkeypatch):
    config = tiny.config(*settings(name)).optimizer
    optimizer = optax.chain(GIVEN, config.build())
    monkeypatch.setattr("jaxtrain.config.build.optimizer_of", lambda _: optimizer)
    step = tiny.step(*settings(name), *layout, devices=8)
    batch, storage = jax.device_put(tiny.batch(), step.batch_sharding), Storage(tmp_path)

    def after(state, steps):
        for _ in range(steps):
            state, _ = jax.block_until_ready(step(state, batch))
        return state

    state = first_state(step, *layout)
    first = jax.tree.map(np.array, state.params)
    state = after(state, 4)
    with storage.attempt() as checkpoints:
        checkpoints.save(Progress(4), state._asdict(), [storage.level["shared"]], True)
    with storage.attempt():
        restored = state._replace(**storage.resumed.read(step.shapes._asdict()))
    state, restored = after(state, STEPS - 4), after(restored, STEPS - 4)
    assert_follows_its_paper(config, first, state.params)
    jax.tree.map(np.testing.assert_array_equal, *jax.tree.map(np.array, (restored, state)))
    # All but vectors and 8-bit scales, and blocks whose count and sides are all odd.
    for leaf in jax.tree.leaves(state.optimizer):
        if leaf.size > 64 and any(size % 2 == 0 for size in leaf.shape):
            assert np.prod(leaf.sharding.shard_shape(leaf.shape)) < leaf.size


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", ["shampoo", "soap", "galore"])
def test_a_cpu_decomposes_one_matrix_at_a_time(name, devices):
    """jaxlib gives a stack to XLA's threads and waits on one of them, which can deadlock."""

    def operand_ranks(function, *arguments):
        with jax.set_mesh(MeshConfig().build(jax.devices()[:devices])):
            text = jax.jit(function).lower(*arguments).as_text()
        shapes = re.findall(r"@lapack_\w+\(.* : \(tensor<([\dx]+)xf32>", text)
        return {len(shape.split("x")) for shape in shapes}

    stack = jax.ShapeDtypeStruct((4, 8, 8), jnp.float32)
    rule, params = tiny.config(*settings(name)).optimizer.for_matrices(), {"experts": stack}
    assert operand_ranks(jnp.linalg.eigh, stack) == {3}
    assert operand_ranks(lambda w: rule.update(w, rule.init(w)), params) == {2}


@pytest.mark.parametrize("layout", ["mesh.context=2 mesh.expert=2", "mesh.data=2 mesh.tensor=2"])
def test_galore_on_a_stack_that_it_shards_otherwise_than_the_weights_is_as_on_one_device(layout):
    model = (*EXPERTS[:3], "model.layers=1", *layout.split())
    step = tiny.step(*model, devices=8)
    shapes = {name: x for name, x in step.shapes.params.items() if ".experts." in name}
    rng, rule = np.random.default_rng(0), scale_by_galore(rank=4)
    grads = {name: rng.normal(size=x.shape).astype(np.float32) for name, x in shapes.items()}
    first_update = jax.jit(lambda grads: rule.update(grads, rule.init(grads))[0])
    expected = first_update(grads)
    with jax.set_mesh(step.batch_sharding.mesh):
        found = first_update(tiny.placed(grads, shapes))
    assert max(tiny.relative_errors(found, expected).values()) < 1e-3


def test_each_group_follows_its_own_optimizer_rate_and_decay():
    groups = "[{match: up, name: lion, lr: 0.001}, {match: [b, scale], weight_decay: 0.0, lr: 0.1}]"
    config = tiny.config(*settings("muon"), f"optimizer.groups={groups}").optimizer
    last = alone(optax.chain(GIVEN, build_optimizer(config)), weights())
    lion = tiny.config("optimizer={name: lion, lr: 0.001, weight_decay: 0.3}").optimizer
    second = config.model_copy(update={"lr": 0.1, "weight_decay": 0.0})
    for name, weight in weights().items():
        own = {"b.up": lion, "a.table": config}.get(name, second)
        assert_follows_its_paper(own, {name: weight}, last)
