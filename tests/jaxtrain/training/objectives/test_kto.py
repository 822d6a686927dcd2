"""KTO's reference point, which comes from replies that follow other examples' prompts."""

import jax
import numpy as np
import pytest

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.picture_format import Grid
from jaxtrain.core.pictures import Picture, Placed, pictures_of, with_pictures
from jaxtrain.models.towers.config import TowerConfig
from jaxtrain.training.objectives import mismatch
from tests.support import tiny

mismatched = jax.jit(mismatch.mismatched)


def packed(*sequences, rows=8, seq_len=16):
    """Sequences of examples such as "ab>C", which is a prompt and a reply of letters."""
    tokens, targets, positions, segments, weights = np.zeros((5, rows, seq_len), np.int32)
    segments += PADDING
    for row, sequence in enumerate(sequences):
        at = 0
        for number, example in enumerate(sequence.split()):
            ids = [int(letter, 36) for letter in example.replace(">", "")]
            span, offsets = (row, slice(at, at + len(ids) - 1)), np.arange(len(ids) - 1)
            tokens[span], targets[span], positions[span] = ids[:-1], ids[1:], offsets
            segments[span] = 2 * number + (row + number) % 2
            weights[span] = offsets >= example.index(">") - 1
            at += len(offsets)
    return TextBatch(tokens, targets, positions, segments, np.float32(weights))


def examples_of(batch):
    """The examples that have targets, in the form that `packed` takes."""
    found = []
    for tokens, targets, positions, segments, weights in zip(
        *map(np.array, batch[:5]), strict=True
    ):
        for segment in np.unique(segments[weights > 0]):
            own = np.flatnonzero(segments == segment)
            first, last = own[weights[own] > 0][[0, -1]]
            assert (positions[own] == own - own[0]).all()
            assert (tokens[first + 1 : last + 1] == targets[first:last]).all()
            parts = tokens[own[0] : first + 1], targets[first : last + 1]
            found.append(">".join("".join(np.base_repr(i, 36) for i in part) for part in parts))
    return [example.lower() for example in found]


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [
        (["a>x", "bb>yy", "ccc>z"], ["ccc>x", "a>yy", "bb>z"]),
        (["a>x"], []),
        (["ab>x ab>y"], []),
        (["bb>u bb>v a>w", "a>x"], ["a>u", "a>v", "bb>w", "bb>x"]),
        (["a>x bb>y ccc>z"], ["a>y", "bb>z"]),
        (["a>xxxxxxxxxxxxxxxx", "bb>y"], ["a>y"]),
        (["ab>x", "abc>y"], []),
        ([], []),
    ],
    ids=[
        *("three", "one", "one pair", "pairs as neighbours", "no room in a sequence"),
        *("no room at its end", "a token merged with the reply", "only padding"),
    ],
)
def test_a_reply_follows_another_prompt_or_is_left_out(sequences, expected):
    assert examples_of(mismatched(packed(*sequences))) == expected


def test_no_reply_keeps_its_prompt_however_the_batch_is_packed():
    rng, used = np.random.default_rng(0), []
    for _ in range(50):
        prompts = [letter * rng.integers(1, 4) for letter in "abcdefgh"]
        own = {letter * rng.integers(1, 3): rng.choice(prompts) for letter in "klmnopqrstuvwxyz"}
        examples = [f"{prompt}>{reply}" for reply, prompt in own.items()]
        batch = packed(*(" ".join(examples[at : at + 4]) for at in range(0, 16, 4)))
        found = [example.split(">") for example in examples_of(mismatched(batch))]
        assert all(prompt in prompts and prompt != own[reply] for prompt, reply in found)
        used.append(len(found))
    assert min(used) >= 8 and np.mean(used) > 12


def test_a_prompt_keeps_its_pictures_and_takes_the_reply_of_one_that_differs_if_only_in_them():
    form = TowerConfig(layers=1, dim=8, heads=1, patch=1, merge=1).picture_format()
    red, blue = (Picture(np.full((4, 3), n, np.uint8), Grid(2, 2)) for n in (1, 2))

    def shown(sequences, *placed):
        rows = [[Placed(*each) for each in row] for row in placed]
        return with_pictures(packed(*sequences), rows, 8, form)

    late = [(red, [3])]  # Its reply has a picture, which cannot move.
    placed = [(blue, [0]), (red, [5])], [(blue, [0])], [], late
    found = mismatched(shown(["ppppa>x ppppa>yy", "pppp>zzz", "b>wwww", "cc>vppppv"], *placed))
    assert examples_of(found) == ["ppppa>x", "pppp>yy", "b>zzz"]
    expected = shown(["ppppa>x ppppa>x", "pppp>yy", "b>zzz"], *placed[:2])
    is_read = expected.segments != PADDING
    for name in ("sources", "spans", "positions"):
        ours, theirs = (getattr(pictures_of(each), name)[is_read] for each in (found, expected))
        np.testing.assert_array_equal(ours, theirs, name)
    copies = shown(["ppppa>x", "ppppa>yy"], [(red, [0])], [(red, [0])])
    assert examples_of(mismatched(copies)) == []


def test_a_steps_reference_point_is_the_mean_log_ratio_of_the_whole_batchs_mismatches():
    settings = ("train.objective=kto", "model.layers=1")
    step = tiny.step(*settings, "train.microbatches=2", devices=2)
    batch = packed("a>xz", "", "", "bb>xzx", "", "", "", "ccc>xz")
    others = packed("ccc>xz", "a>xzx", "bb>xz")
    state = step.init()

    @jax.jit
    def total(state):
        log_probs = jax.nn.log_softmax(step.model(state)(others))
        return (log_probs * jax.nn.one_hot(others.targets, 37) * others.weights[..., None]).sum()

    before = total(state)
    all_good = batch._replace(segments=np.minimum(batch.segments, 0))
    for _ in range(2):
        state, _ = step(state, jax.device_put(all_good, step.batch_sharding))
    expected = float(total(state) - before) / 3
    _, terms = step(state, jax.device_put(batch, step.batch_sharding))
    assert expected > 0.5 and float(terms["kl"]) == pytest.approx(expected, abs=1e-4)
