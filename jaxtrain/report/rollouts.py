"""Reads the sample completions of a GRPO run, with their rewards, as text for the page."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxtrain.monitor.metrics import Row, iter_rows
from jaxtrain.report.examples import MALFORMED, Thumbnail, thumbnails


class Completion(NamedTuple):
    reward: str
    notes: list[str]
    """Each reward's score, the length, and what the rewards have logged."""
    text: str


class Group(NamedTuple):
    prompt: str
    completions: list[Completion]
    pictures: list[Thumbnail]


def read_rollouts(path: Path) -> dict[int, list[Group]]:
    """The groups by step. A row that is malformed is passed over."""
    found = {}
    for row in iter_rows(path):
        with suppress(*MALFORMED):
            found[row["step"]] = [
                Group(
                    str(group["prompt"]),
                    [*map(_completion, group["completions"])],
                    thumbnails(group),
                )
                for group in row["groups"]
            ]
    return found


def _completion(shown: Row) -> Completion:
    notes = [f"{name} {_score(score)}" for name, score in shown["rewards"].items()]
    notes.append(f"{shown['tokens']:,} tokens" + (", cut off" if shown["truncated"] else ""))
    notes += [f"{name}: {text}" for name, text in shown["extras"].items()]
    return Completion(_score(shown["reward"]), notes, str(shown["text"]))


def _score(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.4g}"
