"""Several adapters in one batch."""

import jax
import numpy as np
import pytest

from jaxtrain import UserError
from jaxtrain.config.build import build_abstract_state
from jaxtrain.data.tokenization.tokenizer import load_tokenizer
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.weights import for_decoding
from jaxtrain.run.load_model import open_model
from jaxtrain.run.prompt_encoding import Encoded
from jaxtrain.run.stacking import stack_adapters
from jaxtrain.run.text_generation import Writer
from tests.support import adapters, exported, generation, tiny, vocabulary


def opened(folder, devices=1):
    saved = open_model(str(folder), [f"mesh.tensor={devices}"], ["mesh.*"])
    mesh = saved.config.build_mesh(jax.devices()[:devices])
    abstract = build_abstract_state(saved.config, mesh)
    return saved, abstract.model(saved.state(abstract.shapes).weights), mesh


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["peft", "run"])
@pytest.mark.sweep("run")
def test_a_mixed_batch_gives_each_request_what_its_adapter_gives_alone(kind, tmp_path):
    exported.write(base := tmp_path / "base")
    folders = [base, tmp_path / "dora", tmp_path / "run"]
    adapters.write(folders[1], base, use_dora=True)
    if kind == "peft":
        adapters.write(folders[2], base, ["q_proj", "up_proj"], seed=1, r=5, use_rslora=True)
    else:
        tiny.train(tiny.tuning_settings(tmp_path, "lora={rank: 5, targets: [q, up]}"))
    saved, module, mesh = opened(base, devices=2)
    stacked = stack_adapters(saved, module, mesh, [*map(str, folders[1:])])
    assert stacked.blocks[0].mlp.up.adapter.b[...].sharding.shard_shape((3, 5, 48)) == (3, 5, 24)

    writer = Writer(stacked, mesh, saved.config, load_tokenizer(saved.config.data), ())
    prompt, chosen = [*range(40, 75)], [1, 0, 2, 1, 2, 0]  # Long enough to share a cached prefix.
    found = [*writer.complete([Encoded(prompt)] * 6, Sampling(max_tokens=5), chosen)]
    assert len({tuple(each.logprobs) for each in found[:3]}) == 3
    alone = [generation.plain_logprobs(opened(folder)[1], 40) for folder in folders]
    for reply, index in zip(found, chosen, strict=True):
        expected = alone[index](prompt + reply.ids)[34:39]
        assert reply.ids == expected.argmax(axis=1).tolist()
        np.testing.assert_allclose(reply.logprobs, expected.max(axis=1), atol=1e-4)


def test_folding_an_adapter_for_decoding_changes_no_logit(tmp_path):
    step = tiny.step("model.layers=1", "lora={dora: true, targets: [embedding, up, output]}")
    rng, shapes = np.random.default_rng(0), step.shapes.weights
    weights = {k: rng.normal(0, 0.3, x.shape).astype(np.float32) for k, x in shapes.items()}
    model, logits = step.abstract.model(weights), jax.jit(lambda model: model(tiny.batch()))
    folded = for_decoding(model, "float32", transposes=False)
    assert folded.output.adapter is folded.embedding.adapter.magnitude is None
    np.testing.assert_allclose(logits(folded), logits(model), atol=1e-5)


def test_what_cannot_share_a_batch_is_refused(tmp_path):
    exported.write(base := tmp_path / "base")
    exported.write(other := tmp_path / "other", "model.vocab_size=300")
    adapters.write(head := tmp_path / "head", base, ["lm_head"])
    adapters.write(foreign := tmp_path / "foreign", other)
    adapters.write(chat := tmp_path / "chat", base)
    vocabulary.write_tokenizer(base)
    vocabulary.write_tokenizer(chat, chat_template="{{ messages[0].content }}")
    for folder, adapter, message in (
        (base, chat, "has a tokenizer or a chat template of its own"),
        (base, head, "trains output.adapter.a, and adapters that share a batch may only"),
        (base, foreign, f"was trained on {other}, not {base}"),
        (base, other, "neither a PEFT adapter nor a run"),
        (head, head, "is a run or an adapter"),
    ):
        with pytest.raises(UserError, match=message):
            stack_adapters(*opened(folder), [str(adapter)])
