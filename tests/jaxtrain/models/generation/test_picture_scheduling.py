"""The engine's bookkeeping of pictures, on test_scheduling.py's stand-in and one for the tower.

A feature is a number that follows from its picture's pixels, its place and the adapter.
"""

from dataclasses import replace

import numpy as np
import pytest

from jaxtrain.core.batch import PADDING
from jaxtrain.core.picture_format import Grid
from jaxtrain.core.pictures import Picture, Placed
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Request
from jaxtrain.models.generation.tower_passes import TowerPasses
from jaxtrain.models.layers.context import Execution
from tests.jaxtrain.models.generation.test_scheduling import (
    KINDS,
    STOP,
    VOCAB,
    HashPrograms,
    expected_ids,
    shapes,
    stand_in,
)
from tests.support import vlm
from tests.support.generation import SMALL, finished

TOKEN = 5


class PicturePrograms(HashPrograms):
    weights, execution = (), Execution()

    def prefill(self, inputs):
        if inputs.pictures is None:
            return super().prefill(inputs)
        (features,), sources = inputs.pictures
        if inputs.horizons is not None:
            self.check_horizons(inputs, features, sources)
        tokens = np.where(sources == PADDING, inputs.tokens, features[..., 0])
        return super().prefill(inputs._replace(tokens=tokens))

    def check_horizons(self, inputs, features, sources):
        """A picture's tokens see to its end, which this pass writes. Text sees nothing ahead."""
        for row, count in enumerate(inputs.counts):
            positions = inputs.first[row] + np.arange(count)
            ahead = np.where(sources[row] == PADDING, 0, features[row, :, 1])[:count]
            assert (np.maximum(inputs.horizons[row] - 1 - positions, 0) == ahead).all()
            for later in range(row + 1, row + 1 + len(inputs.counts)):
                end = inputs.first[later - 1] + inputs.counts[later - 1]
                if end >= inputs.horizons[row]:
                    break
                assert inputs.first[later] == end


def feature(pixels, adapter):
    return 1000 + pixels[..., ::4, 0].astype(int) + 256 * adapter


def tower(_, pictures, adapters):
    """Each token's number, and how many of its picture's tokens follow it."""
    ids = pictures.segments[:, ::4]
    following = np.triu(ids[:, :, None] == ids[:, None], 1).sum(axis=2)
    return (np.stack([feature(pictures.pixels, adapters[:, None]), following], axis=2),)


def picture_engine(reaches, geometry=SMALL, memory=10**7, replicas=1, two_way=False, patches=16):
    settings = (vlm.section(two_way=two_way, token=TOKEN, deepstack_layers=[]),)
    engine, (model, mesh) = (
        stand_in(reaches, geometry, memory, settings=settings),
        shapes(*settings),
    )
    engine.programs = PicturePrograms(reaches, geometry.page_size, replicas, None)
    engine.tower = TowerPasses(engine.programs, mesh, model.config.vision, patches, True)
    engine.tower.tower_program, engine._adapters = tower, 1

    def gather(features, sources):
        own = features[0].reshape(replicas, -1, 2)
        return (own[np.arange(len(sources))[:, None] * replicas // len(sources), sources],)

    engine.tower.gather_program = gather
    return engine


def picture(seed):
    grid = Grid(2, 2 + seed % 3 * 6)
    pixels = np.random.default_rng(seed).integers(256, size=(grid.patches, 48), dtype=np.uint8)
    return Picture(pixels, grid)


def request(parts, adapter=0, **settings):
    """`parts` are ids and pictures."""
    ids, placed = [], []
    for part in parts:
        if isinstance(part, Picture):
            placed.append(Placed(part, [len(ids)]))
        ids += [TOKEN] * (part.grid.patches // 4) if isinstance(part, Picture) else [part]
    return Request(ids, Sampling(**settings), adapter=adapter, pictures=placed)


def expected(asked, stops=()):
    ids = [*asked.prompt]
    for (pixels, _), (start,) in asked.pictures:
        ids[start : start + len(pixels) // 4] = feature(pixels, asked.adapter)
    return expected_ids(replace(asked, prompt=ids), stops)


@pytest.mark.parametrize("reaches", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("seed", [1, 2])
def test_random_calls_give_the_right_tokens_however_little_memory_there_is(reaches, two_way, seed):
    rng = np.random.default_rng(seed)
    page, rows, length, steps, slots = rng.integers(1, 7, size=5).tolist()
    geometry = replace(SMALL, slots=slots, page_size=page, prefill_rows=rows, prefill_length=length)
    memory = 10**7 if seed % 3 == 0 else 125 * (len(reaches) * 90 // page + 12)
    engine = picture_engine(reaches, replace(geometry, steps=steps), memory, 1 + seed % 2, two_way)

    def part():
        return picture(rng.integers(9)) if rng.random() < 0.25 else int(rng.integers(VOCAB))

    known = [[]]
    for _ in range(4):
        asked = []
        for _ in range(rng.integers(1, 14)):
            start = known[rng.integers(len(known))][: rng.integers(12)]
            known.append([*start, *(part() for _ in range(rng.integers(8))), TOKEN])
            adapter, most = int(rng.random() < 0.2), int(rng.integers(1, 18))
            asked += [request(known[-1], adapter, max_tokens=most)] * rng.choice([1, 3])
        replies = finished(engine, asked, {STOP})
        assert [reply.ids for reply in replies] == [expected(each, {STOP}) for each in asked]


@pytest.mark.parametrize("reaches", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("two_way", [False, True])
def test_a_picture_goes_through_the_tower_once_and_only_its_like_is_shared(reaches, two_way):
    engine = picture_engine(reaches, two_way=two_way)
    finished(engine, [request([1, 2, picture(2), 3, 4], max_tokens=9)] * 8)
    assert (engine.stats.pictures, engine.stats.prefilled) == (1, 10)

    alike, other = (request([1, 2, picture(seed), 3, 6, 7], max_tokens=2) for seed in (2, 5))
    assert alike.prompt == other.prompt
    for asked, counts in ((alike, (0, 1)), (other, (1, 11))):
        assert finished(engine, [asked])[0].ids == expected(asked)
        assert (engine.stats.pictures, engine.stats.prefilled) == counts


def test_a_preempted_sequence_is_prefilled_again_with_its_pictures():
    engine = picture_engine(KINDS["full"], memory=125 * 20, two_way=True)
    asked = [request([1, picture(seed), 2], max_tokens=60) for seed in (2, 5, 8)]
    assert [reply.ids for reply in finished(engine, asked)] == [*map(expected, asked)]
    assert engine.stats.prefilled > 3 * 8


def test_a_random_key_follows_from_the_pictures_and_is_as_it_was_without():
    keys = [request([1, picture(seed), 2]).key.tolist() for seed in (0, 0, 3)]
    assert keys[0] == keys[1] != keys[2]
    assert Request([1, 2, 3], Sampling(seed=4), 5).key.tolist() == [600869685, 1395606829]


def test_a_picture_is_refused_at_the_end_of_a_prompt_and_without_a_tower():
    ending, fine = request([1, picture(0)]), request([1, picture(0), 2], max_tokens=1)
    refused, reply = finished(picture_engine(KINDS["full"]), [ending, fine])
    assert "ends with a picture" in refused.error and reply.ids == expected(fine)
    assert "no vision tower" in finished(stand_in(), [fine])[0].error
