import jax
import numpy as np
import pytest

from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import NOT_FINITE, Reply, Request
from jaxtrain.models.generation.sampling import RolloutSampler, Sampler, settings_in_use

EVERY = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
draw = jax.jit(Sampler.__call__)


def sampler(requests, vocab_size, in_use=EVERY):
    replies = {row: Reply(row, request) for row, request in enumerate(requests)}
    return Sampler.of(replies, len(requests), in_use, vocab_size)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 9}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"repetition_penalty": 2.0}, [0, 0, 0, 1]),
        ({"repetition_penalty": 2.0, "temperature": 1.0}, [1, 2, 2, 3]),
    ],
)
def test_tokens_are_drawn_in_the_proportions_that_the_filters_leave(options, expected):
    rows, probabilities = 20_000, np.array([1, 4, 2, 3], np.float32)
    one = sampler([Request([1], Sampling(**options))], 4)
    many = jax.tree.map(lambda x: np.repeat(x, rows, axis=0), one)
    drawn, logprobs = draw(many, np.tile(np.log(probabilities), (rows, 1)), np.arange(rows))
    shares, expected = np.bincount(drawn, minlength=4) / rows, np.array(expected)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.012)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(np.exp(logprobs), probabilities[drawn] / 10, rtol=1e-5)


def test_a_rollout_reports_the_distribution_that_it_was_drawn_from():
    rows, likely = 20_000, [3, 127, 128, 200, 299]  # In three blocks, of which the last is short.
    logits = np.full(300, -40.0, np.float32)
    logits[likely] = np.log([1, 4, 2, 3, 5])
    draw = jax.jit(RolloutSampler.__call__)
    for options, expected in (
        ({"temperature": 0.5}, [1, 16, 4, 9, 25]),
        ({"top_k": 3}, [0, 4, 0, 3, 5]),
        ({}, [0, 0, 0, 0, 1]),
    ):
        one = RolloutSampler.of({0: Reply(0, Request([1], Sampling(**options)))}, 1, ["top_k"], 300)
        many = jax.tree.map(lambda x: np.repeat(x, rows, axis=0), one)
        drawn, logprobs, entropies = draw(many, np.tile(logits, (rows, 1)), np.arange(rows))
        p = np.zeros(300)
        p[likely] = np.array(expected) / sum(expected)
        np.testing.assert_allclose(np.bincount(drawn, minlength=300) / rows, p, atol=0.012)
        np.testing.assert_allclose(np.exp(logprobs), p[drawn], rtol=1e-5)
        np.testing.assert_allclose(entropies, -p[p > 0] @ np.log(p[p > 0]), atol=1e-5)
    logits[7] = np.nan
    assert draw(many, np.tile(logits, (rows, 1)), np.arange(rows))[0].max() == NOT_FINITE


def test_a_draw_follows_from_the_seed_the_prompt_and_its_repeat_alone():
    warm = Sampling(temperature=1.0)
    asked = [Request([1, 2], warm), Request([2, 1], warm), Request([1, 2], warm, repeat=1)]
    asked += [Request([1, 2], Sampling(temperature=1.0, seed=1)), Request([1, 2], warm)]
    flat, positions = np.zeros((5, 10_000), np.float32), np.ones(5, np.int32)
    drawn = draw(sampler(asked, 10_000), flat, positions)[0].tolist()
    assert len({*drawn}) == 4 and drawn[0] == drawn[4]
    assert settings_in_use([warm, Sampling()]) == ("temperature",)
    alone = sampler(asked[1:2], 10_000, ["temperature"])
    assert draw(alone, flat[:1], positions[:1])[0].tolist() == drawn[1:2]


def test_logits_that_are_not_finite_give_no_token():
    logits = np.array([[0, np.nan], [np.inf, 0], [-np.inf, -np.inf], [-np.inf, 0]], np.float32)
    drawn, _ = draw(sampler([Request([1], Sampling())] * 4, 2), logits, np.zeros(4, np.int32))
    assert drawn.tolist() == [NOT_FINITE] * 3 + [1]


@pytest.mark.torch
def test_the_penalty_and_the_filters_keep_the_tokens_that_transformers_keeps():
    import torch
    import transformers as hf

    rng, rows = np.random.default_rng(0), 4000
    logits, prompt = rng.normal(size=(1, 21)).astype(np.float32), [0, 3, 9, 14]
    theirs = hf.LogitsProcessorList(
        [
            *(hf.RepetitionPenaltyLogitsProcessor(1.7), hf.TemperatureLogitsWarper(1.5)),
            *(hf.TopKLogitsWarper(15), hf.TopPLogitsWarper(0.93), hf.MinPLogitsWarper(0.3)),
        ]
    )(torch.tensor([[*prompt, 6]]), torch.tensor(logits))
    options = {"temperature": 1.5, "top_k": 15, "top_p": 0.93, "min_p": 0.3}
    one = sampler([Request(prompt, Sampling(repetition_penalty=1.7, **options))], 21)
    many = jax.tree.map(lambda x: np.repeat(x, rows, axis=0), one.after(np.array([6])))
    drawn, _ = draw(many, np.tile(logits, (rows, 1)), np.arange(rows))
    shares, expected = np.bincount(drawn, minlength=21) / rows, theirs.softmax(1)[0].numpy()
    assert (shares > 0).tolist() == (expected > 0).tolist()
    np.testing.assert_allclose(shares, expected, atol=0.02)
