"""Packs examples into sequences by their tokens and their patches together.

A sequence starts with the largest example that is left. It then takes, again and again, the one
that fits and leaves it nearest to full. That distance weighs most any excess of one size over the
other, which only scarce examples could make up for. So that the work grows with the examples and
not with their square, they are dealt into groups that are alike, and those are packed side by side.
"""

import numpy as np

_GROUP = 1024
_SLAB = 2**16
"""The examples that are worked on at once, which a core's cache holds."""
_IMBALANCE = 16


def pack_two_sizes(
    tokens: np.ndarray, patches: np.ndarray, seq_len: int, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """The examples' indices in packed order, and the offsets at which the sequences start and end.

    Each example must fit `seq_len` tokens and `room` patches, and have a token.
    """
    tokens, patches, count = tokens.astype(np.int64), patches.astype(np.int64), len(tokens)
    ratio = max(int(patches.sum()), 1) / int(tokens.sum())
    in_sequence = min(seq_len, room / ratio) / tokens.mean()
    groups = -(-count // max(_GROUP, 8 * int(in_sequence)))
    dealt = np.append(np.lexsort((tokens, patches)), np.full(-count % groups, -1))
    dealt = dealt.reshape(-1, groups).T
    slabs = np.array_split(dealt, min(-(-dealt.size // _SLAB), groups))
    packed = [_pack(slab, tokens, patches, (seq_len, room), ratio) for slab in slabs]
    members, opens = map(np.concatenate, zip(*packed, strict=True))

    # Each group's last sequence is half full, so they are packed once more, all together.
    numbers = opens.cumsum(axis=1)
    is_last = (numbers == numbers[:, -1:]) & (members >= 0)
    is_again = is_last & (groups > 1 and 2 * is_last.sum() <= count)
    is_kept = (members >= 0) & ~is_again
    order, starts = members[is_kept], np.append(np.flatnonzero(opens[is_kept]), is_kept.sum())
    if not len(rest := members[is_again]):
        return order, starts
    more, further = pack_two_sizes(tokens[rest], patches[rest], seq_len, room)
    return np.append(order, rest[more]), np.append(starts, len(order) + further[1:])


def _pack(
    dealt: np.ndarray, tokens: np.ndarray, patches: np.ndarray, room: tuple[int, int], ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's examples in packed order, and which of them open a sequence. -1 is no example.

    Sizes up to 2^24 are exact in float32, and no operation here rounds by the machine.
    """
    own_tokens, own_patches = (sizes[dealt].astype(np.float32) for sizes in (tokens, patches))
    scale, whole = np.float32(1 / ratio), np.float32(2 * min(room[0], room[1] / ratio))
    sums, excesses = own_tokens + scale * own_patches, own_tokens - scale * own_patches
    own_tokens[dealt < 0] = np.inf  # As it is for one that has been taken.
    used_tokens, used_patches = np.zeros((2, len(dealt), 1), np.float32)
    members, opens, every = np.empty_like(dealt), np.empty(dealt.shape, bool), np.arange(len(dealt))
    for step in range(dealt.shape[1]):
        fits = (own_tokens <= room[0] - used_tokens) & (own_patches <= room[1] - used_patches)
        is_full = ~fits.any(axis=1) | (step == 0)
        fits[is_full] = own_tokens[is_full] <= room[0]
        used_tokens[is_full] = used_patches[is_full] = 0
        distances = np.square(excesses + (used_tokens - scale * used_patches))
        distances *= np.float32(_IMBALANCE) * ~is_full[:, None]
        distances += np.square(sums + (used_tokens + scale * used_patches - whole))
        taken = every, np.where(fits, distances, np.inf).argmin(axis=1)
        is_real = fits[taken]
        members[:, step], opens[:, step] = np.where(is_real, dealt[taken], -1), is_full & is_real
        used_tokens[:, 0] += own_tokens[taken]
        used_patches[:, 0] += own_patches[taken]
        own_tokens[taken] = np.inf
    return members, opens
