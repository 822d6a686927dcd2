"""Published models' files: what is read from them, and what is refused."""

import json
import re
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxtrain import UserError
from jaxtrain.models.pretrained_weights import PretrainedWeights
from tests.support import exported, tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
MAMBA = ("model={family: mamba2, layers: 1, dim: 32, heads: 4, state_dim: 4, vocab_size: 261}",)
GPT2 = ("model.family=gpt2", "model.kv_heads=null")


def model(folder, *overrides):
    return tiny.config("model=null", f"model.pretrained={folder}", *overrides).model


def weights(folder, *overrides, devices=1):
    settings = ("model=null", f"model.pretrained={folder}", *overrides)
    shapes = tiny.step(*settings, devices=devices).shapes.weights
    return PretrainedWeights(model(folder, *overrides), shapes)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ((), {"model_type": "olmo4"}, "supported is olmo3, and docs/add-family.md shows"),
        (MAMBA, {"model_type": "zamba"}, "The nearest that is supported is mamba2,"),
        (GPT2, {"model_type": "xyz"}, "The nearest that is supported is gpt2,"),
        ((), {"model_type": ["llama"]}, "model_type is ['llama']; it must be llama,"),
        ((), {"is_causal": False}, "is_causal=False is not supported"),
        ((), {"hidden_act": "mish"}, "hidden_act='mish' is not supported"),
        ((), {"quantization_config": {"quant_method": "awq"}}, "has quant_method='awq'"),
        ((), {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fmt='e5m2'"),
        ((), {"auto_map": {"AutoModel": "x.Y"}}, "auto_map="),
        ((), {"sliding_window": 8}, "sliding_window=8 is not supported"),
        ((), {"rope_interleaved": True}, "model.ignore=rope_interleaved"),
        ((), {"architectures": ["LlamaForTokenClassification"]}, "architectures has"),
        ((), {"rope_parameters": None, "rope_scaling": {"type": "dynamic"}}, "rope_type='dynamic'"),
        ((), {"rope_parameters": {"factor": 2.0}}, "RoPE's factor=2.0"),
        ((), {"rope_parameters": LLAMA3 | {"beta_fast": 3}}, "beta_fast, which does not apply"),
        ((), {"rope_parameters": {"rope_type": "linear"}}, "model.rope_scaling.factor"),
        ((), {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ((), {"rope_theta": 5e5}, "rope_theta is given as both"),
        ((), {"rope_scaling": LLAMA3}, "rope_type is given as both"),
        ((), {"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ((), {"num_attention_heads": "4"}, "num_attention_heads='4' is text"),
        ((), {"num_attention_heads": 4.5}, "bad model.heads"),
        ((), {"num_key_value_heads": 3}, "does not divide"),
        (GPT2, {"scale_attn_weights": False}, "scale_attn_weights=False"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2, {"add_cross_attention": True}, "add_cross_attention"),
        (("model.family=gemma3",), {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        (MAMBA, {"time_step_limit": [0.0, 0.1]}, "time_step_limit=[0.0, 0.1] is not supported"),
        (MAMBA, {"expand": 3}, "expand=3 × hidden_size is not num_heads × head_dim"),
        (MAMBA, {"rms_norm": False}, "rms_norm=False is not supported"),
        (("model.family=gemma3",), {"use_bidirectional_attention": True}, "use_bidirectional"),
        (("model.family=qwen2",), {"layer_types": ["linear_attention"]}, "layer_types must have"),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused_by_name(
    family, settings, message, tmp_path
):
    exported.write(tmp_path, *family, settings=settings)
    with pytest.raises(UserError, match=re.escape(message)):
        model(tmp_path)


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_both_spellings_of_mamba_2s_unlimited_time_step_are_read(infinity, tmp_path):
    exported.write(tmp_path, *MAMBA, settings={"time_step_limit": [0.0, infinity]})
    assert (model(tmp_path).head_dim, model(tmp_path).state_dim) == (16, 4)


def test_both_spellings_of_rope_are_read_alike_and_both_are_written(tmp_path):
    older = {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": LLAMA3}
    newer = {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "rope_theta": None}
    for settings in (older, newer):
        exported.write(tmp_path, settings=settings)
        written = (read := model(tmp_path)).hf.write(read)
        assert written["rope_parameters"] == newer["rope_parameters"]
        assert (written["rope_theta"], written["rope_scaling"]) == (
            5e5,
            LLAMA3 | {"type": "llama3"},
        )


def test_keys_beside_the_name_may_change_anything_but_the_shape(tmp_path):
    exported.write(tmp_path, *GPT2, settings={"attn_pdrop": 0.1, "resid_pdrop": 0.2, "mine": 1})
    read = model(tmp_path, "model.ignore=mine", "model.attention_dropout=0", "model.layers=1")
    assert (read.family, read.dropout, read.attention_dropout) == ("gpt2", 0.2, 0)
    assert model(tmp_path, "model.ignore=mine", "train.objective=dpo").dropout == 0
    for override, message in (
        ("model.layers=2", r"model.layers=2, and .* has 1; remove"),
        ("data.seq_len=129", "beyond the 128 positions"),
        ("train.attention=portable", "cannot drop attention's weights"),
    ):
        with pytest.raises(UserError, match=message):
            model(tmp_path, "model.ignore=mine", override)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json"),
        ({"run.json": "{}"}, "make a model of it with jaxtrain export"),
        ({"adapter_config.json": "{}"}, "adapter_config.json of .* has no peft_type"),
        ({"config.json": "{"}, "cannot be read as JSON"),
        ({"config.json": "[" * 10**5}, "cannot be read as JSON"),
        ({"config.json": '{"a": 1, "a": 2}'}, "'a' is set twice"),
        ({"config.json": '{"model_type": "llama"}'}, "num_hidden_layers is missing"),
    ],
)
def test_a_folder_that_is_no_model_is_explained(files, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        model(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm_head.weight": None}, "has no tensor lm_head.weight"),
        ({"model.layers.1.mlp.up_proj.weight": np.ones(2)}, "no place, such as model.layers.1"),
        ({"model.norm.weight": np.ones(31, np.float32)}, r"shape \(31,\), and .* needs \(32,\)"),
        ({"model.norm.weight": np.ones(32, np.int8)}, "model.norm.weight is I8"),
    ],
)
def test_tensors_must_fit_the_config_exactly(change, message, tmp_path):
    tensors = exported.write(tmp_path) | change
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        weights(tmp_path)


def test_a_head_that_differs_from_the_embedding_is_not_tied_to_it(tmp_path):
    exported.write(tmp_path, settings={"tie_word_embeddings": True})
    with pytest.raises(UserError, match=r"set model\.tie_embeddings=false"):
        weights(tmp_path)


def test_broken_missing_and_pickled_files_are_named(tmp_path):
    exported.write(tmp_path)
    path, index = tmp_path / "model.safetensors", tmp_path / "model.safetensors.index.json"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        weights(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickle"):
        weights(tmp_path)
    for name in ("absent.safetensors", f"../{tmp_path.name}/pytorch_model.bin"):
        index.write_text(json.dumps({"weight_map": {"x": name}}))
        with pytest.raises(UserError, match="not beside it"):
            weights(tmp_path)


def test_any_key_that_changes_a_weights_shape_is_refused_and_no_other(tmp_path):
    exported.write(tmp_path, "model.family=qwen3_moe", "model.experts=4", "model.expert_dim=24")
    read = model(tmp_path, "model.top_k=3", "model.expert_dim=null", "model.norm_eps=0.1")
    assert (read.top_k, read.expert_dim, read.norm_eps) == (3, 24, 0.1)
    for key, value in (("experts", 6), ("shared_experts", 1), ("router", "sigmoid")):
        with pytest.raises(UserError, match=f"model.{key}={value}, and .* remove that key"):
            model(tmp_path, f"model.{key}={value}")


def test_a_mistral_with_layer_types_is_a_ministral(tmp_path):
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    exported.write(tmp_path, "model.family=mistral", "model.layers=2", settings=kinds)
    assert (read := model(tmp_path)).family == "ministral"
    assert [read.window_at(0), read.window_at(1)] == [None, 4]


def test_a_host_reads_only_the_experts_that_it_asks_for_in_either_layout(tmp_path):
    tensors = exported.write(tmp_path, "model.family=qwen3_5_moe", "model.experts=16")
    stacks = {k: v for k, v in tensors.items() if ".experts." not in k}
    for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        each = "model.layers.0.mlp.experts.{}.{}_proj.weight".format
        fused = [np.vstack([tensors[each(n, part)] for part in parts]) for n in range(16)]
        stacks[f"model.layers.0.mlp.experts.{name}"] = np.stack(fused)
    for layout in (tensors, stacks):
        save_file(layout, tmp_path / "model.safetensors")
        source, name = weights(tmp_path), "blocks.0.mlp.experts.up.kernel"
        tensor = next(each for each in source.sources if name in each.parts)
        tracemalloc.start()
        (found,) = source.read(tensor, slice(5, 6))[name]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(found.T, tensors[each(5, "up")])
        assert peak < 6 * found.nbytes


def test_weights_go_straight_into_their_shards(tmp_path, monkeypatch):
    """Emulated devices keep their shards on the host, so the test lets each go once it is made."""
    tensors = exported.write(tmp_path, "model.layers=24", "model.dim=128", "model.mlp_dim=256")
    source = weights(tmp_path, "mesh.tensor=2", devices=8)
    kernel = source.load()["blocks.3.mlp.up.kernel"]
    np.testing.assert_array_equal(kernel, tensors["model.layers.3.mlp.up_proj.weight"].T)
    assert kernel.addressable_shards[0].data.shape == (128 // 4, 256 // 2)

    monkeypatch.setattr("jaxtrain.models.pretrained_weights.place", lambda values, like: None)
    tracemalloc.start()
    source.load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(tensor.nbytes for tensor in tensors.values()) / 10
