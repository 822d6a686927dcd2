"""Plays episodes: samples a completion of each problem's prompt."""

from collections.abc import Callable, Sequence

from jaxtrain.core.errors import UserError
from jaxtrain.data.example_types import Problem
from jaxtrain.data.tokenization.continuation import reply_text
from jaxtrain.data.tokenization.tokenizer import Tokenizer
from jaxtrain.models.generation.config import Sampling
from jaxtrain.models.generation.request import Reply, Request
from jaxtrain.training.rl.config import GrpoConfig
from jaxtrain.training.rl.episode import Episode

Generate = Callable[[Sequence[Request]], list[Reply]]

_HEADER_TOKENS = 12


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
    turns = _take_turn(episodes, generate, tokenizer, sampling, seq_len)
    for episode, said in zip(episodes, turns, strict=True):
        text = reply_text(tokenizer, said)
        is_text = isinstance(episode.problem.prompt, str)
        episode.completion = text if is_text else [{"role": "assistant", "content": text}]
    return episodes


def _take_turn(
    episodes: Sequence[Episode],
    generate: Generate,
    tokenizer: Tokenizer,
    sampling: Sampling,
    seq_len: int,
) -> list[list[int]]:
    """Samples each episode's next turn, and gives the turns' ids without their stop tokens."""
    requests = []
    for episode in episodes:
        own = sampling.model_copy(update={"max_tokens": _room(episode, sampling, seq_len)})
        requests.append(Request(episode.prompt_ids + episode.ids, own, episode.draw))
    turns = []
    for episode, reply in zip(episodes, generate(requests), strict=True):
        if reply.error:
            raise UserError(f"{episode.problem.where}: {reply.error}")
        episode.add_turn(reply)
        header = tokenizer.decode(reply.request.prompt[-_HEADER_TOKENS:])
        episode.begins_thinking = header.rstrip().endswith("<think>")
        turns.append(reply.ids if episode.is_truncated else reply.ids[:-1])
    return turns


def _room(episode: Episode, sampling: Sampling, seq_len: int) -> int:
    """The tokens that an episode may still take."""
    return min(sampling.max_tokens, seq_len - len(episode.prompt_ids)) - len(episode.ids)
