"""Episodes of one turn and of several, against a scripted model."""

import asyncio
import json
import threading

import pytest

from jaxtrain.core.errors import UserError
from jaxtrain.data.example_types import Conversation, Problem
from jaxtrain.models.generation.config import Sampling
from jaxtrain.run.sources import prepare_data
from jaxtrain.training.grpo_config import GrpoConfig
from jaxtrain.training.rl.playing import play
from tests.support import rollouts, tiny
from tests.support.chats import TEMPLATES, chat, write_records
from tests.support.scripted import Script, with_tokens

CALCULATOR = f"{tiny.ROOT / 'recipes' / 'calculator.py'}:Calculator"
SEEN = []


class Echo:
    """Says the model's turn back, or does what it asks."""

    def reset(self, seed, opening=None):
        SEEN.append(("reset", seed))
        self.closed = threading.Event()
        if opening == "raise":
            raise OSError("no socket")
        return opening

    def step(self, message):
        text = message["content"]
        if text == "hang":
            self.closed.wait()
        if text == "meet":
            SEEN[0].wait(30)
        odd = {"nan": (None, float("nan"), True), "short": "text", "mute": (None, 0, False)}
        return odd.get(text) or (text, 1 / (text != "raise"), text in ("end", "meet"))

    def close(self):
        SEEN.append(("close", None))
        self.closed.set()


class Later:
    async def reset(self, **columns):
        return [{"role": "user", "content": columns["prompt"][0]["content"] + columns["more"]}]

    async def step(self, message):
        await asyncio.sleep(0)
        return None, True, True


@pytest.fixture
def tokenizer(tmp_path):
    SEEN.clear()
    return with_tokens(tmp_path / "model", TEMPLATES["qwen3"], ["<think>", "</think>", "<pad>"])


def played(script, environment, *columns, max_tokens=300, seq_len=2048, **section):
    prompt = Conversation(chat("Ask"))
    ids, count = script.tokenizer.encode_chat(prompt), len(script.episodes)
    problems = [Problem("line 1", prompt, ids, each) for each in columns or [{}] * count]
    grpo = GrpoConfig(environment=environment, group_size=2, **section)
    sampling = Sampling(max_tokens=max_tokens, temperature=1.0)
    return play(
        [*zip(problems, range(count), strict=True)],
        script,
        script.tokenizer,
        sampling,
        seq_len,
        grpo,
    )


def marked(tokenizer, episode):
    """The episode's text, with each id that is not trained on as a dot."""
    pairs = zip(episode.ids, episode.is_sampled, strict=True)
    return "".join(tokenizer.decode([token]) if is_own else "." for token, is_own in pairs)


def call(**arguments):
    return f"<tool_call>{json.dumps({'name': 'calculate', 'arguments': arguments})}</tool_call>"


def test_one_turn_gives_text_after_text_and_messages_after_messages(tokenizer):
    script = Script(tokenizer, ["<think>a</think> b<pad><end>"], ["far too long<end>"])
    problems = [Problem("", "Ask", [5], {}), Problem("", Conversation(chat("Ask")), [6], {})]
    sampling = Sampling(max_tokens=7, temperature=0.5, seed=3)
    text, turn = play([*zip(problems, (0, 1), strict=True)], script, tokenizer, sampling, 16)
    assert text.completion == "<think>a</think> b" and not text.is_truncated
    assert marked(tokenizer, text) == "<think>a</think> b<pad><end>"
    assert turn.completion == [{"role": "assistant", "content": "far too"}] and turn.is_truncated
    asked = [(r.prompt, r.sampling, r.repeat) for r in script.requests[0]]
    assert asked == [([5], sampling, 0), ([6], sampling, 1)]


def test_sampled_ids_are_kept_and_only_they_are_trained_on(tokenizer):
    def ids(*texts):
        return [token for text in tokenizer.encode_batch(texts) for token in text.tolist()]

    first = ids("<think>t", "he</think>", call(a=6, op="*", b=7), "<end>")
    assert first != ids(tokenizer.decode(first))  # "the" has a token of its own.
    script = Script(tokenizer, [first, "It is 42.<end>"], ["41<end>"])
    right, wrong = played(script, CALCULATOR, {"answer": 42, "id": 1}, {"answer": 42})

    between = ids("\n<s>tool\n42<end>\n<s>assistant\n")
    last = ids("It is 42.<end>")
    assert right.ids == first + between + last
    assert right.is_sampled == [True] * len(first) + [False] * len(between) + [True] * len(last)
    assert right.logprobs == [-1.0 * is_own for is_own in right.is_sampled]
    assert script.requests[1][0].prompt == right.prompt_ids + first + between
    assert "Gives a + b" in tokenizer.decode(right.prompt_ids)
    early = len(right.prompt_ids) + len(first) - 1
    assert right.routes.ravel().tolist() == [1] * early + [2] * (len(between) + len(last))
    assert [m["role"] for m in right.completion] == ["assistant", "tool", "assistant"]
    assert right.completion[0]["reasoning_content"] == "the"
    assert [(e.reward, e.turns, e.is_truncated) for e in (right, wrong)] == [
        (1.0, 2, False),
        (0.0, 1, False),
    ]


def test_a_malformed_call_is_answered_and_limits_end_an_episode(tokenizer):
    broken, by_zero = "<tool_call>{oh</tool_call><end>", call(a=1, op="/", b=0) + "<end>"
    script = Script(
        tokenizer, [broken, "1<end>"], [broken, by_zero], ["1" * 400], ["1" * 200 + by_zero]
    )
    mended, looping, long, full = episodes = played(
        script, CALCULATOR, *[{"answer": 1}] * 4, max_turns=2, rewards=["environment"]
    )
    assert mended.completion[1]["content"] == "Error: the tool call is not in the right format."
    assert [e.reward for e in episodes] == [1.0, 0.0, 0.0, 0.0]
    assert [e.is_truncated for e in episodes] == [False, True, True, True]
    assert (looping.turns, len(long.ids), full.turns) == (2, 300, 1)
    assert all(e.is_sampled[-1] and not e.failure for e in episodes)


def test_a_failure_leaves_its_own_episode_unscored_and_every_instance_is_closed(tokenizer):
    words = ("end", "raise", "nan", "short", "mute", "end")
    script = Script(tokenizer, *(["go<end>", f"{word}<end>"] for word in words))
    good, *failed = played(script, f"{__name__}:Echo", *[{}] * 5, {"opening": "raise"})
    assert (good.reward, good.failure) == (2.0, None)
    assert marked(tokenizer, good) == f"go<end>{'.' * 22}end<end>"
    causes = ("ZeroDivisionError", "finite number", "expected (obs", "no observation", "no socket")
    for episode, cause in zip(failed, causes, strict=True):
        assert episode.reward is None and cause in episode.failure
    assert SEEN.count(("close", None)) == 6
    assert len({seed for what, seed in SEEN if what == "reset"}) == 3  # One for each group.


def test_steps_are_concurrent_and_one_that_hangs_is_given_up(tokenizer):
    SEEN.append(threading.Barrier(3))
    met = played(Script(tokenizer, *[["meet<end>"]] * 3), f"{__name__}:Echo")
    assert [episode.reward for episode in met] == [1.0] * 3
    (hung,) = played(
        Script(tokenizer, ["hang<end>"]), {"factory": f"{__name__}:Echo", "timeout": 1}
    )
    assert "grpo.environment.timeout=1" in hung.failure and hung.reward is None


def test_reset_adds_to_the_prompt_within_the_sequence(tokenizer):
    script = Script(tokenizer, ["x" * 40], ["end<end>"])
    opened, crowded = played(
        script, f"{__name__}:Echo", {"opening": " me"}, {"opening": "x" * 40}, seq_len=40
    )
    assert opened.prompt_ids == tokenizer.encode_chat(chat("Ask me"))
    assert opened.problem.prompt.messages == chat("Ask me")
    assert len(opened.prompt_ids + opened.ids) == 40
    assert "data.seq_len=40" in crowded.failure and not crowded.ids

    (later,) = played(Script(tokenizer, ["<end>"]), f"{__name__}:Later", {"more": "!"})
    assert later.problem.prompt.messages[-1]["content"] == "Ask!" and later.reward == 1.0


def test_the_environment_is_tried_before_the_run_and_sets_the_length(tmp_path):
    def prepared(environment, *records):
        train = f"data.train={write_records(tmp_path / 'a.jsonl', records)}"
        free = ("data.seq_len=null", "model.vocab_size=null", "grpo.max_tokens=8")
        chosen = ("train.objective=grpo", f"grpo.environment={environment}")
        return prepare_data(tiny.config(train, *free, *chosen))

    config, corpus = prepared(f"{__name__}:Echo", *({"opening": f"{n:0100}"} for n in range(200)))
    assert corpus.opening == len("User:\n") + 100 + len("$\nAssistant:\n")
    assert config.data.seq_len == 128 and len(corpus.held_out_problems) == 20
    with pytest.raises(UserError, match=r"a.jsonl, line 1: reset failed: TypeError.*'answer'"):
        prepared(CALCULATOR, {"prompt": "Ask"})
    with pytest.raises(UserError, match="neither the record nor reset gives a prompt"):
        prepared(CALCULATOR, {"answer": 1})
    with pytest.raises(UserError, match="a class with the methods reset and step"):
        prepared("builtins:dict", {"prompt": "Ask"})


@pytest.mark.slow
@pytest.mark.sweep("experts", "processes")
@pytest.mark.parametrize("case", ["dense", "experts", "processes"])
def test_a_run_trains_on_several_turns_as_they_were_sampled(tmp_path, case):
    template = "{% for m in messages %}<s>{{ m.content }}<end>{% endfor %}"
    template += "{{ '<s>' if add_generation_prompt }}"
    with_tokens(tmp_path / "model", template, style="sentencepiece")

    def settings(name):
        args = {"notes": str(tmp_path / f"{name}.notes")}
        parrot = {"factory": "tests.support.parrot:Parrot", "args": args}
        section = {"environment": parrot, "group_size": 4, "max_tokens": 48}
        experts = [
            "model.family=mixtral",
            "model.experts=4",
            "model.top_k=2",
            "grpo.replay_routing=true",
        ]
        return [
            *(each for each in rollouts.run_settings(tmp_path, name) if "grpo=" not in each),
            *(f"grpo={json.dumps(section)}", f"data.tokenizer={tmp_path / 'model'}"),
            *("data.seq_len=null", "data.eval=null", "train.steps=2", "train.microbatches=1"),
            *(experts if case == "experts" else []),
        ]

    def noted(name):
        lines = (tmp_path / f"{name}.notes").read_text().splitlines()
        processes, turns = zip(*(line.split(" ", 1) for line in lines), strict=True)
        return len({*processes}), sorted(turns)

    tiny.train(settings("run"))
    assert min(tiny.metric(tmp_path / "run", "turns")) > 1
    assert max(tiny.metric(tmp_path / "run", "sampler_gap")) < 1e-5
    assert min(tiny.metric(tmp_path / "run", "grad_norm")) > 0
    if case == "processes":
        tiny.finish(tiny.launch(["-m", "jaxtrain", "train", tiny.CONFIG, *settings("two")], 2))
        assert noted("two") == (1, noted("run")[1])
