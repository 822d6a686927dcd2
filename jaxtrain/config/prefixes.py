"""Whether a run computes shared prefixes once, and how much of its data they are."""

import numpy as np
from jax.sharding import Mesh

from jaxtrain.config.padding import is_compacted
from jaxtrain.config.rl_checks import dropout_rates
from jaxtrain.config.schema import Config
from jaxtrain.core.batch import PADDING, TextBatch
from jaxtrain.core.prefixes import is_distinct
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.packing.best_fit import best_fit
from jaxtrain.data.reading import reading_of
from jaxtrain.training.loss import Loss
from jaxtrain.training.objectives.lm import LanguageModelling
from jaxtrain.training.objectives.pairs import PairObjective

_SAMPLED_SEQUENCES, _SAMPLED_TOKENS = 256, 2**21
_NARROWEST = 256
"""A narrower model's matmuls are too quick to pay for compiling its step twice."""


def with_sampled_prefixes(config: Config, corpus: object) -> Config:
    """`config`, with the distinct tokens of some of its pairs or chats, which no seed changes."""
    # A stream, whose epoch has no size, cannot be sampled.
    if not (isinstance(corpus, Corpus) and config.is_decoder and config.decoder.dim >= _NARROWEST):
        return config
    if corpus.objective != "sft" and reading_of(corpus.objective).sides == 1:
        return config
    count = min(_SAMPLED_SEQUENCES, -(-_SAMPLED_TOKENS // config.data.seq_len), corpus.epoch_size)
    return with_prefixes_of(config, corpus.typical(count)) if count else config


def with_prefixes_of(config: Config, sample: TextBatch) -> Config:
    """`config`, for data of which these sequences, on the host, are typical."""
    counts = (x.sum(axis=1).tolist() for x in (is_distinct(sample), sample.segments != PADDING))
    data = config.data.with_distinct_tokens(tuple(zip(*counts, strict=True)))
    return config.model_copy(update={"data": data})


def distinct_shares(config: Config, loss: Loss, mesh: Mesh) -> list[float]:
    """The share of distinct tokens in typical sequences, or none where sharing would be inexact.

    Under dropout each copy of a token has its own mask, and under LongRoPE its frequencies may
    depend on its document's length. Context parallelism puts the copies on different devices.
    An expert's capacity may drop one copy alone, and multi-token prediction reads later tokens.
    A user's model or objective may do anything with a batch.
    """
    data = config.data
    if not (data.distinct_tokens and isinstance(loss.objective, PairObjective | LanguageModelling)):
        return []
    if any(dict(config.model).get(key) for key in ("capacity_factor", "mtp_loss")):
        return []
    if mesh.shape["context"] > 1 or not getattr(loss.abstract.model(), "is_built_in", False):
        return []
    switches = [rope.switch for rope in config.decoder.ropes() if rope.switch]
    if dropout_rates(config) or any(switch < data.seq_len for switch in switches):
        return []
    counts = np.array(data.distinct_tokens)
    distinct = _once_compacted(counts, config) if is_compacted(config) else counts[:, 0]
    return (distinct / data.seq_len).tolist()


def _once_compacted(counts: np.ndarray, config: Config) -> np.ndarray:
    """The distinct tokens of the sequences into which batches of these examples are moved."""
    sums = []
    for batch in np.array_split(counts, max(len(counts) // config.train.batch_size, 1)):
        members, starts = best_fit(batch[:, 1], config.data.seq_len)
        sums.append(np.add.reduceat(batch[members, 0], starts[:-1]))
    return np.concatenate(sums)
