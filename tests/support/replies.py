"""Batches of prompts with replies, for the objectives that compare or reinforce those."""

import numpy as np

from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.training.objectives.grpo import ADVANTAGES, OLD_LOGPROBS, SAMPLER_LOGPROBS

# Each row's segments, by their lengths. Rows 3 and 7 are one of four microbatches.
PAIRS = ([4, 4, 3, 5], [9, 6], [3, 4], [5, 3, 4, 4], [3, 12], [7, 7], [6, 3], [])
ROLLOUTS = ([16], [3, 9, 4], [5], [], [11], [3, 7], [], [])


def batch(rows=PAIRS, seq_len=16, vocab_size=37):
    """Each segment has a prompt of two or three tokens, and then its reply."""
    random, shape = np.random.default_rng(0), (len(rows), seq_len)
    positions, segments = np.zeros(shape, np.int32), np.full(shape, PADDING, np.int32)
    for row, lengths in enumerate(rows):
        segments[row, : sum(lengths)] = np.repeat(range(len(lengths)), lengths)
        positions[row, : sum(lengths)] = [at for length in lengths for at in range(length)]
    ids = random.integers(vocab_size, size=(len(rows), seq_len + 1), dtype=np.int32)
    weights = (positions > np.arange(len(rows))[:, None] % 2).astype(np.float32)
    return TextBatch(ids[:, :-1], ids[:, 1:], positions, segments, weights)


def rollouts():
    """Eight of very different lengths, of whose tokens some are clipped and some masked."""
    random, text = np.random.default_rng(1), batch(ROLLOUTS)
    old = random.normal(-3.6, 0.3, text.tokens.shape)
    rewards = np.take_along_axis(random.normal(size=(len(old), 3)), text.segments, axis=1)
    extras = {
        ADVANTAGES: rewards - np.average(rewards, weights=text.weights),
        OLD_LOGPROBS: old,
        SAMPLER_LOGPROBS: old + random.normal(0, 0.5, old.shape),
    }
    return text._replace(extras={k: np.float32(x * text.weights) for k, x in extras.items()})
