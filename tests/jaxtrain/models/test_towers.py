"""The towers and projectors, alone and in a decoder. test_vision_parity.py has transformers'."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.core.batch import PADDING
from jaxtrain.core.pictures import PICTURES, pictures_of
from jaxtrain.models.layers.context import Execution
from jaxtrain.models.towers.placing import FEATURES
from tests.support import pictured, tiny

GEMMA4 = ("model.family=gemma4", "model.layer_embedding_dim=8", "model.window=8")
MODELS = {
    "qwen3_vl": pictured.settings(deepstack_layers=[0, 1]),
    "clip": pictured.settings("clip", skips_first=False, feature_layers=[0, -2]),
    "gemma3": pictured.settings("gemma3"),
    "siglip": (*pictured.settings("siglip", skips_first=True), *GEMMA4),
    "merged clip": pictured.settings("clip", merge=2, projector="merger", deepstack_layers=1),
    "stretched": pictured.settings(resize="stretch", min_pixels=256**2, max_pixels=4096**2),
}


def built(*settings):
    config = tiny.config(*settings)
    return config, nnx.jit(lambda: config.model.build(nnx.Rngs(0)))()


@pytest.mark.sweep("siglip", "merged clip", "stretched")
@pytest.mark.parametrize("name", MODELS)
def test_an_example_sees_its_own_earlier_pictures_and_no_others(name):
    config, model = built(*MODELS[name])
    examples = [(1,), (), (0, 3), (0, 7), (2,)]
    rows = [examples[:3], [(2,), (2,)], *([each] for each in examples)]
    batch = pictured.batch(config, rows)

    @jax.jit
    def both(model, batch):
        pictures = pictures_of(batch)
        features = model.encode_pictures(pictures, Execution())
        ready = {PICTURES: pictures._replace(pixels=None), FEATURES: features}
        return model(batch), model(batch._replace(extras=ready))

    logits, from_features = map(np.asarray, both(model, batch))
    np.testing.assert_array_equal(logits, from_features)
    alone = {each: logits[2 + at][batch.segments[2 + at] == 0] for at, each in enumerate(examples)}
    for row in range(2):
        expected = np.concatenate([alone[each] for each in rows[row]])
        np.testing.assert_allclose(logits[row][batch.segments[row] != PADDING], expected, atol=1e-5)
    # Pictures 3 and 7 have one size, and the same words around them.
    is_picture = pictures_of(batch).sources[4] != PADDING
    second = np.flatnonzero(is_picture & ~np.roll(is_picture, 1))[1]
    change = np.abs(alone[0, 3] - alone[0, 7]).max(axis=1)
    assert not change[:second].any() and change[second:].min() > 1e-3
