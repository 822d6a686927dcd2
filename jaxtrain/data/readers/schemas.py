"""The schemas of records (text, tokens, chat, Alpaca, preference), and their examples."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import (
    IGNORE_INDEX,
    Completion,
    Conversation,
    Document,
    Example,
    Message,
    Preference,
    Tokens,
)
from jaxtrain.data.readers.decoding import CHUNK_CHARS
from jaxtrain.data.readers.messages import (
    expected,
    listed,
    string,
    to_messages,
    to_tools,
    with_reasoning,
)
from jaxtrain.data.readers.preformatted import is_formatted

# How Anthropic's HH-RLHF pairs spell a whole dialogue as one string.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_TEMPLATE_SWITCHES = ("enable_thinking", "reasoning_effort")
_MASKS = ("completion_mask", "assistant_masks")


class Fields(dict[str, Any]):
    """A record's values, by standard column name."""

    ignored: Collection[str] = ()
    """The keys to leave out of its turns."""

    def messages(self, name: str) -> list[Message]:
        """Turns whose pictures, if they have any, are yet to be `placed`."""
        return to_messages(self[name], f'"{name}"', self.ignored, takes_pictures=True)


class Schema(NamedTuple):
    build: Callable[[Fields], Example]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        return self.required + self.optional


def _document(fields: Fields) -> Document:
    return as_document(string(fields["text"], '"text"'))


def as_document(text: str) -> Document:
    if len(text) <= CHUNK_CHARS:
        return Document((text,))
    return Document(text[i : i + CHUNK_CHARS] for i in range(0, len(text), CHUNK_CHARS))


def _completion(fields: Fields) -> Completion | Conversation:
    if not any(isinstance(fields[name], list | dict) for name in ("prompt", "completion")):
        prompt = string(fields["prompt"], '"prompt"')
        return _plain_completion(fields, prompt, _optional(fields, "completion"))
    context = [
        turn | {"weight": 0} if turn["role"] == "assistant" else turn
        for turn in _turns(fields, "prompt", "user")
    ]
    return _conversation(fields, context + _turns(fields, "completion", "assistant"))


def _plain_completion(fields: Fields, prompt: str, reply: str) -> Completion:
    for name in ("history", "reasoning", *_CHAT):
        value = to_tools(fields.get(name)) if name == "tools" else fields.get(name)
        if value and not (name == "system" and _optional(fields, name).strip() in prompt):
            raise UserError(
                f'a prompt that takes no chat template has no place for "{name}"; write it into '
                "the text"
            )
    return Completion(prompt, reply)


def _chat(fields: Fields) -> Conversation:
    return _conversation(fields, fields.messages("messages"))


def _alpaca(fields: Fields) -> Completion | Conversation:
    string(fields["instruction"], '"instruction"')
    prompt, reply = _question(fields, "instruction"), fields["output"]
    if isinstance(reply, str) and is_formatted(prompt, reply):
        return _plain_completion(fields, prompt, reply)
    context = [*_history(fields), {"role": "user", "content": prompt}]
    return _conversation(fields, context + _turns(fields, "output", "assistant"))


def prompt_in(fields: Fields, name: str) -> str | Conversation:
    """A record as a prompt: its text, or a chat that ends before its last reply."""
    if name == "messages" or isinstance(fields[name], list | dict):
        turns = fields.messages(name)
        while turns and turns[-1]["role"] == "assistant":
            turns.pop()
        if not turns:
            raise UserError(f'"{name}" has only the assistant\'s turns; give it one to answer')
        return _conversation(fields, turns)
    question = _question(fields, name)
    if name != "instruction" and not any(fields.get(key) for key in ("history", *_CHAT)):
        return question
    return _conversation(fields, [*_history(fields), {"role": "user", "content": question}])


def _formatted_pair(fields: Fields, name: str) -> Preference | None:
    if not all(isinstance(fields.get(key), str) for key in (name, "chosen", "rejected")):
        return None
    prompt, replies = _question(fields, name), [fields["chosen"], fields["rejected"]]
    if all(reply.startswith(prompt) for reply in replies):
        replies = [reply.removeprefix(prompt) for reply in replies]
    if not is_formatted(prompt, replies[0]):
        return None
    return Preference(*(_plain_completion(fields, prompt, reply) for reply in replies))


def _preference(fields: Fields) -> Preference:
    name = "instruction" if fields.get("instruction") else "prompt"
    if formatted := _formatted_pair(fields, name):
        return formatted
    prompt = _history(fields)
    if fields.get("messages"):
        prompt += fields.messages("messages")
    elif fields.get("prompt") and isinstance(fields["prompt"], list | dict):
        prompt += fields.messages("prompt")
    elif any(fields.get(key) for key in ("instruction", "prompt", "input")):
        prompt.append({"role": "user", "content": _question(fields, name)})
    sides = [
        _turns(fields, key, "assistant") if prompt else _dialogue(fields, key)
        for key in ("chosen", "rejected")
    ]
    if all(side[0]["role"] == "assistant" for side in sides):
        if not prompt or prompt[-1]["role"] == "assistant":
            raise UserError(
                '"chosen" and "rejected" are replies, but no question comes before them; add a '
                '"prompt" that ends with the user\'s turn'
            )
        sides = [prompt + side for side in sides]
    elif sides[0][0] != sides[1][0]:
        raise UserError('"chosen" and "rejected" must both be replies, or start with the same turn')
    elif all(turn["role"] == "system" for turn in prompt) and sides[0][0]["role"] != "system":
        sides = [prompt + side for side in sides]
    elif not {t["content"].strip() for t in prompt} <= {t["content"].strip() for t in sides[0]}:
        raise UserError('"chosen" starts with another prompt than the record\'s own; keep one')
    return Preference(*(_conversation(fields, side) for side in sides))


def _dialogue(fields: Fields, name: str) -> list[Message]:
    """One side of a pair that has no prompt beside it."""
    if isinstance(text := fields[name], str) and _SPEAKER.match(text):
        parts = _SPEAKER.split(text)
        turns = zip(parts[1::2], parts[2::2], strict=True)
        return to_messages([{"role": role, "content": said} for role, said in turns], f'"{name}"')
    return _turns(fields, name, "assistant")


def _turns(fields: Fields, name: str, role: str) -> list[Message]:
    if isinstance(fields[name], list | dict):
        return fields.messages(name)
    text = _optional(fields, name) if role == "assistant" else string(fields[name], f'"{name}"')
    return [{"role": role, "content": text}]


def _question(fields: Fields, name: str) -> str:
    return "\n\n".join(filter(None, [_optional(fields, name), _optional(fields, "input")]))


def _optional(fields: Fields, name: str) -> str:
    """An optional text field. Null is "", since an empty cell becomes null in Parquet or JSON."""
    return "" if fields.get(name) is None else string(fields[name], f'"{name}"')


def _history(fields: Fields) -> list[Message]:
    pairs = listed(fields.get("history"), '"history"')
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise expected('"history"', "a list of [question, answer] pairs", pairs)
    return [
        {"role": role, "content": string(text, 'a turn of "history"')}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _conversation(fields: Fields, turns: list[Message]) -> Conversation:
    if system := _optional(fields, "system"):
        if turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        elif turns[0]["content"].strip() != system.strip():
            raise UserError('"system" differs from the system turn in the messages; keep one')
    if reasoning := _optional(fields, "reasoning"):
        turns = [*turns[:-1], _with_reasoning_once(turns[-1], reasoning)]
    return Conversation(turns, to_tools(fields.get("tools")), _template_args(fields))


def _with_reasoning_once(reply: Message, reasoning: str) -> Message:
    thought, is_closed, _ = reply["content"].partition("</think>")
    if is_closed and reasoning.strip() in thought:
        return reply
    return with_reasoning(reply, reasoning)


def _template_args(fields: Fields) -> Json | None:
    given = listed(fields.get("chat_template_kwargs"), '"chat_template_kwargs"') or {}
    if not isinstance(given, dict):
        raise expected('"chat_template_kwargs"', "an object", given)
    switches = {
        # A table has its true and false as text.
        name: {"true": True, "false": False}.get(str(fields[name]).lower(), fields[name])
        for name in _TEMPLATE_SWITCHES
        if fields.get(name) not in (None, "")
    }
    return switches | given or None


def _tokens(fields: Fields) -> Tokens:
    if fields["input_ids"] is None:
        raise expected('"input_ids"', "a list of integers", None)
    ids = _integers(fields["input_ids"], '"input_ids"')
    labels, mask, positions = (
        _per_token(ids, fields.get(name), f'"{name}"')
        for name in ("labels", "attention_mask", "position_ids")
    )
    for name in _MASKS:
        if (trained := _per_token(ids, fields.get(name), f'"{name}"')) is not None:
            if np.any((trained != 0) & (trained != 1)):
                raise expected(f'"{name}"', "zeros and ones", trained.tolist())
            labels = np.where(trained, ids if labels is None else labels, IGNORE_INDEX)
    real = slice(None)
    if mask is not None:
        kept = np.flatnonzero(mask)
        real = slice(kept[0], kept[-1] + 1) if len(kept) else slice(0)
        if np.any(mask[real] != 1):
            raise expected('"attention_mask"', "ones, with zeros only at the ends", mask.tolist())
    if positions is not None and np.any(np.diff(positions[real]) != 1):
        raise UserError('"position_ids" do not count up by one; give each document its own record')
    ids, labels = ids[real], None if labels is None else labels[real]
    if np.any(ids < 0):
        raise expected('"input_ids"', "0 or more", int(ids.min()))
    if labels is not None and len(bad := labels[(labels < 0) & (labels != IGNORE_INDEX)]):
        raise expected('"labels"', f"token ids, or {IGNORE_INDEX} to train on nothing", int(bad[0]))
    return Tokens(ids, labels)


def _per_token(ids: np.ndarray, value: object, name: str) -> np.ndarray | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if len(found := _integers(value, name)) != len(ids):
        raise UserError(f'{name} must be as long as "input_ids" ({len(ids)}); found {len(found)}')
    return found


def _integers(value: object, name: str) -> np.ndarray:
    value = listed(value, name)
    # NumPy alone would take true for 1. Only a mask may be spelt so.
    kinds = {int, bool} if "mask" in name else {int}
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return value.astype(np.int64)
    if not (isinstance(value, list) and kinds.issuperset(map(type, value))):
        raise expected(name, "a list of integers", value)
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise expected(name, "a list of integers below 2^63", value) from None


_CHAT = ("system", "tools", "chat_template_kwargs", *_TEMPLATE_SWITCHES)
PROMPTS = ("messages", "instruction", "prompt")
TEXT = Schema(_document, ("text",))
TOKENS = Schema(_tokens, ("input_ids",), ("labels", "attention_mask", "position_ids", *_MASKS))
PAIR = Schema(_preference, ("chosen", "rejected"), (*PROMPTS, "input", "history", *_CHAT))
SCHEMAS = (
    PAIR,
    TOKENS,
    Schema(_chat, ("messages",), ("reasoning", *_CHAT)),
    Schema(_alpaca, ("instruction", "output"), ("input", "history", "reasoning", *_CHAT)),
    Schema(_completion, ("prompt", "completion"), ("reasoning", *_CHAT)),
    TEXT,
)
"""In order of precedence: where a record fits two, the later was usually made from the earlier."""
