"""Parses a record into a prompt, as `sft` would begin it, and the columns that rewards read."""

import math
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import Completion, Conversation, Message, Preference, pictures_in
from jaxtrain.data.prompts.picture_columns import TURNS, as_numbers, without_pictures
from jaxtrain.data.readers import json_text, open_records
from jaxtrain.data.readers.decoding import TextSource
from jaxtrain.data.readers.formats import format_of
from jaxtrain.data.readers.keys import KeyMatcher, UnreadKeys, is_blank, normalized
from jaxtrain.data.readers.messages import MEDIA, expected
from jaxtrain.data.readers.metadata import may_be_pictures
from jaxtrain.data.readers.options import ReadOptions
from jaxtrain.data.readers.origin import Origin
from jaxtrain.data.readers.picture_parts import RESIZING_KEYS, listed_pictures
from jaxtrain.data.readers.pictures import placed
from jaxtrain.data.readers.preformatted import is_formatted
from jaxtrain.data.readers.prompts import prompt_lines
from jaxtrain.data.readers.records import parse_messages
from jaxtrain.data.readers.schemas import PAIR, PROMPTS, Fields, prompt_in

_QUESTIONS = ("question", "problem")
_FORMS = (*PROMPTS, "text")
_CONTEXT = tuple(name for name in PAIR.optional if name not in PROMPTS)
"""What may join a prompt. No reply, and no reasoning, is among them."""
_STAND_INS = [{"type": kind} for kind in ("bytes", "Decimal", "timedelta", "UUID")]
"""What `as_file` writes for the values of a `datasets.Dataset` that JSON cannot hold."""


class PromptRecord(NamedTuple):
    prompt: str | Conversation | Completion
    """Text takes no chat template. With pictures, it is the prompt of a `Completion`."""
    columns: Json
    text: str | None = None
    """The record's `prompt`, if that is text. Rewards get it so, whether or not it is templated."""
    picture_columns: tuple[str, ...] = ()


class _Keys(KeyMatcher):
    """Has the readers keep metadata too, since a reward may read it."""

    def __init__(self, options: ReadOptions, is_json: bool) -> None:
        super().__init__(options)
        self._is_json = is_json

    def is_known(self, key: str) -> bool:
        return super().is_known(key) or (normalized(key) in _QUESTIONS and not self.is_ignored(key))

    def may_matter(self, key: str) -> bool:
        # JSON's reader keeps every key, and asks only to tell records from what wraps them.
        return super().may_matter(key) if self._is_json else not self.is_ignored(key)


def read_prompt_records(
    path: Path, options: ReadOptions, has_environment: bool
) -> Iterator[tuple[str, PromptRecord | UserError]]:
    """Each record with its location. A broken one is the error that says where and why."""
    if (kind := format_of(path).partition("+")[0]) == "megatron":
        raise UserError(f"{path} holds documents, and no prompts; give records with a prompt")
    records, is_table = open_records(path, keys := _Keys(options, kind in ("json", "text")))
    if isinstance(records, TextSource):
        records = prompt_lines(records)
    where = None
    for where, record in records:
        if isinstance(record, UserError):
            yield where, record
            continue
        try:
            parsed = _parse(record, keys, is_table, has_environment, Origin(where, path, options))
        except UserError as error:
            if isinstance(error, UnreadKeys):  # The record is valid, so it is not skipped.
                raise UserError(f"{where}: {error}") from None
            yield where, UserError(f"{where}: {error}")
        else:
            yield where, parsed
    if where is None:
        raise UserError(f"{path} is empty: it has no prompt")
    for name, key in keys.unseen.items():
        raise UserError(f"{path}: no record has {key!r}, which data.columns.{name} names")


def _parse(
    record: object, keys: _Keys, is_table: bool, has_environment: bool, origin: Origin
) -> PromptRecord:
    if isinstance(record, str):
        record = _as_object(record)
    if not isinstance(record, dict):
        raise expected("a record", 'an object such as {"prompt": "..."}', record)
    matched = keys.match(tuple(key for key in record if not keys.is_ignored(key))).by_name
    shown = _picture_key(matched.get("images", []), record, keys.options)
    turns = [key for name in TURNS for key in matched.get(name, ())]
    columns = {
        key: None if key == shown else _as_json(key, without_pictures(v) if key in turns else v)
        for key, v in record.items()
        if not keys.is_ignored(key)
    }
    if is_table:
        columns = {key: cell or None for key, cell in columns.items()}
    unread = [k for k in columns if normalized(k) in MEDIA and k not in matched.get("images", ())]
    if media := next((key for key in unread if not is_blank(columns[key])), None):
        raise UserError(
            f'it has "{media}", and a prompt has only text and pictures; {_ignore(media)}'
        )
    key_of = {name: _filled(same, columns) for name, same in matched.items()}
    # The record's own values, in which a number still has its spelling.
    fields = Fields({n: record[k] for n, k in key_of.items() if not is_blank(columns[k])})
    fields.ignored = keys.ignored
    if is_table:
        parse_messages(fields)
    form, asked = _form(fields, keys), [key for key in columns if normalized(key) in _QUESTIONS]
    if asked and not (form or keys.columns.keys() & {*_FORMS}):
        key_of["instruction"] = key = _filled(asked, columns)
        if not is_blank(columns[key]):
            form, fields["instruction"] = "instruction", record[key]

    reply = None
    if form == "messages":
        fields["messages"], reply = _before_reply(fields.messages("messages"))
    if form or {"chosen", "rejected"} <= fields.keys():
        prompt = _prompt(fields, form, "input" in keys.columns)
    elif has_environment:
        fields["messages"] = [{"role": "user", "content": ""}]
        prompt = _prompt(fields, "messages", False)
        prompt = prompt if shown else _without_last_turn(prompt)
    else:
        raise _no_prompt_error(columns, key_of, keys)
    if has_environment and isinstance(prompt, str):
        prompt = _as_user_turn(prompt)
    whole = placed(prompt, {"images": record[shown]} if shown else {}, origin)
    pictures = pictures_in(whole)
    if not keys.options.picture_refusal:
        _check_beside(columns, bool(pictures))
    if shown:
        columns[shown], key_of["images"] = as_numbers(record[shown], pictures, origin), shown

    named = {n: columns[key_of[n]] for n in keys.columns if n in key_of and n not in _FORMS}
    columns = columns | _references(columns, named, reply)
    if form and normalized(key_of[form]) == "prompt":
        del columns[key_of[form]]
    is_text = form == "prompt" and isinstance(fields["prompt"], str) and not has_environment
    text = fields["prompt"] if is_text and not pictures else None
    numbered = (shown, *({"images"} & named.keys()) - {shown}) if shown else ()
    return PromptRecord(whole, columns, text, numbered)


def _picture_key(named: list[str], record: Json, options: ReadOptions) -> str | None:
    """The key that holds the record's pictures, if it lists any."""
    filled = [key for key in named if listed_pictures(record[key])]
    if filled and (refusal := options.picture_refusal):
        raise UnreadKeys(f'it has "{filled[0]}", and {refusal}. Or, {_ignore(filled[0])}')
    if filled[1:]:
        raise UserError(f'"{filled[0]}" and "{filled[1]}" both have pictures; {_ignore(filled[1])}')
    return next(iter(filled), None)


def _check_beside(columns: Json, has_pictures: bool) -> None:
    """Refuses a column that was meant for the model, and that only rewards would see."""
    for key in (key for key, value in columns.items() if value and not is_blank(value)):
        if has_pictures and key in RESIZING_KEYS:
            raise UnreadKeys(f'it has "{key}", and model.vision sizes all pictures; {_ignore(key)}')
        if not has_pictures and may_be_pictures(key, columns[key]):
            raise UnreadKeys(
                f'"{key}" seems to hold pictures, and the prompt has none; set '
                f"data.columns.images={key} or, {_ignore(key)}"
            )


def _as_object(text: str) -> Json:
    """A string as a prompt, unless it is a record in JSON, whose answer would then be shown."""
    with suppress(UserError):
        if text.lstrip().startswith("{"):
            return dict(json_text.parse(text, "it"))
    return {"prompt": text}


def _form(fields: Fields, keys: _Keys) -> str | None:
    """The standard column of the prompt. `text` may hold the answer, so it must be named."""
    if named := [name for name in _FORMS if name in keys.columns]:
        return next((name for name in named if name in fields), None)
    if isinstance(fields.get("prompt"), list | dict):
        return "prompt"
    is_alpaca = "output" in fields or "chosen" in fields
    order = PROMPTS if is_alpaca else ("messages", "prompt", "instruction")
    return next((name for name in order if name in fields), None)


def _prompt(fields: Fields, form: str | None, takes_input: bool) -> str | Conversation:
    """The prompt of the example that `sft` would read."""
    own = Fields({name: fields[name] for name in (form or "", *_CONTEXT) if name in fields})
    own.ignored = fields.ignored
    if {"chosen", "rejected"} <= fields.keys() and form not in ("messages", "text"):
        own.update(chosen=fields["chosen"], rejected=fields["rejected"])
        pair = PAIR.build(own)
        assert isinstance(pair, Preference)
        if isinstance(chosen := pair.chosen, Completion):
            return chosen.prompt
        return chosen._replace(messages=_before_reply(chosen.messages)[0])
    assert form
    if form != "instruction" and not takes_input:
        own.pop("input", None)  # It may as well be a test's input.
    if isinstance(own[form], list | dict):
        if form != "messages" and own.messages(form)[-1]["role"] == "assistant":
            raise UserError(
                f'"{form}" ends with the assistant\'s turn; if that is the answer, name the key '
                "with data.columns.messages. To begin the reply, give the prompt as formatted text"
            )
    elif form != "instruction" and str(own.get("system", "")).strip() in str(own[form]):
        own.pop("system", None)
    prompt = prompt_in(own, form)
    if isinstance(prompt, str):
        is_chat = form == "prompt" and isinstance(fields.get("completion"), list | dict)
        return Conversation([{"role": "user", "content": prompt}]) if is_chat else prompt
    text = prompt.messages[-1]["content"]
    is_written = form == "instruction" and len(prompt.messages) == 1 and not prompt.tools
    if is_written and is_formatted(text, str(fields.get("output", ""))):
        return text
    return prompt


def _before_reply(turns: list[Message]) -> tuple[list[Message], str | None]:
    """A chat less its last reply and the calls that led to it, and that reply's text."""
    if turns[-1]["role"] != "assistant":
        return turns, None
    asking = [at for at, turn in enumerate(turns) if turn["role"] in ("user", "system")]
    if not asking:
        raise UserError("the messages have no turn for the assistant to answer; add the user's")
    return turns[: asking[-1] + 1], turns[-1]["content"]


def _without_last_turn(prompt: str | Conversation) -> Conversation:
    assert isinstance(prompt, Conversation)
    return prompt._replace(messages=prompt.messages[:-1])


def _as_user_turn(text: str) -> Conversation:
    if is_formatted(text, ""):
        raise UserError(
            "the prompt has been through a chat template, which an environment's turns take too; "
            "give it as messages"
        )
    return Conversation([{"role": "user", "content": text}])


def _references(columns: Json, named: Json, reply: str | None) -> Json:
    """Columns under the usual names: those of `data.columns`, a chat's reply, and verl's answer."""
    found: Json = {} if reply is None else {"completion": reply}
    if isinstance(verl := columns.get("reward_model"), dict) and "ground_truth" in verl:
        found["ground_truth"] = verl["ground_truth"]
    return {name: value for name, value in found.items() if columns.get(name) is None} | named


def _filled(keys: list[str], columns: Json) -> str:
    """The one key with a value, of several that mean the same."""
    given = [key for key in keys if not is_blank(columns[key])] or keys[:1]
    if other := next((key for key in given[1:] if columns[key] != columns[given[0]]), None):
        raise UserError(f'"{given[0]}" and "{other}" mean the same, and differ; {_ignore(other)}')
    return given[0]


def _as_json(key: str, value: Any, is_top: bool = True) -> Any:
    """A value of any format as JSON has it. pandas writes an absent one as NaN."""
    if isinstance(value, float):
        return None if is_top and math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict) and value not in _STAND_INS:
        return {name: _as_json(key, item, False) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(key, item, False) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    kind = value["type"] if isinstance(value, dict) else type(value).__name__
    raise UserError(f'"{key}" has {kind}, which JSON cannot hold; make it text, or {_ignore(key)}')


def _ignore(key: str) -> str:
    return f'to go without "{key}", add it to data.ignore'


def _no_prompt_error(columns: Json, key_of: dict[str, str], keys: _Keys) -> UserError:
    found = f"found the keys {[*columns]!r:.300}"
    if name := next((n for n in _FORMS if n in keys.columns and n not in key_of), None):
        return UserError(f"{found}, and data.columns.{name} names {keys.columns[name]!r}")
    if blank := next((key_of[name] for name in PROMPTS if name in key_of), None):
        return UserError(f'"{blank}" is empty; give it a prompt, or remove the record')
    return UserError(
        f"{found}; expected a prompt under prompt, messages, "
        "instruction, question or problem. Name yours with data.columns.instruction=KEY for the "
        "user's turn of a chat, or data.columns.prompt=KEY for plain text"
    )
