import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.config.load import bundled_configs, load_config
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
    config = load_config(bundled_configs()[f"llama3-{name}"]).model
    one_layer = nnx.eval_shape(lambda: config.model_copy(update={"layers": 1}).build(nnx.Rngs(0)))
    whole, block = (sum(x.size for x in jax.tree.leaves(m)) for m in (one_layer, one_layer.blocks))
    assert whole + (config.layers - 1) * block == published


@pytest.mark.torch
@pytest.mark.parametrize("tied", ["false", "true"])
def test_packed_loss_and_gradients_match_transformers_on_each_document_alone(tied):
    import torch

    from benchmarks.peer import torch_model, torch_names

    settings = (f"model.tie_embeddings={tied}", "model.rope_theta=500", "model.head_dim=16")
    config, step, batch = tiny.config(*settings), tiny.step(*settings), tiny.batch()
    state, rng = step.init(), np.random.default_rng(0)
    scales = {k: rng.uniform(0.5, 1.5, 32).astype("f") for k in state.params if "norm" in k}
    state = state._replace(params=state.params | scales)
    terms, grads = step.gradients(state, batch)

    model, loss = torch_model(config, state.params), 0
    for row, segment in {(r, s) for r, ids in enumerate(batch.segments) for s in ids if s >= 0}:
        tokens, targets, _, _, weights = (
            torch.tensor(x[row, batch.segments[row] == segment]) for x in batch
        )
        logits = model(tokens[None].long()).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, targets.long(), reduction="none")
        loss += losses @ weights / batch.weights.sum()
    loss.backward()

    assert terms["loss"] == pytest.approx(loss.item(), abs=1e-5)
    theirs = {k: model.get_parameter(v).grad.numpy() for k, v in torch_names(grads).items()}
    ours = {k: v.T if k.endswith("kernel") else v[:37] for k, v in grads.items()}
    errors = tiny.relative_errors(ours, theirs)
    assert all(error < 1e-5 for error in errors.values()), errors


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
