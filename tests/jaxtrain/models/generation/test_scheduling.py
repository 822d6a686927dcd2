"""The engine's bookkeeping, on a stand-in whose cache holds a hash of each position's prefix.

The stand-in checks every entry that a query can see, so a page that is lost, stale, shared wrongly
or written twice fails at once. It gives the hashes as the tokens' routes too.
"""

from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate

import numpy as np
import pytest

from jaxtrain import RunError
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Request
from jaxtrain.models.generation.rollouts import Demand, RolloutEngine
from jaxtrain.models.layers.kv_cache import ALL_TOKENS, STATE
from tests.support import generation, tiny
from tests.support.generation import SMALL, finished, requests

VOCAB, STOP = 37, 0


def mix(state, token):
    return (state * 1_000_003 + int(token) + 1) % (2**31 - 1)


def origin(length, switch):
    """Past a switch, as LongRoPE has, every position's hash is another."""
    return int(switch is not None and length > switch)


def expected_ids(request, stops=(), switch=None):
    ids = []
    while len(ids) < request.sampling.max_tokens and not (ids and ids[-1] in stops):
        tokens = [*request.prompt, *ids]
        ids.append(reduce(mix, tokens, origin(len(tokens), switch)) % VOCAB)
    return ids


class HashPrograms:
    def __init__(self, reaches, page_size, replicas, switch):
        self.reaches, self.page_size, self.replicas = reaches, page_size, replicas
        self.grown = 0
        self.pools, self.parents, self.largest, self.switch = [], {}, 0, switch

    def page_bytes(self):
        return dict.fromkeys(self.reaches, 100)

    def grow(self, sizes):
        old, self.grown = self.pools or {}, self.grown + 1
        self.pools = {r: np.full((self.replicas, n, self.page_size), -1) for r, n in sizes.items()}
        for reach, pool in old.items():
            self.pools[reach][:, : pool.shape[1]] = pool
        self.largest = max(self.largest, 100 * sum(sizes.values()))

    def copy(self, sources, targets):
        for reach, pool in self.pools.items():
            for own, source, target in zip(pool, sources[reach], targets[reach], strict=True):
                own[target[target < len(own)]] = own[source[target < len(own)]]

    def prefill(self, inputs):
        routes = np.zeros(inputs.tokens.shape, int)
        for row, count in enumerate(inputs.counts):
            for at in range(count):
                position = inputs.first[row] + at
                routes[row, at] = self.take(inputs, row, position, inputs.tokens[row, at])
        return routes

    def decode(self, inputs, sampler, stop_ids, least):
        left, counts, tokens = inputs.counts.copy(), 0 * inputs.counts, inputs.tokens[:, 0].copy()
        ids, routes = np.zeros((2, len(left), left.max()), int)
        while (left > 0).sum() >= least:
            for row in np.flatnonzero(left):
                state = self.take(inputs, row, inputs.first[row] + counts[row], tokens[row])
                ids[row, counts[row]] = tokens[row] = state % VOCAB
                routes[row, counts[row]] = state
                counts[row] += 1
                left[row] = 0 if tokens[row] in stop_ids else left[row] - 1
        return counts, [ids, np.zeros(ids.shape)], routes

    def take(self, inputs, row, position, token):
        def place(reach, at):
            table, (page, offset) = (
                inputs.tables[reach][row],
                divmod(at * (reach > 0), self.page_size),
            )
            return row * self.replicas // len(inputs.first), table[page % len(table)], offset

        start = origin(inputs.lengths[row], self.switch)
        (before,) = {
            pool[place(r, position - 1)] if position else start for r, pool in self.pools.items()
        }
        state = mix(int(before), token)
        self.parents[state] = before
        for reach, pool in self.pools.items():
            pool[place(reach, position)] = seen = state
            for earlier in range(position, max(position - reach, -1), -1):
                assert pool[place(reach, earlier)] == seen
                seen = self.parents[seen]
        return state


@cache
def shapes(*settings):
    step = tiny.step("model.layers=1", *settings)
    return step.model(step.shapes), step.batch_sharding.mesh


def stand_in(
    reaches=(ALL_TOKENS,), geometry=SMALL, memory=10**7, replicas=1, settings=(), switch=None
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxtrain.models.generation.engine.for_decoding", lambda model, *_: model)
        engine = generation.engine(*shapes(*settings), geometry, memory)
    engine.programs = HashPrograms(reaches, geometry.page_size, replicas, switch)
    return engine


KINDS = {"full": [ALL_TOKENS], "window": [6], "state": [STATE], "all": [ALL_TOKENS, 2, 9, STATE]}


@pytest.mark.parametrize("reaches", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("switch", [None, 19])
def test_random_calls_give_the_right_tokens_however_little_memory_there_is(reaches, seed, switch):
    rng = np.random.default_rng(seed)
    page, rows, length, steps, slots = rng.integers(1, 7, size=5).tolist()
    geometry = replace(SMALL, slots=slots, page_size=page, prefill_rows=rows, prefill_length=length)
    memory = 10**7 if seed % 3 == 0 else 125 * (len(reaches) * 80 // page + 12)
    engine = stand_in(reaches, replace(geometry, steps=steps), memory, 1 + seed % 2, switch=switch)
    known = [[]]
    for _ in range(4):
        asked = []
        for _ in range(rng.integers(1, 14)):
            start = known[rng.integers(len(known))][: rng.choice([50, rng.integers(50)])]
            known.append(start + rng.integers(VOCAB, size=rng.integers(not start, 12)).tolist())
            asked.append(Request(known[-1], Sampling(max_tokens=int(rng.integers(1, 18)))))
        replies = finished(engine, asked, {STOP})
        assert [reply.ids for reply in replies] == [
            expected_ids(each, {STOP}, switch) for each in asked
        ]
        for reply in () if switch else replies:
            assert reply.routes.tolist() == [*accumulate(reply.tokens[:-1], mix, initial=0)][1:]
        known += [[*reply.tokens] for reply in replies]
    assert engine.programs.largest <= memory


@pytest.mark.parametrize("reaches", KINDS.values(), ids=KINDS)
def test_a_group_and_a_shared_start_are_prefilled_once(reaches):
    engine, start = stand_in(reaches), [*range(1, 22)]
    finished(engine, requests([start] * 8, max_tokens=20))
    assert engine.stats.prefilled == 20
    finished(engine, requests([[9, *start, end, end] for end in range(7)], max_tokens=2))
    assert engine.stats.prefilled == 22 + 7


@pytest.mark.parametrize("reaches", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("replicas", "group"), [(1, 8), (2, 3), (4, 6)])
def test_each_prompt_of_rollouts_is_prefilled_once_in_pools_that_never_grow(
    reaches, replicas, group
):
    prompts = [[first] * length for first, length in enumerate((2, 3, 7, 13, 30), 1)]
    geometry, demand = replace(SMALL, slots=64), Demand(len(prompts), group, 40)
    engine = RolloutEngine(*shapes(), "float32", demand, 10**7, geometry=geometry)
    engine.programs = HashPrograms(reaches, geometry.page_size, replicas, None)
    asked = [
        Request(each, Sampling(max_tokens=40 - len(each))) for each in prompts for _ in range(group)
    ]
    assert [reply.ids for reply in finished(engine, asked)] == [*map(expected_ids, asked)]
    assert engine.stats.prefilled == sum(len(prompt) - 1 for prompt in prompts)
    assert engine.programs.grown == 1


def test_a_sequence_is_prefilled_again_only_once_it_has_passed_the_switch():
    for max_tokens, again in ((3, 0), (4, 8), (30, 8)):
        engine = stand_in(switch=8)
        finished(engine, requests([[1] * 6], max_tokens=max_tokens))
        assert engine.stats.prefilled == 5 + again


def test_a_full_cache_preempts_and_a_request_that_cannot_fit_is_refused_alone():
    engine = stand_in(memory=125 * 20)  # 20 pages of 4 tokens
    asked = requests([[1], [2], [3] * 30, [], [VOCAB], [-1], [4]], max_tokens=60)
    replies = finished(engine, asked)
    assert [replies[at].ids for at in (0, 1, 6)] == [expected_ids(asked[at]) for at in (0, 1, 6)]
    assert engine.stats.prefilled > 0, "one-token prompts are prefilled only after a preemption"
    causes = ("30 tokens with up to 60 more", "no tokens", "token 37", "token -1")
    for reply, cause in zip(replies[2:6], causes, strict=True):
        assert reply.finish_reason == "refused" and cause in reply.error


def test_fewer_sequences_run_at_a_time_if_their_states_would_not_fit():
    engine, asked = stand_in([STATE], memory=125 * 9), requests([[1], [2], [3]], max_tokens=4)
    assert [reply.ids for reply in finished(engine, asked)] == [*map(expected_ids, asked)]


def test_learned_positions_end_a_reply_and_refuse_a_longer_prompt():
    engine = stand_in(settings=("model.family=gpt2", "model.kv_heads=null"))
    replies = finished(engine, requests([[1] * 14, [1], [1] * 17]))
    assert [len(reply.ids) for reply in replies] == [3, 16, 0]
    assert "17 tokens, and the model 16 positions" in replies[2].error


def test_memory_follows_the_tokens_in_use_and_a_window_needs_no_more_as_it_goes():
    def largest(reach, max_tokens, stops=()):
        engine = stand_in([reach])
        finished(engine, requests([[1], [2], [3]], max_tokens=max_tokens), stops)
        return engine.programs.largest

    assert largest(ALL_TOKENS, 10**5, range(9)) == largest(ALL_TOKENS, 20) < largest(ALL_TOKENS, 99)
    assert largest(6, 20) == largest(6, 300)


def test_pools_at_least_double_as_a_conversation_grows_since_each_size_is_compiled():
    engine, sizes = stand_in(), set()
    for length in range(200, 480, 40):
        finished(engine, requests([[1] * length], max_tokens=1))
        sizes.add(engine.programs.largest)
    assert sizes == {min(sizes), 2 * min(sizes)}


def test_a_finished_sequences_slot_is_refilled_at_once():
    engine, lengths = stand_in(), [9, 8, 7, 7, 4, 4, 2, 1]
    finished(engine, [Request([at], Sampling(max_tokens=n)) for at, n in enumerate(lengths)])
    assert engine.stats.decoded == engine.stats.slot_steps == sum(lengths)


def test_a_call_that_was_abandoned_costs_the_next_nothing_and_cannot_go_on():
    engine, asked = stand_in(), requests([[1] * 9, [2] * 9], max_tokens=20)
    next(abandoned := engine.generate(asked))
    assert [reply.ids for reply in finished(engine, asked)] == [*map(expected_ids, asked)]
    with pytest.raises(RunError, match="used again"):
        list(abandoned)
