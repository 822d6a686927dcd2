"""Every vision-language family against transformers, on chats with 0, 1 and 3 pictures."""

import shutil

import jax
import numpy as np
import optax
import pytest

from jaxtrain.models.pretrained_weights import PretrainedWeights
from tests.support import published, quantised, tiny, vlm, vlm_oracle

pytestmark = pytest.mark.torch

SIGLIP = {"model_type": "siglip_vision_model"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
VARIANTS = {
    "llava-siglip": {"vision": SIGLIP, "vision_feature_select_strategy": "full"}
    | {"text": {"model_type": "qwen2"}, "vision_feature_layer": -1},
    "llava-layers": {"vision_feature_layer": [0, -1], "vision_feature_select_strategy": "full"}
    | {"multimodal_projector_bias": False, "projector_hidden_act": "silu"},
    "llava-granite": {
        "vision": SIGLIP,
        "text": {"model_type": "granite", "embedding_multiplier": 3.0},
    },
    "llava-gemma": {"text": {"model_type": "gemma3_text", "sliding_window": 3}},
    "qwen3_vl_moe": {"text": EXPERTS | {"tie_word_embeddings": False}},
    "qwen3_5_moe": {"text": EXPERTS | {"shared_expert_intermediate_size": 20}},
}


@pytest.mark.parametrize("name", [*vlm.NAMES, *VARIANTS])
@pytest.mark.sweep(*VARIANTS)
def test_inputs_logits_and_gradients_match_and_the_export_has_the_same_bits(
    name, tmp_path, succeed
):
    import torch

    vlm.write(name.partition("-")[0], base := tmp_path / "base", **VARIANTS.get(name, {}))
    succeed("export", base, out := tmp_path / "out")
    assert quantised.bits(out) == quantised.bits(base)
    for path in base.glob("*processor_config.json"):
        assert (out / path.name).read_bytes() == path.read_bytes()

    settings = ("model=null", f"model.pretrained={base}", f"data.seq_len={vlm_oracle.SEQ_LEN}")
    settings += (f"data.patches={vlm_oracle.PATCHES}",)
    config, step = tiny.config(*settings), tiny.step(*settings)
    batch, inputs = vlm_oracle.our_batch(config), vlm_oracle.their_inputs(out)
    vlm_oracle.assert_same_inputs(config, batch, inputs)

    def loss(weights):
        logits = step.model(step.shapes.with_weights(weights))(batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return (losses * batch.weights).sum() / batch.weights.sum(), logits

    weights = PretrainedWeights(config.model, step.shapes.weights).load()
    grads, logits = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(weights))
    theirs = published.load(base, "AutoModelForImageTextToText")
    again = published.load(out, "AutoModelForImageTextToText")
    for number, each in enumerate(inputs):
        expected = theirs(**each).logits[0]
        assert torch.equal(again(**each).logits[0], expected)
        found = logits[batch.segments == number]
        np.testing.assert_allclose(found, expected.detach(), rtol=0, atol=1e-4)
        losses = torch.nn.functional.cross_entropy(
            expected[:-1], each["input_ids"][0, 1:], reduction="sum"
        )
        (losses / batch.weights.sum()).backward()

    # Saved as weights, the gradients get the names that the files have.
    for parameter in theirs.parameters():
        parameter.data = 0 * parameter if parameter.grad is None else parameter.grad
    theirs.save_pretrained(saved := tmp_path / "gradients")
    for path in base.glob("*.json"):
        shutil.copy(path, saved)
    model = config.model.model_copy(update={"pretrained": str(saved)})
    expected = jax.device_get(PretrainedWeights(model, step.shapes.weights).load())
    assert np.abs(expected["tower.patches.kernel"]).max() > 1e-4
    for key, gradient in expected.items():
        # Some gradients, such as that of the keys' bias, are 0 but for rounding.
        bound = 1e-4 * np.clip(np.abs(gradient).max(), 1e-3, 1)
        np.testing.assert_allclose(grads[key], gradient, rtol=0, atol=bound, err_msg=key)
