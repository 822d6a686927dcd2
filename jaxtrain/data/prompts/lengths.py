"""Derives `seq_len` and `patches` from the prompts, and refuses or drops those that do not fit."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtrain.core.errors import UserError
from jaxtrain.data.config import DataConfig
from jaxtrain.data.packing.patches import check_multiple, patch_multiple
from jaxtrain.data.packing.seq_len import smaller_pictures
from jaxtrain.data.prompts.split import PromptSet

_BLOCK, _SHORTEST = 128, 16


class Room(NamedTuple):
    """What a sequence holds beside its prompt."""

    key: str
    """The config key of `max_tokens`."""
    max_tokens: int
    limit: int | None = None
    """The model's context length."""
    opening: int = 0
    """The tokens that an environment adds to a prompt. No prompt is left out for them."""

    def length_for(self, prompt: int) -> int:
        """A multiple of 16 to 128: enough for layouts to divide it, with little padding."""
        length = prompt + self.opening + self.max_tokens
        length += -length % min(_BLOCK, max(_SHORTEST, (1 << (length - 1).bit_length()) // 8))
        return min(length, self.limit or length)


def with_seq_len(config: DataConfig, sets: Sequence[PromptSet], room: Room) -> DataConfig:
    """`config`, with a `seq_len` that holds any prompt and its completion, if it has none."""
    if config.has_seq_len:
        return config
    longest = max(int(each.lengths.max(initial=0)) for each in sets)
    return config.model_copy(update={"seq_len": room.length_for(longest)})


def with_patches(config: DataConfig, sets: Sequence[PromptSet]) -> DataConfig:
    """`config`, with room for any prompt's pictures, if it has none. Then every batch fits."""
    most, form = max(int(each.patches.max(initial=0)) for each in sets), config.picture_format
    if not (most and form):
        return config.model_copy(update={"patches": 0})
    if config.patches:
        check_multiple(config.patches, form)
        return config
    return config.model_copy(update={"patches": most + -most % patch_multiple(form)})


def fitting(prompts: PromptSet, config: DataConfig, room: Room) -> PromptSet:
    """The prompts that leave room for a whole completion. Only `overlong: drop` leaves any out."""
    prompts = _within_patches(prompts, config)
    lengths, seq_len = prompts.lengths, config.seq_len
    is_long = lengths + room.max_tokens > seq_len
    if not is_long.any() or (config.overlong == "drop" and not is_long.all()):
        why = f"were dropped, since {room.key}={room.max_tokens} would not fit in {seq_len} tokens"
        return prompts.without(is_long, why)
    longest, fixes = int(lengths.max()), []
    if (whole := room.length_for(longest)) >= longest + room.max_tokens:
        fixes.append(f"data.seq_len={whole}")
    if (left := seq_len - longest) > 0:
        fixes.append(f"{room.key}={left}")
    if prompts.patches[is_long].any() and (smaller := smaller_pictures(config)):
        fixes.append(smaller.removesuffix(", or "))
    if not is_long.all():
        fixes.append("data.overlong=drop to leave them out")
    where = prompts.store.problem(int(prompts.rows[lengths.argmax()])).where
    bound = f"the model's {seq_len} positions" if seq_len == room.limit else f"data.{seq_len=}"
    raise UserError(
        f"{is_long.sum():,} of the {len(lengths):,} prompts of {prompts.name} leave no room for "
        f"{room.key}={room.max_tokens} in {bound}; the longest, at {where}, has {longest} tokens. "
        + (f"Set {', or '.join(fixes)}" if fixes else "Shorten them")
    )


def _within_patches(prompts: PromptSet, config: DataConfig) -> PromptSet:
    patches, room = prompts.patches, config.patches or 0
    is_crowded = patches > room
    if not is_crowded.any() or (config.overlong == "drop" and not is_crowded.all()):
        return prompts.without(is_crowded, f"were dropped, since they exceed data.patches={room}")
    where = prompts.store.problem(int(prompts.rows[patches.argmax()])).where
    drop = "" if is_crowded.all() else "data.overlong=drop to leave them out, or "
    raise UserError(
        f"{is_crowded.sum():,} of the {len(patches):,} prompts of {prompts.name} exceed "
        f"data.patches={room}; the largest, at {where}, has {patches.max()} patches. Set "
        f"{smaller_pictures(config)}{drop}data.patches=null"
    )
