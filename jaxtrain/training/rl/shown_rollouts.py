"""The sample completions that a run keeps, with their rewards, in `samples/rollouts.jsonl`."""

import math
from collections.abc import Sequence

import numpy as np

from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.data.shown_examples import thumbnails
from jaxtrain.monitor.metrics import Row
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.reward_failures import as_text, groups_of, shortened
from jaxtrain.training.rl.rewards import Scores

_GROUPS, _COMPLETIONS = 2, 4
_LONGEST, _GLIMPSE = 4000, 160
"""In characters. A longer text keeps its start and its end."""


def rollouts_row(
    step: int, episodes: Sequence[Episode], scores: Scores, form: PictureFormat | None = None
) -> Row:
    """A batch's first groups, each with a few completions from its best to its worst."""
    groups = []
    for rows in groups_of(episodes)[:_GROUPS]:
        ranked = [rows[at] for at in np.argsort(-scores.total[rows], stable=True)]
        spread = np.linspace(0, len(rows) - 1, min(len(rows), _COMPLETIONS)).round().astype(int)
        problem = episodes[rows[0]].problem
        groups.append(
            {
                "where": problem.where,
                "prompt": shortened(as_text(problem.prompt), _LONGEST),
                "completions": [_shown(episodes[ranked[at]], scores, ranked[at]) for at in spread],
            }
        )
        if problem.pictures:
            groups[-1]["pictures"] = thumbnails(problem.pictures, form)
    return {"step": step, "groups": groups}


def glimpse(row: Row) -> str:
    """The best and the worst completion of a row's first group, for the terminal."""
    group = row["groups"][0]
    lines = [f"At step {row['step']}: {shortened(group['prompt'], _GLIMPSE)!r}"]
    for shown in (group["completions"][0], group["completions"][-1]):
        reward = "unscored" if shown["reward"] is None else f"reward {shown['reward']:.4g}"
        lines.append(f"  {reward}: {shortened(shown['text'], _GLIMPSE)!r}")
    return "\n".join(lines)


def _shown(episode: Episode, scores: Scores, row: int) -> Row:
    def number(values: np.ndarray) -> float | None:
        return None if math.isnan(values[row]) else float(values[row])

    extras = {name: values[row] for name, values in scores.extras.items()}
    return {
        "text": shortened(as_text(episode.completion), _LONGEST),
        "tokens": len(episode.ids),
        "truncated": episode.is_truncated,
        "reward": number(scores.total),
        "rewards": {name: number(values) for name, values in scores.each.items()},
        "extras": {name: shortened(text) for name, text in extras.items() if text is not None},
    }
