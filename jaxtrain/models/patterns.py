"""Chooses weights by their paths."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from jaxtrain.errors import UserError, suggest

_SYNONYMS = {"o_proj": "out", "lm_head": "output", "embed_tokens": "embedding", "layers": "blocks"}
_SYNONYMS |= {f"{name}_proj": name for name in ("q", "k", "v", "gate", "up", "down")}


def select(patterns: Iterable[str], paths: Collection[str], key: str) -> set[str]:
    """The paths in which a pattern matches whole parts: `q`, `blocks.0.mlp` or `*norm`.

    A pattern that matches nothing is a mistake in the config's `key`.
    """
    chosen: set[str] = set()
    for pattern in patterns:
        if not (matched := [path for path in paths if fnmatchcase(f".{path}.", f"*.{pattern}.*")]):
            parts = dict.fromkeys(re.findall(r"[a-z_]+", " ".join(paths)))
            like = f"Paths are like {min(paths)}" if paths else "There is nothing to choose from"
            advice = (
                f"; {suggest(pattern, parts, _SYNONYMS)}"
                if parts and pattern.isidentifier()
                else ""
            )
            raise UserError(f"{key}: {pattern} matches nothing. {like}{advice}")
        chosen.update(matched)
    return chosen
