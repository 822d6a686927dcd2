"""Reads a file of prompts: one on each line of a text file, or one in each record."""

import logging
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.core.errors import UserError, either
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import Completion, Conversation
from jaxtrain.data.readers import open_records
from jaxtrain.data.readers.decoding import TextSource, read_chunks
from jaxtrain.data.readers.keys import KeyMatcher, is_blank
from jaxtrain.data.readers.messages import expected
from jaxtrain.data.readers.options import ReadOptions
from jaxtrain.data.readers.origin import Origin
from jaxtrain.data.readers.pictures import placed
from jaxtrain.data.readers.records import parse_messages
from jaxtrain.data.readers.schemas import PROMPTS, Fields, prompt_in

log = logging.getLogger(__name__)

_FORMS = (*PROMPTS, "text")
_REPLIES = ("completion", "output", "chosen", "rejected", "reasoning", "label")


def read_prompts(path: Path, options: ReadOptions) -> list[str | Conversation | Completion]:
    """A file's prompts. A reply that a record has is left out, so a file of examples serves too.

    A text with pictures is the prompt of a `Completion`.
    """
    keys = KeyMatcher(options)
    records, is_table = open_records(path, keys)
    if isinstance(records, TextSource):
        return [line for _, line in prompt_lines(records)]
    prompts, unread = list[str | Conversation | Completion](), dict[str, None]()
    for where, record in records:
        if isinstance(record, UserError):
            raise record
        try:
            origin = Origin(where, path, options)
            is_text = isinstance(record, str)
            prompts.append(str(record) if is_text else _prompt(record, keys, is_table, origin))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        unread |= dict.fromkeys(_unread(record, keys))
    if not prompts:
        raise UserError(f"{path} has no prompt")
    if unread:
        log.warning("%s: these keys are no part of the prompts: %s", path, ", ".join(unread))
    return prompts


def prompt_of(
    record: Json, options: ReadOptions, where: str = ""
) -> str | Conversation | Completion:
    """The prompt of a program's record, as `read_prompts` gives those of a file."""
    return _prompt(record, KeyMatcher(options), False, Origin(where, None, options))


def prompt_lines(source: TextSource) -> Iterator[tuple[str, str]]:
    """Each line of a text file that is not blank, with its location."""
    for number, line in enumerate("".join(read_chunks(source)).split("\n"), 1):
        if line.strip():
            yield f"{source.path}, line {number}", line


def _prompt(
    record: object, keys: KeyMatcher, is_table: bool, origin: Origin
) -> str | Conversation | Completion:
    if not isinstance(record, dict):
        raise expected("a record", "an object or a string", record)
    by_name = keys.match(tuple(record)).by_name
    if twice := next((same for same in by_name.values() if len(same) > 1), None):
        raise UserError(f'"{twice[0]}" and "{twice[1]}" mean the same; keep one')
    fields = Fields({name: record[key] for name, (key,) in by_name.items() if name not in _REPLIES})
    fields.ignored = keys.ignored
    if is_table:
        parse_messages(fields)
    forms = [name for name in _FORMS if name in keys.columns] or _FORMS
    if form := next((name for name in forms if not is_blank(fields.get(name))), None):
        return placed(prompt_in(fields, form), fields, origin)
    if blank := next((name for name in forms if name in fields), None):
        raise UserError(f'"{by_name[blank][0]}" is empty; give it a prompt, or remove the record')
    raise UserError(
        f"found no prompt under {either(forms)}, and the record has {', '.join(record):.200}; "
        "give one, or name its key with data.columns.prompt=KEY"
    )


def _unread(record: object, keys: KeyMatcher) -> Iterator[str]:
    if isinstance(record, dict):
        yield from keys.match(tuple(record)).unknown
