"""Prepares the prompts of the `data` section: tokenised, split and fitted to `seq_len`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import explain_os_errors
from jaxtrain.data.cache import hash_of
from jaxtrain.data.config import DataConfig
from jaxtrain.data.corpus import Corpus, mixture_shares
from jaxtrain.data.discovery.inputs import Files, find_inputs
from jaxtrain.data.example_types import Problem
from jaxtrain.data.hf_datasets import Catalog
from jaxtrain.data.prompts.lengths import Room, fitting, with_patches, with_seq_len
from jaxtrain.data.prompts.split import PromptSet, hold_out, without_overlaps
from jaxtrain.data.prompts.store import build_prompt_store
from jaxtrain.data.sampler import mixer
from jaxtrain.data.shown_examples import ShownExample, pieces_of, spread
from jaxtrain.data.tokenization.encoder import LOCATIONS_KEPT
from jaxtrain.data.tokenization.loss_mask import TOOLS_NOTE
from jaxtrain.data.tokenization.tokenizer import Tokenizer, load_tokenizer

_SHOWN_CHARS = 1000
_PROBES = 4


@dataclass(frozen=True, kw_only=True)
class PromptCorpus(Corpus):
    """A corpus of prompts. It has no sequences, since the model has yet to complete them."""

    tokenizer: Tokenizer
    prompts: list[PromptSet]
    """Each source's training prompts."""
    held_out_prompts: list[PromptSet]
    has_environment: bool
    opening: int = 0
    """The most tokens that the environment added to any of the `probes`."""

    @property
    def epoch_size(self) -> int:
        return sum(len(source.rows) for source in self.prompts)

    @property
    def digest(self) -> str:
        return hash_of([[source.digest for source in self.prompts], list(map(str, self.shares))])

    @property
    def eval_digest(self) -> str | None:
        digests = [each.digest for each in self.held_out_prompts]
        return hash_of(digests) if digests else None

    @property
    def largest_id(self) -> int:
        return max(each.store.largest_id for each in self._sets)

    @property
    def has_pictures(self) -> bool:
        return any(each.patches.any() for each in self._sets)

    @property
    def trains_on_pictures(self) -> bool:
        return any(each.patches.any() for each in self.prompts)

    @cached_property
    def columns(self) -> list[str]:
        """The names of every problem's columns."""
        return [*dict.fromkeys(name for each in self._sets for name in each.store.columns)]

    def problems(self, seed: int) -> Callable[[np.ndarray], list[Problem]]:
        """A pure function from global indices to training prompts, reshuffled in each epoch.

        They keep their pictures once those are decoded: each turn and the step read them again.
        """
        pick = mixer([len(source.rows) for source in self.prompts], self.shares, seed)

        def at(indices: np.ndarray) -> list[Problem]:
            picked = zip(*pick(np.asarray(indices, np.int64)), strict=True) if len(indices) else ()
            return [_keeping(self._problem(self.prompts[at], offset)) for at, offset in picked]

        return at

    @cached_property
    def held_out_problems(self) -> Sequence[Problem]:
        """In the order of their hashes, so that the first few draw on all of the data."""
        sets = self.held_out_prompts
        places = [(each, offset) for each in sets for offset in range(len(each.rows))]
        order = np.argsort([key for each in sets for key in each.keys], kind="stable").tolist()
        return _Lazy(order, lambda at: self._problem(*places[at]))

    def probes(self) -> list[Problem]:
        """A few problems from all over each source, with which to try an environment."""
        return [
            self._problem(each, offset)
            for each in self.prompts
            for offset in np.unique(np.linspace(0, len(each.rows) - 1, _PROBES).astype(int))
        ]

    def fitted(self, room: Room) -> Self:
        """The corpus with its `seq_len` and `patches` resolved, and only prompts that fit."""
        config = with_patches(with_seq_len(self.config, self._sets, room), self._sets)
        prompts = [fitting(source, config, room) for source in self.prompts]
        held_out = [fitting(each, config, room) for each in self.held_out_prompts]
        if not self.config.patches:  # Those that were dropped need no room.
            config = with_patches(config.model_copy(update={"patches": None}), prompts + held_out)
        return replace(
            self,
            config=config,
            shares=mixture_shares(config, [len(source.rows) for source in prompts]),
            prompts=prompts,
            held_out_prompts=held_out,
            opening=room.opening,
        )

    def pictured(self) -> list[ShownExample]:
        """A few of the training prompts that have pictures, from all over the data."""
        picked = spread([np.flatnonzero(each.patches) for each in self.prompts])
        return [self._shown(self._problem(self.prompts[at], offset)) for at, offset in picked]

    def describe(self) -> list[str]:
        lines = []
        for each in self._sets:
            lines += [_headline(each), *(f"{each.name}: {n}" for n in self._notes(each, 0))]
        return [*lines, *self._hints()]

    def report(self) -> str:
        blocks = []
        for at, each in enumerate(self._sets):
            lines = [*self._notes(each, LOCATIONS_KEPT)]
            if self.shares[1:] and at < len(self.shares):
                passes = (share := float(self.shares[at])) * self.epoch_size / len(each.rows)
                lines.insert(
                    0, f"gives {share:.1%} of the prompts; {passes:.3g} passes in an epoch"
                )
            blocks.append([_headline(each), *(f"  {line}" for line in lines)])
        room = f", and room for {self.config.patches:,} patches" if self.config.patches else ""
        blocks.append([f"Sequences have {self.config.seq_len} tokens{room}", *self._hints()])
        blocks += self._samples()
        return "\n\n".join("\n".join(lines) for lines in blocks)

    def save_tokenizer(self, folder: Path) -> None:
        tools = self.has_environment or any(TOOLS_NOTE in each.store.notes for each in self._sets)
        self.tokenizer.save(
            folder, built_in=self._has("Conversation"), tools=tools, pictures=self.has_pictures
        )

    @property
    def _sets(self) -> list[PromptSet]:
        return [*self.prompts, *self.held_out_prompts]

    def _problem(self, prompts: PromptSet, offset: int) -> Problem:
        return prompts.store.problem(int(prompts.rows[offset]), self.columns)

    def _has(self, *kinds: str) -> bool:
        return "Conversation" in kinds and any(each.store.has_chats for each in self._sets)

    def _hints(self) -> list[str]:
        hints = super()._hints()
        if self.tokenizer.has_template and not self._has("Conversation"):
            hints.append("The prompts are plain text, and take no chat template")
        if self.opening:
            hints.append(f"The environment adds about {self.opening:,} tokens to a prompt")
        if self.columns:
            hints.append(f"Beside the prompts, and not in them: {', '.join(self.columns):.400}")
        return hints

    def _notes(self, prompts: PromptSet, shown: int) -> Iterator[str]:
        """The counts of what was changed or left out, each with its first `shown` locations."""
        store = prompts.store
        is_first = prompts is next(each for each in self._sets if each.store is store)
        notes = dict(store.notes if is_first else {})
        for text, rows in prompts.left_out.items():
            notes[text] = len(rows), [store.problem(row).where for row in rows[:shown]]
        for text, (count, places) in notes.items():
            yield f"{count:,} prompt(s) {text}" + (f"; first at {places[0]}" if places else "")
            yield from (f"  then at {place}" for place in places[1:shown])

    @property
    def _heading(self) -> str:
        less = ", less what the environment adds" if self.has_environment else ""
        return f"as the model sees it{less}"

    def _shown(self, problem: Problem) -> ShownExample:
        ids, tokenizer = np.array(problem.ids), self.tokenizer
        pieces = pieces_of(ids, np.zeros(len(ids), bool), tokenizer, has_pictures=True)
        sides = [("", [*pieces, ("the completion", True)])]
        return ShownExample(problem.where, sides, problem.pictures, tokenizer.picture_format)

    def _samples(self) -> list[list[str]]:
        """The first prompt with its columns, or a few with their pictures."""
        if examples := self.pictured():
            return [each.lines(self._heading) for each in examples]
        where, _, ids, columns, *_ = self._problem(self._sets[0], 0)
        if len(text := self.tokenizer.decode(ids)) > 2 * _SHOWN_CHARS:
            text = f"{text[:_SHOWN_CHARS]} [...] {text[-_SHOWN_CHARS:]}"
        values = (f"  {name} = {value!r:.200}" for name, value in columns.items())
        return [[f"{where}, {self._heading}:", f"{text}[[the completion]]", *values]]


def prepare_prompts(
    config: DataConfig, objective: str, has_environment: bool, catalog: Catalog
) -> PromptCorpus:
    """The prompts, not yet `fitted`."""
    _refuse_keys(config, objective)
    with explain_os_errors("prepare the data", UserError):
        inputs = find_inputs(config, catalog.find)
        tokenizer = load_tokenizer(config)

        def read(files: Files) -> PromptSet:
            store = build_prompt_store(files, tokenizer, has_environment)
            return PromptSet.whole(files.name, store)

        prompts, held_out = [*map(read, inputs.train)], [*map(read, inputs.eval)]
    if held_out:
        prompts = [
            own if inputs.is_evaluated(files) else without_overlaps(own, held_out)
            for files, own in zip(inputs.train, prompts, strict=True)
        ]
    else:
        prompts, held_out = hold_out(prompts, config.eval_fraction)
    for source in prompts:
        if not len(source.rows):
            raise UserError(f"every prompt of {source.name} is held out too; give it others")
    return PromptCorpus(
        *(objective, [], [], None),
        tokenizer=tokenizer,
        config=config,
        file_notes=inputs.notes,
        revisions=catalog.revisions,
        prompts=prompts,
        held_out_prompts=held_out,
        has_environment=has_environment,
    )


def _refuse_keys(config: DataConfig, objective: str) -> None:
    reads = f"train.objective={objective} samples completions of prompts"
    if key := config.first_set("stream", "shuffle_buffer", "blank_replies"):
        raise UserError(f"{reads}, to which data.{key} does not apply; remove it")
    if config.overlong == "cut":
        raise UserError(f"{reads}, and a cut prompt asks something else; set data.overlong=drop")


def _keeping(problem: Problem) -> Problem:
    kept = (each._replace(read=cache(each.read)) for each in problem.pictures)
    return problem._replace(pictures=tuple(kept))


def _headline(prompts: PromptSet) -> str:
    lengths, patches = prompts.lengths, prompts.patches
    pictures = f", and up to {patches.max():,} patches, {patches.mean():,.0f} on average"
    return (
        f"{prompts.name}: {len(lengths):,} prompt(s) of {lengths.min():,} to {lengths.max():,} "
        f"tokens, {lengths.mean():,.0f} on average{pictures if patches.any() else ''}"
    )


@dataclass(frozen=True)
class _Lazy(Sequence[Problem]):
    """Problems that are read when they are asked for."""

    order: list[int]
    read: Callable[[int], Problem]

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return _Lazy(self.order[at], self.read)
        return self.read(self.order[at])
