"""Whether the data fits the model."""

import logging

from jaxtrain.config import Config
from jaxtrain.config.schema import amend
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import Corpus
from jaxtrain.data.tokenizers import load_tokenizer
from jaxtrain.errors import UserError
from jaxtrain.hub import Repository

log = logging.getLogger(__name__)

_PROBE = "The 3 quick brown foxes' den, 2025:\n\tnaïve 東京 {x += 1;}"


def check_tokenizer(data: DataConfig, model: Repository) -> None:
    """Refuses one whose ids would mean something else to a trained model."""
    if data.tokenizer in (None, model.name) or not model.find("tokenizer.json"):
        return
    plain = {"tokenizer": model.name, "eos_token": None, "chat_template": None}
    given, own = map(load_tokenizer, (data, data.model_copy(update=plain)))
    if given.encode([_PROBE])[0].tolist() != own.encode([_PROBE])[0].tolist():
        raise UserError(
            f"data.tokenizer={data.tokenizer} gives other ids than the model's own, that of "
            f"{model.name}; leave it out, or set it to null"
        )
    if given.fingerprint != own.fingerprint:
        message = "the chat template and special tokens are those of %s, and not of %s"
        log.warning(message, data.tokenizer, model.name)


def fit_vocabulary(config: Config, corpus: Corpus) -> Config:
    """The config with the vocabulary's size filled in. Refuses data that goes beyond it."""
    model, tokenizer = config.decoder, corpus.tokenizer
    if model.pretrained and tokenizer and config.data.tokenizer is None:
        raise UserError(f"{model.pretrained} has no tokenizer.json; name one with data.tokenizer")
    if config.data.seq_len > (model.max_positions or 0):
        message = "data.seq_len=%d is beyond model.max_positions=%d, which the model is meant for"
        log.warning(message, config.data.seq_len, model.max_positions)
    size = model.vocab_size or corpus.vocab_size
    if model.pretrained:
        # Some published tokenizers have a few tokens, such as one for images, that the model lacks.
        if corpus.largest_id >= size:
            raise UserError(
                f"the data has token {corpus.largest_id}, and {model.pretrained} has only {size}; "
                "take out the text that has it, or check data.tokenizer"
            )
        return config
    owner = f"data.tokenizer={tokenizer.name}" if tokenizer else "the data"
    found = f"{owner} has {corpus.vocab_size} tokens"
    if size < corpus.vocab_size:
        raise UserError(f"{found}, more than model.vocab_size={size}; raise that, or leave it out")
    if size > 2 * corpus.vocab_size:
        log.info("Most of model.vocab_size=%d goes unused: %s", size, found)
    return amend(config, "model", vocab_size=size)
