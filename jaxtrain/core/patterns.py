"""Selects weights by glob patterns over their paths."""

import re
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from fnmatch import fnmatchcase

from jaxtrain.core.errors import UserError, suggest

TEXT, TOWER, PROJECTOR = "text", "tower", "projector"
"""The parts of a vision-language model."""

_SYNONYMS = {"o_proj": "out", "lm_head": "output", "embed_tokens": "embedding", "layers": "blocks"}
_SYNONYMS |= {f"{name}_proj": name for name in ("q", "k", "v", "gate", "up", "down")}
_SYNONYMS |= {"visual": TOWER, "vision_tower": TOWER, "language_model": TEXT}
_SYNONYMS |= {"merger": PROJECTOR, "multi_modal_projector": PROJECTOR}
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_NUMBERS = re.compile(r"\[([\d\s,-]+)\]", re.ASCII)


class Scope(Enum):
    """What kind of model a pattern is for."""

    PLAIN = auto()
    """It has no vision tower, and no name has a meaning of its own."""
    TOWER = auto()
    """A pattern is for the text model, unless it begins with `tower` or `projector`."""
    IDLE_TOWER = auto()
    """The same, in a run with no pictures: the paths may lack those two parts."""


def part_of(path: str) -> str:
    """The part of a vision-language model that a path or a pattern is in."""
    first = path.partition(".")[0]
    return first if first in (TOWER, PROJECTOR) else TEXT


def select(
    patterns: Iterable[str], paths: Collection[str], key: str, scope: Scope = Scope.PLAIN
) -> set[str]:
    """The paths in which a pattern matches whole parts: `q`, `*norm` or `blocks.[0-11,15].mlp`.

    A pattern, or a number in one, that matches nothing is a mistake in the config's `key`.
    """
    chosen: set[str] = set()
    for pattern in (each for given in patterns for each in _expand_ranges(given, key)):
        part, is_plain = part_of(pattern), scope is Scope.PLAIN
        if not (own := [path for path in paths if is_plain or part_of(path) == part]):
            if scope is Scope.IDLE_TOWER and part != TEXT:
                continue
            raise UserError(f"{key}: {pattern} matches nothing that is trained; take it out")
        start = f".{TEXT}." if not is_plain and pattern.partition(".")[0] == TEXT else "."
        if not (matched := [k for k in own if fnmatchcase(f"{start}{k}.", f"*.{pattern}.*")]):
            words = re.findall(r"[a-z_]+", " ".join(own))
            names = dict.fromkeys(words if is_plain else [*words, TEXT, TOWER, PROJECTOR])
            advice = f"; {suggest(pattern, names, _SYNONYMS)}" if pattern.isidentifier() else ""
            raise UserError(f"{key}: {pattern} matches nothing. Paths are like {min(own)}{advice}")
        chosen.update(matched)
    return chosen


def by_layer(chosen: Collection[str], paths: Collection[str]) -> list[str]:
    """The chosen paths, with `*` for the block where every block's is chosen."""
    partial = {of_any_layer(path) for path in {*paths} - {*chosen}}
    return [*dict.fromkeys(k if of_any_layer(k) in partial else of_any_layer(k) for k in chosen)]


def of_any_layer(path: str) -> str:
    return _INDEX.sub("*", path)


def layers_in(path: str) -> list[int]:
    """The indices that `of_any_layer` replaces."""
    return [*map(int, _INDEX.findall(path))]


def _expand_ranges(pattern: str, key: str) -> Iterator[str]:
    """One pattern for each number in a range. To a glob, `[0-11]` would be the digits 0 and 1."""
    if not (found := _NUMBERS.search(pattern)):
        yield pattern
        return
    for part in found[1].split(","):
        ends = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        if not (numbers := ends and range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise UserError(f"{key}: write numbers as in [0-11,15]; found {found[0]}")
        for number in numbers:
            yield from _expand_ranges(pattern.replace(found[0], str(number), 1), key)
