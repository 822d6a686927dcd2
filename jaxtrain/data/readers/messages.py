"""Brings the turns and tools of OpenAI's and ShareGPT's forms into the one that templates take."""

import json
import reprlib
from collections.abc import Iterable
from typing import Any

from jaxtrain.data.examples import Message
from jaxtrain.data.readers import json_text
from jaxtrain.errors import UserError

MEDIA = ("image", "images", "audio", "audios", "video", "videos")

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_SPELLINGS = {
    "from": "role",
    "value": "content",
    **dict.fromkeys(("train", "training", "loss"), "weight"),
}
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_TEXT_PARTS = ("text", "input_text", "output_text")


def messages_of(value: Any, name: str) -> list[Message]:
    """`value` is a list of messages, one message, or either as JSON text."""
    messages = []
    for number, item in enumerate(_items(value, name), 1):
        try:
            messages.append(_message(item))
        except UserError as error:
            raise UserError(f"message {number} of {name}: {error}") from None
    if not messages:
        raise expected(name, "a list of one message or more", value)
    return messages


def tools_of(value: Any) -> list[dict[str, Any]] | None:
    return [_function(item, "a tool") for item in _items(value, '"tools"')] or None


def string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise expected(name, "a string", value)
    return value


def listed(value: Any, name: str) -> Any:
    """Tables often hold a list as JSON text, and an absent one as an empty cell."""
    if isinstance(value, str):
        value = json_text.parse(value, name) if value.strip() else None
    return [] if value is None else value


def expected(name: str, kind: str, found: Any) -> UserError:
    shown = json.dumps(found) if found is None or isinstance(found, bool) else reprlib.repr(found)
    return UserError(f"{name} must be {kind}; found {shown:.80}")


def _items(value: Any, name: str) -> Iterable[Any]:
    if not isinstance(items := listed(value, name), list | dict):
        raise expected(name, "a list of objects", items)
    return items if isinstance(items, list) else [items]


def _fields(value: Any, name: str, spellings: dict[str, str] | None = None) -> dict[str, Any]:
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


def _message(value: Any) -> Message:
    fields = _fields(value, "it", _SPELLINGS)
    if "role" not in fields:
        raise UserError(f'expected "role" or "from"; found the keys {[*fields]!r:.200}')
    said = string(fields.pop("role"), "the role").strip().lower()
    if (role := _ROLES.get(said)) is None:
        raise expected("the role", "system, user (human), assistant (gpt) or tool", said)
    if media := [key for key in MEDIA if fields.get(key)]:
        raise UserError(f'it has "{media[0]}", and only text can be trained on')
    content = fields.pop("content", None)
    calls = [c for key in ("tool_calls", "function_call") for c in _items(fields.pop(key, []), key)]
    if said in _CALL_ROLES:
        calls, content = [*calls, *_items(content, "a function call")], None
    if role == "tool" and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None and not calls:
        raise UserError('its "content" (or "value") is missing or null; give it a text')
    message: Message = {"role": role, "content": "" if content is None else _text(content)}
    if calls:
        if role != "assistant":
            raise UserError(f"only an assistant can call tools; found the role {said}")
        message["tool_calls"] = [_call(call) for call in calls]
    if "weight" in fields:
        found = fields.pop("weight")
        weight = _WEIGHTS.get(str(found).lower())
        if weight is None or (weight and role != "assistant"):
            raise expected('"weight"', "0 or, on an assistant's turn, 1", found)
        if role == "assistant" and not weight:
            message["weight"] = 0
    return message | fields


def _is_structured_result(content: Any) -> bool:
    if isinstance(content, list):
        return not content or not all(isinstance(p, dict) and "type" in p for p in content)
    return isinstance(content, dict | int | float)


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return string(content, "the content")
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else _fields(part, "a part of the content")
        if (kind := str(fields.get("type", "text")).lower()) not in _TEXT_PARTS:
            raise UserError(f"it has a part of type {kind!r:.40}, and only text can be trained on")
        texts.append(string(fields.get("text"), 'a part\'s "text"'))
    return "".join(texts)


def _function(value: Any, name: str) -> dict[str, Any]:
    """A tool or a call, in the wrapping that OpenAI's older form lacks."""
    outer = _fields(value, name)
    if str(kind := outer.pop("type", "function")).lower() != "function":
        raise expected(f"the type of {name}", '"function"', kind)
    if "function" in outer:
        function = _fields(outer.pop("function"), name)
    else:
        function, outer = outer, {"id": outer.pop("id")} if "id" in outer else {}
    string(function.get("name"), f"the name of {name}")
    return {"type": "function", "function": function} | outer


def _call(value: Any) -> dict[str, Any]:
    call = _function(value, "a tool call")
    function = call["function"]
    # Llama's calls name their arguments as a tool's schema does.
    arguments = function.pop("arguments" if "arguments" in function else "parameters", {})
    if isinstance(arguments, str):
        arguments = json_text.parse(arguments, '"arguments"') if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise expected('"arguments"', "an object", arguments)
    function["arguments"] = arguments
    return call
