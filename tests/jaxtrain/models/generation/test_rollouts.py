"""The engine for rollouts, on real models. test_scheduling.py has the cases that need none."""

import re

import jax
import numpy as np
import pytest

from jaxtrain.core.batch import TextBatch
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Request
from jaxtrain.models.generation.rollouts import Demand, RolloutEngine
from jaxtrain.models.layers.router import ROUTES, UNROUTED
from tests.support import tiny
from tests.support.generation import SMALL, finished
from tests.support.weights import first_state

SPARSE = ("model.family=qwen3_moe", "model.experts=4", "model.expert_dim=16")
SPARSE += ("model.dense_layers=0", "model.init_std=0.3")
LORA = "lora={rank: 3, targets: [blocks, output]}"
RECURRENT = (*SPARSE[1:3], "model.family=qwen3_5_moe", "model.init_std=0.3")
RECURRENT += ("model.delta_net={key_heads: 1, key_dim: 4, head_dim: 6}",)
AMPLE, LENGTH, TEMPERATURE = 2**30, 24, 0.5
CASES = {
    "lora, fsdp and experts": ((*SPARSE, LORA), ("mesh.expert=2",), 4),
    "one device": ((*SPARSE, LORA, "lora.dora=true", "lora.targets=[q, v, output]"), (), 1),
    "zero 3 and tensor": (SPARSE, ("mesh={data: 2, fsdp: 1, tensor: 2}", "memory.zero=3"), 4),
    "stages": (SPARSE, ("mesh.pipeline=2", "train.microbatches=2"), 4),
    "context, folded": (RECURRENT, ("mesh.context=2", "mesh.fold=true"), 4),
    "quantised": ((*SPARSE, LORA, "precision.frozen=int8"), (), 2),
    "no room to gather": (SPARSE, ("mesh={data: 2, fsdp: 2}", "memory.zero=3"), 4, 100_000),
}


def models(settings, layout, devices, memory=AMPLE):
    """The model before and after a large change to all that is trained, and an engine for it."""
    step = tiny.step(*settings, *layout, devices=devices)
    state = step.init() if LORA in settings else first_state(step, *settings)
    moved = {
        name: np.asarray(w) + np.sin(np.arange(w.size, dtype=np.float32)).reshape(w.shape) / 5
        for name, w in state.params.items()
    }
    later = state._replace(params=tiny.placed(moved, step.shapes.params))
    mesh = tiny.config(*settings, *layout).build_mesh(jax.devices()[:devices])
    first, demand = step.model(state), Demand(2, 3, LENGTH, routes=True)
    engine = RolloutEngine(first, mesh, "float32", demand, memory, geometry=SMALL)
    assert engine.gathers == (memory == AMPLE)
    return first, step.model(later), engine


def groups(*prompts, max_tokens=9):
    sampling = Sampling(max_tokens=max_tokens, temperature=TEMPERATURE)
    return [Request(prompt, sampling, repeat) for prompt in prompts for repeat in range(3)]


def tempered_logprobs(model, replies, routes=None):
    """By the forward pass of training, on one device: `[replies, LENGTH, vocabulary]`."""
    tokens = np.array([np.pad(reply.tokens, (0, LENGTH - reply.length)) for reply in replies])
    positions = np.tile(np.arange(LENGTH, dtype=np.int32), (len(tokens), 1))
    routes = np.full((*tokens.shape, 2, 2), UNROUTED, np.int16) if routes is None else routes
    batch = TextBatch(tokens, None, positions, 0 * tokens, None, {ROUTES: routes})
    return np.asarray(_logprobs(jax.device_get(model), batch))


@jax.jit
def _logprobs(model, batch):
    return jax.nn.log_softmax(model(batch) / TEMPERATURE)


def largest_gap(replies, logprobs):
    """Between the sampler's log-probs and entropies, and those of a forward pass."""
    gaps = []
    for reply, row in zip(replies, logprobs, strict=True):
        own = row[len(reply.request.prompt) - 1 : reply.length - 1]
        gaps += [*own[np.arange(len(own)), reply.ids] - reply.logprobs]
        gaps += [*-(np.exp(own) * own).sum(axis=1) - reply.entropies]
    return np.abs(gaps).max()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.sweep(*[*CASES][1:])
def test_rollouts_have_the_latest_weights_logprobs_entropies_and_routes(case, caplog):
    first, later, engine = models(*case)
    asked = groups([*range(1, 15)], [5, 6, 7])
    engine.update(later)
    with jax.log_compiles():
        replies = finished(engine, asked, {0})
    names = re.findall(r"Compiling jit\(_(prefill|decode|copy)\)", caplog.text)
    assert sorted(names) == ["copy", "decode", "prefill"]
    assert engine.stats.prefilled == 13 + 2
    assert len({tuple(reply.ids) for reply in replies}) > 2
    assert largest_gap(replies, tempered_logprobs(later, replies)) < 1e-4
    assert largest_gap(replies, tempered_logprobs(first, replies)) > 0.1

    ends = [((0, LENGTH + 1 - reply.length), (0, 0), (0, 0)) for reply in replies]
    routes = np.array([np.pad(r.routes, end) for r, end in zip(replies, ends, strict=True)])
    assert largest_gap(replies, tempered_logprobs(later, replies, routes)) < 1e-4
    assert largest_gap(replies, tempered_logprobs(later, replies, np.roll(routes, 1, 1))) > 0.01

    # Other weights, and requests of other sizes, compile nothing and leave no trace.
    caplog.clear()
    with jax.log_compiles():
        engine.update(first)
        finished(engine, groups([3] * 4, [8, 9], [4] * 22, [1], max_tokens=2), {0})
        engine.update(later)
        again = finished(engine, asked, {0})
    assert "Compiling" not in caplog.text
    assert [(r.ids, r.logprobs) for r in again] == [(r.ids, r.logprobs) for r in replies]
    pools = jax.tree.leaves(engine.programs.pools)
    assert engine.cache_bytes == sum(pool.addressable_shards[0].data.nbytes for pool in pools)


def test_weights_are_gathered_once_if_they_fit_and_otherwise_left_as_they_lie():
    step = tiny.step("model.layers=1", "mesh.tensor=2", devices=4)
    model, mesh = step.model(step.shapes), step.batch_sharding.mesh

    def engine(memory):
        return RolloutEngine(model, mesh, "float32", Demand(2, 3, LENGTH), memory, geometry=SMALL)

    def gathers_the_mlps_kernel(engine):
        text = engine.lower()["decode"].compile().as_text()
        return bool(re.search(r"f32\[32,24\]\S* all-gather", text))

    matrices = [w for w in step.shapes.weights.values() if w.ndim > 1]
    half = sum(4 * w.size for w in matrices) // 2
    roomy, tight = engine(2 * half), engine(2 * half - 1)
    assert (roomy.gathers, roomy.weight_bytes) == (True, half)
    assert (tight.gathers, tight.weight_bytes) == (False, 0)
    assert gathers_the_mlps_kernel(tight) and not gathers_the_mlps_kernel(roomy)
