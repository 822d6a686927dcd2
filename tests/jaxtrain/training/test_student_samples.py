import numpy as np
import pytest

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.training.objectives.distill import SAMPLED
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.student_samples import is_sampled, prompts_of, with_samples


@pytest.mark.parametrize("share", [0.1, 0.5, 0.75])
def test_each_batch_and_each_source_of_a_mixture_has_the_share(share):
    chosen = is_sampled(2**33 + np.arange(3200), share, seed=0)
    assert np.abs(chosen.reshape(-1, 32).sum(axis=1) - 32 * share).max() < 3
    assert np.abs(chosen.reshape(-1, 4).mean(axis=0) - share).max() < 0.01
    assert (is_sampled(2**33 + np.arange(7, 9), share, seed=0) == chosen[7:9]).all()
    assert (is_sampled(2**33 + np.arange(3200), share, seed=1) != chosen).any()


def test_a_sample_replaces_the_last_reply_alone():
    """The rows are a chat of two turns, a document, a reply that leaves no room, and padding."""
    weights = np.float32([[0, 1, 0, 1, 1, 1, 1, 0], [1] * 8, [0] * 7 + [1], [0] * 8])
    is_real = np.arange(8) < [[7], [8], [8], [0]]
    tokens, positions = np.arange(10, 18) * is_real, np.arange(8) * is_real
    batch = TextBatch(tokens, (tokens + 1) * is_real, positions, is_real - 1, weights)
    assert prompts_of(batch, np.arange(4)) == {0: [10, 11, 12, 13]}
    assert prompts_of(batch, np.arange(1, 4)) == {}

    mixed = with_samples(batch, {0: Episode(None, 0, [10, 11, 12, 13], [7, 0], [True] * 2)})
    assert mixed.tokens[0].tolist() == [10, 11, 12, 13, 7, 0, 0, 0]
    assert mixed.targets[0].tolist() == [11, 12, 13, 7, 0, 0, 0, 0]
    assert mixed.segments[0].tolist() == [0] * 5 + [PADDING] * 3
    assert mixed.weights[0].tolist() == [0, 1, 0, 1, 1, 0, 0, 0]
    assert np.argwhere(mixed.extras[SAMPLED]).tolist() == [[0, 3], [0, 4]]
    np.testing.assert_equal([x[1:] for x in mixed[:5]], [x[1:] for x in batch[:5]])
    assert batch.weights[0].sum() == 5
