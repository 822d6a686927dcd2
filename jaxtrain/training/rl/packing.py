"""Packs episodes into a batch of a fixed shape, in as few of its microbatches as will do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.core.pictures import Placed, with_pictures
from jaxtrain.models.layers.router import ROUTES, UNROUTED
from jaxtrain.training.rl.episode import Episode, pictures_by_problem
from jaxtrain.training.spmd import filling_order


class Rows(NamedTuple):
    """The shape of a step's batch."""

    sequences: int
    seq_len: int
    microbatches: int = 1
    is_packed: bool = True
    """Whether episodes may share a sequence."""
    routes: tuple[int, int] | None = None
    """The model's layers and the experts of a token, if the sampler's routing is replayed."""
    patches: int = 0
    """The room for pictures in a sequence. It holds those of any one prompt."""
    form: PictureFormat | None = None


def pack(
    episodes: Sequence[Episode],
    rows: Rows,
    extras: Mapping[str, Sequence[float | Sequence[float]]] | None = None,
) -> TextBatch:
    """A batch on the host, in which only the sampled ids have a weight.

    Args:
      extras: for each episode, one value or one for each of its `ids`. They become float32
        `[sequences, seq_len]`, aligned with the targets.
    """
    shape, extras = (rows.sequences, rows.seq_len), extras or {}
    tokens, targets, positions = (np.zeros(shape, np.int32) for _ in range(3))
    segments, weights = np.full(shape, PADDING, np.int32), np.zeros(shape, np.float32)
    fields = {name: np.zeros(shape, np.float32) for name in extras}
    if rows.routes:
        fields[ROUTES] = np.full((*shape, *rows.routes), UNROUTED, np.int16)
    lengths, begun = [*map(_length, episodes)], [list[tuple[int, Episode]]() for _ in tokens]
    order = filling_order(rows.sequences, rows.microbatches)
    for row, members in zip(order, _bins(episodes, lengths, rows), strict=False):
        end = 0
        for segment, at in enumerate(members):
            episode, length = episodes[at], lengths[at]
            begun[row].append((end, episode))
            whole, end = np.s_[row, end : end + length], end + length
            count = length + 1 - len(episode.prompt_ids)
            ids, reply = [*episode.prompt_ids, *episode.ids[:count]], np.s_[row, end - count : end]
            tokens[whole], targets[whole] = ids[:-1], ids[1:]
            positions[whole], segments[whole] = np.arange(length), segment
            weights[reply] = episode.is_sampled[:count]
            for name, values in extras.items():
                fields[name][reply] = np.atleast_1d(values[at])[:count]
            if rows.routes and episode.routes is not None:
                fields[ROUTES][whole] = episode.routes[:length]
    batch = TextBatch(tokens, targets, positions, segments, weights, fields)
    return with_pictures(batch, _placed(begun), rows.patches, rows.form) if rows.form else batch


def _length(episode: Episode) -> int:
    """The positions that an episode takes: one for each target, up to its last sampled id."""
    sampled = np.flatnonzero(episode.is_sampled)
    return len(episode.prompt_ids) + int(sampled[-1]) if len(sampled) else 0


def _bins(episodes: Sequence[Episode], lengths: list[int], rows: Rows) -> list[list[int]]:
    """Each sequence's episodes, by first-fit decreasing. One that has its pictures comes first."""
    assert len(lengths) <= rows.sequences and max(lengths, default=0) <= rows.seq_len
    room, bins = np.full(len(lengths), rows.seq_len), [list[int]() for _ in lengths]
    patches, showing = np.full(len(lengths), rows.patches), dict[int, list[int]]()
    for at in sorted(np.flatnonzero(lengths).tolist(), key=lambda at: -lengths[at]):
        own, fits = episodes[at].problem.pictures, room >= lengths[at]
        holders = showing.setdefault(id(own), []) if own else []
        if (row := next((row for row in holders if fits[row]), None)) is None:
            needed = sum(picture.grid.patches for picture in own)
            assert needed <= rows.patches
            holders.append(row := int(np.argmax(fits & (patches >= needed))))
            patches[row] -= needed
        room[row] -= lengths[at] if rows.is_packed else rows.seq_len
        bins[row].append(at)
    return bins


def _placed(begun: list[list[tuple[int, Episode]]]) -> list[list[Placed]]:
    """Each sequence's pictures, from where its episodes begin. A group's share one copy."""
    decoded, placed = pictures_by_problem([each for row in begun for _, each in row]), []
    for row in begun:
        own: dict[tuple[int, int], Placed] = {}
        for offset, episode in row:
            key = id(episode.problem.pictures)
            for number, start in enumerate(episode.starts):
                picture, starts = own.get((key, number), (decoded[key][number], ()))
                own[key, number] = Placed(picture, [*starts, offset + start])
        placed.append([*own.values()])
    return placed
