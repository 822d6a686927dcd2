"""Parses a record into an example, and refuses one with content that would go unread."""

import dataclasses
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import (
    PICTURE,
    Completion,
    Conversation,
    Example,
    Labelled,
    Preference,
    Tokens,
)
from jaxtrain.data.readers import column_hints, json_text, schemas
from jaxtrain.data.readers.decoding import ENCODING_FIX, first_surrogate
from jaxtrain.data.readers.keys import KeyMatcher, UnreadKeys, is_blank, normalized, standard_name
from jaxtrain.data.readers.labels import AmbiguousLabel, Labels, with_last_reply_alone
from jaxtrain.data.readers.loss_flags import kto_label
from jaxtrain.data.readers.messages import expected, is_message, plain_messages, string
from jaxtrain.data.readers.metadata import (
    describes_a_picture,
    is_metadata,
    looks_like_metadata,
    may_be_pictures,
)
from jaxtrain.data.readers.origin import Origin
from jaxtrain.data.readers.picture_parts import RESIZING_KEYS, TAG, listed_pictures
from jaxtrain.data.readers.pictures import BadPicture, finds_tags, placed
from jaxtrain.data.readers.repeats import has_the_question, is_duplicate
from jaxtrain.data.readers.schemas import PAIR, PROMPTS, SCHEMAS, TEXT, TOKENS, Fields, Schema
from jaxtrain.data.reading import REPLIES, Reading

_PYTHONS_MESSAGES = re.compile(r"\s*\[\s*\{.*'(role|from)':\s*'.*\}\s*\]\s*", re.I | re.S)
# A sentence, a comment, or the name that a column with none is given.
_NO_HEADING = re.compile(r"[.?!]\s*$|.{40}|^#.*:|^column \d+$")
_SWITCHES = ("on", "off", "true", "false", "none", "low", "medium", "high")
_all_text = json.JSONEncoder(ensure_ascii=False, default=str).encode


class ParsedRecord(NamedTuple):
    example: Example
    is_blank_text: bool = False
    is_desirable: bool = True
    """False if the record's label leaves it out."""
    other_forms: tuple[str, ...] = ()
    """The keys of a second schema that the record has, and that is not read."""
    passed_over: tuple[str, ...] = ()
    """Unknown keys that look like metadata by their values. They are counted, and not read."""
    unread: tuple[str, ...] = ()
    """The keys that may hold something to train on, and would be lost."""


class RecordParser:
    """Turns the records of one file into examples."""

    def __init__(self, keys: KeyMatcher, has_only_text: bool, reading: Reading = REPLIES) -> None:
        self.keys, self._has_only_text, self._reading = keys, has_only_text, reading
        self._columns, self._labels = keys.columns, Labels() if reading.takes_labels else None
        self._may_be_text = set(self._columns) <= {"text"}
        self._may_be_chat = set(self._columns) <= {"messages"} and self._labels is None
        self._refusal, self._finds_tags = keys.options.picture_refusal, finds_tags(keys.options)

    def read(self, record: Json, where: str, path: Path) -> ParsedRecord:
        try:
            parsed = self._parse(record, where, path)
        except (BadPicture, UnreadKeys):
            raise
        except _NoSchema:
            raise self._no_schema_error(record) from None
        except AmbiguousLabel as error:
            raise UnreadKeys(str(error)) from None
        except UserError as error:
            if advice := self._advice(record):
                raise UnreadKeys(f"{error}. Or set {advice}") from None
            raise
        if parsed.unread:
            raise self._unread_error(record, parsed.unread)
        if self._reading.refuses_margin:
            self._check_no_margin(record, parsed.passed_over)
        return parsed

    def _check_no_margin(self, record: Json, passed_over: tuple[str, ...]) -> None:
        for key in passed_over:
            if normalized(key) == "margin" and record[key]:
                raise UnreadKeys(
                    f"{key!r} is part of a pair's loss in TRL, and would not be here; to train "
                    f"without it, set {column_hints.ignore_setting(self.keys.options, (key,))}"
                )

    def _parse(self, record: Json, where: str = "", path: Path | None = None) -> ParsedRecord:
        by_name, unknown = self.keys.match(tuple(record))
        if unknown:
            unknown = [
                key
                for key in unknown
                if not is_metadata(key, record[key]) or self._may_be_pictures(key, record[key])
            ]
        # A corpus has billions of records with only a text or a chat, so they take fast paths.
        if len(by_name) == 1 and not unknown:
            ((name, (key, *more)),) = by_name.items()
            value = None if more else record[key]
            if name == "text" and self._may_be_text and isinstance(value, str):
                _check_characters(value)
                return ParsedRecord(schemas.as_document(value), not value or value.isspace())
            if name == "messages" and self._may_be_chat and (turns := plain_messages(value)):
                for turn in turns:
                    if not turn["content"].isascii():
                        _check_characters(turn["content"])
                    if self._finds_tags and TAG in turn["content"]:
                        break
                else:
                    return ParsedRecord(Conversation(turns))
        if self._refusal and "images" in by_name and "images" not in self._columns:
            unknown = [key for key in record if key in unknown or key in by_name["images"]]
            by_name = {name: same for name, same in by_name.items() if name != "images"}
        keys = {name: _only_key(record, same, name) for name, same in by_name.items()}
        values = {name: _none_for_nan(record[key]) for name, key in keys.items()}
        schema = self._schema(values)
        fields = self._fields(schema, values)
        example = bare = schema.build(fields)
        if schema is not TOKENS:
            _check_characters(text := str(fields["text"]) if schema is TEXT else _all_text(example))
            has_marks = schema is not TEXT and (
                PICTURE in text or (self._finds_tags and TAG in text)
            )
            if "images" in values:
                fields["images"] = values["images"]
            if has_marks or "images" in values:
                example = _with_pictures(example, fields, Origin(where, path, self.keys.options))
        has_pictures = example is not bare

        label, is_desirable = (keys.get("label"), values.get("label")), True
        is_labelled = self._labels is not None and schema not in (PAIR, TEXT)
        if self._labels is not None and is_labelled:
            is_desirable = self._labels.read(*label)
            keys.pop("label")
        elif "label" in self._columns:
            if (verdict := kto_label(label[1])) is None:
                raise expected(f'"{label[0] or "label"}"', "true or false", label[1])
            is_desirable = verdict
        left = [key for name, key in keys.items() if name not in fields] + unknown
        left = [key for key in left if self._has_content(key, record[key], schema, example)]
        if has_pictures:
            left = [key for key in left if not is_duplicate(record[key], bare)]
            left += [key for key in RESIZING_KEYS if record.get(key) and key not in fields.ignored]
        others = [key for key in left if self._is_second_schema(key, record, schema, example)]
        left = [key for key in left if key not in others]
        passed_over = [
            key for key in left if self._may_skip(key, record[key], schema, has_pictures)
        ]
        if is_labelled:
            assert isinstance(example, Completion | Conversation | Tokens)
            judged = example if "completion" in fields else with_last_reply_alone(example)
            example, is_desirable = Labelled(judged, is_desirable), True
        return ParsedRecord(
            example,
            schema is TEXT and not str(fields["text"]).strip(),
            is_desirable,
            tuple(others),
            tuple(passed_over),
            tuple(key for key in left if key not in passed_over),
        )

    def _may_skip(self, key: str, value: object, schema: Schema, has_pictures: bool) -> bool:
        """Whether an unread key is only counted. All are, beside a named `text` column."""
        if has_pictures and describes_a_picture(key) and key not in RESIZING_KEYS:
            return True
        if self._may_be_pictures(key, value):
            return False
        is_beside_text = schema is TEXT and self._is_named(schema)
        return is_beside_text or (standard_name(key) is None and looks_like_metadata(key, value))

    def _may_be_pictures(self, key: str, value: object) -> bool:
        return not self._refusal and may_be_pictures(key, value)

    def _schema(self, values: Json) -> Schema:
        fits = [
            schema
            for schema in SCHEMAS
            if all(name in values for name in schema.required)
            and all(name in (*schema.columns, "label", "images") for name in self._columns)
        ]
        if not fits:
            raise _NoSchema
        if len(fits) > 1:
            # A table that joins two schemas leaves one of them blank in each row.
            fits = [s for s in fits if not all(is_blank(values[n]) for n in s.required)] or fits
            # A reply that is null does not make a document of the text that was made from it.
            whole = [
                s for s in fits if s is not TEXT and all(values[n] is not None for n in s.required)
            ]
            fits = whole or fits
        return next(filter(self._is_named, fits), fits[0])

    def _is_named(self, schema: Schema) -> bool:
        return all(name in self._columns for name in schema.required)

    def _fields(self, schema: Schema, values: Json) -> Fields:
        """The values that a schema reads, as a JSON file would have them."""
        fields = Fields({n: v for n, v in values.items() if n in schema.columns})
        fields.ignored = self.keys.ignored
        if schema is TOKENS or schema is TEXT:
            return fields
        fields.update({n: v.tolist() for n, v in fields.items() if isinstance(v, np.ndarray)})
        if str(fields.get("reasoning", "")).lower() in _SWITCHES:
            del fields["reasoning"]  # It names a mode, and is no reasoning to train on.
        if self._has_only_text:
            parse_messages(fields)
        if schema is PAIR:
            self._keep_one_prompt(fields)
        return fields

    def _keep_one_prompt(self, fields: Fields) -> None:
        """Removes all forms of a pair's prompt but one, which is the named one if there is one."""
        given = [name for name in PROMPTS if fields.get(name)]
        for name in sorted(given, key=lambda name: name not in self._columns)[1:]:
            del fields[name]
            if name == "instruction":
                fields.pop("input", None)
        if fields.get("input") and (fields.get("messages") or type(fields.get("prompt")) is list):
            raise UserError('"input" has no place beside a prompt of messages; move it into them')

    def _has_content(self, key: str, value: object, schema: Schema, example: Example) -> bool:
        is_label = normalized(key) == normalized(self._columns.get("label", ""))
        if is_label or is_blank(_none_for_nan(value)):
            return False
        if standard_name(key) == "images":
            return not isinstance(value, list | dict) or bool(listed_pictures(value))
        if standard_name(key) == "label":
            # Unpaired preference data marks a reply to avoid so. Any other label is a class.
            return schema is not TEXT and kto_label(value) is False
        if normalized(key) == "mask":
            # NeMo names the roles that are not trained on.
            return not set(re.findall(r"\w+", str(value).lower())) <= {"user", "system"}
        return not is_duplicate(value, example)

    def _is_second_schema(self, key: str, record: Json, schema: Schema, example: Example) -> bool:
        name, names = standard_name(key), set(map(standard_name, record))
        complete = [other for other in SCHEMAS if names.issuperset(other.required)]
        is_of_a_whole = any(name in other.columns for other in complete)
        if is_of_a_whole and (schema is TOKENS or self._is_named(schema)):
            return True
        if name in ("text", "prompt", "instruction") and isinstance(record[key], str):
            # It may as well be a passage that the question is about.
            return has_the_question(record[key], example)
        return is_of_a_whole and (
            any(name in other.required for other in complete)
            or (name in (*PROMPTS, "input") and schema is PAIR)
            or any(name in other.optional and name not in schema.optional for other in complete)
        )

    def _advice(self, record: Json, unread: int | None = None) -> str:
        """Suggests settings under which the record parses, with fewer than `unread` keys left."""
        settings = []
        for columns, when in column_hints.guesses(record, self.keys):
            if not columns or columns == self._columns:
                continue
            options = dataclasses.replace(self.keys.options, columns=columns)
            with suppress(UserError):
                parser = RecordParser(KeyMatcher(options), self._has_only_text, self._reading)
                left = parser._parse(record).unread
                if unread is None or len(left) < unread:
                    ignore = column_hints.ignore_setting(options, left)
                    rest = f" (and, if these are only metadata, {ignore})" if left else ""
                    settings.append(f"{column_hints.columns_setting(columns)}{rest}{when}")
        return ", or ".join(settings)

    def _unread_error(self, record: Json, keys: tuple[str, ...]) -> UserError:
        advice = self._advice(record, len(keys))
        for key in keys:
            if standard_name(key) == "label" and advice:
                fix = f"to train on the desirable replies alone, set {advice}"
                return UnreadKeys(
                    f"{key!r} marks this reply as one to avoid, as train.objective=kto reads it; "
                    + ("use that, or give pairs" if self._reading.sides == 2 else fix)
                )
        found = f"{', '.join(map(repr, keys)):.300} would not be read"
        if self._refusal and any(standard_name(key) == "images" for key in keys):
            ignore = column_hints.ignore_setting(self.keys.options, keys)
            return UnreadKeys(f"{found}, since {self._refusal}. For the text alone, set {ignore}")
        if advice:
            return UnreadKeys(f"{found}; set {advice}. What is only metadata goes in data.ignore")
        return UnreadKeys(
            f"{found}, and may change what the record means; move what is to be trained on into "
            "the keys that are read, or, if it is only metadata, set "
            f"{column_hints.ignore_setting(self.keys.options, keys)}"
        )

    def _no_schema_error(self, record: Json) -> UserError:
        found = "the first row names the columns" if self._has_only_text else "found the keys"
        known = "; ".join(" and ".join(schema.required) for schema in reversed(SCHEMAS))
        if is_message(record):
            fix = 'This is one turn: put the turns of each conversation in its "messages"'
        elif self._has_only_text and any(map(_NO_HEADING.search, record)):
            fix = "Start the file with a row of such names, with no title above it"
        elif advice := self._advice(record):
            fix = f"Set {advice}"
        elif self._columns:
            fix = "Correct the names in data.columns"
        else:
            fix = "Say in data.columns which of yours stands for each"
        return UserError(f"{found} {[*record]!r:.300}; expected one of: {known}. {fix}")


class _NoSchema(UserError):
    """The record fits no schema."""


def _with_pictures(example: Example, fields: Fields, origin: Origin) -> Example:
    """The example with its pictures. A document with some is whole, as a reply to no prompt."""
    if isinstance(example, Completion | Conversation | Preference):
        return placed(example, fields, origin)
    text = placed(string(fields["text"], '"text"'), fields, origin)
    return example if isinstance(text, str) else Completion("", text.prompt, text.pictures)


def parse_messages(fields: Fields) -> None:
    """Parses the cells that hold messages. Beside a text prompt, one object is a reply's text."""
    if "prompt" in fields and isinstance(prompt := _messages_in(fields, "prompt"), list):
        fields["prompt"] = prompt
    follows_messages = isinstance(fields.get("prompt"), list) or bool(fields.get("messages"))
    if "chosen" in fields:
        sides = {name: _messages_in(fields, name) for name in ("chosen", "rejected")}
        if follows_messages or all(isinstance(side, list) for side in sides.values()):
            fields.update({name: side for name, side in sides.items() if side})
    elif follows_messages and "completion" in fields:
        fields["completion"] = _messages_in(fields, "completion") or fields["completion"]


def _messages_in(fields: Fields, name: str) -> list[Json] | Json | None:
    if not (cell := fields[name]).lstrip().startswith(("[", "{")):
        return None
    try:
        value = json_text.parse(cell, f'"{name}"')
    except UserError:
        if _PYTHONS_MESSAGES.fullmatch(cell.replace('"', "'")):
            raise
        return None
    is_messages = value and all(map(is_message, value if isinstance(value, list) else [value]))
    return value if is_messages else None


def _only_key(record: Json, keys: list[str], name: str) -> str:
    """The one filled key, of the several spellings that a joined table has for one name."""
    if len(keys) == 1:
        return keys[0]
    if len(given := [key for key in keys if not is_blank(record[key])]) > 1:
        raise UserError(f'expected one "{name}" key; found {given}; add the others to data.ignore')
    return (given or keys)[0]


def _none_for_nan(value: object) -> object:
    """pandas writes an absent value as NaN."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _check_characters(text: str) -> None:
    """Refuses a lone surrogate, which is half of a JSON escape pair, or a bad byte."""
    if (at := first_surrogate(text)) is None:
        return
    if "\udc80" <= text[at] <= "\udcff":
        byte = f"0x{ord(text[at]) & 0xFF:02x}"
        raise UserError(f"the text has the stray byte {byte}; {ENCODING_FIX}")
    raise UserError(f"the text has half of a UTF-16 pair, {text[at]!r}; remove it")
