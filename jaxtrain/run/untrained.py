"""Finds the tokens that a pretrained model has not learnt, whose rows LoRA must train too.

A base model's tokenizer often has markers for chat that were never in its data. Their rows of the
head are all alike, so no change to the layers below can make the model choose one, and end a turn.
"""

import logging
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from jaxtrain.config import Config
from jaxtrain.config.build import unsharded_state
from jaxtrain.config.schema import amend
from jaxtrain.config.trained import without_picture_token
from jaxtrain.core.errors import UserError
from jaxtrain.core.hub import Repository
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.data.user_source import Dataset
from jaxtrain.models.lora import token_adapter_path
from jaxtrain.models.peft.weights import open_weights
from jaxtrain.models.pretrained import read_config
from jaxtrain.run.run_dir import Record

log = logging.getLogger(__name__)

_ALIKE = 0.1
"""Rows are alike within this share of the median row's norm.

SmolLM2-135M's ChatML markers lie 0.02 from an unused row, and its rare trained tokens 0.25.
"""
_BLOCK_ROWS, _BLOCK_TOKENS = 2**12, 2**22


def with_token_rows(
    config: Config, corpus: Corpus | Dataset, record: Record, origin: Record
) -> Config:
    """The config with `lora.tokens` filled in, from the data or from an earlier run.

    `record` is that of the run to resume, and `origin` that of a new run's `run.start_from`. The
    key stays None where no rows are trained, as in the record of a run from before it existed.
    """
    if origin and not origin["config"].get("lora"):
        origin = {}  # The adapters are new, and so are their rows.
    lora, earlier = config.lora, record or origin
    kept = ((earlier.get("config") or {}).get("lora") or {}).get("tokens")
    given = lora.tokens if lora else None
    needed = [*dict.fromkeys([*(given or ()), *_new_rows(config)])]
    # The rows that `lora.init` brings are no choice of the user's against any others.
    if given is not None and ("lora", "tokens") not in config.keys_of_pretrained:
        return _with_tokens(config, kept if earlier and {*needed} == {*(kept or ())} else needed)
    usual = _with_tokens(config, kept if earlier else needed or None)
    if not isinstance(corpus, Corpus) or record or origin.get("data") == corpus.digest:
        return usual

    if not (corpus.tokenizer and (found := _frozen_and_untrained(config, corpus))):
        return usual
    names = ", ".join(corpus.tokenizer.spell(found))
    if origin and not {*found} <= {*(kept or ())}:
        raise UserError(
            f"the data has {names}, which the model has not learnt, and run.start_from="
            f"{config.run.start_from} does not train all their rows; take its weights with "
            f"jaxtrain export and model.pretrained, or go without: 'lora.tokens={kept or []}'"
        )
    log.info("Training the rows of %s too, which the model has not learnt", names)
    return _with_tokens(config, kept if origin else sorted({*found, *needed}))


def untrained_rows(table: np.ndarray, tokens: Collection[int]) -> set[int]:
    """Those tokens whose row is like another row, like the mean row, or like zero.

    Tokens that never occur all get the same gradient in the head. In the embedding they get none,
    and decay. A row that was added later usually starts as the mean.
    """
    ids = np.array(sorted(tokens))
    own = table[ids].astype(np.float32)
    own_squares = np.square(own).sum(axis=1)
    nearest, total, squares = own_squares, np.zeros_like(own[0]), []
    for start in range(0, len(table), _BLOCK_ROWS):
        block = table[start : start + _BLOCK_ROWS].astype(np.float32)
        squares.append(np.square(block).sum(axis=1))
        distances = own_squares[:, None] - 2 * own @ block.T + squares[-1]
        distances[ids[:, None] == np.arange(start, start + len(block))] = np.inf
        nearest, total = np.minimum(nearest, distances.min(axis=1)), total + block.sum(axis=0)
    nearest = np.minimum(nearest, np.square(own - total / len(table)).sum(axis=1))
    return {*ids[nearest <= _ALIKE**2 * np.median(np.concatenate(squares))].tolist()}


def _new_rows(config: Config) -> list[int]:
    """The ids of `data.new_tokens`, with any others by which the model's tables have grown."""
    if not (config.is_decoder and (ids := {*config.data.new_token_ids})):
        return []
    if name := config.pretrained:
        model = config.decoder
        ids.update(range(read_config(name, model.ignore).vocab_size or 0, model.vocab_size or 0))
    return [*without_picture_token(config, sorted(ids))]


def _with_tokens(config: Config, tokens: Collection[int] | None) -> Config:
    if config.lora is None:
        return config
    return amend(config, lora={"tokens": None if tokens is None else tuple(tokens)})


def _frozen_and_untrained(config: Config, corpus: Corpus) -> list[int]:
    """The ids for `lora.tokens`. Refuses a `train.freeze` under which no turn would end."""
    tokenizer, is_partial = corpus.tokenizer, config.lora or config.train.freeze
    if not (is_partial and tokenizer and config.pretrained):
        return []
    added = without_picture_token(config, tokenizer.added_ids - {*config.data.new_token_ids})
    if not (used := _in_data(corpus, {*added})):
        return []
    model, shapes = config.decoder, unsharded_state(_with_tokens(config, sorted(used))).shapes
    head = "embedding.table" if model.has_tied_head else "output.table"
    if not (frozen := {"embedding.table", head} & shapes.frozen.keys()):
        return []
    source = open_weights(model, config.lora, shapes.weights)
    untrained = {
        name: untrained_rows(source.read(tensor)[name], used)
        for tensor in model.hf.tensors(model, shapes.weights)
        for name in frozen.intersection(tensor.parts)
    }
    ends = untrained.get(head, set()) & tokenizer.stop_ids
    if ends and not (config.lora and token_adapter_path(head) in shapes.params):
        raise UserError(
            f"{model.pretrained} has not learnt {tokenizer.spell(sorted(ends))[0]}, and with "
            f"{head} frozen it would never end a reply; take that out of train.freeze"
        )
    if not config.lora:
        return []
    return sorted((used & _foreign_markers(config, tokenizer)).union(*untrained.values()))


def _in_data(corpus: Corpus, tokens: set[int]) -> set[int]:
    found: set[int] = set()
    for part in (p for source in corpus.sources for store in source.stores for p in store.parts):
        for start in range(0, len(part.tokens), _BLOCK_TOKENS):
            counts = np.bincount(part.tokens[start : start + _BLOCK_TOKENS].astype(np.intp))
            found |= tokens.intersection(np.flatnonzero(counts).tolist())
    return found


def _foreign_markers(config: Config, tokenizer: Tokenizer) -> set[int]:
    """The run's markers that the model's own template lacks, whatever their rows look like."""
    name = config.pretrained
    assert name is not None
    if not Repository(name).find("tokenizer.json"):
        return set()
    own = {"tokenizer": name, "eos_token": None, "chat_template": None, "template_args": None}
    return _markers(tokenizer) - _markers(load_tokenizer(config.data.model_copy(update=own)))


def _markers(tokenizer: Tokenizer) -> set[int]:
    markers = {*tokenizer.prefix, *tokenizer.stop_ids}
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    with suppress(UserError):  # A template that the data needs has already rendered it.
        markers.update(tokenizer.encode_chat(turns))
    return markers
