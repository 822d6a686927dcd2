"""The train/eval split. What is held out depends on its content, and not on a seed."""

import hashlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxtrain.data.cache import hash_of
from jaxtrain.data.store.token_store import StorePart, derived_arrays

RULES = 4
"""The version of the data rules. It goes up when the same files give other tokens or splits."""

DEFAULT_FRACTION = Fraction(1, 100)
DEFAULT_MAX_TOKENS = 2**20
_MIN_HELD_OUT, _MAX_SHARE = 64, Fraction(1, 10)
"""A small corpus holds out this many examples or sequences, as far as that share of it allows."""
_WHOLE = 2**62
"""More tokens than any example has."""


class Selection(NamedTuple):
    """One side of a split. By default, the whole store."""

    store: StorePart
    held: np.ndarray = np.empty((0, 2), np.int64)
    """In order, each example of which something is held out, and the token where that starts."""
    is_held: bool = False

    def examples(self) -> np.ndarray:
        held = np.array(self.held[:, 0])
        return held if self.is_held else np.delete(np.arange(len(self.store)), held)

    def ranges(self) -> np.ndarray:
        """`[ranges, 2]`: where each span of selected tokens starts and ends."""
        edges = np.stack([self.held[:, 1], self.store.offsets[self.held[:, 0] + 1]], axis=1)
        if not self.is_held:
            edges = np.concatenate([[0], edges.ravel(), self.store.offsets[-1:]]).reshape(-1, 2)
        return edges[edges[:, 0] < edges[:, 1]]

    def count(self) -> int:  # type: ignore[override]
        """The number of examples. A document whose end is held out counts on both sides."""
        if self.is_held:
            return len(self.held)
        return len(self.store) - int((self.store.offsets[self.held[:, 0]] == self.held[:, 1]).sum())

    def as_part(self) -> StorePart:
        """The selected examples, whole, as a part in memory that has only their tokens."""
        store, sides = self.store, self.store.sides
        if not (self.is_held or len(self.held)):
            return store
        segments = (self.examples()[:, None] * sides + np.arange(sides)).ravel()
        tokens = [store.tokens[store.offsets[at] : store.offsets[at + 1]] for at in segments]
        offsets = np.cumsum([0, *map(len, tokens)])
        keys = store.keys[segments]
        return StorePart(np.concatenate(tokens), offsets, keys, self.digest(), sides, places=[])

    def digest(self) -> str:
        held = hashlib.sha256(self.held.tobytes()).hexdigest()
        return hash_of([self.store.digest, self.store.sides, held, self.is_held])


def split(
    stores: list[StorePart],
    fraction: float | None,
    seq_len: int,
    portions: Sequence[float],
    rules: int = RULES,
) -> list[tuple[Selection, Selection]]:
    """For each store, what is trained on and what is held out.

    Args:
      portions: each store's share of what is trained on. The default's cap is shared likewise.
      rules: in version 1 the default is the same share of a corpus of any size. In versions 1
        and 2 each store has an equal part of the cap, which favours short examples.
    """
    share = token_share = DEFAULT_FRACTION if fraction is None else Fraction(str(fraction))
    if fraction is None and rules > 1:
        share = default_share(sum(map(len, stores)))
        token_share = default_share(sum(int(store.offsets[-1]) for store in stores) // seq_len)
    limit = DEFAULT_MAX_TOKENS // len(stores) if fraction is None else 2**62
    is_pooled = fraction is None and rules > 2 and len(stores) > 1

    def compute() -> dict[str, np.ndarray]:
        # What one store holds out, all do: an example may be in several.
        if is_pooled:
            chosen = _choose_together(stores, portions, share, token_share, seq_len)
        else:
            each = [_choose(s, share, token_share, limit, limit, seq_len) for s in stores]
            chosen = _distinct(np.concatenate(each))
        return {str(i): _find(store, *chosen.T) for i, store in enumerate(stores)}

    key = [[store.digest for store in stores], str(share), limit, seq_len]
    key += [str(token_share)] if token_share != share else []
    key += [[*portions], DEFAULT_MAX_TOKENS] if is_pooled else []
    held = derived_arrays("splits", key, compute, stores).values()
    return [(Selection(s, h), Selection(s, h, True)) for s, h in zip(stores, held, strict=True)]


def without_overlaps(store: StorePart, others: list[StorePart]) -> Selection:
    """Decontaminates `store`: selects the examples whose tokens do not occur in `others`."""
    others = [other for other in others if other.sides == store.sides]
    if not others:
        return Selection(store)

    def compute() -> dict[str, np.ndarray]:
        # Keys of 32 bits collide in a large corpus, so the tokens decide.
        known = {digest for other in others for _, digest in _hashes(other, [store])}
        found = np.array([at for at, own in _hashes(store, others) if own in known], np.int64)
        return {"held": np.stack([found, store.offsets[found * store.sides]], axis=1)}

    key = [store.digest, store.sides, [other.digest for other in others]]
    return Selection(store, derived_arrays("overlaps", key, compute, [store, *others])["held"])


def _hashes(store: StorePart, others: list[StorePart]) -> Iterator[tuple[int, bytes]]:
    """The index and a hash of the tokens of each example that has its key in `others`."""
    sides = store.sides
    theirs = np.concatenate([other.keys[::sides] for other in others])
    for at in np.flatnonzero(np.isin(store.keys[::sides], theirs)).tolist():
        edges = store.offsets[at * sides : (at + 1) * sides + 1]
        digest = hashlib.sha256((edges - edges[0]).data)
        digest.update(store.tokens[edges[0] : edges[-1]].astype(np.uint32).data)
        if store.pictures:
            table = store.pictures.table
            shown = table.uses[table.ends[at * sides] : table.ends[(at + 1) * sides]]
            digest.update(table.hashes[shown].data)
        yield at, digest.digest()


def default_share(count: int) -> Fraction:
    """The share of `count` examples or sequences to hold out. Below 100 it rounds down to none."""
    if count * DEFAULT_FRACTION < 1:
        return DEFAULT_FRACTION
    return max(DEFAULT_FRACTION, min(Fraction(_MIN_HELD_OUT, count), _MAX_SHARE))


def _choose_together(
    stores: list[StorePart],
    portions: Sequence[float],
    share: Fraction,
    token_share: Fraction,
    seq_len: int,
) -> np.ndarray:
    """As `_choose`, for all stores under one cap.

    Keys are uniform, so ranking a store's by key times tokens over portion gives it that portion
    of the cap on average, whatever its examples' lengths. The ends of long documents come first.
    """
    cap, each, ranks = DEFAULT_MAX_TOKENS, [], []
    for store, portion in zip(stores, portions, strict=True):
        tail_limit = max(seq_len, int(portion * cap) - 1)
        each.append(own := _choose(store, share, token_share, cap, tail_limit, seq_len))
        ranks.append((own[:, 1] == _WHOLE) * own[:, 0] * (int(store.offsets[-1]) / portion))
    candidates = np.concatenate(each)
    chosen = _distinct(candidates)
    keys, rank, sizes = chosen[:, 0], np.full(len(chosen), np.inf), np.zeros(len(chosen))
    np.minimum.at(rank, np.searchsorted(keys, candidates[:, 0]), np.concatenate(ranks))
    for store in stores:
        found, starts = _find(store, *chosen.T).T
        at, ends = found * store.sides, store.offsets[(found + 1) * store.sides]
        np.add.at(sizes, np.searchsorted(keys, store.groups[at]), ends - starts)
    order = np.argsort(rank, kind="stable")
    order = order[sizes[order] <= cap]
    return chosen[np.sort(order[np.cumsum(sizes[order]) <= cap])]


def _distinct(chosen: np.ndarray) -> np.ndarray:
    """Each key once, in order, with the most tokens that it was chosen with."""
    chosen = chosen[np.lexsort((-chosen[:, 1], chosen[:, 0]))]
    return chosen[np.unique(chosen[:, 0], return_index=True)[1]]


def _choose(
    store: StorePart,
    share: Fraction,
    token_share: Fraction,
    limit: int,
    tail_limit: int,
    seq_len: int,
) -> np.ndarray:
    """`[chosen, 2]`: a key, and how many tokens at the end of its examples are held out.

    These are whole examples, the ones with the smallest keys. A pair has its chosen side's key,
    so `sft` and `dpo` hold out the same.
    """
    keys, offsets = store.groups[:: store.sides], store.offsets[:: store.sides]
    count, tokens = int(share * len(store)), int(token_share * int(offsets[-1]))
    if store.labels is None:  # One document may be most of a corpus.
        limit = min(limit, 2 * max(tokens, int(share * int(offsets[-1]))))
    if count:
        # With some to spare, for those that are too long or too often repeated.
        last = min(len(keys) - 1, 2 * min(count, limit) + 1024)
        found = np.flatnonzero(keys <= np.partition(keys, last)[last])
        distinct, groups, copies = np.unique(keys[found], return_inverse=True, return_counts=True)
        sizes = np.bincount(groups, offsets[found + 1] - offsets[found]).astype(np.int64)
        fits = (copies <= count) & (sizes <= limit) & (sizes > copies)
        fits &= (np.cumsum(copies * fits) <= count) & (np.cumsum(sizes * fits) <= limit)
        if fits.any():
            return np.stack([distinct[fits], np.full(fits.sum(), _WHOLE)], axis=1)
    if store.labels is None:  # Few and long documents: take sequences from the longest one's end.
        lengths = np.diff(offsets)
        key = keys[lengths.argmax()]
        each = min(
            min(tokens, limit, tail_limit) // int((keys == key).sum()), int(lengths.max()) - 3
        )
        if each >= seq_len:
            return np.array([[key, each // seq_len * seq_len + 1]])
    return np.empty((0, 2), np.int64)


def _find(store: StorePart, keys: np.ndarray, tails: np.ndarray) -> np.ndarray:
    own, offsets = store.groups[:: store.sides], store.offsets[:: store.sides]
    found = np.flatnonzero(np.isin(own, keys.astype(own.dtype)))
    starts = offsets[found + 1] - tails[np.searchsorted(keys, own[found])]
    return np.stack([found, np.maximum(starts, offsets[found])], axis=1)
