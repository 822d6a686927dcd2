import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.config.load import CONFIGS, load_config
from tests.support import tiny


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("1b", 1_235_814_400),
        ("8b", 8_030_261_248),
        ("70b", 70_553_706_496),
        ("405b", 405_853_388_800),
    ],
)
def test_bundled_models_have_the_published_parameter_counts(name, published):
    config = load_config(CONFIGS.bundled()[f"llama3-{name}"]).model
    one_layer = nnx.eval_shape(lambda: config.model_copy(update={"layers": 1}).build(nnx.Rngs(0)))
    whole, block = (sum(x.size for x in jax.tree.leaves(m)) for m in (one_layer, one_layer.blocks))
    assert whole + (config.layers - 1) * block == published


@pytest.mark.torch
def test_the_benchmarks_two_sides_take_the_same_steps_from_the_same_weights(monkeypatch):
    import torch

    from benchmarks import contestant, peer

    settings = ("schedule={name: constant}", "optimizer.weight_decay=0")
    config, tokens = tiny.config(*settings), tiny.batch().tokens
    model = peer.torch_model(config, tiny.step(*settings).init().params)
    monkeypatch.setattr(peer, "torch_model", lambda config: model)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    sides = contestant.jax_step(config, tokens)[0], peer.torch_step(config, tokens)[0]
    ours, theirs = ([take() for _ in range(20)] for take in sides)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
