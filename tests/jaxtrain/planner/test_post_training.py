"""The planner's terms for a sampler, a teacher and reward models."""

import json

import jax
import pytest

import jaxtrain
from jaxtrain.config.build import build_abstract_state
from jaxtrain.config.sampler import rollout_engine
from jaxtrain.models.generation.geometry import ON_ACCELERATOR
from jaxtrain.parallel.offload import fullest_device_bytes
from jaxtrain.planner.choice import Choice
from jaxtrain.planner.cluster import load_cluster
from jaxtrain.planner.search import Search
from jaxtrain.planner.workload import Workload
from tests.support import tiny

GRPO = ("train.objective=grpo", "grpo.rewards=[exact_match]")
H100 = load_cluster("h100")


def estimate(config, reward_models=()):
    search = Search(Workload(config, None, reward_models), H100, 8)
    return search.estimate(Choice.of(config, 8))


def test_a_plan_of_grpo_has_the_kv_cache_of_its_sequences(succeed):
    more = ("train.batch_size=16", "data.seq_len=4096", "mesh.fsdp=8", "--gpus=8", "--prove=0")
    (plan,) = json.loads(succeed("plan", "llama3-8b", *GRPO, *more, "--json"))["plans"]
    sizes, sequences = plan["estimated_sampling_bytes"], 16 * 8 // 8 + 1
    assert sizes["KV cache"] == sequences * 4096 * 32 * 2 * 8 * 128 * 2
    assert sizes["sampler's weights"] == pytest.approx(2 * 8.03e9, rel=0.001)
    assert plan["peak_bytes"] >= sum(sizes.values()) - len(sizes)
    assert plan["estimated_seconds"]["sampling"] > 256 * 16e9 / 3.35e12
    assert "KV cache" in succeed("plan", "llama3-8b", *GRPO, *more)


@pytest.mark.parametrize(
    "model",
    [
        ("model.family=llama", "mesh.tensor=2"),
        ("model={family: hybrid, pattern: [mamba2, attention]}",),
        ("model={family: deepseek_v3, experts: 4, top_k: 2, kv_heads: null}", "mesh.expert=2"),
    ],
    ids=["tensor", "recurrent", "experts"],
)
def test_the_samplers_estimate_is_what_the_engine_takes(model, monkeypatch):
    monkeypatch.setattr("jaxtrain.models.generation.geometry.ON_CPU", ON_ACCELERATOR)
    sizes = (
        "model.layers=2",
        "model.dim=256",
        "model.heads=4",
        "model.vocab_size=256",
        "data.seq_len=512",
        "train.dtype=bfloat16",
    )
    config = tiny.config(*GRPO, *model, *sizes, "train.batch_size=16")
    mesh = config.build_mesh(jax.devices())
    engine = rollout_engine(build_abstract_state(config, mesh).model(), mesh, config, 2**36)
    found = estimate(config).sampling
    assert found["KV cache"] == engine.cache_bytes
    assert found["sampler's weights"] == pytest.approx(engine.weight_bytes, rel=0.05)


def test_a_teacher_and_reward_models_are_held_beside_the_state():
    teacher = jaxtrain.load_config("llama3-8b", ["model.layers=3"])
    distilling = ["model.layers=1", "train.objective=distill", "distill.teacher=large"]
    config = jaxtrain.load_config("llama3-8b", distilling).with_teacher(teacher)
    shapes = build_abstract_state(config, config.build_mesh(jax.devices())).shapes
    alone = estimate(jaxtrain.load_config("llama3-8b", distilling[:1]))
    taught = estimate(config)
    assert taught.memory["teacher"] == pytest.approx(fullest_device_bytes(shapes.teacher))
    assert taught.seconds > 1.3 * alone.seconds

    rewarded = estimate(jaxtrain.load_config("llama3-8b", GRPO), [(8e9, 4096), (1e9, 12)])
    assert rewarded.sampling["reward models"] == rewarded.memory["reward models"] == 1.25e9
