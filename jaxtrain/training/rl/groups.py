"""Scored groups of episodes: their metrics, and the batch that they become."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.monitor.metrics import Row
from jaxtrain.training.grpo_config import GrpoConfig
from jaxtrain.training.objectives.grpo import ADVANTAGES, OMITTED, SAMPLER_LOGPROBS
from jaxtrain.training.rl.advantages import advantages_of, deviations, has_signal, with_truncation
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.packing import Rows, pack
from jaxtrain.training.rl.rewards import Scores


class Groups(NamedTuple):
    """Each prompt's episodes and their rewards, as arrays of `[groups, group_size]`."""

    episodes: np.ndarray
    rewards: np.ndarray
    """Those that are compared, after the rule of `grpo.truncated`. NaN leaves an episode out."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], totals: np.ndarray, config: GrpoConfig) -> "Groups":
        shape = (-1, config.group_size)
        is_truncated = np.reshape([episode.is_truncated for episode in episodes], shape)
        rewards = with_truncation(totals.reshape(shape), is_truncated, config.truncated)
        return cls(np.array(episodes, object).reshape(shape), rewards)

    def batch(self, config: GrpoConfig, rows: Rows) -> TextBatch:
        """The batch on the host. An episode that has no gradient is only counted."""
        episodes = self.episodes.ravel()
        advantages = advantages_of(self.rewards, config.advantage).ravel()
        is_omitted = (advantages == 0) & (config.beta == 0)
        is_trained = np.isfinite(advantages) & ~is_omitted
        trained = episodes[is_trained].tolist()
        extras = {
            ADVANTAGES: advantages[is_trained].tolist(),
            SAMPLER_LOGPROBS: [episode.logprobs for episode in trained],
        }
        batch, omitted = pack(trained, rows, extras), np.zeros(rows.sequences, np.float32)
        omitted[np.flatnonzero(is_omitted)] = [sum(e.is_sampled) for e in episodes[is_omitted]]
        return batch._replace(extras={**batch.extras, OMITTED: omitted})


def reward_metrics(episodes: Sequence[Episode], scores: Scores) -> Row:
    """The mean rewards and lengths of any episodes."""
    sampled = sampling_metrics(episodes)
    lengths = {name: sampled[name] for name in ("completion_tokens", "truncated")}
    return {"reward": math.nan, **scores.metrics(), **lengths}


def sampling_metrics(episodes: Sequence[Episode]) -> Row:
    """The lengths of any episodes, and the mean entropy of their tokens."""
    lengths = [sum(episode.is_sampled) for episode in episodes]
    return {
        "completion_tokens": _mean(lengths),
        "longest_completion": max(lengths),
        "truncated": _mean([episode.is_truncated for episode in episodes]),
        "entropy": sum(sum(episode.entropies) for episode in episodes) / max(sum(lengths), 1),
    }


def group_metrics(groups: Groups, scores: Scores, has_turns: bool) -> Row:
    """All the metrics of a batch's episodes."""
    episodes = groups.episodes.ravel().tolist()
    metrics = reward_metrics(episodes, scores) | sampling_metrics(episodes)
    metrics["reward_std"] = _mean(deviations(scores.total.reshape(groups.rewards.shape)))
    metrics["no_signal"] = _mean(~has_signal(groups.rewards))
    if has_turns:
        metrics["turns"] = _mean([episode.turns for episode in episodes])
    return metrics


def _mean(values: np.ndarray | Sequence[float]) -> float:
    """The mean of those that are not NaN."""
    known = np.asarray(values, np.float64)[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan
