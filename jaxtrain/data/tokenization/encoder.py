"""Tokenises a stream of examples in bounded memory, however long a document is."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.example_types import (
    IGNORE_INDEX,
    Completion,
    Conversation,
    Document,
    Example,
    Labelled,
    Preference,
    Tokens,
    pictures_in,
)
from jaxtrain.data.pictures.reference import PictureRef
from jaxtrain.data.prefetch import prefetch_map
from jaxtrain.data.readers import ReadOptions, read_examples
from jaxtrain.data.readers.decoding import CHUNK_CHARS
from jaxtrain.data.reading import reading_of
from jaxtrain.data.tokenization.chat_layouts import ChatLayouts
from jaxtrain.data.tokenization.labels import common_prefix, joined, labelled
from jaxtrain.data.tokenization.loss_mask import MaskedText, masked_texts
from jaxtrain.data.tokenization.pictures import mask_pictures
from jaxtrain.data.tokenization.tokenizer import Tokenizer

LARGEST_ID = 2**31 - 2
LOCATIONS_KEPT = 3

_BATCH_CHARS = 2**21
_CONTEXT_CHARS = 64
_PICTURE_BYTES_A_CHAR = 32
_SKIPPED = "were skipped, since they cannot be tokenised as they are"

# The last place to cut, best first: the end of a word, then the end of one before punctuation.
_CUTS = (re.compile(r".*[^\W_](?=\s)", re.S), re.compile(r".*[^\W_](?=[^\w'])", re.S))


class TokenBlock(NamedTuple):
    """Consecutive tokens: of documents, or else of whole examples, which have labels."""

    ids: np.ndarray
    ends: np.ndarray
    """The offsets at which a document, an example or a side of a pair ends."""
    labels: np.ndarray | None = None
    needs: Sequence[int] = ()
    """For each end, the shortest length to which it can be truncated and keep a target."""
    locations: Iterable[str] = ()
    """Each example's location in its file."""
    undesirable: Sequence[bool] = ()
    """For each example, whether its reply is one to avoid. Only `kto` has these."""
    pictures: Sequence[tuple[PictureRef, ...]] = ()
    """For each end, the pictures before it, if the block has any. Each has one token."""
    picture_places: Sequence[int] = ()
    """The offset of each picture's token."""


class Piece(NamedTuple):
    """Part of a document. Pieces are tokenised independently, and so in parallel."""

    context: str
    """The text just before, or "" in a document's first piece."""
    text: str
    is_last: bool
    is_cut: bool = False
    """Whether a stream's window ends here, so that the document's rest comes as another."""


Unit = Example | Piece
_Unlabelled = Document | Piece | Completion | Conversation | Preference | Tokens


class _Rendered(NamedTuple):
    location: str
    sides: list[MaskedText] | list[Tokens]
    undesirable: tuple[bool, ...] = ()
    """The label of each side, if the sides are to be examples of their own."""


_Item = Piece | _Rendered | np.ndarray
_Read = Iterable[Iterable[tuple[str, Unit]]]
_Notes = list[tuple[str, str]]


def locate(location: str, files: list[Path]) -> str:
    """Expands a stored location, which has its file's number, since a store outlives file names."""
    number, _, where = location.partition(" ")
    return where.replace("{}", str(files[int(number)]), 1)


class Encoder:
    def __init__(
        self, files: list[Path], options: ReadOptions, tokenizer: Tokenizer, objective: str
    ) -> None:
        self._files, self._options = files, options
        self._tokenizer, self._objective = tokenizer, objective
        self._reading = reading_of(objective)
        self._write_chat = ChatLayouts(tokenizer, self._reading).write
        self._picture_ids: list[int] = []
        self._names = [*map(str, files)]
        self.kinds: set[str] = set()
        """The names of the types of example that have been read."""
        self.notes: dict[str, tuple[int, list[str]]] = {}
        """For each thing that the user should know, how often it happened, and where first."""

    def blocks(self, read: _Read | None = None) -> Iterator[TokenBlock]:
        """The files' tokens. Two batches are tokenised at once, so no core waits for Python.

        Args:
          read: each file's examples with their locations, if they have been read already.
        """
        read = read or (
            read_examples(path, self._options, partial(self._note_at, number), self._reading)
            for number, path in enumerate(self._files)
        )
        for blocks, notes in prefetch_map(self._encode, self._batches(read), workers=2):
            for text, location in notes:  # Here and not in the workers, to keep the files' order.
                self._note(text, location)
            yield from blocks

    def _batches(self, read: _Read) -> Iterator[list[_Item]]:
        batch, chars = [], 0
        for item, size in self._items(read):
            batch.append(item)
            chars += size + _CONTEXT_CHARS
            if chars >= _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
        if batch:
            yield batch

    def _items(self, read: _Read) -> Iterator[tuple[_Item, int]]:
        reading, tokenizer = self._reading, self._tokenizer
        for number, examples in enumerate(read):
            for where, given in examples:
                example, undesirable = self._checked(where, given)
                self.kinds.add((Document if type(example) is Piece else type(example)).__name__)
                if isinstance(example, Document):
                    for piece in pieces(example.chunks, tokenizer.new_tokens.values()):
                        yield piece, len(piece.text)
                    continue
                if isinstance(example, Piece):
                    yield example, len(example.text)
                    continue
                location = self._location(number, where)
                if isinstance(example, Tokens):
                    if max(int(a.max(initial=0)) for a in example if a is not None) > LARGEST_ID:
                        raise UserError(f"{where}: a token id may be {LARGEST_ID:,} at most")
                    is_text = example.labels is None and self._reading.takes_documents
                    rendered = _Rendered(location, [example], undesirable)
                    yield example.ids if is_text else rendered, len(example.ids)
                    continue
                found: list[str] = []
                try:
                    sides = masked_texts(
                        example, reading, tokenizer, self._write_chat, found.append
                    )
                except TemplateError as error:
                    self._note(*self._skipped(location, f"the chat template {error}"))
                    continue
                if pictures_in(example):  # Here, since a template renders for one thread at a time.
                    self._picture_ids = self._picture_ids or tokenizer.picture_ids()
                for text in dict.fromkeys(found) if found else ():
                    self._note(text, location)
                # Where batches end is in the digest of labelled examples, so this must stay.
                size = 3 * sum([len(side.text) for side in sides])
                for source, *_ in pictures_in(example):  # A batch holds the inline ones.
                    size += len(source) // _PICTURE_BYTES_A_CHAR if type(source) is bytes else 0
                yield _Rendered(location, sides, undesirable), size

    def _checked(self, where: str, unit: Unit) -> tuple[_Unlabelled, tuple[bool, ...]]:
        """A unit that the objective can take, and under `kto` which sides are undesirable."""
        if isinstance(unit, Labelled):
            return unit.example, (not unit.is_desirable,)
        if isinstance(unit, Preference):
            return unit, (False, True) if self._reading.takes_labels else ()
        if self._reading.sides == 2:
            raise UserError(
                f"{where}: train.objective={self._objective} needs a chosen and a rejected reply, "
                "and this is not such a pair; name them with data.columns, or use lm or sft, or "
                "kto for replies with a label"
            )
        if self._reading.takes_labels:
            raise UserError(
                f"{where}: train.objective={self._objective} needs a prompt, a completion and a "
                "label, or a pair, and this is plain text; name them with data.columns"
            )
        return unit, ()

    def _encode(self, batch: list[_Item]) -> tuple[list[TokenBlock], _Notes]:
        notes: _Notes = []
        encoders: dict[type, Callable] = {
            Piece: self._encode_pieces,
            _Rendered: partial(self._encode_examples, notes=notes),
        }
        blocks = (encoders.get(kind, _as_block)([*items]) for kind, items in groupby(batch, type))
        return [block for block in blocks if block], notes

    def _encode_pieces(self, pieces: list[Piece]) -> TokenBlock:
        """Encodes each piece behind its context, since a tokenizer may put a space at a start."""
        tokenizer = self._tokenizer
        prefix, suffix = (np.array(ids, np.int64) for ids in (tokenizer.prefix, tokenizer.suffix))
        encoded = tokenizer.encode_batch([piece.context + piece.text for piece in pieces])
        contexts = iter(
            tokenizer.encode_batch([piece.context for piece in pieces if piece.context])
        )
        parts, ends, length = [], [], 0
        for (context, text, is_last, is_cut), ids in zip(pieces, encoded, strict=True):
            if context:
                known = next(contexts)
                is_boundary = np.array_equal(ids[: len(known)], known)
                ids = ids[len(known) :] if is_boundary else tokenizer.encode_batch([text])[0]
            elif tokenizer.prefix_for(ids):
                parts.append(prefix)
                length += len(prefix)
            parts.append(ids)
            length += len(ids)
            if is_last:
                own = tokenizer.suffix_for(text)
                parts.append(suffix if own is tokenizer.suffix else np.array(own, np.int64))
                length += len(parts[-1])
            if is_last or is_cut:
                ends.append(length)
        return TokenBlock(joined(parts), np.array(ends, np.int64))

    def _encode_examples(self, examples: list[_Rendered], notes: _Notes) -> TokenBlock | None:
        sides = [side for example in examples for side in example.sides]
        ids, labels, offsets, faults = segments = labelled(sides, self._tokenizer)
        shown = [getattr(side, "pictures", ()) for side in sides]
        is_picture = mask_pictures(segments, shown, self._picture_ids) if any(shown) else None
        # A side's first token is no target, since nothing comes before it.
        starts, targets = offsets[:-1], np.append(np.flatnonzero(labels != IGNORE_INDEX), len(ids))
        firsts = targets.take(targets.searchsorted(starts + 1), mode="clip")
        lasts = targets[targets.searchsorted(offsets[1:]) - 1]
        has_target, shared = (firsts < offsets[1:]).tolist(), np.zeros(len(sides), int)
        is_kept, locations, undesirable, end = np.ones(len(sides), bool), [], list[bool](), 0
        for location, own, verdicts in examples:
            at, end, is_same = end, end + len(own), False
            if len(own) == 2:
                chosen, rejected = (ids[offsets[i] : offsets[i + 1]] for i in (at, at + 1))
                shared[at:end] = common_prefix(chosen, rejected)
                is_same = len(chosen) == len(rejected) == shared[at]
                is_same = is_same and _sources(shown[at]) == _sources(shown[at + 1])
            if fault := faults and (faults.get(at) or faults.get(end - 1)):
                notes.append(self._skipped(location, fault))
            elif is_same:
                notes.append(("were dropped, since their two sides are the same", location))
            elif not (has_target[at] and has_target[end - 1]):
                notes.append(("were dropped, since they have no token to train on", location))
            else:
                locations += [location] * (len(verdicts) or 1)
                undesirable += verdicts
                continue
            is_kept[at:end] = False
        if not locations:
            return None
        sizes, needs = (
            np.diff(offsets),
            np.minimum(np.maximum(firsts - starts, shared), lasts - starts),
        )
        if not is_kept.all():
            ids, labels = (tokens[np.repeat(is_kept, sizes)] for tokens in (ids, labels))
        ends = np.cumsum(sizes[is_kept])
        block = TokenBlock(ids, ends, labels, needs[is_kept].tolist(), locations, undesirable)
        if is_picture is None:
            return block
        places = np.flatnonzero(is_picture[np.repeat(is_kept, sizes)]).tolist()
        return block._replace(pictures=[*compress(shown, is_kept)], picture_places=places)

    def _location(self, number: int, where: str) -> str:
        return f"{number} {where.replace(self._names[number], '{}', 1)}"

    def _skipped(self, location: str, fault: str) -> tuple[str, str]:
        """The note for an example that cannot be used, or the error if none may be skipped."""
        if self._options.on_error == "stop":
            raise UserError(f"{locate(location, self._files)}: {fault}") from None
        return _SKIPPED, f"{location}: {fault}"

    def _note_at(self, number: int, text: str, where: str) -> None:
        self._note(text, self._location(number, where))

    def _note(self, text: str, location: str) -> None:
        count, locations = self.notes.get(text, (0, []))
        self.notes[text] = count + 1, [*locations, location][:LOCATIONS_KEPT]


def pieces(chunks: Iterable[str], whole: Collection[str] = ()) -> Iterator[Piece]:
    """Cuts a document at word boundaries, but inside none of `whole`. An empty one has no piece."""
    context = text = ""
    for chunk in chunks:
        if len(text) >= CHUNK_CHARS // 2:
            cut = next((match.end() for p in _CUTS if (match := p.match(text))), len(text))
            cut = (whole and _outside(whole, text + chunk, cut)) or cut
            yield Piece(context, head := text[:cut], False)
            context, text = (context + head[-_CONTEXT_CHARS:])[-_CONTEXT_CHARS:], text[cut:]
        text += chunk
    if text:
        yield Piece(context, text, True)


def _outside(tokens: Collection[str], text: str, cut: int) -> int:
    """The last offset up to `cut` that is inside none of these tokens in `text`."""
    while True:
        starts = (text.find(t, max(cut - len(t) + 1, 0), cut + len(t) - 1) for t in tokens)
        if (start := min((at for at in starts if at >= 0), default=cut)) == cut:
            return cut
        cut = start


def _sources(pictures: tuple[PictureRef, ...]) -> list[object]:
    return [picture.source for picture in pictures]


def _as_block(documents: list[np.ndarray]) -> TokenBlock:
    ends = np.cumsum([len(ids) for ids in documents if len(ids)], dtype=np.int64)
    return TokenBlock(joined(documents), ends)
