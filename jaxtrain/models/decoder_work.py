"""The FLOPs of a decoder's text model. `towers/work.py` has those of its tower."""

from collections import Counter
from collections.abc import Collection

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.batch import LOGIT_COUNTS, TextBatch, count_tokens
from jaxtrain.core.patterns import TEXT, part_of
from jaxtrain.models.decoder_config import DecoderConfig
from jaxtrain.models.decoder_context import document_mask
from jaxtrain.models.layers.distinct_tokens import DISTINCT_COUNTS
from jaxtrain.models.layers.score_head import SCORE
from jaxtrain.models.layers.vocabulary import Vocabulary
from jaxtrain.models.layers.weights import named_weights


def text_sizes(model: nnx.Module, config: DecoderConfig, vocab_size: int) -> dict[str, float]:
    """How many elements of each of the text model's weights a token is multiplied by."""
    weights = [(k, w) for k, w in named_weights(model).items() if part_of(k) == TEXT]
    head = "embedding" if config.has_tied_head else "output"
    tables = {name for name, each in vars(model).items() if isinstance(each, Vocabulary)}
    looked_up = (".table", *(f"{name}.adapter.b" for name in tables - {head}))
    matrices = {name: w for name, w in weights if w.ndim > 1 and not name.endswith(looked_up)}
    last = {SCORE: config.dim} if config.head else {f"{head}.table": vocab_size * config.dim}
    return config.active_sizes(matrices) | last


def text_work(
    sizes: dict[str, float], config: DecoderConfig, frozen: Collection[str], batch: TextBatch
) -> tuple[jax.Array, jax.Array]:
    """The matmul FLOPs of a forward and of a backward pass on a batch.

    These are model FLOPs, as MFU needs: neither recomputation nor inactive experts count, and a
    shared prefix counts once.
    """
    tokens = count_tokens(batch)
    computed = batch.extras.get(DISTINCT_COUNTS, tokens).sum()
    scored = batch.extras.get(LOGIT_COUNTS, computed).sum()

    def products(names: Collection[str]) -> jax.Array:
        head = sum(sizes[name] for name in names if name.endswith(".table"))
        return 2.0 * (sum(sizes[name] for name in names) - head) * computed + 2.0 * head * scored

    total, trained = products(sizes), products(sizes.keys() - {*frozen})
    attention = jnp.float32(0)
    for each, layers in Counter(config.attention_layers(batch.tokens.shape[1])).items():
        pairs = each.count_pairs(document_mask(config, batch))
        attention += 2.0 * layers * config.heads * (each.key_dim + each.value_dim) * pairs
    attention += sum(each.flops for each in config.linear_layers()) * tokens
    return total + attention, total + trained + 2 * attention


def mixing_flops(config: DecoderConfig, layer: int, length: int) -> float:
    """A layer's forward FLOPs for a token beside its weights', in a document of this length."""
    if recurrence := config.linear_attention_at(layer):
        return recurrence.flops
    if not (each := config.attention_at(layer)):
        return 0.0
    return 2.0 * config.heads * (each.key_dim + each.value_dim) * each.mean_keys(length)
