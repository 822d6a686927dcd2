"""The prompt store: files of prompts are tokenised once, and memory-mapped from then on."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from jaxtrain.core.errors import UserError, as_known
from jaxtrain.core.types import Json
from jaxtrain.data.cache import FileSnapshot, hash_of
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.discovery.inputs import Files
from jaxtrain.data.example_types import PICTURE, Completion, Conversation, Problem, pictures_in
from jaxtrain.data.prompts.pictures import PromptPictures
from jaxtrain.data.prompts.records import PromptRecord, read_prompt_records
from jaxtrain.data.readers import format_of
from jaxtrain.data.readers.decoding import ENCODING_FIX, first_surrogate
from jaxtrain.data.readers.filtering import BROKEN
from jaxtrain.data.store.part_pictures import picture_groups
from jaxtrain.data.store.picture_list import (
    PictureWriter,
    cached_by_pictures,
    has_pictures,
    picture_key,
)
from jaxtrain.data.store.picture_table import PictureTable
from jaxtrain.data.tokenization.encoder import LOCATIONS_KEPT, locate
from jaxtrain.data.tokenization.loss_mask import TOOLS_NOTE
from jaxtrain.data.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_RULES = 1
"""It goes up when the same files come to give other prompts or columns."""
_BATCH_PROMPTS = 1024


class PromptStore:
    """The prompts of some files: their ids, and a line of JSON with the rest of each."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        """Raises `ValueError` or the like if the folder is damaged."""
        facts = json.loads((folder / "store.json").read_bytes())
        self.digest: str = facts["digest"]
        self.columns: list[str] = facts["columns"]
        self.largest_id: int = facts["largest_id"]
        self.has_chats: bool = facts["has_chats"]
        self.notes: dict[str, tuple[int, list[str]]] = {
            text: (count, [locate(place, files) for place in places])
            for text, (count, places) in facts["notes"].items()
        }
        index = np.load(folder / "index.npy", mmap_mode="r")
        self._ends, self.keys = index[:, :2], index[1:, 2]
        """A hash of each prompt's ids or, for an environment, of its whole record."""
        self.groups = self.keys
        """The keys by which prompts are held out: those of one picture have the same."""
        self._ids = np.memmap(folder / "ids.bin", "<u4", "r", shape=int(self._ends[-1, 0]) + 1)
        self._lines = np.memmap(folder / "records.jsonl", np.uint8, "r")
        if len(self._lines) != self._ends[-1, 1]:
            raise ValueError(f"{folder} has a file of the wrong size")
        self.folder, self._files = folder, files
        self.pictures: PromptPictures | None = None

    def take_pictures(self, table: PictureTable) -> None:
        """Has what the pictures' files now hold count in the prompts' lengths, keys and digest."""
        self.pictures = PromptPictures(table)
        self.digest = hash_of([self.digest, table.digest, table.form])
        self.keys, self.notes = self.keys ^ self.pictures.keys, self.notes | table.notes()
        sums, is_grouped = picture_groups(table)
        self.groups = np.where(is_grouped, sums.astype(np.int64) << 31, self.keys)  # Of 63 bits.

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ends[:, 0]) + (self.pictures.tokens if self.pictures else 0)

    @property
    def patches(self) -> np.ndarray:
        return self.pictures.patches if self.pictures else np.zeros(len(self), np.int64)

    def problem(self, at: int, names: Sequence[str] = ()) -> Problem:
        """One prompt, with None for each of `names` that its record lacks."""
        ids, line = (slice(*self._ends[at : at + 2, part]) for part in (0, 1))
        place, prompt, columns, *numbered = json.loads(self._lines[line].tobytes())
        own = self._ids[ids].tolist()
        own, pictures = self.pictures.shown(at, own) if self.pictures else (own, ())
        return Problem(
            as_known(locate(place, self._files)),
            prompt if isinstance(prompt, str) else Conversation(*prompt),
            own,
            dict.fromkeys(names) | columns,
            pictures,
            tuple(numbered),
        )


def build_prompt_store(files: Files, tokenizer: Tokenizer, has_environment: bool) -> PromptStore:
    """The store of these files, which is built if it is not in the cache."""
    snapshot, formats = FileSnapshot(files.paths), [*map(format_of, files.paths)]

    def write(folder: Path) -> None:
        log.info("Tokenising %d file(s) of prompts, %.1f MB", len(formats), snapshot.megabytes)
        with snapshot.unchanged():
            _Writer(files, tokenizer, has_environment).write(folder)

    options = files.options.text_key
    key = [snapshot.hash(), formats, options, tokenizer.fingerprint, has_environment, _RULES]
    more = partial(picture_key, files.paths, files.options, form := tokenizer.picture_format)
    read = partial(PromptStore, files=files.paths)
    store = cached_by_pictures("prompts", key, files.options, more, write, read, files.paths)
    if form and has_pictures(store.folder):
        store.take_pictures(PictureTable(store.folder, files.paths, files.options, form))
    return store


class _Rendered(NamedTuple):
    place: str
    record: PromptRecord
    text: str
    is_templated: bool
    takes_prefix: bool


class _Writer:
    def __init__(self, files: Files, tokenizer: Tokenizer, has_environment: bool) -> None:
        self._files, self._tokenizer, self._has_environment = files, tokenizer, has_environment
        self._notes: dict[str, tuple[int, list[str]]] = {}

    def write(self, folder: Path) -> None:
        index, digest, columns = array("q", [0, 0, 0]), hashlib.sha256(), dict[str, None]()
        largest, has_chats = 0, False
        with (
            (folder / "ids.bin").open("wb") as ids,
            (folder / "records.jsonl").open("wb") as lines,
            PictureWriter(folder) as pictures,
        ):
            for (place, record, _, is_templated, _), own in self._encoded():
                prompt = record.text or _as_stored(record.prompt)
                line = [place, prompt, record.columns, *record.picture_columns]
                lines.write(json.dumps(line).encode() + b"\n")
                pictures.add(pictures_in(record.prompt), place)
                ids.write(own.data)
                # Where a record is, and the order of its keys, change nothing that is trained on.
                whole = (
                    own.tobytes() + json.dumps([prompt, record.columns], sort_keys=True).encode()
                )
                digest.update(whole)
                key = xxhash.xxh64_intdigest(whole if self._has_environment else own.data)
                index.extend([index[-3] + len(own), lines.tell(), key >> 1])
                columns |= dict.fromkeys(record.columns)
                largest, has_chats = int(own.max(initial=largest)), has_chats or is_templated
            ids.write(bytes(4))  # An empty file cannot be mapped.
        if len(index) == 3:
            faults = "".join(f": {locate(f, self._files.paths)}" for f in self._first_faults())
            raise UserError(f"{self._files.name} has no prompt that can be read{faults}")
        np.save(folder / "index.npy", np.reshape(index, (-1, 3)))
        facts: Json = {"digest": digest.hexdigest(), "columns": [*columns], "largest_id": largest}
        facts |= {"has_chats": has_chats, "notes": self._notes}
        (folder / "store.json").write_text(json.dumps(facts))

    def _first_faults(self) -> list[str]:
        return self._notes.get(BROKEN, (0, []))[1][:1]

    def _encoded(self) -> Iterator[tuple[_Rendered, np.ndarray]]:
        tokenizer, rendered = self._tokenizer, self._rendered()
        while batch := [*islice(rendered, _BATCH_PROMPTS)]:
            encoded = tokenizer.encode_batch([each.text for each in batch])
            for each, ids in zip(batch, encoded, strict=True):
                prefix = tokenizer.prefix_for(ids) if each.takes_prefix else []
                yield each, np.append(prefix, ids).astype("<u4")

    def _rendered(self) -> Iterator[_Rendered]:
        options = self._files.options
        for number, path in enumerate(self._files.paths):
            for where, record in read_prompt_records(path, options, self._has_environment):
                place = partial(_place, number, path)
                try:
                    if isinstance(record, UserError):
                        raise record
                    rendered = self._render(place(where), record)
                except UserError as error:
                    fault = error.args[0] if error is record else f"{where}: {error.args[0]}"
                    if options.on_error == "stop":
                        raise UserError(fault) from None
                    self._note(place(fault), BROKEN)
                else:
                    yield rendered

    def _render(self, place: str, record: PromptRecord) -> _Rendered:
        prompt, note = record.prompt, partial(self._note, place)
        is_templated = isinstance(prompt, Conversation)
        takes_prefix = not is_templated
        if isinstance(prompt, str):
            text = prompt
        elif isinstance(prompt, Completion):
            text = self._tokenizer.picture_chat().plain(prompt.prompt)
            if prompt.prompt.endswith(PICTURE):
                raise UserError("the prompt ends with a picture; add the text that is to go on")
        elif all(turn["role"] == "system" for turn in prompt.messages) and self._has_environment:
            text = ""  # The environment has yet to ask.
        else:
            try:
                chat = self._tokenizer.chat_for(prompt)
                if record.text and not prompt.messages[1:] and chat.is_formatted(record.text):
                    return self._render(place, record._replace(prompt=record.text))
                text, takes_prefix = chat.write(prompt, note, True)[1].text, chat.takes_prefix
                if chat.needs_preambles(prompt):
                    note(TOOLS_NOTE)
            except TemplateError as error:
                raise UserError(f"the chat template {error}") from None
        if first_surrogate(text) is not None:
            raise UserError(f"the prompt has a stray byte, or half a UTF-16 pair; {ENCODING_FIX}")
        return _Rendered(place, record, text, is_templated, takes_prefix)

    def _note(self, place: str, text: str) -> None:
        count, places = self._notes.get(text, (0, []))
        self._notes[text] = count + 1, [*places, place][:LOCATIONS_KEPT]


def _as_stored(prompt: str | Conversation | Completion) -> object:
    """A prompt as JSON, without its pictures."""
    if isinstance(prompt, Conversation):
        return prompt[:3]
    return prompt if isinstance(prompt, str) else prompt.prompt


def _place(number: int, path: Path, where: str) -> str:
    """A location as `locate` takes it."""
    return f"{number} {where.replace(str(path), '{}', 1)}"
