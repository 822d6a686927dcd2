"""The order of sampling, scoring and training, with stand-ins for the model and the rewards."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.data.example_types import Problem
from jaxtrain.training.objectives.grpo import OLD_LOGPROBS, SAMPLER_LOGPROBS
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.hooks import WarnOfIdleSteps
from jaxtrain.training.rl.packing import Rows
from jaxtrain.training.rl.rewards import Pending, Scores
from jaxtrain.training.rl.rollouts import Rollouts
from tests.support.rollouts import section


class Run:
    """Its state is the number of steps taken, which every log-prob then equals.

    A prompt is its index plus 100 times its shuffle. Only multiples of 3 give no signal.
    """

    def __init__(self, saved=None, identity="", **settings):
        self.events, self.draws = [], []
        config, rows = section(group_size=2, **settings), Rows(4, 8, routes=(1, 1))
        parts = self.problems, self.play, self, lambda *_: None
        self.rollouts = Rollouts(config, rows, *parts, identity)
        self.rollouts.restore(saved or {})

    def problems(self, shuffle, indices):
        return [Problem("", "", [index + 100 * shuffle], {}) for index in indices]

    def play(self, step, state, drawn):
        self.events.append(("sample", state, [problem.ids[0] for problem, _ in drawn[::2]]))
        self.draws += [draw for _, draw in drawn]
        return [
            Episode(p, d, p.ids, [d], [True], [state], [0.5], np.int16([[[d % 7]]]), [{"a": "b"}])
            for p, d in drawn
        ]

    def submit(self, episodes, step):
        total = np.array([e.draw % 2 * (e.problem.ids[0] % 3) for e in episodes], float)

        def result():
            self.events.append(("wait", episodes[0].problem.ids[0]))
            return Scores({}, total, total < 0, {}, {})

        return Pending(result)

    def take(self, steps, examples, in_data=np.asarray):
        """Each step's position, batch and metrics."""
        step = SimpleNamespace(
            score=lambda state, batch: np.full(batch.tokens.shape, state, np.float32),
            batch_sharding=NamedSharding(Mesh(jax.devices()[:1], ("rows",)), PartitionSpec()),
        )
        taken, batches = [], self.rollouts.batches(step, steps, examples, in_data)
        for number, (position, deferred) in zip(steps, batches, strict=True):
            batch, metrics = deferred.make(number - 1)
            taken.append((position, batch, {k: v for k, v in metrics.items() if "sec" not in k}))
        return taken


def prompts_of(batch):
    return sorted({*batch.tokens[batch.weights > 0].tolist()})


def test_several_updates_share_a_batch_and_the_log_probs_from_before_the_first():
    run = Run(updates=2, beta=0.1)
    positions, batches, _ = zip(*run.take(range(1, 7), range(5)), strict=True)
    assert positions == (0, 2, 2, 4, 4, 5)
    assert [*map(prompts_of, batches)] == [[0, 1], [0, 1], [2, 3], [2, 3], [4], [4]]
    assert [batch.extras[OLD_LOGPROBS].max() for batch in batches] == [0, 0, 2, 2, 4, 4]
    assert not run.rollouts.arrays()


def test_with_a_lag_the_next_batch_is_sampled_before_this_ones_rewards_are_waited_for():
    run = Run(lag=1)
    batches = [batch for _, batch, _ in run.take(range(1, 4), range(6))]
    assert run.events == [
        *(("sample", 0, [0, 1]), ("sample", 0, [2, 3]), ("wait", 0)),
        *(("sample", 1, [4, 5]), ("wait", 2), ("wait", 4)),
    ]
    assert [batch.extras[SAMPLER_LOGPROBS].max() for batch in batches] == [0, 0, 1]


def test_a_group_with_no_signal_is_refilled_and_the_reward_is_that_of_the_first_round():
    run = Run(refill=2)
    (_, first, metrics), (position, second, _) = run.take(range(1, 3), range(4))
    assert (prompts_of(first), prompts_of(second), position) == ([1, 100], [2, 103], 4)
    assert (metrics["reward"], metrics["no_signal"], metrics["refilled"]) == (0.25, 0.5, 1)
    assert len({*run.draws}) == len(run.draws) == 12


@pytest.mark.parametrize("stop", range(1, 7))
def test_a_resume_after_any_step_gives_an_unbroken_runs_batches(stop):
    settings = {"lag": 1, "updates": 3, "refill": 1}
    whole, first = Run(**settings).take(range(1, 10), range(6)), Run(**settings)
    position = first.take(range(1, stop + 1), range(6))[-1][0]
    rest = Run(first.rollouts.arrays(), **settings).take(range(stop + 1, 10), range(position, 6))
    np.testing.assert_equal(rest, whole[stop:])


@pytest.mark.parametrize(
    ("identity", "skipped", "sampled"),
    [("", 0, []), ("other", 0, [[0, 1], [2, 3]]), ("", 4, [[4, 5], [6, 7]])],
)
def test_what_is_pending_is_dropped_for_other_settings_or_prompts(identity, skipped, sampled):
    first = Run(lag=1, updates=2)
    first.take(range(1, 2), range(4))
    second = Run(first.rollouts.arrays(), identity, lag=1, updates=2)
    second.take(range(2, 5), range(4), lambda positions: positions + skipped)
    assert [event[2] for event in second.events if event[0] == "sample"] == sampled


def test_ten_steps_in_a_row_with_no_signal_are_told_of_once(caplog):
    hook = WarnOfIdleSteps()
    for step in range(40):
        hook.record({"no_signal": float(step != 9), "grad_norm": 0, "masked": 0})
        assert caplog.text.count("nothing to learn") == (step >= 19)
