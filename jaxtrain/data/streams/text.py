"""Streams text: it is tokenised, packed and shuffled a window at a time, as training goes on.

A source's first window, its head, is the same for every seed and in every epoch. It stands for the
source before the run: the sequence length, the held-out data and the report all come from it.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from itertools import chain, count

import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import explain_os_errors
from jaxtrain.core.types import Json
from jaxtrain.data import summary
from jaxtrain.data.cache import hash_of
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import Corpus, assemble, check_for_columns, tokenize_held_out
from jaxtrain.data.discovery.inputs import Files, find_inputs
from jaxtrain.data.failures import explain_failures
from jaxtrain.data.hf_datasets import Catalog
from jaxtrain.data.packing.seq_len import MAX_OVERLONG
from jaxtrain.data.packing.subset import Subset
from jaxtrain.data.readers.megatron import underlying_files
from jaxtrain.data.reading import reading_of
from jaxtrain.data.sampler import interleaver, permute
from jaxtrain.data.store.holdout import without_overlaps
from jaxtrain.data.store.in_memory import store_of
from jaxtrain.data.store.token_store import Store, StorePart
from jaxtrain.data.streams.cursor import Cursor, Run, Shard
from jaxtrain.data.streams.stream import concatenated
from jaxtrain.data.streams.windows import Window, WindowedStream
from jaxtrain.data.tokenization.encoder import Encoder
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_NO_PICTURES = (
    "the data is streamed, and the sizes of pictures must be known before the run; set "
    "data.stream=false, or give a datasets.Dataset for an IterableDataset"
)


class TextSource:
    """One source of a mixture: its shards, and its head, which is read at once."""

    def __init__(
        self, files: Files, catalog: Catalog, tokenizer: Tokenizer, objective: str, buffer: int
    ) -> None:
        self._name, self._options, self._buffer = files.name, files.options, buffer
        self._tokenizer, self._objective, self._reading = (
            tokenizer,
            objective,
            reading_of(objective),
        )
        self._shards: list[Shard] = []
        whole = tuple(tokenizer.new_tokens.values())
        shard = partial(Shard, options=files.options, whole=whole, reading=self._reading)
        for path in files.paths:
            own = [shard(name, dataset=make) for name, make in catalog.shards(path).items()]
            self._shards += own or [shard(path)]
        self.names = [s.name.name if s.dataset is None else str(s.name) for s in self._shards]
        """The shards' names. A hub's have its commit, and a file's lacks its folder."""
        paths = (shard.name for shard in self._shards if shard.dataset is None)
        self.sizes = [underlying_files(path)[0].stat().st_size for path in paths]
        self.is_evaluated = False
        """Whether its very files are those of `data.eval`, and so are trained on regardless."""
        self._logged: set[str] = set()
        self._order = _shuffled(len(self._shards), 0, 0)
        cursor = Cursor(self._shards, self._order, None, False, self._note)
        self.head = self._tokenize(cursor.read(buffer))
        self._after_head = cursor.state()

    def windows(
        self, head: Subset, held: list[StorePart], seed: int, start: Json | None, is_replay: bool
    ) -> Iterator[Window]:
        """The windows from `start` on, without the examples that `held` has."""
        start = start or {"epoch": 0, "window": 0, "cursor": None, "examples": 0, "overlong": 0}
        held = [] if self.is_evaluated else held
        counts = {key: start[key] for key in ("examples", "overlong")}
        first, state = start["window"], start["cursor"]
        for epoch in count(start["epoch"]):
            opened = self._after_head["opened"]
            rest = self._order[opened:]
            order = [*self._order[:opened], *(rest[i] for i in _shuffled(len(rest), seed, epoch))]
            # No hash vouches for the library's state after the head, so that is read again.
            if first <= 1:
                state, is_replay = self._after_head, True
            cursor = Cursor(self._shards, order, state, is_replay, self._note)
            for number in count(first):
                here = {"epoch": epoch, "window": number, "cursor": cursor.state()} | counts
                if not (subset := self._next(cursor, head.config, held) if number else head):
                    break
                counts = self._check_lengths(subset, counts)
                rows = partial(_rows, subset, seed, (epoch << 32) + number)
                yield Window(here, subset.digest, len(subset.sequences), rows)
            if not epoch:
                log.info("%s has been read to its end, and starts again", self._name)
            first = 0

    def _next(self, cursor: Cursor, config: DataConfig, held: list[StorePart]) -> Subset | None:
        if not (runs := cursor.read(self._buffer)):
            return None
        store = self._tokenize(runs)
        kept = [without_overlaps(part, held) for part in store.parts]
        subset = Subset(self._name, [store], kept, config, has_overlaps=True)
        for text, line in summary.notes_by_kind(subset).items():
            self._log_once(text, line)
        return subset

    def _tokenize(self, runs: list[Run]) -> Store:
        names = [run.name for run in runs]
        encoder = Encoder(names, self._options, self._tokenizer, self._objective)
        blocks = [*encoder.blocks(run.units for run in runs)]
        return store_of(blocks, encoder, names, self._reading.sides).read_as(self._reading)

    def _check_lengths(self, subset: Subset, counts: Json) -> Json:
        """Adds a window to the counts of examples, and refuses too many that do not fit."""
        parts, config = subset.examples, subset.config
        examples = counts["examples"] + sum(p.examples + len(p.dropped) for p in parts)
        overlong = counts["overlong"] + sum(len(p.cut) + len(p.dropped) for p in parts)
        # The first examples are the head's, which were checked before the run began.
        is_growing = counts["examples"] and overlong > counts["overlong"]
        if config.overlong is None and is_growing and overlong > MAX_OVERLONG * examples:
            raise UserError(
                f"data.seq_len={config.seq_len} would cut or drop {overlong:,} of the first "
                f"{examples:,} examples of {self._name}. Set data.overlong=cut to accept the loss, "
                "or a larger data.seq_len in another run.dir"
            )
        return {"examples": examples, "overlong": overlong}

    def _note(self, text: str, where: str) -> None:
        self._log_once(text, f"example(s) {text}; first at {where}")

    def _log_once(self, text: str, line: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.info("%s: %s", self._name, line)


class Mixture:
    """Streams that take turns by their shares, as the sources of a token store's mixture do."""

    def __init__(self, streams: list[WindowedStream], shares: list[Fraction]) -> None:
        self._streams, self._interleave, self._index = streams, interleaver(shares), 0

    def take(self, count: int) -> TextBatch:
        owners, _ = self._interleave(self._index + np.arange(count))
        self._index += count
        numbers, counts = np.unique(owners, return_counts=True)
        parts = [self._streams[n].take(int(c)) for n, c in zip(numbers, counts, strict=True)]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return TextBatch(*(array[back] for array in concatenated(parts)[:5]))

    def state_dict(self) -> Json:
        return {"index": self._index, "sources": [each.state_dict() for each in self._streams]}

    def load_state_dict(self, state: Json) -> None:
        self._index = state["index"]
        for stream, own in zip(self._streams, state["sources"], strict=True):
            stream.load_state_dict(own)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()


@dataclass(frozen=True)
class StreamedCorpus(Corpus):
    """A corpus whose `sources` are only the heads of its `streamed` ones."""

    streamed: list[TextSource] = field(default_factory=list)

    @property
    def digest(self) -> str:
        names = [source.names for source in self.streamed]
        order = hash_of([super().digest, names, self.config.shuffle_buffer])
        return f"{order}-{hash_of([source.sizes for source in self.streamed])}"

    def can_go_on_from(self, digest: str) -> bool:
        """Whether only files' sizes differ. A stream finds damage late, so that may be mended."""
        return digest.partition("-")[0] == self.digest.partition("-")[0]

    @property
    def epoch_size(self) -> int:
        return 0

    def stream(self, seed: int) -> Mixture:
        """The training sequences, without end."""
        held = _held_out_parts(self.held_out)
        streams = [
            WindowedStream(head.name, partial(source.windows, head, held, seed + (number << 32)))
            for number, (source, head) in enumerate(zip(self.streamed, self.sources, strict=True))
        ]
        return Mixture(streams, self.shares)


def prepare_streamed(
    config: DataConfig, objective: str, limit: int | None, catalog: Catalog
) -> StreamedCorpus:
    """As `prepare`, but of the training data it reads only each source's head."""
    if config.eval_fraction:
        raise UserError(
            "data.eval_fraction is a share of all the data, and a stream has no length; leave it "
            "out to hold out some of its beginning, set it to 0, or set data.eval"
        )
    if config.sources()[1:] and config.sources()[0].weight is None:
        raise UserError("streams have no sizes to be mixed by; give each of data.train a weight")
    if config.picture_format:
        config = config.with_pictures(_NO_PICTURES)
    with explain_failures("reading data.train"), explain_os_errors("prepare the data", UserError):
        inputs, tokenizer = find_inputs(config, catalog.find), load_tokenizer(config)
        catalog.read_held_out(inputs)
        if not any(catalog.shards(path) for files in inputs.train for path in files.paths):
            check_for_columns(config, inputs)
        open_source = partial(TextSource, catalog=catalog, tokenizer=tokenizer, objective=objective)
        sources = [open_source(files, buffer=config.shuffle_buffer) for files in inputs.train]
        if objective == "sft" and {*chain(*(s.head.kinds for s in sources))} == {"Document"}:
            raise UserError(
                "train.objective=sft trains on replies, and data.train begins with plain text; use "
                "train.objective=lm, or name the prompt and the reply with data.columns"
            )
        for source, files in zip(sources, inputs.train, strict=True):
            source.is_evaluated = inputs.is_evaluated(files)
        eval_stores = tokenize_held_out(config, inputs, tokenizer, objective)
        stores = [[source.head] for source in sources]
        corpus = assemble(config, objective, limit, inputs, tokenizer, stores, eval_stores)
    note = "data.train is streamed, and its figures here are those of each source's first window"
    corpus = replace(corpus, file_notes=[*corpus.file_notes, note], revisions=catalog.revisions)
    own = {each.name: getattr(corpus, each.name) for each in fields(corpus)}
    return StreamedCorpus(**own, streamed=sources)


def _held_out_parts(held_out: Subset | None) -> list[StorePart]:
    """The held-out examples, as parts that have no others."""
    return [selection.as_part() for selection in held_out.selections] if held_out else []


def _rows(subset: Subset, seed: int, window: int, rows: np.ndarray) -> TextBatch:
    return subset.sequences(permute(rows, len(subset.sequences), seed, np.full_like(rows, window)))


def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    indices = np.arange(size)
    return permute(indices, size, seed, np.full_like(indices, epoch)).tolist() if size else []
