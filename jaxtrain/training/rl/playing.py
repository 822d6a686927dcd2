"""Plays episodes: one completion of each prompt or, with an environment, several turns."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache

import xxhash

from jaxtrain.core.errors import UserError
from jaxtrain.core.pictures import Placed
from jaxtrain.core.types import Json
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.example_types import Conversation, Message, Problem
from jaxtrain.data.prompts.dialogue import Dialogue, Turn
from jaxtrain.data.tokenization.continuation import reply_text
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Reply, Request
from jaxtrain.training.grpo_config import EnvironmentConfig, GrpoConfig
from jaxtrain.training.rl.episode import Episode, pictures_by_problem
from jaxtrain.training.rl.instances import Instances

log = logging.getLogger(__name__)

Generate = Callable[[Sequence[Request]], list[Reply]]

_MAX_TURNS = 8
_HEADER_TOKENS = 12
_DECODED_BYTES = 2**30
"""About the most pixels that are held at once, as when thousands of prompts are held out."""
_NO_TOOL = "unknown"
"""The name on a result that answers no readable call."""


def play(
    problems_and_draws: Sequence[tuple[Problem, int]],
    generate: Generate,
    tokenizer: Tokenizer,
    sampling: Sampling,
    seq_len: int,
    grpo: GrpoConfig | None = None,
) -> list[Episode]:
    """An episode for each problem, of at most `seq_len` ids. All processes call it, and agree."""
    episodes = [Episode(problem, draw, problem.ids) for problem, draw in problems_and_draws]
    sampler = _Sampler(generate, tokenizer, sampling, seq_len)
    if grpo and grpo.environment:
        with closing(Instances(grpo.environment)) as instances:
            _play_turns(episodes, sampler, instances, grpo)
        return episodes
    for episode, ids in zip(episodes, sampler.take_turn(episodes), strict=True):
        text, is_text = reply_text(tokenizer, ids), isinstance(episode.problem.prompt, str)
        episode.completion = text if is_text else [{"role": "assistant", "content": text}]
    return episodes


@dataclass(frozen=True)
class _Sampler:
    """Samples the model's turns, within the limits on tokens."""

    generate: Generate
    tokenizer: Tokenizer
    sampling: Sampling
    seq_len: int

    def room(self, episode: Episode) -> int:
        """The tokens that an episode may still take."""
        most = min(self.sampling.max_tokens, self.seq_len - len(episode.prompt_ids))
        return most - len(episode.ids)

    def can_begin(self, episode: Episode) -> bool:
        """Whether an environment's opening has left any room. If not, the episode has failed."""
        if (room := self.room(episode)) < 1:
            episode.failure = (
                f"after reset the prompt has {len(episode.prompt_ids)} tokens, which fill "
                f"data.seq_len={self.seq_len}; raise that"
            )
            episode.prompt_ids, episode.moved_starts = episode.problem.ids, None
        elif room < self.sampling.max_tokens:
            _warn_of_less_room(self.seq_len)
        return room > 0

    def take_turn(self, episodes: Sequence[Episode]) -> list[list[int]]:
        """Samples each episode's next turn, and gives the turns' ids without their stop tokens."""
        return [turn for some in self._waves(episodes) for turn in self._sample(some)]

    def _waves(self, episodes: Sequence[Episode]) -> Iterator[Sequence[Episode]]:
        """The episodes, in as few runs as keep their pictures within bounds."""
        start, size, form = 0, 0, self.tokenizer.picture_format
        for at, episode in enumerate(episodes) if form else ():
            own = episode.problem.pictures
            if form and not (at and own is episodes[at - 1].problem.pictures):
                if size >= _DECODED_BYTES:
                    yield episodes[start:at]
                    start, size = at, 0
                size += form.features * sum(picture.grid.patches for picture in own)
        yield episodes[start:]

    def _sample(self, episodes: Sequence[Episode]) -> list[list[int]]:
        requests, decoded = [], pictures_by_problem(episodes)
        for episode in episodes:
            own = self.sampling.model_copy(update={"max_tokens": self.room(episode)})
            shown = zip(decoded.get(id(episode.problem.pictures), ()), episode.starts, strict=True)
            placed = tuple(Placed(picture, (start,)) for picture, start in shown)
            ids = episode.prompt_ids + episode.ids
            requests.append(Request(ids, own, episode.draw, pictures=placed))
        turns = []
        for episode, reply in zip(episodes, self.generate(requests), strict=True):
            if reply.error:
                raise UserError(f"{episode.problem.where}: {reply.error}")
            episode.add_turn(reply)
            header = self.tokenizer.decode(reply.request.prompt[-_HEADER_TOKENS:])
            episode.begins_thinking = header.rstrip().endswith("<think>")
            turns.append(reply.ids if episode.is_truncated else reply.ids[:-1])
        return turns


def opening_tokens(
    problems: Sequence[Problem], tokenizer: Tokenizer, environment: EnvironmentConfig
) -> int:
    """The most tokens that `reset` adds to any of these prompts. All processes call it."""
    episodes = [Episode(problem, draw, problem.ids) for draw, problem in enumerate(problems)]
    with closing(Instances(environment)) as instances:
        opened = _open(episodes, range(len(episodes)), instances, tokenizer)
    if not opened:
        raise UserError(f"grpo.environment, at {problems[0].where}: {episodes[0].failure}")
    return max(len(episodes[at].prompt_ids) - len(problems[at].ids) for at in opened)


def _play_turns(
    episodes: list[Episode], sampler: _Sampler, instances: Instances, grpo: GrpoConfig
) -> None:
    # A group's episodes are compared with one another, so they get one seed.
    seeds = [
        xxhash.xxh32_intdigest(f"{sampler.sampling.seed} {each.draw // grpo.group_size}".encode())
        for each in episodes
    ]
    playing = _open(episodes, seeds, instances, sampler.tokenizer)
    playing = {at: own for at, own in playing.items() if sampler.can_begin(episodes[at])}
    said: dict[int, list[Message]] = {at: [] for at in playing}
    while playing:
        sampled = sampler.take_turn([episodes[at] for at in playing])
        turns = {at: playing[at].read(ids) for at, ids in zip(playing, sampled, strict=True)}
        valid = {
            at: turn.message
            for at, turn in turns.items()
            if not (turn.fault or episodes[at].is_truncated)
        }
        outcomes = dict(zip(valid, instances.step(valid), strict=True))
        for at, turn in turns.items():
            episode, dialogue = episodes[at], playing.pop(at)
            episode.completion = said[at] = [*said[at], turn.message]
            if not (answers := _answers(episode, turn, outcomes.get(at))):
                continue
            try:
                ids = dialogue.ids_after(said[at] + answers, episode.ids[-1])
            except TemplateError as error:
                episode.failure = f"the chat template {error}"
                continue
            if episode.turns >= (grpo.max_turns or _MAX_TURNS) or len(ids) >= sampler.room(episode):
                episode.is_truncated = True
            else:
                episode.add_observation(ids)
                said[at], playing[at] = said[at] + answers, dialogue
    for episode in episodes:
        if episode.failure:
            episode.reward = None
        elif episode.is_truncated and episode.reward is None:
            episode.reward = 0.0  # Were it unscored, going on for ever would beat a wrong answer.


def _open(
    episodes: Sequence[Episode], seeds: Sequence[int], instances: Instances, tokenizer: Tokenizer
) -> dict[int, Dialogue]:
    """Resets the environments, and gives the dialogue of each episode that could begin."""
    results = instances.reset([*zip((each.problem for each in episodes), seeds, strict=True)])
    problems, opened = [each.problem for each in episodes], {}
    known: dict[tuple[int, str], tuple[Dialogue, Problem]] = {}
    for at, (episode, problem, result) in enumerate(zip(episodes, problems, results, strict=True)):
        episode.completion, episode.failure = [], result.get("failure")
        if episode.failure:
            continue
        assert isinstance(problem.prompt, Conversation)
        if (key := (id(problem), json.dumps(result))) not in known:
            prompt = problem.prompt._replace(tools=result["tools"] or problem.prompt.tools)
            given = result["observation"] or []
            opening = "\n".join(given) if given and isinstance(given[0], str) else given
            try:
                dialogue = Dialogue(tokenizer, prompt, opening, [p.grid for p in problem.pictures])
            except TemplateError as error:
                episode.failure = f"the chat template {error}"
                continue
            known[key] = dialogue, problem._replace(prompt=dialogue.prompt)
        opened[at], episode.problem = known[key]
        episode.prompt_ids, episode.moved_starts = opened[at].ids, opened[at].starts or None
    return opened


def _answers(episode: Episode, turn: Turn, outcome: Json | None) -> list[Message]:
    """Notes a step's outcome, and gives the messages that answer the turn, or none at the end."""
    if outcome is None:
        error = {"role": "tool", "name": _NO_TOOL, "content": f"Error: {turn.fault}."}
        return [] if episode.is_truncated else [error]
    episode.failure = outcome.get("failure")
    if (reward := outcome.get("reward")) is not None:
        episode.reward = (episode.reward or 0.0) + reward
    if episode.failure or outcome["is_done"]:
        return []
    names = [call["function"]["name"] for call in turn.message.get("tool_calls", ())]
    answers = outcome["observation"]
    if isinstance(answers[0], str):
        texts = answers if names else ["\n".join(answers)]
        answers = [{"role": "tool" if names else "user", "content": text} for text in texts]
    unused = iter(names)
    return [
        {"name": next(unused, _NO_TOOL)} | each if each["role"] == "tool" else each
        for each in answers
    ]


@cache
def _warn_of_less_room(seq_len: int) -> None:
    log.warning(
        "With what the environment adds to a prompt, data.seq_len=%d leaves some episodes fewer "
        "than grpo.max_tokens; raise it",
        seq_len,
    )
