"""The layout never changes the result."""

import itertools
import math
from functools import cache

import jax
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain.parallel.offload import is_on_devices
from tests.support import pictured, replies, tiny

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
GEMMA = ("model.family=gemma3", "model.layers=5", "model.window=3", "model.full_layers=[1, 3]")
GPT2 = ("model.family=gpt2", "model.kv_heads=null", "model.attention_dropout=0.1")
GPT2 += ("model.embedding_dropout=0.1",)
LORA = ("lora={rank: 3, targets: [blocks, output], also_train: '*norm', tokens: [36, 4]}",)
ROWS = (*TIED, "lora={rank: 3, also_train: '*norm', tokens: [36, 4]}", "precision.frozen=int8")
DORA = ("lora={rank: 3, targets: [embedding, k, out, up, output], ranks: {up: 2}}",)
DORA += ("lora.dora=true", "lora.rslora=true", "lora.dropout=0.2", "lora.alpha=2")
DORA += ("lora.tokens=[36, 4]",)
DPO = ("train.objective=dpo", "train.freeze=blocks.1", "dpo.beta=0.5")
SMOOTHED, IPO = (*DPO, "dpo.label_smoothing=0.1"), (*DPO, "dpo.loss_type=ipo")
KTO = ("train.objective=kto", "kto={beta: 0.5, undesirable_weight: 1.5}")
ORPO = (*TIED, "train.objective=orpo", "orpo.beta=0.5")
SIMPO = ("train.objective=simpo",)
REWARD = ("train.objective=reward", "reward.center_rewards_coefficient=0.1")
GRPO = ("train.objective=grpo", "train.batch_size=4", "model.dropout=0")
GRPO += (
    "grpo={rewards: [exact_match], group_size: 2, max_tokens: 8, beta: 0.1, temperature: 0.8}",
)
GSPO = (*GRPO, "grpo.ratio=sequence")
DISTILL = ("train.objective=distill", "distill.teacher=unread")
DISTILL += ("distill.beta=0.5", "distill.temperature=2", "distill.cross_entropy=0.5")
TEACHER = ("model.family=gemma2", "model.dim=48", "model.layers=3", "model.vocab_size=41")
TEACHER += ("model.window=5", "model.logit_cap=3")
RING, ULYSSES, GATHER = (f"mesh.context_strategy={s}" for s in ("ring", "ulysses", "all_gather"))
CHUNKS, FUSED = "train.chunk_tokens=3", "train.mlp=portable"
# A case may go on with the devices along `expert`, options, and the devices along `context`.
EDGES = {
    "fsdp over every device, simpo": ((1, 8, 1, 1, "none", "false"), SIMPO, 1, (FUSED,)),
    "8 uneven rollouts as 4 x 2": ((1, 2, 2, 4, "full", "true"), GRPO),
    "more shards than key heads, tied": ((1, 2, 4, 1, "none", "false"), TIED),
    "biases, learned positions and every dropout": ((2, 2, 2, 2, "selective", "true"), GPT2),
    "lora on the head too": ((1, 2, 4, 2, "selective", "true"), LORA),
    "dora, with dropout": ((1, 2, 4, 2, "streamed", "true"), DORA, 1, (CHUNKS,)),
    "dpo, with a frozen layer": ((2, 2, 2, 2, "full", "true"), DPO),
    "ring, dpo": ((1, 2, 1, 2, "streamed", "true"), DPO, 1, (RING, CHUNKS), 4),
}


MIXTRAL = ("model.family=mixtral", "model.experts=8", "model.expert_dim=16", "model.layers=1")
MIXTRAL += ("model.balance_loss=0.1", "model.router_z_loss=0.01")
DEEPSEEK = (*MIXTRAL, "model.family=deepseek_v3", "model.kv_heads=null", "model.q_rank=16")
DEEPSEEK += ("model.layers=3", "model.dense_layers=0", "model.top_k=3", "model.bias_rate=0.01")
DEEPSEEK += ("model.expert_groups=4", "model.top_groups=2", "model.capacity_factor=1.25")
ADAPTED = (
    *MIXTRAL,
    "model.prototypes=true",
    "moe.payload=fp8",
    "lora={rank: 3, also_train: router}",
)
# The layout's devices are multiplied by these. A headroom of 1 makes further rounds the rule.
SPARSE = {
    "experts with no expert axis": ((2, 2, 2, 2, "none", "false"), MIXTRAL, 1, ()),
    "an expert on each device": ((1, 1, 1, 1, "none", "false"), MIXTRAL, 8, ("moe.headroom=1",)),
    "experts, fsdp and tensor": ((1, 2, 2, 2, "full", "false"), MIXTRAL, 2, ("moe.chunks=3",)),
    "experts and data, in two levels": (
        *((2, 1, 1, 1, "selective", "false"), MIXTRAL, 4),
        ("moe.hosts=2", "moe.headroom=1"),
    ),
    "experts joined and prefetched": (
        *((1, 2, 2, 1, "selective", "true"), (*MIXTRAL, "model.layers=2"), 2),
        ("moe.headroom=1",),
    ),
    "folded alone": ((1, 2, 4, 1, "none", "false"), MIXTRAL, 1, ("mesh.fold=true",)),
    "deepseek, with a capacity": ((2, 1, 2, 2, "selective", "true"), DEEPSEEK, 2, ()),
    "deepseek, folded in two levels": (
        *((1, 1, 2, 2, "full", "true"), DEEPSEEK, 4),
        ("mesh.fold=true", "moe.hosts=2", "moe.headroom=1", "moe.chunks=2"),
    ),
    "lora on prototypes, in fp8": ((1, 2, 2, 1, "full", "false"), ADAPTED, 2, ("moe.headroom=1",)),
    "deepseek, prefetched": ((1, 2, 2, 1, "selective", "true"), DEEPSEEK, 2, ()),
}

WINDOWS = (*GEMMA[:1], "model.layers=2", "model.window=6", "model.full_layers=1")
WINDOWS += ("model.logit_cap=2", "train.z_loss=0.01")
# GLA normalises `(q · k) v` at a document's first token, which with a small epsilon is nearly a
# step function. Twenty updates through it magnify rounding a thousandfold, on one device too.
HYBRID = ("model.family=hybrid", "model.layers=3", "model.norm_eps=0.03")
LINEAR = (*HYBRID, "model.pattern=[gla, mamba2, attention]")
LINEAR += ("model.mamba2={groups: 2, state_dim: 4}",)
SFT = (*HYBRID, "train.objective=sft", "model.pattern=[mamba2, attention, gla]")
SFT += ("model.mamba2={state_dim: 4}", "model.window=6")
LONG = {
    "alternating windows, and a last layer alone": ((1, 2, 2, 2, "full", "true"), GEMMA),
    "ring, windows": ((1, 1, 2, 2, "selective", "false"), WINDOWS, 1, (RING,), 4),
    "all-gather, windows": ((2, 1, 2, 1, "streamed", "false"), WINDOWS, 1, (GATHER, CHUNKS), 2),
    "ring, linear, a token a span": ((1, 1, 1, 1, "none", "false"), LINEAR, 1, (RING,), 8),
    "ulysses, linear": ((1, 2, 2, 2, "streamed", "false"), LINEAR, 1, (ULYSSES, CHUNKS), 2),
    "ring, linear, sft": ((1, 2, 2, 1, "full", "false"), SFT, 1, (RING,), 2),
    "ulysses, linear, sft": ((2, 1, 1, 2, "selective", "false"), SFT, 1, (ULYSSES,), 4),
    "all-gather, linear, sft": ((1, 1, 4, 1, "none", "false"), SFT, 1, (GATHER,), 2),
    "context and every dropout": ((1, 2, 2, 1, "streamed", "true"), GPT2, 1, (CHUNKS,), 2),
    "context, experts, a capacity": ((1, 1, 2, 1, "streamed", "true"), DEEPSEEK, 2, (CHUNKS,), 2),
    "context folded": ((1, 2, 1, 1, "none", "false"), MIXTRAL, 2, ("mesh.fold=true", RING), 2),
}

DEEP, DEEP_MIXTRAL = ("model.layers=4",), (*MIXTRAL, "model.layers=4")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "breadth_first", "zero_bubble", "zbv")
# These end with the ranks. Like programs come from the compilation cache in all schedules.
BESIDE = {
    "alone": ((1, 1, 1, 4, "none", "true"), DEEP, 1, (), 1, 2),
    "fsdp and tensor": ((1, 2, 2, 2, "full", "true"), DEEP, 1, (), 1, 2),
    "context and experts": ((1, 1, 1, 2, "selective", "true"), DEEP_MIXTRAL, 2, (), 2, 2),
}
PIPELINES = {
    f"{schedule}, {name}": (*case[:3], (f"pipeline.schedule={schedule}",), *case[4:])
    for name, case in BESIDE.items()
    for schedule in SCHEDULES
}
SPLIT, GATHERED = "pipeline.schedule=zero_bubble", "pipeline.keep_gathered=true"
OWN = "pipeline={schedule: custom, actions: ['1F0 1I0 1F1 1B1 1W0', '0F0 0F1 0B0 0I1 0W1']}"
SEARCHED = (SPLIT, "pipeline.memory_limit=4")
PIPELINES |= {
    "uneven stages, searched": ((1, 1, 1, 4, "full", "false"), GEMMA, 1, SEARCHED, 1, 3),
    "ones own, with positions": ((1, 1, 1, 2, "none", "false"), GPT2, 1, (OWN,), 1, 2),
    "tied, gathered": ((1, 2, 2, 2, "selective", "false"), TIED, 1, (GATHERED, FUSED), 1, 2),
    "stages with dora": ((1, 1, 1, 2, "none", "false"), DORA, 1, (SPLIT,), 2, 2),
    "stages with lora": ((1, 2, 1, 2, "none", "false"), LORA, 1, (SPLIT,), 1, 2),
    "stages with tied rows, packed": ((1, 2, 2, 2, "none", "false"), ROWS, 1, (), 1, 2),
    "stages with dpo": ((2, 1, 1, 2, "streamed", "false"), SMOOTHED, 1, (CHUNKS,), 1, 2),
    "stages with a bias": ((1, 1, 1, 2, "none", "false"), DEEPSEEK, 2, (SPLIT,), 1, 2),
}
SMOKE = {"two stages, tied, with data": ((2, 1, 1, 2, "none", "false"), TIED, 1, (SPLIT,), 1, 2)}
HOST, DISK = "memory.stream=host", "memory={stream: disk, layers: 2, dir: $JAXTRAIN_CACHE}"
ZERO = [f"memory.zero={stage}" for stage in range(4)]
AWAY, OFFLOAD = "memory.offload_activations=true", "memory.offload_optimizer="
SMOKE["from disk, tied"] = ((1, 2, 1, 2, "none", "false"), TIED, 1, (DISK,))
PLACED = {
    "zero 1": ((4, 1, 1, 1, "none", "true"), (), 1, (ZERO[1],)),
    "zero 2, activations away, kto": ((2, 2, 1, 2, "full", "true"), KTO, 1, (ZERO[2], AWAY)),
    "zero 3, experts": ((2, 1, 1, 1, "none", "false"), MIXTRAL, 2, (ZERO[3],)),
    "zero 1 in stages, reward": ((2, 1, 1, 2, "full", "false"), REWARD, 1, (ZERO[1], AWAY), 1, 2),
    "the optimizer away": ((1, 1, 1, 1, "selective", "false"), (), 1, (AWAY, OFFLOAD + "1")),
    "half of it away, orpo": ((2, 1, 2, 2, "none", "true"), ORPO, 1, (ZERO[1], OFFLOAD + "0.5")),
    "from the host, ipo": ((1, 1, 1, 2, "none", "false"), IPO, 1, (HOST,)),
    "from disk, lora": ((1, 1, 1, 1, "selective", "true"), LORA, 1, (DISK,)),
    "from disk, with a bias": ((1, 1, 1, 2, "none", "true"), DEEPSEEK, 2, (DISK,)),
}

DELTA = (*MIXTRAL, "model.family=qwen3_5_moe", "model.layers=2", "model.norm_eps=0.03")
DELTA += ("model.delta_net={key_heads: 1, key_dim: 4, head_dim: 6}", "model.mtp_layers=1")
MTP = (*DEEPSEEK, *TIED, "model.layers=2", "model.mtp_layers=2", "train.objective=sft")
GPT_OSS = (*MIXTRAL, "model.family=gpt_oss", "model.layers=2", "model.window=6")
GPT_OSS += ("model.swiglu_limit=1", "model.capacity_factor=1.25")
LLAMA4 = (*MIXTRAL, "model.family=llama4", "model.layers=2", "model.window=6")
LLAMA4 += ("model.nope_layers=1", "model.dense_layers=0", "model.query_gain_period=3")
# A norm after each small branch magnifies rounding too, unless its epsilon is large. With the
# usual one, layouts agree within 1e-10 in float64.
SHARED = ("model.family=gemma4", "model.layers=5", "model.window=3", "model.full_layers=[1, 4]")
SHARED += ("model.shared_kv_layers=3", "model.layer_embedding_dim=8", "model.full_kv_heads=1")
SHARED += ("model.keys_are_values=true", "model.double_wide_mlp=true", "model.norm_eps=0.1")
BESIDE_MLP = (*MIXTRAL, "model.family=gemma4_moe", "model.norm_eps=0.1")
LFM = ("model.family=lfm2", "model.conv_bias=true")
LFM += (
    "model.rope_scaling={rope_type: longrope, factor: 4, original_max_position_embeddings: 4, "
    "short_factor: [1, 2, 1, 2], long_factor: [3, 7, 2, 5]}",
)
NEMOTRON = (*MIXTRAL, "model.family=nemotron_h_moe", "model.layers=4", "model.latent_dim=8")
NEMOTRON += ("model.pattern=[mamba2, moe, attention, mlp]", "model.mamba2={state_dim: 4}")
OLMO = ("model.family=olmo3", "model.window=3", "model.full_layers=1")
GRANITE = (*TIED, "model.family=granite", "model.logits_scaling=0.7")
GRANITE += ("model.embedding_multiplier=3", "model.residual_multiplier=0.4")
MINISTRAL = ("model.family=ministral3", "model.query_gain=0.5", "model.query_gain_period=2")
CAPS = ("model.family=gemma2", "model.window=3", "model.attention_cap=0.5", "model.logit_cap=5")
FOLD = "mesh.fold=true"
KINDS_OF_LAYER = {
    "delta net and mtp, ring, stages": ((1, 1, 2, 2, "full", "false"), DELTA, 1, (RING,), 2, 2),
    "sinks and experts' biases, ring": ((1, 1, 2, 1, "none", "false"), GPT_OSS, 2, (RING,), 2),
    "shared keys, stages": ((1, 1, 2, 4, "full", "true"), SHARED, 1, (SPLIT,), 1, 3),
    "convolutions and longrope, host": ((1, 1, 2, 2, "none", "false"), LFM, 1, (HOST,), 2),
}
MORE_OF_THOSE = {
    "delta net and mtp, experts": ((1, 2, 1, 2, "streamed", "true"), DELTA, 2, (CHUNKS,), 2),
    "delta net, a token a span": ((1, 1, 1, 1, "selective", "true"), DELTA, 1, (GATHER,), 8),
    "delta net and mtp, host": ((1, 1, 1, 2, "none", "false"), DELTA, 1, (HOST,)),
    "mtp of two depths, stages": ((2, 1, 1, 2, "selective", "false"), MTP, 1, (SPLIT,), 1, 2),
    "sinks and experts' biases, stages": (
        (1, 2, 1, 2, "full", "false"),
        GPT_OSS,
        2,
        (SPLIT,),
        1,
        2,
    ),
    "sinks, folded, disk": ((1, 2, 2, 1, "selective", "false"), GPT_OSS, 2, (DISK, FOLD)),
    "chunked windows, ring": ((1, 2, 2, 1, "selective", "true"), LLAMA4, 1, (RING, FOLD), 2),
    "shared keys, ring": ((1, 2, 2, 1, "streamed", "true"), SHARED, 1, (RING, CHUNKS, AWAY), 2),
    "shared keys, host": ((1, 1, 1, 2, "selective", "false"), SHARED, 1, (HOST, AWAY)),
    "experts beside an mlp": ((1, 2, 2, 1, "streamed", "true"), BESIDE_MLP, 2, (CHUNKS,)),
    "convolutions, stages": ((1, 2, 1, 2, "streamed", "false"), LFM, 1, (SPLIT, CHUNKS), 2, 2),
    "single layers, stages": ((1, 1, 2, 2, "streamed", "true"), NEMOTRON, 2, (CHUNKS,), 1, 2),
    "single layers, host": ((1, 2, 1, 1, "none", "false"), NEMOTRON, 1, (HOST,), 2),
    "a norm across sharded heads": ((1, 2, 4, 2, "selective", "true"), OLMO),
    "multipliers, host": ((1, 2, 1, 2, "none", "false"), GRANITE, 1, (HOST,)),
    "the queries' gain": ((1, 1, 2, 1, "streamed", "true"), MINISTRAL, 1, (ULYSSES, CHUNKS), 2),
    "both soft caps, ring": ((1, 1, 2, 1, "full", "false"), CAPS, 1, (RING,), 2),
}
SPARSE_GRPO, SPARSE_DISTILL = (*MIXTRAL, *GRPO), (*MIXTRAL, *DISTILL)
OBJECTIVES = {
    "grpo, ring, stages": ((1, 2, 1, 4, "streamed", "false"), GRPO, 1, (RING, CHUNKS), 2, 2),
    "grpo, experts": ((1, 1, 2, 4, "none", "false"), SPARSE_GRPO, 2),
    "gspo, ulysses": ((2, 1, 1, 4, "selective", "true"), GSPO, 1, (ULYSSES, ZERO[3]), 2),
    "distill, every axis": ((2, 2, 2, 2, "full", "true"), DISTILL, 1, (OFFLOAD + "1", FUSED)),
    "distill, ring, stages": ((1, 2, 1, 2, "streamed", "true"), DISTILL, 1, (RING, SPLIT), 2, 2),
    "from the host, distill": ((2, 1, 2, 2, "full", "true"), DISTILL, 1, (HOST, ZERO[3], AWAY)),
    "distill, experts": ((1, 2, 2, 1, "none", "false"), SPARSE_DISTILL, 2),
    "kto, ring, stages": ((2, 1, 1, 2, "none", "false"), KTO, 1, (RING, SPLIT, FUSED), 2, 2),
    "kto, disk": ((1, 1, 2, 4, "none", "false"), KTO, 1, (DISK,)),
    "orpo, stages": ((1, 2, 1, 2, "full", "false"), ORPO, 1, (SPLIT,), 2, 2),
    "simpo, ring": ((1, 1, 2, 2, "streamed", "true"), SIMPO, 1, (RING, CHUNKS, FUSED), 4),
    "reward, ring": ((1, 2, 2, 2, "streamed", "true"), REWARD, 1, (RING, CHUNKS), 2),
    "reward, host": ((1, 2, 1, 2, "none", "false"), REWARD, 1, (HOST,)),
}
# The tiny towers have 2 heads. A picture's tokens reach the first stage, and DeepStack the second.
QWEN_VL = pictured.settings(layers=3, deepstack_layers=[0, 2])
SEEN_LORA = (*QWEN_VL, "lora={rank: 3, dropout: 0.2, targets: [blocks, tower, projector]}")
SEEN_LORA += ("lora.also_train=[]",)
LLAVA = (*pictured.settings("clip", layers=3, skips_first=False), *GPT2[:2], "train.freeze=text")
GEMMA_VL = (*pictured.settings("gemma3"), *WINDOWS[:4])
BLIND = (*QWEN_VL, "train.freeze=tower", "model.layers=4")
SEEN_MTP, SEEN_SHARED = (*DELTA, *QWEN_VL), (*SHARED, *QWEN_VL)
PICTURES = {"pictures, sharded stages": ((1, 2, 2, 4, "none", "false"), QWEN_VL, 1, (), 1, 2)}
MORE_PICTURES = {
    "pictures, one program": ((2, 2, 2, 2, "full", "true"), QWEN_VL),
    "pictures, ring": ((1, 2, 2, 1, "streamed", "true"), QWEN_VL, 1, (RING, CHUNKS), 2),
    "pictures, host": ((1, 2, 1, 2, "selective", "true"), QWEN_VL, 1, (HOST, AWAY)),
    "pictures, lora": ((1, 2, 2, 2, "selective", "true"), SEEN_LORA, 1, (), 2),
    "pictures, a class token": ((2, 1, 2, 1, "selective", "true"), LLAVA, 1, (ULYSSES,), 2),
    "pictures seen both ways": ((1, 2, 1, 2, "full", "true"), GEMMA_VL, 1, (RING,), 2, 2),
    "pictures, a frozen tower": ((1, 1, 1, 4, "full", "true"), BLIND, 1, (SPLIT,), 1, 4),
    "pictures, experts and mtp": ((1, 1, 2, 2, "none", "false"), SEEN_MTP, 2, (), 1, 2),
    "pictures, layers' embeddings": ((1, 2, 1, 2, "full", "true"), SEEN_SHARED, 1, (DISK,)),
}
EVERY_AXIS = ((1, 2, 2, 2, "full", "true"), DEEP_MIXTRAL, 2, (SPLIT,), 2, 2)
FOR_SWEEP = MORE_OF_THOSE | OBJECTIVES | MORE_PICTURES
# Without these, every model, schedule and setting is still in some case.
REPEATS = (
    "deepseek, prefetched",
    *("biases, learned positions and every dropout", "dpo, with a frozen layer"),
    *("an expert on each device", "folded alone", "deepseek, with a capacity"),
    *("ring, linear, sft", "ulysses, linear, sft", "stages with lora", "zero 1"),
    *("stages with dora", "lora on the head too", "stages with a bias", "ring, dpo"),
    *("ring, linear, a token a span", "alternating windows, and a last layer alone"),
    *(f"{each}, fsdp and tensor" for each in SCHEDULES if each != "interleaved"),
    *(f"{each}, context and experts" for each in SCHEDULES),  # See `EVERY_AXIS`.
)
TERMS = ("loss", "z_loss", "balance_loss", "router_z_loss", "dropped_tokens", "max_load")
TERMS += ("mtp_loss", "kl", "divergence", "cross_entropy")

RECORDER = optax.GradientTransformation(
    lambda params: jax.tree.map(jax.numpy.zeros_like, params), lambda grads, *_: (grads, grads)
)
"""Keeps the gradients that it passes on. Asking `Step.gradients` would compile everything again."""


def batches_for(model, config):
    objective = config.train.objective
    if config.data.patches:
        return [pictured.batch(config)] * 20
    if objective == "grpo":
        return [replies.rollouts()] * 20
    if objective == "kto":  # Unless most replies are desirable, the reference point stays at 0.
        text = replies.batch()
        is_desirable = (np.arange(8)[:, None] > 0) & (text.segments > 0)
        return [text._replace(segments=text.segments + is_desirable * text.segments)] * 20
    if objective in ("orpo", "simpo", "reward") or model in (SMOOTHED, IPO):
        return [replies.batch()] * 20
    is_slow_to_learn = model in (DPO, LORA, DORA, ROWS, ADAPTED) or objective == "distill"
    return [tiny.batch(0 if is_slow_to_learn else seed) for seed in range(20)]


def train(layout, model, experts=1, options=(), context=1, ranks=1):
    """The first weights, the first raw gradients, and 20 steps' terms."""
    settings = [f"{key}={value}" for key, value in zip(FACTORS, layout, strict=True)]
    settings += [f"mesh.expert={experts}", f"mesh.context={context}", f"mesh.pipeline={ranks}"]
    settings += options
    devices = math.prod(layout[:3]) * experts * context * ranks
    optimizer = optax.chain(RECORDER, tiny.config().optimizer.build())
    config = tiny.config("model.dropout=0.1", *model, *settings)
    config = config.with_teacher(tiny.config(*TEACHER)) if config.distill else config
    mesh = config.build_mesh(jax.devices()[:devices])
    step = jaxtrain.build_step(config, mesh, optimizer=optimizer)
    batches = jax.device_put(batches_for(model, config), step.batch_sharding)
    state = step.init()
    weights = jax.tree.map(np.array, state.params)
    # An adapter's first factor has no gradient while its second is 0.
    seconds = {k: v for k, v in state.params.items() if k.endswith("adapter.b")}
    moved = {k: v + np.sin(np.arange(v.size)).reshape(v.shape) / 10 for k, v in seconds.items()}
    copy = jax.tree.map(np.array, state._replace(params=state.params | moved))
    after, metrics = step(tiny.placed(copy, step.shapes), batches[0])
    unclip = max(float(metrics["grad_norm"]), 1.0)
    grads = {name: np.asarray(grad) * unclip for name, grad in after.optimizer[0].items()}
    # Adding a constant to a query's scores changes nothing, so this gradient is only rounding.
    grads = {name: grad for name, grad in grads.items() if not name.endswith("k.bias")}
    losses = []
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append([float(metrics[key]) for key in TERMS if key in metrics])
    for leaf, shape in zip(jax.tree.leaves(state), jax.tree.leaves(step.shapes), strict=True):
        assert leaf.sharding.is_equivalent_to(shape.sharding, leaf.ndim)
        assert is_on_devices(leaf) == is_on_devices(shape)
        # The checks for corruption would end a run whose replicas differ by one bit.
        shards = leaf.addressable_shards if is_on_devices(leaf) else ()
        copies = {(str(shard.index), np.asarray(shard.data).tobytes()) for shard in shards}
        assert len(copies) == len(dict(copies))
    return weights, grads, losses


@cache
def one_device(model):
    return train((1, 1, 1, 1, "none", "false"), model)


def test_the_layouts_cover_every_pair_of_settings():
    for a, b in itertools.combinations(zip(*PAIRWISE, strict=True), 2):
        assert set(zip(a, b, strict=True)) == set(itertools.product(a, b))


@pytest.mark.parametrize(
    "case",
    [pytest.param((PAIRWISE[0], ()), id="-".join(map(str, PAIRWISE[0])), marks=pytest.mark.smoke)]
    + [
        pytest.param((row, ()), id="-".join(map(str, row)), marks=pytest.mark.slow)
        for row in PAIRWISE[2:]  # The second is the reference.
    ]
    + [
        pytest.param(case, id=name, marks=[pytest.mark.slow, pytest.mark.smoke])
        for name, case in SMOKE.items()
    ]
    + [
        pytest.param(case, id=name, marks=pytest.mark.slow)
        for cases in (EDGES, SPARSE, LONG, PIPELINES, PLACED, KINDS_OF_LAYER, PICTURES, FOR_SWEEP)
        for name, case in cases.items()
    ],
)
@pytest.mark.sweep(*REPEATS, *FOR_SWEEP)
def test_a_layout_gives_one_devices_weights_gradients_and_losses(case):
    weights, grads, losses = train(*case)
    expected_weights, expected_grads, expected_losses = one_device(case[1])
    for name in [name for name in weights if name.endswith(".magnitude")]:  # Summed, not drawn.
        np.testing.assert_allclose(weights[name], expected_weights[name], rtol=1e-6)
        weights[name] = expected_weights[name]
    jax.tree.map(np.testing.assert_array_equal, weights, expected_weights)
    errors = tiny.relative_errors(grads, expected_grads)
    assert all(error < 1e-5 for error in errors.values()), errors
    np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1e-4)
    assert case[1] != KTO or losses[-1][1] > 0.1, "the pre-pass has no effect"
    assert losses[-1][0] < max(losses[0][0] - 1, losses[0][0] / 2)


@pytest.mark.slow
def test_pipeline_fsdp_tensor_context_and_experts_do_so_together_on_32_devices():
    test = test_a_layout_gives_one_devices_weights_gradients_and_losses.__name__
    script = f"from {__name__} import *; {test}(EVERY_AXIS)"
    tiny.finish(tiny.launch(["-c", script], devices=32))


def test_bfloat16_stays_near_float32_and_keeps_float32_gradients():
    settings = ("mesh.tensor=2", "train.microbatches=2", "train.scan=true", "model.dropout=0.1")
    step = tiny.step("train.dtype=bfloat16", *settings, devices=4)
    _, grads = step.gradients(step.init(), jax.device_put(tiny.batch(), step.batch_sharding))
    assert {grad.dtype.name for grad in grads.values()} == {"float32"}
    errors = tiny.relative_errors(grads, one_device(())[1])
    assert all(1e-4 < error < 3e-2 for error in errors.values()), errors
