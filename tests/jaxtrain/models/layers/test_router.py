"""The router against its papers' formulas, a token at a time in float64."""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.router import Router, Routing
from jaxtrain.parallel.mesh import MeshConfig

EXPERTS, DIM, LENGTHS = 12, 8, (16, 5, 0)
PLAIN = Routing(EXPERTS, 3, "softmax", False, 1, 1, True, 1.0, None, 0.3, 0.2, 0.0)
ROUTINGS = {
    "top-k": PLAIN,
    "top-1": PLAIN._replace(top_k=1, normalize_gates=False, capacity_factor=1.5),
    "prototypes": PLAIN._replace(prototypes=True, normalize_gates=False),
    "sigmoid in groups": PLAIN._replace(
        router="sigmoid",
        expert_groups=4,
        top_groups=2,
        gate_scale=2.5,
        capacity_factor=1.0,
        has_bias=True,
    ),
}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((len(LENGTHS), 32, DIM), np.float32)
KERNEL = RNG.standard_normal((DIM, EXPERTS), np.float32)
BIAS = RNG.normal(0, 0.1, EXPERTS).astype(np.float32)


def build(routing):
    with jax.sharding.use_abstract_mesh(MeshConfig().build(jax.devices()[:1]).abstract_mesh):
        router = Router(DIM, routing, 1.0, nnx.Rngs(0))
    router.kernel.set_value(KERNEL)
    if routing.has_bias:
        router.bias.set_value(jnp.asarray(BIAS))
    return router


def route(routing, seq_len=16, is_training=True, x=X):
    is_real = np.arange(seq_len) < np.array(LENGTHS)[:, None]
    context = SimpleNamespace(
        routes=None, cache=None, shape=is_real.shape, is_real=is_real, is_training=is_training
    )
    context.execution = Execution()
    tokens = x[:, :seq_len].reshape(-1, DIM)
    return jax.device_get(jax.jit(lambda x: build(routing)(x, context))(tokens))


def one_token(routing, x):
    """Each chosen expert's gate, every expert's probability, and the z-loss."""
    logits = (np.float64(x) @ KERNEL).reshape(routing.top_k if routing.prototypes else 1, -1)
    sums = np.exp(logits).sum(axis=1, keepdims=True)
    scores = np.exp(logits) / (sums if routing.router == "softmax" else 1 + np.exp(logits))
    rated = scores.ravel() + BIAS * routing.has_bias
    groups = np.split(np.arange(EXPERTS), len(logits) * routing.expert_groups)
    if routing.prototypes:
        chosen = [max(group, key=rated.__getitem__) for group in groups]
    else:
        groups.sort(key=lambda group: -np.sort(rated[group])[-2:].sum())
        chosen = sorted(np.concatenate(groups[: routing.top_groups]), key=lambda e: -rated[e])
    gates = {expert: scores.flat[expert] for expert in chosen[: routing.top_k]}
    scale = routing.gate_scale / (sum(gates.values()) if routing.normalize_gates else 1)
    gates = {expert: scale * gate for expert, gate in gates.items()}
    return gates, scores.ravel() / scores.sum(), np.mean(np.log(sums) ** 2)


@pytest.mark.parametrize("seq_len", [16, 32])
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_choices_gates_and_losses_follow_the_formulas_whatever_the_padding(routing, seq_len):
    chosen, gates, aux = route(routing, seq_len)
    load, dropped, balance, z = np.zeros(EXPERTS), 0, 0.0, 0.0
    for row, length in enumerate(LENGTHS):
        capacity = math.ceil((routing.capacity_factor or 99) * length * routing.top_k / EXPERTS)
        counts, chances = np.zeros(EXPERTS), np.zeros(EXPERTS)
        for at, token in enumerate(range(row * seq_len, (row + 1) * seq_len)):
            found = {e: g for e, g in zip(chosen[token], gates[token], strict=True) if e < EXPERTS}
            if at >= length:
                assert not found
                continue
            wanted, probabilities, square = one_token(routing, X[row, at])
            counts[[*wanted]] += 1
            served = {expert: gate for expert, gate in wanted.items() if counts[expert] <= capacity}
            assert found == pytest.approx(served, rel=1e-5)
            chances, z, dropped = chances + probabilities, z + square, dropped + len(wanted)
            dropped -= len(served)
        # The Switch Transformer's loss for this row, once for each of its tokens.
        balance += length and length * EXPERTS * (counts / length) @ (chances / length)
        load += counts
    assert [*aux["load"]] == [*load] and aux["dropped"] == dropped
    assert bool(dropped) == bool(routing.capacity_factor)
    losses = {name: float(value) for name, value in aux["losses"].items()}
    assert losses == pytest.approx({"balance_loss": 0.3 * balance, "router_z_loss": 0.2 * z}, 1e-5)


def test_evaluation_drops_no_token():
    chosen, _, aux = route(ROUTINGS["top-1"], is_training=False)
    assert (np.sum(chosen < EXPERTS), aux["dropped"]) == (sum(LENGTHS), 0)


def test_bfloat16_tokens_are_routed_in_float32():
    narrow = X.astype(jnp.bfloat16)
    found, expected = (route(PLAIN, x=x) for x in (narrow, narrow.astype(np.float32)))
    # The same exact products are summed in another order.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-6), found, expected)


@pytest.mark.parametrize("last", [16, 17])
def test_the_bias_rises_below_the_mean_load_and_falls_above_it(last):
    router, load = (
        build(PLAIN._replace(bias_rate=0.25, has_bias=True)),
        np.array([*range(11), 1 + last]),
    )
    router.rebalance(jnp.asarray(load))
    np.testing.assert_allclose(router.bias[...], BIAS + np.sign(load.mean() - load) / 4, atol=1e-7)
