"""A token store in memory, for a window of a stream."""

import hashlib
import zlib
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from jaxtrain.core.types import Json
from jaxtrain.data.example_types import IGNORE_INDEX
from jaxtrain.data.store.token_store import Store, StorePart
from jaxtrain.data.store.writing import prompt_keys
from jaxtrain.data.tokenization.encoder import Encoder, TokenBlock, locate


def store_of(blocks: list[TokenBlock], encoder: Encoder, files: list[Path], sides: int) -> Store:
    """The store of all the blocks that `encoder` gave, as `build_store` would write it."""
    documents = [block for block in blocks if block.labels is None and len(block.ids)]
    examples = [block for block in blocks if block.labels is not None]
    parts = [_part(own, files, sides) for own in (documents, examples) if own]
    notes = {
        text: (count, [locate(place, files) for place in places])
        for text, (count, places) in encoder.notes.items()
    }
    ids = (a for part in parts for a in (part.tokens, part.labels) if a is not None)
    return Store(parts, encoder.kinds, notes, max((int(a[:].max()) for a in ids), default=0))


def _part(blocks: list[TokenBlock], files: list[Path], sides: int) -> StorePart:
    tokens = np.concatenate([block.ids for block in blocks])
    starts = np.cumsum([0, *(len(block.ids) for block in blocks[:-1])])
    offsets = np.concatenate([[0], *(b.ends + at for b, at in zip(blocks, starts, strict=True))])
    keys = np.array([zlib.crc32(tokens[a:b].data) for a, b in pairwise(offsets)], np.uint32)
    digest = hashlib.sha256(offsets.tobytes() + keys.tobytes())
    of_examples: Json = {}
    if labelled := [block.labels for block in blocks if block.labels is not None]:
        labels = np.concatenate(labelled)
        labels[offsets[:-1]] = IGNORE_INDEX
        digest.update(labels.data)
        of_examples = {
            "labels": labels,
            "needs": np.concatenate([block.needs for block in blocks]),
            "targets": np.add.reduceat(labels != IGNORE_INDEX, offsets[:-1]),
        }
    if undesirable := [*chain(*(block.undesirable for block in blocks))]:
        of_examples["undesirable"] = np.array(undesirable)
        digest.update(bytes(undesirable))
        keys = np.array([*chain(*map(prompt_keys, blocks))], np.uint32)
    places = [*chain(*(block.locations for block in blocks))]
    own = digest.hexdigest()
    return StorePart(tokens, offsets, keys, own, sides, files=files, places=places, **of_examples)
