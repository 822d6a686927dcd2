"""Prepares the text corpus of the `data` section: tokenised, split and packed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import numpy as np

from jaxtrain.core.batch import TextBatch
from jaxtrain.core.errors import UserError
from jaxtrain.core.files import explain_os_errors
from jaxtrain.data import legacy, summary
from jaxtrain.data.cache import hash_of
from jaxtrain.data.config import DataConfig
from jaxtrain.data.discovery.inputs import Files, Inputs, find_eval, find_inputs
from jaxtrain.data.example_types import Document
from jaxtrain.data.hf_datasets import Catalog, is_offline
from jaxtrain.data.packing.patches import with_sizes
from jaxtrain.data.packing.room import Room
from jaxtrain.data.packing.sequences import Concatenated, PackedSequences
from jaxtrain.data.packing.subset import Subset
from jaxtrain.data.readers import has_columns, read_examples
from jaxtrain.data.reading import reading_of
from jaxtrain.data.sampler import BatchSource, permute, shuffled
from jaxtrain.data.store.holdout import RULES, Selection, split, without_overlaps
from jaxtrain.data.store.part_pictures import Shown
from jaxtrain.data.store.token_store import Encode, Store, StorePart, build_store, tokenize
from jaxtrain.data.tokenization.loss_mask import TOOLS_NOTE
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Corpus:
    """The packed training and held-out sequences of a run."""

    objective: str
    sources: list[Subset]
    shares: list[Fraction]
    """Each source's share of the training sequences."""
    held_out: Subset | None
    tokenizer: Tokenizer | None
    """None if all the data is pre-tokenised, and the config names none."""
    config: DataConfig
    """With its `seq_len` and `patches` resolved."""
    file_notes: list[str]
    """What became of the files that are not trained on."""
    rules: int = RULES
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that was read of each data set on the hub."""

    @property
    def epoch_size(self) -> int:
        """The sequences of an epoch, or 0 for a stream."""
        return len(self.train)

    @property
    def digests(self) -> set[str]:
        """The digests that a run on this data may have recorded."""
        return {self.digest}

    @property
    def train(self) -> PackedSequences:
        """Every source's sequences. An epoch is this many sequences, whatever the weights."""
        return Concatenated([source.sequences for source in self.sources], self._room)

    @property
    def eval(self) -> PackedSequences | None:
        if not self.held_out:
            return None
        sequences: PackedSequences = self.held_out.sequences
        sequences = _Interleaved(sequences) if self.held_out.parts[1:] else sequences
        return Concatenated([sequences], self._room)

    def source(self, seed: int, limit: int) -> BatchSource:
        """The training stream, with padding from index `limit` on."""
        sequences = [source.sequences for source in self.sources]
        return shuffled(sequences, self.shares, seed, limit, self._room)

    def typical(self, count: int) -> TextBatch:
        """Some training sequences, which no seed changes. Their pictures have no pixels."""
        sequences = [source.sequences for source in self.sources]
        room = self._room and self._room.without_pixels()
        return shuffled(sequences, self.shares, 0, count, room)(np.arange(count))

    @property
    def trains_on_pictures(self) -> bool:
        return any(part.patches for source in self.sources for part in source.examples)

    @property
    def _room(self) -> Room | None:
        patches, form = self.config.patches, self.config.picture_format
        return Room(patches, form) if patches and form else None

    @property
    def digest(self) -> str:
        """A hash that differs whenever the training stream of one seed does."""
        return hash_of([[source.digest for source in self.sources], list(map(str, self.shares))])

    @property
    def eval_digest(self) -> str | None:
        return self.held_out.digest if self.held_out else None

    @property
    def largest_id(self) -> int:
        return max(store.largest_id for store in self._stores())

    @property
    def vocab_size(self) -> int:
        """The smallest vocabulary that covers the data and the tokenizer."""
        return max(self.largest_id + 1, self.tokenizer.vocab_size if self.tokenizer else 0)

    def describe(self) -> list[str]:
        """A summary for the log at the start of a run."""
        return [*chain(*map(summary.brief, self._subsets())), *self._hints()]

    def report(self) -> str:
        """All that `jaxtrain prepare` prints."""
        shares = self.shares if self.shares[1:] else []
        epoch = len(self.train)
        blocks = [
            summary.details(subset, shares[i] if i < len(shares) else None, epoch)
            for i, subset in enumerate(self._subsets())
        ]
        sample = summary.sample(self._subsets(), self.tokenizer)
        return "\n\n".join("\n".join(lines) for lines in [*blocks, self._hints(), sample] if lines)

    def save_tokenizer(self, folder: Path) -> None:
        """Saves the tokenizer, with whatever the data has added to its chat template."""
        if self.tokenizer:
            tools = any(TOOLS_NOTE in store.notes for store in self._stores())
            built_in = self._has("Conversation", "Preference")
            self.tokenizer.save(folder, built_in=built_in, tools=tools, pictures=bool(self._room))

    def _subsets(self) -> list[Subset]:
        return [*self.sources, self.held_out] if self.held_out else self.sources

    def _stores(self) -> list[Store]:
        return [store for subset in self._subsets() for store in subset.stores]

    def _has(self, *kinds: str) -> bool:
        return any(store.kinds.intersection(kinds) for store in self._stores())

    def _hints(self) -> list[str]:
        hints, has_chats = [*self.file_notes], self._has("Conversation", "Preference")
        if has_chats and self.tokenizer and not self.tokenizer.has_template:
            hints.append(
                f"{self.tokenizer.name} has no chat template, so a built-in one is used, which "
                "ends each turn with EOS; data.chat_template names another"
            )
        reading = reading_of(self.objective)
        if reading.trains_prompts and (has_chats or self._has("Completion")):
            hints.append("The loss is on prompts too; with train.objective=sft it is on replies")
        if reading.takes_labels:
            hints += summary.label_balance(self.sources, self.shares)
        elif reading.sides == 1 and self._has("Preference"):
            hints.append("Only the chosen side of a pair is used; train.objective=dpo uses both")
        if self.tokenizer and self.vocab_size > self.tokenizer.vocab_size:
            hints.append(
                f"The data has ids up to {self.vocab_size - 1}, and {self.tokenizer.name} has "
                f"only {self.tokenizer.vocab_size} tokens; check data.tokenizer"
            )
        return hints


@dataclass(frozen=True)
class _Interleaved:
    """Sequences in a fixed shuffle, so that `eval.max_rows` draws on every part."""

    sequences: PackedSequences

    def __len__(self) -> int:
        return len(self.sequences)

    def __call__(self, indices: np.ndarray) -> TextBatch:
        return self.sequences(np.where(indices < 0, -1, self._permuted(np.maximum(indices, 0))))

    def shown(self, index: int) -> list[Shown]:
        return self.sequences.shown(int(self._permuted(np.array([index]))[0]))

    def _permuted(self, indices: np.ndarray) -> np.ndarray:
        return permute(indices, len(self), 0, np.zeros_like(indices))


def prepare(
    config: DataConfig,
    objective: str,
    limit: int | None = None,
    rules: int = RULES,
    encode: Encode = build_store,
    catalog: Catalog | None = None,
) -> Corpus:
    """Tokenises, splits and packs the data, reusing whatever is in the cache.

    Args:
      objective: a built-in one, which decides how records are read.
      limit: the model's context length, which caps a `seq_len` that is derived from the data.
      rules, encode: the version of the data rules that a run began under, and its stores' loader.
    """
    is_legacy_run, catalog = rules == legacy.RULES, catalog or Catalog()
    with explain_os_errors("prepare the data", UserError):
        inputs = find_inputs(config, legacy.find_files if is_legacy_run else catalog.find)
        tokenizer = load_tokenizer(config)
        if not is_legacy_run:  # These read the files as they are read today.
            check_for_columns(config, inputs)
            if objective == "sft":
                _check_for_replies(inputs.train)
        stores = [tokenize(f.paths, f.options, tokenizer, objective, encode) for f in inputs.train]
        eval_stores = tokenize_held_out(config, inputs, tokenizer, objective, encode)
        corpus = assemble(config, objective, limit, inputs, tokenizer, stores, eval_stores, rules)
    return replace(corpus, revisions=catalog.revisions)


def tokenize_held_out(
    config: DataConfig,
    inputs: Inputs,
    tokenizer: Tokenizer,
    objective: str,
    encode: Encode = build_store,
) -> list[Store]:
    with _explain_held_out_errors(config):
        stores = (tokenize(f.paths, f.options, tokenizer, objective, encode) for f in inputs.eval)
        return [*chain(*stores)]


def assemble(
    config: DataConfig,
    objective: str,
    limit: int | None,
    inputs: Inputs,
    tokenizer: Tokenizer,
    stores: list[list[Store]],
    eval_stores: list[Store],
    rules: int = RULES,
) -> Corpus:
    """Splits and packs each source's `stores`, and those of the held-out files."""
    named = [(files.name, _parts(own)) for files, own in zip(inputs.train, stores, strict=True)]
    name = "data.eval" if config.eval else "the held-out files"
    config = with_sizes(config, [*named, (name, _parts(eval_stores))], limit)
    if inputs.eval:
        subsets = []
        for files, own in zip(inputs.train, stores, strict=True):
            is_kept_whole = rules == legacy.RULES or inputs.is_evaluated(files)
            others = [] if is_kept_whole else _parts(eval_stores)
            chosen = [without_overlaps(part, others) for part in _parts(own)]
            subsets.append(Subset(files.name, own, chosen, config, has_overlaps=True).checked())
        held_out: Subset | None = _eval_subset(name, eval_stores, config)
    else:
        subsets, held_out = _split(inputs.train, stores, config, rules)

    shares = mixture_shares(config, [len(subset.sequences) for subset in subsets])
    used = _used_tokenizer(tokenizer, config, [*chain(*stores), *eval_stores])
    return Corpus(objective, subsets, shares, held_out, used, config, inputs.notes, rules)


def mixture_shares(config: DataConfig, sizes: list[int]) -> list[Fraction]:
    """Each source's share of the training examples: by its weight, and else by its size."""
    pairs = zip(config.sources(), sizes, strict=True)
    weights = [Fraction(str(source.weight or size)) for source, size in pairs]
    return [weight / sum(weights) for weight in weights]


def prepare_eval(config: DataConfig, objective: str, limit: int | None = None) -> Corpus:
    """A corpus of `data.eval` alone, with no training sequences."""
    tokenizer = load_tokenizer(config)
    with explain_os_errors("prepare the data", UserError):
        inputs = find_eval_files(config)
        (files,) = inputs.eval
        stores = tokenize(files.paths, files.options, tokenizer, objective, build_store)
        config = with_sizes(config, [(files.name, _parts(stores))], limit)
        held_out = _eval_subset(files.name, stores, config)
    used = _used_tokenizer(tokenizer, config, stores)
    return Corpus(objective, [], [], held_out, used, config, inputs.notes)


def find_eval_files(config: DataConfig) -> Inputs:
    """The files of `data.eval`, for which no other split of a hub data set is downloaded."""
    catalog = Catalog(is_streamed=not is_offline())
    inputs = find_eval(config, catalog.find)
    catalog.read_held_out(inputs)
    return inputs


def _parts(stores: list[Store]) -> list[StorePart]:
    return [part for store in stores for part in store.parts]


def _eval_subset(name: str, stores: list[Store], config: DataConfig) -> Subset:
    selections = [*map(Selection, _parts(stores))]
    return Subset(name, stores, selections, config).checked(is_training=False)


def _split(
    sources: list[Files], stores: list[list[Store]], config: DataConfig, rules: int
) -> tuple[list[Subset], Subset | None]:
    """Each source's training subset, and what `eval_fraction` holds out of them all."""
    parts = _parts([*chain(*stores)])
    is_split = parts and config.eval_fraction != 0
    portions = _portions(stores, config)
    halves = split(parts, config.eval_fraction, config.seq_len, portions, rules) if is_split else []
    kept = iter([half for half, _ in halves] or map(Selection, parts))
    subsets = [
        Subset(files.name, own, [*islice(kept, len(_parts(own)))], config).checked()
        for files, own in zip(sources, stores, strict=True)
    ]
    held = [half for _, half in halves if len(half.held)]
    held_out = Subset("held out of data.train", [], held, config)
    if config.eval_fraction and not len(held_out.sequences):
        raise UserError(
            f"data.eval_fraction={config.eval_fraction:g} of data.train is less than one example "
            "or one sequence; raise it, or set it to 0"
        )
    return subsets, held_out if len(held_out.sequences) else None


def _portions(stores: list[list[Store]], config: DataConfig) -> list[float]:
    """Each part's share of the training tokens: by its source's weight, and else by its size."""
    portions = []
    for source, own in zip(config.sources(), stores, strict=True):
        sizes = [int(part.offsets[-1]) for part in _parts(own)]
        tokens = sum(sizes)
        portions += [(source.weight or tokens) * size / tokens for size in sizes]
    total = math.fsum(portions)
    return [portion / total for portion in portions]


@contextmanager
def _explain_held_out_errors(config: DataConfig) -> Iterator[None]:
    """Adds advice to an error in a file that is held out only for its name.

    A published test set often has no answers to read.
    """
    try:
        yield
    except UserError as error:
        if config.eval:
            raise
        raise UserError(
            f"{error}. This file is evaluated on for its name; to leave it unread, set data.eval "
            "or data.eval_fraction"
        ) from None


def check_for_columns(config: DataConfig, inputs: Inputs) -> None:
    """Refuses `data.columns` that apply only to text or Megatron files, which have none."""
    every = (*inputs.train, *inputs.eval)
    for columns in filter(None, (*(files.options.columns for files in every), config.columns)):
        users = [files for files in every if files.options.columns == columns]
        if not any(has_columns(path, files.options) for files in users for path in files.paths):
            raise UserError(f"data.columns: {columns} applies to no file of records; remove it")


def _check_for_replies(sources: list[Files]) -> None:
    """Refuses `sft` on documents alone. Each file's first example usually settles it."""
    is_empty = True
    for count in (1, None):
        for files in sources:
            for path in files.paths:
                for _, example in islice(read_examples(path, files.options), count):
                    is_empty = False
                    if not isinstance(example, Document):
                        return
    if not is_empty:  # Otherwise the store's notes tell why.
        raise UserError(
            f"train.objective=sft trains on replies, and {sources[0].paths[0]} is plain text; use "
            "train.objective=lm, or name the prompt and the reply with data.columns"
        )


def _used_tokenizer(
    tokenizer: Tokenizer, config: DataConfig, stores: list[Store]
) -> Tokenizer | None:
    """The tokenizer, or None if all the data is pre-tokenised and the config names none."""
    kinds = set().union(*(store.kinds for store in stores))
    if config.tokenizer is not None or "Tokens" not in kinds:
        return tokenizer
    if kinds != {"Tokens"}:
        raise UserError(
            "some of the data is text and some is token ids; set data.tokenizer to the one that "
            "made the ids"
        )
    if config.chat_template is not None:
        raise UserError("data.chat_template needs data.tokenizer, since the data is token ids")
    return None
