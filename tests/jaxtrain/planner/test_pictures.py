"""The planner on a model with a vision tower."""

import jax
import pytest

import jaxtrain
from benchmarks.fits import FITS
from jaxtrain.config.text_batches import abstract_text
from jaxtrain.config.validate import check_layout
from jaxtrain.core.errors import UserError
from jaxtrain.planner import accumulation
from jaxtrain.planner.cluster import load_cluster
from jaxtrain.planner.workload import Workload
from jaxtrain.run import planning
from tests.support import pictured, tiny, vlm

H100 = load_cluster("h100")


@pytest.mark.parametrize("frozen", ["[]", "[tower]"])
def test_the_flops_are_those_that_a_run_counts_where_pictures_fill_the_room(frozen):
    config = tiny.config(*pictured.settings("siglip"), "data.patches=8", f"train.freeze={frozen}")
    batch = pictured.batch(config, [[(0, 1)]] * 8)
    assert jax.tree.map(lambda x: x.shape, batch) == jax.tree.map(
        lambda x: x.shape, abstract_text(config, 8)
    )
    step = jaxtrain.build_step(config, config.build_mesh(jax.devices()[:1]))
    batch = batch._replace(segments=0 * batch.segments)
    work = jax.jit(lambda x: step.model(step.shapes).work(x, step.shapes.frozen))(batch)
    counted = float(work["forward"] + work["backward"])
    assert Workload(config).flops * batch.tokens.size == pytest.approx(counted)


def test_a_start_tries_the_towers_attention_and_the_texts_both_ways_only_with_pictures():
    def calls(*more):
        config = tiny.config(*pictured.settings("gemma3"), *more)
        found = check_layout(config, config.build_mesh(jax.devices()[:1])).attention_calls
        return [(call.causal, call.ahead, call.q_len) for call in found]

    assert calls() == [(True, True, pictured.SEQ_LEN), (False, False, 16)]
    assert calls("data.patches=0") == [(True, False, pictured.SEQ_LEN)]


def test_auto_allows_for_a_trained_tower_and_hardly_for_a_frozen_one():
    def chosen(*more):
        sizes = ("model.layers=4", "model.vision.deepstack_layers=[]", "train.batch_size=32")
        config = FITS["qwen3-vl"].load(*sizes, "train.remat=auto", *more)
        choice = accumulation.choose(config, H100, 8).choice
        return choice.microbatches, choice.remat

    assert chosen() in [(2, "none"), (4, "none")]
    assert chosen("train.freeze=tower") == chosen("data.patches=0") == (1, "none")


def test_a_plan_takes_the_room_from_the_data_and_says_when_it_has_none(tmp_path):
    def plan(*more):
        model = ("model=null", f"model.pretrained={tmp_path / 'model'}", "data.tokenizer=null")
        settings = [*model, "train.objective=sft", "data.seq_len=96", *more]
        return planning.plan(tiny.CONFIG, settings, 2, None, 0)

    vlm.write("qwen3_vl", tmp_path / "model")
    seen, blind = plan(f"data.train={vlm.write_chats(tmp_path)}"), plan("data.train=null")
    assert "tower" in seen["plans"][0]["estimated_seconds"]
    assert "tower" not in blind["plans"][0]["estimated_seconds"]
    assert [any("no pictures" in note for note in x["notes"]) for x in (seen, blind)] == [0, 1]
    with pytest.raises(UserError, match=r"To plan with no data, set data\.patches"):
        plan(f"data.train={tmp_path / 'absent.jsonl'}")
