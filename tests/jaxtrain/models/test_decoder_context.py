"""What pictures change in a decoder's context: RoPE's axes, and the mask."""

import jax
import numpy as np
import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import PICTURES, Pictures
from jaxtrain.models.decoder_context import decoder_context
from jaxtrain.models.layers.context import Execution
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
