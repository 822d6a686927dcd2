"""Which parts of a vision-language model are trained, adapted, decayed and quantised."""

import jax
import numpy as np
import pytest

from jaxtrain import UserError
from jaxtrain.config.build import unsharded_state
from jaxtrain.config.trained import optimizer_of
from jaxtrain.core.patterns import part_of, select
from jaxtrain.models.lora import is_adapter
from jaxtrain.models.precision.quantised import is_packed
from jaxtrain.optim.base import is_decayed, is_linear_map
from tests.support import pictured, tiny

GROUPS = "optimizer.groups=[{match: tower, lr: 1}, {match: text, lr: 2}, {match: projector, lr: 3}]"


def shapes(*overrides):
    config = tiny.config(*pictured.settings(), *overrides)
    return unsharded_state(config, optimizer_of(config)).shapes


def parts(paths):
    return {*map(part_of, paths)}


def test_each_part_is_frozen_by_its_name_and_by_no_other_pattern():
    assert parts(shapes().params) == {"text", "tower", "projector"}
    assert parts(shapes("train.freeze=[tower, text]").params) == {"projector"}
    assert parts(shapes("train.freeze=[mlp, '*norm', 'text.blocks.0']").frozen) == {"text"}
    frozen = shapes("train.freeze=['tower.layers.[0]', 'tower.*.q']").frozen
    assert {k for k in frozen if ".0." not in k} == {
        f"tower.layers.1.attention.q.{leaf}" for leaf in ("kernel", "bias")
    }
    with pytest.raises(UserError, match=r"visual matches nothing.*did you mean tower"):
        shapes("train.freeze=visual")


def test_the_names_mean_nothing_more_in_a_model_with_no_vision_section():
    paths = ["text.q.kernel", "tower.q.kernel", "head.kernel"]
    assert select(["q"], paths, "key") == {*paths[:2]}
    assert select(["text"], paths, "key") == {paths[0]}
    with pytest.raises(UserError, match="text matches nothing"):
        select(["text"], paths[1:], "key")


def test_each_part_takes_its_groups_rate():
    config = tiny.config(*pictured.settings(), "optimizer.name=sgd", GROUPS)
    ones = {k: np.ones(2, np.float32) for k in shapes().params}
    optimizer = optimizer_of(config)
    updates = jax.jit(lambda x: optimizer.update(x, optimizer.init(x), x)[0])(ones)
    rates = {(part_of(k), -float(each[0])) for k, each in jax.device_get(updates).items()}
    assert rates == {("tower", 1), ("text", 2), ("projector", 3)}
    with pytest.raises(UserError, match="tower matches nothing that is trained"):
        shapes(GROUPS, "train.freeze=tower")


def test_without_pictures_only_the_text_model_has_gradients_and_moments():
    state = shapes("data.patches=0", GROUPS, "train.freeze=tower.layers.0")
    assert parts(state.frozen) == {"tower", "projector"} and parts(state.params) == {"text"}
    assert "tower" not in str(jax.tree.structure(state.optimizer))
    with pytest.raises(UserError, match="the data has no picture"):
        tiny.step(*pictured.settings(), "data.patches=0", "train.freeze=text")


def test_only_the_towers_layers_are_decayed_and_orthogonalised():
    own = {k: x for k, x in shapes().params.items() if part_of(k) != "text"}
    kernels = {k for k in own if k.endswith(".kernel")}
    assert own["tower.positions"].ndim == 2
    assert {k for k, decays in is_decayed(own).items() if decays} == kernels
    assert {k for k in own if is_linear_map(k, own[k])} == kernels - {"tower.patches.kernel"}


def test_lora_trains_new_parts_in_full_and_adapts_only_those_that_it_names():
    state = shapes("lora.rank=2", "precision.frozen=int8")
    assert parts(filter(is_adapter, state.params)) == {"text"}
    assert parts(state.frozen) == {"text"}
    state = shapes("lora.targets=[q, tower]", "train.freeze=kernel", "lora.dora=true")
    adapted = {k.partition(".adapter")[0] for k in filter(is_adapter, state.params)}
    assert len(adapted) == 2 + 2 * 6 and "tower.patches" not in adapted
    state = shapes("train.freeze=[tower, blocks]", "precision.frozen=nf4")
    assert parts(k for k, weight in state.frozen.items() if is_packed(weight)) == {"text"}
