"""Derives a sequence's room for patches from the examples, and refuses one that is too small."""

import math

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.picture_format import PictureFormat
from jaxtrain.data.config import DataConfig
from jaxtrain.data.packing.seq_len import MAX_OVERLONG, MULTIPLE, smaller_pictures, with_seq_len
from jaxtrain.data.packing.truncation import Truncation
from jaxtrain.data.packing.two_sizes import pack_two_sizes
from jaxtrain.data.store.token_store import StorePart, derived_arrays

_SAMPLED_EXAMPLES = 4096
_MOST_GROWTH = 2
"""How many times as long a sequence may be made, so that its patches fill up too."""


def with_sizes(
    config: DataConfig, named: list[tuple[str, list[StorePart]]], limit: int | None
) -> DataConfig:
    """`config`, with `seq_len` and `patches` as `with_seq_len` gives the first. 0 is no size."""
    fitted = with_seq_len(config, named, limit)
    parts = [part for _, own in named for part in own if part.pictures]
    if not (parts and (form := config.picture_format)):
        return fitted.model_copy(update={"patches": 0})
    if config.patches:
        check_multiple(config.patches, form)
        for name, own in named if config.overlong is None else ():
            _check_examples(name, own, config)
        return fitted
    longest = fitted.seq_len if config.has_seq_len else _MOST_GROWTH * fitted.seq_len
    longest = max(min(longest, limit or longest), fitted.seq_len)
    key = [[(p.digest, p.sides, p.inputs_last_token) for p in parts], patch_multiple(form)]
    key += [fitted.seq_len, longest, config.pack, config.overlong]
    found = derived_arrays(
        "patches", key, lambda: {"sizes": np.array(_derived(parts, fitted, longest))}, parts
    )
    seq_len, patches = found["sizes"].tolist()
    return fitted.model_copy(update={"seq_len": seq_len, "patches": patches})


def patch_multiple(form: PictureFormat) -> int:
    """What a derived room is a multiple of: a whole picture, or the attention kernels' block."""
    return math.lcm(MULTIPLE, form.merge**2) if form.resize == "native" else form.grid(1, 1).patches


def _derived(parts: list[StorePart], config: DataConfig, longest: int) -> tuple[int, int]:
    """The `seq_len`, up to `longest`, and the room that holds each example and fills up with it."""
    assert config.picture_format
    multiple, seq_len = patch_multiple(config.picture_format), config.seq_len
    tokens, patches = _sizes(parts, config, seq_len)
    least = max(-(-int(patches.max(initial=0)) // multiple), 1) * multiple
    if not (config.pack and patches.any()):
        return seq_len, least
    ratio = int(patches.sum()) / int(tokens.sum())
    if seq_len < (balanced := round(least / ratio / MULTIPLE) * MULTIPLE) <= longest:
        seq_len = balanced  # It may hold an outlier that was cut.
        return _derived(parts, config.model_copy(update={"seq_len": seq_len}), seq_len)
    sides = (math.floor(ratio * seq_len / multiple), math.ceil(ratio * seq_len / multiple))
    sampled = slice(None, None, -(-len(tokens) // _SAMPLED_EXAMPLES))

    def padded_size(room: int) -> float:
        """The size of all sequences, with a patch counted as its share of the tokens."""
        starts = pack_two_sizes(tokens[sampled], patches[sampled], seq_len, room)[1]
        return (len(starts) - 1) * (seq_len + room / ratio)

    return seq_len, min(sorted({max(side * multiple, least) for side in sides}), key=padded_size)


def _sizes(parts: list[StorePart], config: DataConfig, seq_len: int) -> tuple[np.ndarray, ...]:
    """The tokens and the patches of each example that is kept, with any room for patches."""
    each = [Truncation(part, seq_len, 0, config.overlong).totals() for part in parts]
    tokens, patches = map(np.concatenate, zip(*each, strict=True))
    return tokens[tokens > 0], patches[tokens > 0]


def check_multiple(patches: int, form: PictureFormat) -> None:
    is_native = form.resize == "native"
    if patches % (multiple := form.merge**2 if is_native else patch_multiple(form)):
        raise UserError(
            f"data.patches={patches} is no multiple of the {multiple} patches of a "
            f"{'token' if is_native else 'picture'}; use {patches + -patches % multiple}, or leave "
            "it out"
        )


def _check_examples(name: str, parts: list[StorePart], config: DataConfig) -> None:
    assert config.picture_format
    own = [part.pictures.patches for part in parts if part.pictures]
    over = sum(int((patches > (config.patches or 0)).sum()) for patches in own)
    if over > MAX_OVERLONG * (count := sum(len(p) for p in parts if p.labels is not None)):
        most = max(int(patches.max()) for patches in own)
        whole = most + -most % patch_multiple(config.picture_format)
        raise UserError(
            f"data.patches={config.patches} would cut or drop {over:,} of the {count:,} examples "
            f"of {name}; the largest has {most} patches. Set data.patches={whole}, which holds "
            f"them all, or {smaller_pictures(config)}data.overlong=cut or data.overlong=drop to "
            "accept the loss"
        )
