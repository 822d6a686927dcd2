"""Adapters on vision towers and projectors go in and out of PEFT with its logits."""

import jax
import numpy as np
import pytest

from jaxtrain.config.build import build_abstract_state
from jaxtrain.run.load_model import open_model
from tests.support import moved, vlm, vlm_oracle

pytestmark = pytest.mark.torch

CASES = {
    # `proj` is the patch embedding too, which is a convolution.
    "qwen3_vl": {"target_modules": ["qkv", "proj", "q_proj"], "modules_to_save": ["merger"]}
    | {"use_dora": True, "rank_pattern": {"blocks.1.attn.qkv": 3}},
    # The last block of its tower never runs.
    "llava": {"target_modules": "all-linear", "lora_dropout": 0.1},
    "gemma3": {"target_modules": ["v_proj", "fc1"], "modules_to_save": ["multi_modal_projector"]},
}


def base_model(folder):
    import transformers

    return transformers.AutoModelForImageTextToText.from_pretrained(folder / "base")


def their_logits(model, folder):
    inputs = vlm_oracle.their_inputs(folder / "base")
    return np.concatenate([model.eval()(**each).logits[0].detach() for each in inputs])


@jax.jit
def forward(module, batch):
    return module(batch)[0]


def our_logits(name):
    saved = open_model(str(name), [], ())
    abstract = build_abstract_state(saved.config, saved.config.build_mesh(jax.devices()[:1]))
    batch = vlm_oracle.our_batch(saved.config)
    module = abstract.model(saved.state(abstract.shapes).weights)
    return np.asarray(forward(module, batch))[batch.segments[0] >= 0]


@pytest.mark.parametrize("family", CASES)
@pytest.mark.sweep("llava", "gemma3")
def test_an_adapter_of_pefts_loads_merges_trains_and_goes_back(family, tmp_path, succeed):
    import peft
    import torch
    import transformers

    vlm.write(family, tmp_path / "base")
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **CASES[family])
    model = peft.get_peft_model(base_model(tmp_path), settings)
    before = their_logits(model, tmp_path)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and "language_model" not in name:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    expected = their_logits(model, tmp_path)
    assert np.abs(expected - before).max() > 0.05
    np.testing.assert_allclose(our_logits(tmp_path / "adapter"), expected, atol=1e-4)

    succeed("export", tmp_path / "adapter", tmp_path / "merged")
    merged = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    np.testing.assert_allclose(their_logits(merged, tmp_path), expected, atol=1e-4)

    own = ["model=null", f"model.pretrained={tmp_path / 'adapter'}", f"run.dir={tmp_path / 'run'}"]
    own += [f"data.train={vlm.write_chats(tmp_path / 'chats', (1, 1))}", "data.seq_len=96"]
    moved.train([*own, "train.objective=sft", "train.steps=1"])
    trained = our_logits(tmp_path / "run")
    assert np.abs(trained - expected).max() > 0.05
    succeed("export", tmp_path / "run", tmp_path / "trained", "--adapter")
    model = peft.PeftModel.from_pretrained(base_model(tmp_path), tmp_path / "trained")
    np.testing.assert_allclose(their_logits(model, tmp_path), trained, atol=1e-4)
