"""Turns text into token ids."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers

from jaxtrain.data.config import DataConfig
from jaxtrain.errors import UserError
from jaxtrain.files import user_path

log = logging.getLogger(__name__)

_USUAL_EOS_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")


class Tokenizer(Protocol):
    vocab_size: int
    prefix: list[int]
    """The ids that begin every document."""
    suffix: list[int]
    """The ids that end it."""
    fingerprint: str
    """Differs whenever `encode` might."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, with no prefix or suffix."""


def load_tokenizer(config: DataConfig) -> Tokenizer:
    if config.tokenizer != "bytes":
        path = user_path(config.tokenizer)
        return JsonTokenizer(path / "tokenizer.json" if path.is_dir() else path, config.eos_token)
    if config.eos_token is not None:
        raise UserError("data.eos_token does not apply to the bytes tokenizer; remove it")
    return ByteTokenizer()


class ByteTokenizer:
    """UTF-8 bytes. Byte 255 occurs in no UTF-8 text, so it ends a document."""

    def __init__(self) -> None:
        self.vocab_size, self.fingerprint = 256, "bytes"
        self.prefix: list[int] = []
        self.suffix = [255]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class JsonTokenizer:
    """A Hugging Face `tokenizer.json`. It encodes a batch on all cores."""

    def __init__(self, path: Path, eos_token: str | None) -> None:
        if not path.is_file():
            raise UserError(f"data.tokenizer: no file {path}; use bytes, or a tokenizer.json")
        try:
            spec = json.loads(path.read_bytes())
            # These would cut or pad documents, or tokenise them differently each time.
            spec |= {"truncation": None, "padding": None}
            if spec["model"].get("dropout"):
                spec["model"]["dropout"] = None
            text = json.dumps(spec)
            self._encoder = _encoder(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # The library raises plain exceptions.
            raise UserError(f"data.tokenizer: {path} is not a tokenizer.json: {error!r}") from None

        self._path = path
        self.vocab_size = max(self._encoder.get_vocab().values(), default=0) + 1
        self.fingerprint = hashlib.sha256(f"{tokenizers.__version__}{text}".encode()).hexdigest()
        self.prefix, self.suffix = self._special_ids()
        eos = self._eos_id(eos_token or _declared_eos(path))
        if eos is not None and self.suffix[-1:] != [eos] and (eos_token or not self.suffix):
            self.suffix.append(eos)
        if not self.suffix:
            log.warning("%s names no token that ends a document; set data.eos_token", path)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        # Before 1.0, the plain method also computes offsets, which we have no use for.
        encode = getattr(self._encoder, "encode_batch_fast", self._encoder.encode_batch)
        try:
            encodings = encode(texts, add_special_tokens=False)
        except Exception as error:
            raise UserError(f"data.tokenizer: {self._path} cannot encode: {error}") from None
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def _special_ids(self) -> tuple[list[int], list[int]]:
        """What the tokenizer's own template puts before and after a text."""
        added = self._encoder.encode("").ids
        for word in self._encoder.get_vocab() if added else ():
            plain = self._encoder.encode(word, add_special_tokens=False).ids
            if plain and not set(plain) & set(added):
                before = self._encoder.encode(word).ids.index(plain[0])
                return added[:before], added[before:]
        return added, []

    def _eos_id(self, token: str | None) -> int | None:
        if token is None:
            ids = map(self._encoder.token_to_id, _USUAL_EOS_TOKENS)
            return next((i for i in ids if i is not None), None)
        if (found := self._encoder.token_to_id(token)) is None:
            raise UserError(f"{self._path} has no token {token!r}; set data.eos_token to one")
        return int(found)


def _encoder(tokenizer: Any) -> Any:
    """From version 1.0 a tokenizer is compiled before it encodes."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _declared_eos(tokenizer_path: Path) -> str | None:
    path = tokenizer_path.with_name("tokenizer_config.json")
    if not path.is_file():
        return None
    try:
        token = json.loads(path.read_bytes()).get("eos_token")
        return token and str(token["content"] if isinstance(token, dict) else token)
    except (ValueError, AttributeError, KeyError) as error:
        raise UserError(f"{path} cannot be read ({error!r}); set data.eos_token") from None
