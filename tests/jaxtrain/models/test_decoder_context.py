"""What pictures change in a decoder's context: RoPE's axes, and the mask."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.core.batch import PADDING
from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES, Pictures
from jaxtrain.models.decoder_config import AttentionShape
from jaxtrain.models.decoder_context import decoder_context, document_mask
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.layers.self_attention import SelfAttention
from tests.support import tiny

TEXT = tiny.whole_rows()
BY_AXIS = np.random.default_rng(0).integers(40, size=(2, 16, 3), dtype=np.int32)
PICTURED = TEXT._replace(extras={PICTURES: Pictures(*[None] * 5, BY_AXIS)})
YARN = "model.rope_scaling={rope_type: yarn, factor: 4, original_max_position_embeddings: 16}"


def qwen(*overrides, tower="qwen3_vl"):
    """Half of a head of 32 turns, in 8 pairs."""
    sizes = "family: qwen3_5, layers: 1, dim: 32, heads: 2, head_dim: 32, rope_fraction: 0.5"
    vision = f"vision: {{tower: {tower}, layers: 1, dim: 16, heads: 2}}"
    return tiny.config("model=null", f"model={{{sizes}, {vision}}}", *overrides)


def sines(config, batch):
    def run(batch):
        return decoder_context(config.model, batch, None, Execution()).rotations[0].sin

    return np.asarray(jax.jit(run)(batch)).reshape(2, 16, -1)


@pytest.mark.parametrize(
    ("overrides", "axes"),
    [
        (["model.mrope_section=[4, 3, 1]", YARN], "thwthtth"),
        (["model.mrope_section=[4, 3, 1]", "model.mrope_interleaved=false"], "tttthhhw"),
        (["mesh.context=2"], "thwthwth"),
    ],
)
def test_each_pair_turns_as_plain_rope_does_at_its_own_axis(overrides, axes):
    config = qwen(*overrides)
    with jax.set_mesh(config.build_mesh(jax.devices()[: config.mesh.context])):
        found = sines(config, PICTURED)
        plain = [sines(config, TEXT._replace(positions=BY_AXIS[..., axis])) for axis in range(3)]
    expected = [plain["thw".index(axis)][..., pair] for pair, axis in enumerate(axes)]
    np.testing.assert_allclose(found, np.stack(expected, axis=-1), atol=1e-6)


def test_a_model_with_another_tower_keeps_one_axis():
    config = qwen(tower="siglip")
    np.testing.assert_array_equal(sines(config, PICTURED), sines(config, TEXT))


def test_sections_that_do_not_fill_the_pairs_are_refused():
    with pytest.raises(UserError, match=r"mrope_section is \[11, 11, 10\].* RoPE's 8 pairs"):
        qwen("model.mrope_interleaved=false")


def test_deepstack_needs_a_text_layer_for_each_of_its_own():
    with pytest.raises(UserError, match=r"deepstack_layers has 2 layers.*model\.layers=1"):
        qwen("model.vision.layers=2", "model.vision.deepstack_layers=[0, 1]")


SEGMENTS = np.int32([[0] * 11 + [1] * 4 + [PADDING], [0] * 16])
OWN = np.int32([[0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 0, 3, 3, 3, 0, 0], [0] * 16])
"""Each token's picture, from 1. The first is longer than the window, and the second adjoins it."""
QKV = np.random.default_rng(1).standard_normal((3, 2, 16, 2, 4), "f")


def two_way(*overrides):
    vision = "model.vision={tower: siglip, layers: 1, dim: 16, heads: 2, two_way: true}"
    return tiny.config(vision, *overrides)


def with_spans():
    is_same = (OWN[:, :, None] == OWN[:, None]) & (OWN[:, None] > 0)
    spans = np.triu(is_same, 1).sum(-1, dtype=np.int32)
    return TEXT._replace(segments=SEGMENTS, extras={PICTURES: Pictures(*[None] * 4, spans, None)})


def by_gemmas_rule(window):
    query, key = np.ogrid[:16, :16]
    in_picture = (OWN[:, :, None] == OWN[:, None]) & (OWN[:, None] > 0)
    in_document = (SEGMENTS[:, :, None] == SEGMENTS[:, None]) & (SEGMENTS[:, None] != PADDING)
    return ((key <= query) | in_picture) & (key > query - (window or 16)) & in_document


@pytest.mark.parametrize("window", [None, 3])
def test_a_picture_sees_itself_both_ways_and_its_pairs_are_counted(window):
    mask, expected = document_mask(two_way().model, with_spans()), by_gemmas_rule(window)
    np.testing.assert_array_equal(replace(mask, window=window).dense(2, 16, 16), expected)
    assert jax.jit(AttentionShape(2, 4, 4, window).count_pairs)(mask) == expected.sum()
    assert document_mask(two_way("model.vision.two_way=false").model, with_spans()).q_ahead is None


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "all_gather"])
def test_so_it_does_across_the_devices_of_a_context(strategy):
    config, execution = two_way("mesh.context=2"), Execution(context_strategy=strategy)

    def attend(qkv):
        parallel, layer = execution.context_parallel, SelfAttention(2, 2, (4, 4), 1.0, 0.0)
        layer.window, context = 3, decoder_context(config.model, with_spans(), None, execution)
        mixed = layer.mix(tuple(parallel.split(x).reshape(32, 2, 4) for x in qkv), context, 0)
        return parallel.unsplit(mixed, pieces=4).reshape(qkv.shape[1:])

    def formula(qkv):
        weights = jnp.exp(jnp.einsum("bqhd,bkhd->bhqk", *qkv[:2])) * by_gemmas_rule(3)[:, None]
        weights /= jnp.maximum(weights.sum(-1, keepdims=True), 1e-9)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, qkv[2])

    def with_gradients(function):
        out, pull_back = jax.vjp(function, jnp.asarray(QKV))
        return out, *pull_back(QKV[0])

    with jax.set_mesh(config.build_mesh(jax.devices()[:2])):
        found = jax.jit(partial(with_gradients, attend))()
    for pair in zip(found, jax.jit(partial(with_gradients, formula))(), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
