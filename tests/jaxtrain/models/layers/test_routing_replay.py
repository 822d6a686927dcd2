"""Routers that take their choices from the batch."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxtrain.core.batch import PADDING
from jaxtrain.models.layers.context import Context, Execution
from jaxtrain.models.layers.router import ROUTES, UNROUTED, Router, Routing
from kernels_pallas.attention import Mask
from tests.support import tiny
from tests.support.weights import first_state

PLAIN = Routing(8, 2, "softmax", False, 1, 1, True, 1.0, None, 0.0, 0.0, 0.0)
KINDS = {
    "softmax": PLAIN,
    "grouped sigmoid": PLAIN._replace(router="sigmoid", expert_groups=2, has_bias=True),
    "prototypes": PLAIN._replace(prototypes=True, normalize_gates=False, gate_scale=2.0),
}
SPARSE = ("model.family=qwen3_moe", "model.experts=4", "model.expert_dim=16")
LAYOUTS = {
    "scan, remat and context": (2, "mesh.context=2", "train.scan=true", "train.remat=full"),
    "experts and tensor": (4, "mesh.expert=2", "mesh.tensor=2", "train.microbatches=2"),
    "stages": (4, "mesh.pipeline=2", "train.microbatches=2", "pipeline.schedule=zero_bubble"),
    "from the host": (1, "memory.stream=host", "train.remat=streamed", "train.chunk_tokens=3"),
}


@pytest.mark.parametrize("routing", KINDS.values(), ids=KINDS)
def test_the_choices_are_replayed_and_the_gates_and_their_gradients_are_the_routers(routing):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=shape).astype(np.float32) for shape in ((6, 5), (5, 8)))
    routes = (rng.integers(4, size=(6, 2)) + np.array([0, 4])).astype(np.int16)
    routes[-1], ids = UNROUTED, np.zeros((1, 6), np.int32)

    def route(kernel, routes):
        router = Router(5, routing, 1.0, nnx.Rngs(0))
        router.kernel.set_value(kernel)
        mask = Mask(q_segments=ids, kv_segments=ids)
        return router(x, Context((), (), mask, ids, None, Execution(), routes))[:2]

    def formula(kernel, chosen):
        logits = (x @ kernel).reshape(6, 2 if routing.prototypes else 1, -1)
        scores = jax.nn.softmax(logits) if routing.router == "softmax" else jax.nn.sigmoid(logits)
        gates = jnp.take_along_axis(scores.reshape(6, 8), chosen, axis=1)
        return gates / gates.sum(axis=1, keepdims=True) if routing.normalize_gates else 2 * gates

    @jax.jit
    def results(kernel):
        (chosen, gates), (own, _) = route(kernel, routes), route(kernel, None)
        found = gates, jax.jacobian(lambda kernel: route(kernel, routes)[1])(kernel)
        return chosen, own, found, (formula(kernel, chosen), jax.jacobian(formula)(kernel, chosen))

    chosen, own, found, expected = jax.device_get(results(kernel))
    assert chosen.tolist() == [*routes[:-1].tolist(), own[-1].tolist()] != own.tolist()
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, atol=1e-5)


def replayed_batch():
    """Each token has two experts at random, which no router would have chosen."""
    batch, rng = tiny.batch(), np.random.default_rng(0)
    routes = rng.random((*batch.tokens.shape, 2, 4)).argsort(axis=-1)[..., :2].astype(np.int16)
    return batch._replace(extras={ROUTES: routes})


@cache
def gradients(devices, *layout):
    """A step's metrics, and its gradients, which plain SGD's momentum keeps."""
    step = tiny.step(*SPARSE, *layout, devices=devices, optimizer=optax.sgd(1.0, momentum=0.0))
    batch = jax.device_put(replayed_batch(), step.batch_sharding)
    state, metrics = step(first_state(step, *SPARSE), batch)
    return metrics, jax.tree.map(np.array, state.optimizer[0].trace)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.sweep(*[*LAYOUTS][1:])
def test_every_layout_sends_each_token_to_its_replayed_experts(layout):
    (metrics, grads), batch = gradients(*layout), replayed_batch()
    by_layer = batch.extras[ROUTES][batch.segments != PADDING].swapaxes(0, 1)
    loads = [np.bincount(routes.ravel()) for routes in by_layer]
    np.testing.assert_array_equal(metrics["expert_load"], loads)
    errors = tiny.relative_errors(grads, gradients(1)[1])
    assert max(errors.values()) < 1e-5, errors
