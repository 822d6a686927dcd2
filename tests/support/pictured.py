"""Packed batches with pictures, made with no files and no tokenizer, for `tiny`'s models."""

import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.picture_format import Grid
from jaxtrain.core.pictures import Picture, Placed, with_pictures
from tests.support import vlm

SEQ_LEN, PATCHES = 32, 48
GRIDS = (Grid(2, 4), Grid(6, 2), Grid(4, 4), Grid(2, 2))
ROWS = ([()], [(0, 1)], [(2,), ()], [(1,), (3,), (0,)], [(), (3,)], [(2,), (2,)], [(), ()], [])
"""Each sequence's examples, as the seeds of their pictures. One that comes twice is shared."""
_TOKEN = 36


def settings(tower="qwen3_vl", **more):
    """The overrides for one of `vlm.TOWERS`, in which a picture has at most 5 tokens."""
    size = {"image_size": 8} if tower in ("siglip", "clip") else {}
    return vlm.section(tower, **size | more), f"data.seq_len={SEQ_LEN}", f"data.patches={PATCHES}"


def picture(seed, form):
    grid = GRIDS[seed % len(GRIDS)] if form.resize == "native" else form.grid(1, 1)
    shape = (grid.patches, form.features)
    return Picture(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8), grid)


def batch(config, rows=ROWS):
    """An example has two words before its pictures and two after each. They follow from its key."""
    form, shape = config.model.vision.picture_format(), (len(rows), SEQ_LEN)
    tokens, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    segments, placed = np.full(shape, PADDING, np.int32), []
    for row, examples in enumerate(rows):
        starts, at = {}, 0
        for number, seeds in enumerate(examples):
            ids = [1 + len(seeds), 7]
            for seed in seeds:
                starts.setdefault(seed, []).append(at + len(ids))
                ids += [_TOKEN] * form.tokens(picture(seed, form).grid.patches)
                ids += [10 + seed % len(GRIDS), 20]
            own = (row, slice(at, at := at + len(ids)))
            tokens[own], positions[own], segments[own] = ids, range(len(ids)), number
        placed.append([Placed(picture(seed, form), own) for seed, own in starts.items()])
    targets, is_last = np.roll(tokens, -1, axis=1), segments != np.roll(segments, -1, axis=1)
    weights = ((segments != PADDING) & ~is_last & (targets != _TOKEN)).astype(np.float32)
    text = TextBatch(tokens, targets, positions, segments, weights)
    return with_pictures(text, placed, config.data.patches, form)
