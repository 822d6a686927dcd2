"""Advantages, and the batch that scored groups become."""

import numpy as np
import pytest

from jaxtrain.core.batch import PADDING
from jaxtrain.models.layers.router import ROUTES
from jaxtrain.training.objectives.grpo import ADVANTAGES, OMITTED
from jaxtrain.training.rl.advantages import advantages_of, has_signal, with_truncation
from jaxtrain.training.rl.groups import Groups
from jaxtrain.training.rl.packing import Rows, pack
from tests.support.rollouts import episode, section, uneven

NAN = np.nan
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("kind", "scale"), [("dr_grpo", 1), ("rloo", 1.5), ("grpo", 1 / (3**-0.5 + 1e-4))]
)
def test_an_unscored_completion_is_left_out_of_its_group(kind, scale):
    rewards = np.array([[1, 0, NAN, 1], [0.1, 0.1, 0.1, NAN], [NAN, 5, NAN, NAN], [NAN] * 4])
    found = advantages_of(rewards, kind)
    np.testing.assert_allclose(found[0], scale * np.array([1 / 3, -2 / 3, NAN, 1 / 3]))
    np.testing.assert_array_equal(found[1:], 0 * rewards[1:])
    assert has_signal(rewards).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("keep", [[1, 2, 3], [4, 5, 6]]),
        ("mask", [[1, 2, NAN], [NAN] * 3]),
        ("penalise", [[1, 2, 0], [-1] * 3]),
    ],
)
def test_a_truncated_completion_counts_is_left_out_or_ranks_last(rule, expected):
    is_truncated = np.array([[False, False, True], [True] * 3])
    found = with_truncation(np.array([[1.0, 2, 3], [4, 5, 6]]), is_truncated, rule)
    np.testing.assert_array_equal(found, expected)


def test_only_sampled_ids_have_a_weight_and_an_environments_last_words_are_cut():
    routes = np.arange(5, dtype=np.int16).reshape(5, 1, 1)
    turns = episode([1, 2], [3, 4, 5, 6], [True, False, True, False], routes=routes)
    rows, extras = Rows(3, 7, routes=(1, 1)), {"x": [0.5, [1, 2, 3, 4], 0]}
    batch = pack([episode([7], [8, 0]), turns, episode([9], [])], rows, extras)
    assert batch.tokens[0].tolist() == [1, 2, 3, 4, 7, 8, 0]
    assert batch.targets[0].tolist() == [2, 3, 4, 5, 8, 0, 0]
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 0, 1, 0]
    assert batch.segments.tolist() == [[0, 0, 0, 0, 1, 1, PADDING], *[[PADDING] * 7] * 2]
    assert batch.weights[0].tolist() == [0, 1, 0, 1, 1, 1, 0]
    assert batch.extras["x"][0].tolist() == [0, 1, 2, 3, 0.5, 0.5, 0]
    assert batch.extras[ROUTES][0].ravel().tolist() == [0, 1, 2, 3, -1, -1, -1]


@pytest.mark.parametrize(("is_packed", "used"), [(True, 2), (False, 4)])
def test_packing_leaves_whole_microbatches_empty(is_packed, used):
    episodes = uneven(16, 37, 6)
    batch = pack(episodes, Rows(16, 16, 4, is_packed))
    counts = [(batch.segments[at::4] != PADDING).sum() for at in range(4)]
    assert all(counts[:used]) and not any(counts[used:])
    assert batch.weights.sum() == sum(sum(each.is_sampled) for each in episodes)


@pytest.mark.parametrize(("beta", "trained", "omitted"), [(0, 3, 7), (0.1, 10, 0)])
def test_an_episode_with_no_gradient_is_only_counted(beta, trained, omitted):
    config = section(group_size=3, beta=beta, advantage="dr_grpo")
    episodes = [episode([1], [2] * length) for length in (1, 2, 9, 3, 4, 9)]
    batch = Groups.of(episodes, np.array([0, 1, NAN, 1, 1, NAN]), config).batch(config, Rows(6, 16))
    assert (batch.weights.sum(), batch.extras[OMITTED].sum()) == (trained, omitted)
    assert batch.extras[ADVANTAGES].sum() == -0.5 + 2 * 0.5
