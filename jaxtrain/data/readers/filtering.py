"""Filters a file's records into examples, and counts those that are left out."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import (
    PICTURE,
    Completion,
    Conversation,
    Document,
    Example,
    Labelled,
    LocatedExample,
    Message,
    Preference,
)
from jaxtrain.data.readers import json_text
from jaxtrain.data.readers.keys import KeyMatcher, UnreadKeys
from jaxtrain.data.readers.messages import REASONING
from jaxtrain.data.readers.metadata import is_metadata
from jaxtrain.data.readers.options import Note, Records
from jaxtrain.data.readers.records import ParsedRecord, RecordParser

BROKEN = "were skipped, since they are broken"
UNDESIRABLE = "were left out, since their label marks the reply as one to avoid"
BLANK = "were left out, since their reply is blank (data.blank_replies=train keeps them)"
PARTLY_BLANK = "have a blank reply among others, which is not trained on"
_NOT_OUTPUT = frozenset(("role", "content", "name", "weight", *REASONING))


def parse_records(
    records: Records, path: Path, parser: RecordParser, note: Note
) -> Iterator[LocatedExample]:
    """The examples of one file's records, under `data.on_error` and `data.blank_replies`."""
    keys = parser.keys
    has_text, valid, broken, first_error, takes_strings = False, 0, 0, "", None
    for where, record in records:
        if takes_strings is None:
            takes_strings = isinstance(record, str)
        try:
            if isinstance(record, UserError):
                raise record
            parsed = parser.read(_as_object(record, keys, takes_strings), where, path)
        except UserError as error:
            fault = str(error) if error is record else f"{where}: {error}"
            if keys.options.on_error == "stop" or isinstance(error, UnreadKeys):
                raise UserError(fault) from None
            note(BROKEN, fault)
            broken, first_error = broken + 1, first_error or fault
            continue
        has_text, valid = has_text or not parsed.is_blank_text, valid + 1
        if (example := _kept(parsed, keys, note, where)) is not None:
            yield LocatedExample(where, example)
    if not valid and broken == 1:
        return  # A folder may have a file for each record.
    if not valid and broken:
        raise UserError(f"{first_error}. All {broken:,} records of the file are broken")
    if not has_text:
        raise UserError(f"{path} is empty: it has no record with any text")
    # An optional column may be absent from any one record, but from all it is a misspelling.
    for name, key in keys.unseen.items():
        raise UserError(f"{path}: no record has {key!r}, which data.columns.{name} names")


def _as_object(record: object, keys: KeyMatcher, takes_strings: bool) -> Json:
    """A record as an object. A string is a text, unless it is a record encoded twice."""
    if takes_strings and isinstance(record, str):
        with suppress(UserError):
            if record.startswith("{") and keys.is_record(inner := json_text.parse(record, "it")):
                return inner
        return {keys.columns.get("text", "text"): record}
    if not isinstance(record, dict):
        raise UserError(f'expected an object such as {{"text": "..."}}; found {record!r:.40}')
    return record


def _kept(parsed: ParsedRecord, keys: KeyMatcher, note: Note, where: str) -> Example | None:
    if not parsed.is_desirable:
        note(UNDESIRABLE, where)
        return None
    if parsed.other_forms:
        others = ", ".join(map(repr, parsed.other_forms))
        note(f"have a second form in {others}, which is not read (data.columns chooses)", where)
    if parsed.passed_over:
        names = ", ".join(map(repr, parsed.passed_over))
        note(f"have {names:.200}, taken for metadata and not read", where)
    if isinstance(parsed.example, Document) or keys.options.blank_replies == "train":
        return parsed.example
    if (example := _without_blank_replies(parsed.example)) is not parsed.example:
        note(BLANK if example is None else PARTLY_BLANK, where)
    return example


def _without_blank_replies(example: Example) -> Example | None:
    """The example with its blank replies masked: itself if it has none, None if all are blank.

    An empty reply would teach a model to say nothing.
    """
    if isinstance(example, Labelled) and example.is_desirable:
        if (kept := _without_blank_replies(example.example)) is example.example:
            return example
        return Labelled(kept, True) if isinstance(kept, Conversation) else None
    if isinstance(example, Completion):
        reply = example.completion.replace(PICTURE, "") if example.pictures else example.completion
        return example if reply.strip() else None
    if isinstance(example, Preference):
        # A rejected reply may well be blank: the pair then teaches the model to speak.
        if isinstance(chosen := example.chosen, Completion):
            return example if chosen.completion.strip() else None
        return None if _is_blank(chosen.messages[-1]) else example
    if not isinstance(example, Conversation):
        return example
    if not [
        turn
        for turn in example.messages
        if turn["role"] == "assistant" and not turn["content"].strip() and _is_blank(turn)
    ]:
        return example
    turns = [turn | {"weight": 0} if _is_blank(turn) else turn for turn in example.messages]
    return example._replace(messages=turns) if any(map(_is_trained, turns)) else None


def _is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def _is_blank(turn: Message) -> bool:
    """A turn with tool calls, or with any other field that a template may show, says something."""
    return (
        _is_trained(turn)
        and not turn["content"].strip()
        and all(
            key in _NOT_OUTPUT or is_metadata(key, value) or not value
            for key, value in turn.items()
        )
    )
