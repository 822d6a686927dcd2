"""Converts OpenAI and ShareGPT messages and tools into the form that chat templates take."""

import decimal
import json
import math
import reprlib
from collections.abc import Collection, Iterable

from jaxtrain.core.errors import UserError
from jaxtrain.core.types import Json
from jaxtrain.data.example_types import PICTURE, Arguments, JsonText, Message
from jaxtrain.data.readers import json_text
from jaxtrain.data.readers.loss_flags import pop_is_trained
from jaxtrain.data.readers.metadata import is_metadata
from jaxtrain.data.readers.picture_parts import (
    PICTURE_KEYS,
    PICTURE_PARTS,
    is_absent,
    joined,
    listed_pictures,
    slot_of,
    slots_of,
    with_own_pictures,
)

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
REASONING = (
    *("reasoning", "reasoning_content", "reasoning_trace", "thinking", "think"),
    *("thought", "thoughts", "chain_of_thought", "cot"),
)

_CALL_KEYS = ("tool_calls", "function_call")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "environment"), "tool"),
}
_PLAIN_ROLES = {raw: role for raw, role in _ROLES.items() if raw not in _CALL_ROLES}
_SPELLINGS = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")


def to_messages(
    value: object, name: str, ignored: Collection[str] = (), takes_pictures: bool = False
) -> list[Message]:
    """Parses messages, one message, or either as JSON text, less the lower-case `ignored` keys.

    Args:
      takes_pictures: whether the caller passes them on to `placed`. If not, a picture is refused.
    """
    if messages := plain_messages(value):
        return messages
    for number, item in enumerate(_items(value, name), 1):
        try:
            messages.append(turn := _message(item, ignored))
            if not takes_pictures and slots_of(turn["content"]):
                raise UserError("it has a picture, and only text is taken here")
        except UserError as error:
            raise UserError(f"message {number} of {name}: {error}") from None
    if not messages:
        raise expected(name, "a list of one message or more", value)
    return messages


def plain_messages(value: object) -> list[Message]:
    """The messages of a list of only roles and texts in their usual spellings, or else none."""
    messages = []
    for item in value if type(value) is list else ():
        if type(item) is not dict or len(item) != 2:
            return []
        if "role" in item:
            role, content = item["role"], item.get("content")
        else:
            role, content = item.get("from"), item.get("value")
        if type(content) is not str or type(role) is not str or role not in _PLAIN_ROLES:
            return []
        messages.append({"role": _PLAIN_ROLES[role], "content": content})
    return messages


def to_tools(value: object) -> list[Json] | None:
    return [_function(item, "a tool") for item in _items(value, '"tools"')] or None


def is_message(value: object) -> bool:
    """Whether `value` has a turn's keys, and is not just any object with a "role"."""
    keys = {str(key).strip().lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", *_CALL_KEYS})


def is_parts(value: object) -> bool:
    """Whether a turn's content is a list of typed parts."""
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(part, dict) and "type" in part for part in parts)


def string(value: object, name: str) -> str:
    """A field as text. A number or a boolean is written as in JSON."""
    if isinstance(value, int | float | decimal.Decimal) and -math.inf < value < math.inf:
        return getattr(value, "text", None) or str(value).lower()
    if not isinstance(value, str):
        raise expected(name, "a string", value)
    return value


def listed(value: object, name: str) -> object:
    """A field's list, which a table may hold as JSON text, or as an empty cell."""
    if isinstance(value, str):
        value = json_text.parse(value, name) if value.strip() else None
    return [] if value is None else value


def expected(name: str, kind: str, found: object) -> UserError:
    shown = json.dumps(found) if found is None or isinstance(found, bool) else reprlib.repr(found)
    return UserError(f"{name} must be {kind}; found {shown:.80}")


def _items(value: object, name: str) -> Iterable[object]:
    if not isinstance(items := listed(value, name), list | dict):
        raise expected(name, "a list of objects", items)
    return items if isinstance(items, list) else [items]


def _fields(value: object, name: str, spellings: dict[str, str] | None = None) -> Json:
    """An object's keys in lower case, without those that are null."""
    if isinstance(value, str) and value.startswith("{"):
        value = json_text.parse(value, name)
    if not isinstance(value, dict):
        raise expected(name, "an object", value)
    fields = {}
    for key, item in value.items():
        if item is not None:
            ours = str(key).strip().lower()
            if (ours := (spellings or {}).get(ours, ours)) in fields:
                raise UserError(f'{name} has "{ours}" twice, among the keys {[*value]!r:.200}')
            fields[ours] = item
    return fields


def _message(value: object, ignored: Collection[str]) -> Message:
    fields = _fields(value, "it", _SPELLINGS)
    if "role" not in fields:
        raise UserError(
            f'expected "role" or "from"; found the keys {[*fields]!r:.200}. If it is no turn but '
            "JSON to train on, write it as a string"
        )
    raw = string(fields.pop("role"), "the role").strip().lower()
    if (role := _ROLES.get(raw)) is None:
        raise expected("the role", "system, user (human), assistant (gpt) or tool", raw)
    content = fields.pop("content", None)
    if not fields and isinstance(content, str) and raw not in _CALL_ROLES:
        return {"role": role, "content": content}
    fields = {key: item for key, item in fields.items() if key not in ignored}
    own = [p for key in PICTURE_KEYS if fields.get(key) for p in listed_pictures(fields.pop(key))]
    if media := [key for key in MEDIA if fields.get(key)]:
        raise UserError(f'it has "{media[0]}", and only text and pictures can be trained on')
    calls = [c for key in _CALL_KEYS for c in _items(fields.pop(key, []), key)]
    if raw in _CALL_ROLES:
        calls, content = [*calls, *_items(content, "a function call")], None
    if role == "tool" and isinstance(content, dict | list | int | float) and not is_parts(content):
        content = JsonText(json.dumps(content, ensure_ascii=False, default=str))
    if content is None and not calls:
        raise UserError('its "content" (or "value") is missing or null; give it a text')
    text, reasoning = _text("" if content is None else content, ignored)
    if fields.get("text") == text:  # Raw ShareGPT has it twice.
        del fields["text"]
    text = with_own_pictures(text, own) if own else text
    if role == "assistant" and slots_of(text):
        raise UserError("the assistant has a picture, and models write none; move it to the user")
    message: Message = {"role": role, "content": text}
    if calls:
        if role != "assistant":
            raise UserError(f"only an assistant can call tools; found the role {raw}")
        message["tool_calls"] = [_call(call) for call in calls]
    if not pop_is_trained(fields, role) and role == "assistant":
        message["weight"] = 0
    return with_reasoning(message | fields, reasoning)


def with_reasoning(turn: Message, reasoning: str) -> Message:
    """The turn with `reasoning` attached, from a column or from a part of its content."""
    if not reasoning.strip():
        return turn
    if turn["role"] != "assistant":
        raise UserError(
            f"only an assistant's turn can have reasoning; found the role {turn['role']}"
        )
    for key in filter(turn.get, REASONING):
        if str(turn[key]).strip() != reasoning.strip():
            raise UserError(f'the reply has its own "{key}", and other reasoning too; keep one')
        return turn
    return turn | {"reasoning_content": reasoning}


def _text(content: object, ignored: Collection[str]) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    if not isinstance(content, list):
        return string(content, "the content"), ""
    texts, thoughts, slots = [], [], []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else _fields(part, "a part of the content")
        # Qwen's older files leave out the type.
        kind = str(
            fields.pop("type", "text" if is_absent(fields.get("image")) else "image")
        ).lower()
        if kind in PICTURE_PARTS:
            texts.append(PICTURE)
            slots.append(slot_of(fields, ignored))
            continue
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise UserError(
                f"it has a part of type {kind!r:.40}, and only text and pictures can be trained "
                'on; parts may be text, reasoning or an image, and calls go in "tool_calls"'
            )
        key = next((key for key in (kind, "text", "value", "content") if key in fields), "text")
        raw = fields.pop(key, None)
        if kind in _TEXT_PARTS:
            texts.append(string(raw, 'a part\'s "text" (or "value")'))
        elif kind not in ignored:
            # Mistral's reasoning is itself a list of parts, and says whether it is `closed`.
            said, thought = _text(raw, ignored)
            if slots_of(said):
                raise UserError("its reasoning has a picture, and models write none; remove it")
            thoughts.append(said + thought)
            fields.pop("closed", None)
        for key, value in fields.items():
            is_filler = key in (*PICTURE_PARTS, "bytes", "base64") and is_absent(value)
            if key not in ignored and not is_metadata(key, value) and not is_filler:
                raise UserError(
                    f"a part of its content has {key!r:.40}, which only a whole turn can have; "
                    "move it to the turn, or add it to data.ignore"
                )
    return joined(texts, slots), "\n\n".join(thoughts)


def _function(value: object, name: str) -> Json:
    """A tool or a call, in the `{"type": "function"}` wrapper that OpenAI's older form lacks."""
    outer = _fields(value, name)
    if str(kind := outer.pop("type", "function")).lower() != "function":
        raise expected(f"the type of {name}", '"function"', kind)
    if "function" in outer:
        function = _fields(outer.pop("function"), name)
    else:
        function, outer = outer, {"id": outer.pop("id")} if "id" in outer else {}
    string(function.get("name"), f"the name of {name}")
    return {"type": "function", "function": function} | outer


def _call(value: object) -> Json:
    call = _function(value, "a tool call")
    function = call["function"]
    # Llama's calls name their arguments as a tool's schema does.
    arguments = given = function.pop("arguments" if "arguments" in function else "parameters", {})
    if isinstance(arguments, str):
        arguments = json_text.parse(arguments, '"arguments"') if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise expected('"arguments"', "an object", arguments)
    if isinstance(given, str) and given.strip():
        arguments = Arguments(arguments)
        arguments.text = given
    function["arguments"] = arguments
    return call
