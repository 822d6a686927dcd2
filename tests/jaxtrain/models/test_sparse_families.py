"""The recent families with experts: their published settings, and their routers."""

import json
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jaxtrain import UserError
from jaxtrain.models.generation.weights import for_decoding
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.rope import QueryGain
from jaxtrain.models.layers.weights import named_weights
from jaxtrain.models.pretrained import read_config
from jaxtrain.models.pretrained_weights import PretrainedWeights
from tests.support import exported, published, tiny

ORIGINAL = "original_max_position_embeddings"
GPT_OSS = {
    **{"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "vocab_size": 201088},
    **{"num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "attention_bias": True},
    **{"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4},
    **{"router_aux_loss_coef": 0.9, "output_router_logits": False, "swiglu_limit": 7.0},
    **{"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12},
    **{"initial_context_length": 4096, "max_position_embeddings": 131072, "rope_theta": 150000},
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}
    | {"beta_fast": 32.0, "beta_slow": 1.0},
    **{"hidden_act": "silu", "rms_norm_eps": 1e-5, "pad_token_id": 199999},
}
GLM_AIR = {
    **{"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "vocab_size": 151552},
    **{"num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944, "head_dim": 128},
    **{"num_attention_heads": 96, "num_key_value_heads": 8, "attention_bias": True},
    **{"n_routed_experts": 128, "n_shared_experts": 1, "moe_intermediate_size": 1408},
    **{"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": True},
    **{"routed_scaling_factor": 1.0, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    **{"partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000},
    **{"use_qk_norm": False, "torch_dtype": "bfloat16", "pad_token_id": 151329},
}
GLM_FLASH = {
    **{"model_type": "glm4_moe_lite", "vocab_size": 154880, "num_hidden_layers": 47},
    **{"hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536},
    **{"num_attention_heads": 20, "num_key_value_heads": 20, "v_head_dim": 256},
    **{"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64},
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8},
    **{"topk_method": "noaux_tc", "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    **{"partial_rotary_factor": 1.0, "rope_scaling": None, "rope_theta": 1000000},
}
MINIMAX = {
    **{"model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"], "vocab_size": 200064},
    **{"num_hidden_layers": 62, "hidden_size": 3072, "intermediate_size": 1536, "head_dim": 128},
    **{"num_attention_heads": 48, "num_key_value_heads": 8, "attn_type_list": [1] * 62},
    **{"num_local_experts": 256, "num_experts_per_tok": 8, "router_jitter_noise": 0.0},
    **{"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0},
    **{"use_qk_norm": True, "qk_norm_type": "per_layer", "rotary_dim": 64, "rope_theta": 5000000},
    **{"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1, "sliding_window": None},
    **{"mlp_intermediate_size": 8192, "shared_moe_mode": "sigmoid", "layernorm_mlp_beta": 1.0},
    "auto_map": {"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"},
}
SCOUT = {
    **{"model_type": "llama4_text", "vocab_size": 202048, "num_hidden_layers": 48},
    **{"hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16384},
    **{"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "use_qk_norm": True},
    **{"num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1},
    **{"attention_chunk_size": 8192, "no_rope_layers": [], "for_llm_compressor": False},
    **{"max_position_embeddings": 10485760, "rope_theta": 500000.0, "router_jitter_noise": 0.0},
    "rope_scaling": {"rope_type": "llama3", "factor": 16.0, ORIGINAL: 8192}
    | {"low_freq_factor": 1.0, "high_freq_factor": 1.0},
}
MAVERICK = SCOUT | {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False}


def read(folder, tree):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tree))
    return read_config(str(folder))


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (GPT_OSS, {"top_k": 4, "full_layers": (*range(1, 24, 2),), "balance_loss": 0}),
        (GLM_AIR, {"rope_fraction": 0.5, "dense_layers": (0,), "bias_rate": 0, "mtp_loss": 0}),
        (GLM_FLASH, {"head_dim": 256, "value_dim": 256, "dense_layers": (0,), "gate_scale": 1.8}),
        (MINIMAX, {"rope_fraction": 0.5, "expert_dim": 1536, "bias_rate": 0, "balance_loss": 0}),
        (SCOUT, {"full_layers": (*range(3, 48, 4),), "dense_layers": (), "expert_dim": 8192}),
        (MAVERICK, {"dense_layers": (*range(0, 48, 2),), "mlp_dim": 16384, "qk_norm": False}),
    ],
    ids=["gpt-oss", "air", "flash", "minimax", "scout", "maverick"],
)
def test_a_published_config_is_read_and_written(tree, expected, tmp_path):
    model = read(tmp_path / "base", tree)
    assert {key: getattr(model, key) for key in expected} == expected
    written = model.hf.write(model)
    assert read(tmp_path / "again", written) == model
    # Readers such as vLLM know only the keys that the published files have.
    for key in ("first_k_dense_replace", "interleave_moe_layer_step", "rotary_dim", "rope_theta"):
        assert key not in tree or written[key] == tree[key]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (GPT_OSS | {"hidden_act": "gelu"}, "hidden_act='gelu' is not supported"),
        (GPT_OSS | {"experts_per_token": 2}, "num_experts_per_tok and experts_per_token differ"),
        (GLM_FLASH | {"mlp_layer_types": ["dense"]}, "mlp_layer_types must have dense or sparse"),
        (MINIMAX | {"attn_type_list": [0] * 62}, "attn_type_list may have only 1"),
        (MINIMAX | {"qk_norm_type": "per_head"}, "qk_norm_type='per_head' is not supported"),
        (MINIMAX | {"router_jitter_noise": 0.1}, "router_jitter_noise=0.1 is not supported"),
        (MINIMAX | {"shared_intermediate_size": 8}, "shared_intermediate_size=8 is not supported"),
        (SCOUT | {"layer_types": ["sliding_attention"] * 48}, "or chunked_attention for each"),
    ],
)
def test_a_setting_that_would_change_the_model_is_refused(tree, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        read(tmp_path, tree)


def test_llama4_has_chunks_and_rope_in_three_layers_and_a_temperature_in_the_fourth(tmp_path):
    model = read(tmp_path, SCOUT)
    assert [model.window_at(layer) for layer in range(4)] == [8192, 8192, 8192, None]
    assert model.rope_at(2).query_gain is None and model.rope_at(2).scaling.factor == 16
    assert model.rope_at(3).query_gain == QueryGain(0.1, 8192, 1) and model.rope_at(3).turning == 0


def test_gpt_oss_20b_has_its_published_parameter_count(tmp_path):
    model = read(tmp_path, GPT_OSS | {"num_hidden_layers": 1, "layer_types": None})
    shapes = jax.eval_shape(lambda: named_weights(model.build(nnx.Rngs(0))))
    count = sum(w.size * (24 if "blocks" in name else 1) for name, w in shapes.items())
    assert count == 20_914_757_184


def choices(router, x):
    context = SimpleNamespace(shape=(1, len(x)), is_real=np.ones((1, len(x)), bool))
    context.is_training, context.execution = False, Execution()
    context.routes = context.cache = None
    return jax.jit(lambda router, x: router(x, context)[0])(router, x).ravel().tolist()


def test_biases_that_bfloat16_would_make_equal_still_choose_the_expert(tmp_path, succeed):
    routing = ("model.experts=2", "model.top_k=1", "model.normalize_gates=false")
    tensors = exported.write(tmp_path / "base", "model.family=glm4_moe", *routing)
    name, bias = "model.layers.0.mlp.gate.e_score_correction_bias", np.float32([7.0, 7.01])
    tensors |= {name: bias, "model.layers.0.mlp.gate.weight": np.zeros((2, 32), np.float32)}
    save_file(tensors, tmp_path / "base/model.safetensors")
    succeed("export", tmp_path / "base", tmp_path / "out", "--dtype", "bfloat16")
    written = published.tensors(tmp_path / "out")
    assert written["lm_head.weight"].dtype.name == "bfloat16"
    np.testing.assert_array_equal(written[name], bias, strict=True)

    settings = ("model=null", f"model.pretrained={tmp_path / 'out'}")
    settings += ("train.dtype=bfloat16", "precision.weights=bfloat16")
    step = tiny.step(*settings)
    weights = PretrainedWeights(tiny.config(*settings).model, step.shapes.weights).load()
    model, x = step.model(step.shapes.with_weights(weights)), np.ones((1, 32), "bfloat16")
    for each in (model, for_decoding(model, "bfloat16", transposes=False)):
        assert choices(each.blocks[0].mlp.router, x) == [1]


def test_a_sigmoid_router_with_no_bias_tells_large_logits_apart():
    model = tiny.config("model.family=llama4", "model.experts=2").model
    router = nnx.eval_shape(lambda: model.moe(nnx.Rngs(0)).router)
    router.kernel.set_value(np.tile(np.float32([1, 1.1]), (32, 1)))
    assert choices(router, np.ones((1, 32), np.float32)) == [1]
