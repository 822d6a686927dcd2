"""Chooses the prompts that are trained on and held out. Their content decides, and no seed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Self

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.data.cache import hash_of
from jaxtrain.data.prompts.store import PromptStore
from jaxtrain.data.store.holdout import default_share

MAX_HELD_OUT = 1024
"""The most that are held out by default, since each evaluation generates for them."""


@dataclass(frozen=True)
class PromptSet:
    """Some of a store's prompts."""

    name: str
    store: PromptStore
    rows: np.ndarray
    left_out: dict[str, np.ndarray] = field(default_factory=dict)
    """The rows that the report accounts for, by the words that say why they are not used."""

    @classmethod
    def whole(cls, name: str, store: PromptStore) -> Self:
        """All but those with a broken picture, which the store's notes count."""
        broken = store.pictures.table.broken if store.pictures else np.zeros(0, int)
        if len(broken) == len(store):
            faults = "".join(f": {places[0]}" for _, places in [*store.notes.values()][-1:])
            raise UserError(f"{name} has no prompt whose pictures can be read{faults}")
        return cls(name, store, np.delete(np.arange(len(store)), broken))

    @property
    def keys(self) -> np.ndarray:
        return self.store.keys[self.rows]

    @property
    def groups(self) -> np.ndarray:
        return self.store.groups[self.rows]

    @property
    def lengths(self) -> np.ndarray:
        return self.store.lengths[self.rows]

    @property
    def patches(self) -> np.ndarray:
        return self.store.patches[self.rows]

    @property
    def digest(self) -> str:
        return hash_of([self.store.digest, hashlib.sha256(self.rows.tobytes()).hexdigest()])

    def without(self, is_left_out: np.ndarray, why: str | None = None) -> Self:
        noted = {why: self.rows[is_left_out]} if why and is_left_out.any() else {}
        return replace(self, rows=self.rows[~is_left_out], left_out=self.left_out | noted)


def hold_out(
    sources: Sequence[PromptSet], fraction: float | None
) -> tuple[list[PromptSet], list[PromptSet]]:
    """What is left of each source, and what is held out: the smallest keys, with their copies."""
    keys = np.concatenate([source.groups for source in sources])
    if fraction is None:
        count = min(int(default_share(len(keys)) * len(keys)), MAX_HELD_OUT)
    else:
        count = int(Fraction(str(fraction)) * len(keys))
    distinct, copies = np.unique(keys, return_counts=True)
    fits = copies <= count
    held = distinct[fits & (np.cumsum(copies * fits) <= count)]
    if fraction and not len(held):
        raise UserError(
            f"data.eval_fraction={fraction:g} of data.train is less than one prompt with all its "
            "copies; raise it, or set it to 0"
        )
    masks = [(source, np.isin(source.groups, held)) for source in sources]
    return [source.without(is_held) for source, is_held in masks], [
        PromptSet(f"held out of {source.name}", source.store, source.rows[is_held])
        for source, is_held in masks
        if is_held.any()
    ]


def without_overlaps(source: PromptSet, held_out: Sequence[PromptSet]) -> PromptSet:
    is_held = np.isin(source.keys, np.concatenate([each.keys for each in held_out]))
    return source.without(is_held, "were left out, since the held-out files have them too")
