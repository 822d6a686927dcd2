"""The engine on real models with pictures, against the forward pass of training."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.pictures import Placed, with_pictures
from jaxtrain.data.pictures.preprocessing import preprocess
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Request
from jaxtrain.models.generation.rollouts import Demand, RolloutEngine
from jaxtrain.models.generation.weights import without_tower
from tests.support import generation, tiny, vlm
from tests.support.generation import assert_as_alone, finished

GEOMETRY = replace(generation.SMALL, prefill_length=3, prefill_rows=2, slots=2)
"""A picture spans several rows and, unless it is two-way, several passes."""
LENGTH, PATCHES = 96, 96


def build(folder, *layout, devices=1, geometry=GEOMETRY):
    step, state = tiny.pretrained(folder, "data.patches=96", *layout, devices=devices)
    model = step.model(state)
    return model, generation.engine(model, step.batch_sharding.mesh, geometry)


@pytest.fixture(scope="module", params=vlm.NAMES)
def case(request, tmp_path_factory):
    vlm.write(request.param, folder := tmp_path_factory.mktemp(request.param))
    return folder, *build(folder)


def asking(form, seeds, **settings):
    """A prompt with these pictures. It also has a picture's id as plain text."""
    ids, placed = [3, vlm.IMAGE_TOKEN], []
    for seed in seeds:
        placed.append(Placed(picture := preprocess(vlm.picture(seed), form), [len(ids)]))
        ids += [vlm.IMAGE_TOKEN] * form.tokens(picture.grid.patches) + [7] * (seed % 3)
    return Request([*ids, 9, 4], Sampling(max_tokens=7, **settings), pictures=placed)


def mixed_requests(model):
    """Pictures 0 and 3 have one size, and so the same ids. Picture 0 touches picture 1."""
    form = model.config.vision.picture_format()
    greedy = [asking(form, seeds) for seeds in ([], [0], [3], [0, 1, 2], [0], [2])]
    return [*greedy, asking(form, [0, 1, 2], temperature=1.5)]


_forward = jax.jit(lambda model, batch: jax.nn.log_softmax(model(batch)[0]))


def assert_as_in_training(model, replies):
    def logprobs(reply, ids):
        row = np.pad(np.array(ids, np.int32), (0, LENGTH - len(ids)))[None]
        index = np.arange(LENGTH, dtype=np.int32)[None]
        text = TextBatch(row, None, index, np.where(index < len(ids), 0 * row, PADDING), None)
        form = model.config.vision.picture_format()
        batch = with_pictures(text, [reply.request.pictures], PATCHES, form)
        return np.asarray(_forward(model, batch))

    for reply in replies:
        assert len(reply.ids) == reply.request.sampling.max_tokens
        assert_as_alone([reply], lambda ids, reply=reply: logprobs(reply, ids))


@pytest.mark.sweep("qwen3_5", "llava")
def test_replies_are_those_of_training_alone_and_together(case):
    _, model, engine = case
    replies = finished(engine, asked := mixed_requests(model))
    assert_as_in_training(model, replies)
    assert replies[1].logprobs != pytest.approx(replies[2].logprobs, abs=1e-3)
    for at in (3, 6):
        engine.update(model)
        alone, _ = finished(engine, [asked[at]] * 2)  # As a group, which needs no new program.
        assert alone.ids == replies[at].ids and engine.stats.pictures == 3
        assert_as_in_training(model, [alone])


@pytest.mark.sweep(*vlm.NAMES)
def test_no_mesh_changes_a_reply(case):
    folder, model, _ = case
    layout = ("mesh.fsdp=2", "mesh.tensor=2", "mesh.context=2")
    _, engine = build(
        folder, *layout, devices=8, geometry=replace(GEOMETRY, page_size=2, patches=32)
    )
    assert_as_in_training(model, finished(engine, mixed_requests(model) * 2))


@pytest.mark.sweep(*vlm.NAMES)
def test_rollouts_lower_the_tower_only_for_pictures_and_text_runs_as_without_one(case):
    _, model, engine = case
    mesh = engine.programs._mesh

    def rollouts(patches):
        demand = Demand(2, 2, LENGTH, patches=patches)
        return RolloutEngine(model, mesh, "float32", demand, 10**8, geometry=GEOMETRY)

    plain, seeing = rollouts(0), rollouts(PATCHES)
    assert [*plain.lower()] == ["prefill", "decode"] and "tower" in seeing.lower()
    assert plain.weight_bytes < seeing.weight_bytes

    programs = []
    for each in (model, without_tower(model)):
        own = generation.engine(each, mesh, GEOMETRY)
        run = own.programs.prefill_program

        def prefill(*arguments, run=run):
            programs.append(run.lower(*arguments).as_text())
            return run(*arguments)

        own.programs.prefill_program = prefill
        finished(own, generation.requests([[1, 2, 3]], max_tokens=1))
    assert programs[0] == programs[1]
