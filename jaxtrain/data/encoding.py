"""Tokenises a stream of documents in bounded memory, however long one of them is."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxtrain.data.readers import CHUNK_CHARS, Document
from jaxtrain.data.tokenizers import Tokenizer

_BATCH_CHARS = 2**21
_CONTEXT_CHARS = 64

# The last place to cut, best first: the end of a word, then the end of one before punctuation.
_CUTS = (re.compile(r".*[^\W_](?=\s)", re.S), re.compile(r".*[^\W_](?=[^\w'])", re.S))


class Piece(NamedTuple):
    """Part of a document. Pieces are tokenised independently, and so in parallel."""

    context: str
    """The text just before, or "" in a document's first piece."""
    text: str
    is_last: bool


def encode_documents(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields runs of token ids, each with the offsets in it at which a document ends.

    A document with no text yields nothing.
    """
    with ThreadPoolExecutor(1) as pool:
        running = None
        for batch in _batches(piece for document in documents for piece in _pieces(document)):
            finished, running = running, pool.submit(_encode, batch, tokenizer)
            if finished:
                yield finished.result()
        if running:
            yield running.result()


def _pieces(document: Document) -> Iterator[Piece]:
    context = text = ""
    for chunk in document:
        if len(text) >= CHUNK_CHARS // 2:
            cut = next((match.end() for p in _CUTS if (match := p.match(text))), len(text))
            yield Piece(context, text[:cut], False)
            context, text = (context + text[:cut])[-_CONTEXT_CHARS:], text[cut:]
        text += chunk
    if text:
        yield Piece(context, text, True)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text) + _CONTEXT_CHARS
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _encode(pieces: list[Piece], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """A tokenizer may treat the start of a text specially, as by adding a space. So a piece is
    encoded behind its context, whose own tokens are then taken off again."""
    prefix, suffix = (np.array(ids, np.uint32) for ids in (tokenizer.prefix, tokenizer.suffix))
    encoded = tokenizer.encode([piece.context + piece.text for piece in pieces])
    contexts = iter(tokenizer.encode([piece.context for piece in pieces if piece.context]))
    parts, ends, length = [], [], 0
    for piece, ids in zip(pieces, encoded, strict=True):
        if piece.context:
            known = next(contexts)
            is_boundary = np.array_equal(ids[: len(known)], known)
            own = [ids[len(known) :] if is_boundary else tokenizer.encode([piece.text])[0]]
        else:
            own = [prefix, ids]
        own += [suffix] * piece.is_last
        parts += own
        length += sum(map(len, own))
        ends += [length] * piece.is_last
    return np.concatenate(parts), np.array(ends, np.int64)
