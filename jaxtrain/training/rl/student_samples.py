"""Mixes a student's own samples into a batch of given text, for on-policy distillation."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.picture_format import Grid, PictureFormat
from jaxtrain.core.pictures import Picture, Placed, pictures_of, with_pictures
from jaxtrain.data.example_types import Problem, PromptPicture
from jaxtrain.training.objectives.distill import SAMPLED
from jaxtrain.training.rl.episode import Episode
from jaxtrain.training.rl.packing import Rows, pack

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""The golden ratio's fractional part, times 2^64."""


def is_sampled(indices: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Whether the student answers each example, from its index in the data.

    Multiples of the golden ratio give every batch nearly the exact share, and have no period that
    could fall in step with a mixture's order of sources.
    """
    offset = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    return (indices.astype(np.uint64) * _GOLDEN + offset) / 2**64 < share


def prompts_of(batch: TextBatch, rows: np.ndarray) -> dict[int, list[int]]:
    """All the ids before each row's last reply. A row has one example, and a document has none.

    Nor has a text that goes on from a picture's last token, since no sample can begin there.
    """
    prompts, pictures = {}, pictures_of(batch)
    for row in rows.tolist():
        starts = 1 + np.flatnonzero(np.diff(np.int8(batch.weights[row] != 0)) > 0)
        if not len(starts) or (pictures and pictures.sources[row, starts[-1]] != PADDING):
            continue
        if starts[-1] + 1 < batch.tokens.shape[1]:
            prompts[row] = batch.tokens[row, : starts[-1] + 1].tolist()
    return prompts


def problem_of(batch: TextBatch, row: int, ids: list[int], form: PictureFormat | None) -> Problem:
    """One of those prompts, with its pictures."""
    shown = {at: p for p, starts in _placed(batch, row, form) for at in starts if at < len(ids)}
    own = (PromptPicture(at, p.grid, partial(Picture, *p)) for at, p in sorted(shown.items()))
    return Problem("data.train", "", ids, {}, tuple(own))


def with_samples(
    batch: TextBatch, episodes: Mapping[int, Episode], form: PictureFormat | None = None
) -> TextBatch:
    """The batch with an episode in place of those rows' last replies. Earlier replies stay."""
    mixed = jax.tree.map(np.array, batch._replace(extras={}))
    sampled = np.zeros(batch.tokens.shape, bool)
    for row, episode in episodes.items():
        text = replace(episode, problem=Problem("", "", [], {}))  # The pictures follow below.
        own, start = pack([text], Rows(1, sampled.shape[1])), len(episode.prompt_ids) - 1
        for field, new in zip(mixed[:-1], own[:-1], strict=True):
            field[row, start:] = new[0, start:]
        sampled[row] = own.weights[0] != 0
    mixed = mixed._replace(extras={SAMPLED: sampled})
    if not (form and (pictures := pictures_of(batch))):
        return mixed
    placed = [_placed(batch, row, form) for row in range(len(sampled))]
    for row, episode in episodes.items():  # A turn that followed the last reply has gone.
        kept = ((p, [at for at in own if at < len(episode.prompt_ids)]) for p, own in placed[row])
        placed[row] = [Placed(picture, starts) for picture, starts in kept if starts]
    return with_pictures(mixed, placed, pictures.segments.shape[1], form)


def _placed(batch: TextBatch, row: int, form: PictureFormat | None) -> list[Placed]:
    """What `with_pictures` was given for a row."""
    if not (form and (pictures := pictures_of(batch))):
        return []
    placed, source = [], 0
    for number in range(pictures.segments[row].max() + 1):
        own = pictures.segments[row] == number
        grid = Grid(*pictures.places[row, own.argmax(), 2:].tolist())
        starts = np.flatnonzero(pictures.sources[row] == source).tolist()
        placed.append(Placed(Picture(pictures.pixels[row, own], grid), starts))
        source += form.tokens(grid.patches)
    return placed
