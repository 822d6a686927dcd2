"""Reads tool calls out of a model's text, in the form in which its chat template writes them.

The form is learnt by rendering calls with known names and values. It is one of three: a JSON
object with the name in it (Qwen, Llama), a name and then JSON (DeepSeek, gpt-oss), or a name and
then keys and values between delimiters (Qwen3-Coder, GLM, Gemma 4, Python's own calls).
"""

import ast
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from jaxtrain.core.types import Json
from jaxtrain.data.chat.template import TemplateError
from jaxtrain.data.chat.tools import probe
from jaxtrain.data.chat.turn_ends import Render
from jaxtrain.data.example_types import Conversation

_NAME, _NUMBER = r"[\w.-]+", 8675309
_PROBES = re.compile(rf"(?:Name|Key|Last|Text)Probe|{_NUMBER}")
_ENDING_IN: dict[str, Json] = {
    "name": {},
    "literal": {"KeyProbe": "TextProbe", "LastProbe": _NUMBER},
    "text": {"KeyProbe": _NUMBER, "LastProbe": "TextProbe"},
}
"""Arguments, by what a call with them ends in."""
_CDATA = re.compile(r"\A<!\[CDATA\[(.*)\]\]>\Z", re.S)
_FAULTS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_decode = json.JSONDecoder(strict=False).raw_decode


class MalformedCall(Exception):
    """The model began a tool call that cannot be read. The message is for the model."""


class CallFormat:
    def __init__(self, render: Render, stop_tokens: Collection[str]) -> None:
        """Raises `TemplateError` if it cannot read back what the template writes."""
        self._render, self._stop_tokens = render, stop_tokens
        try:
            self._learn()
            is_read = all(
                self.read(text, {})[1] == [{"name": "NameProbe", "arguments": arguments}] * count
                for arguments in _ENDING_IN.values()
                for count in (1, 2)
                if (text := self._written(arguments, count)).count("NameProbe") >= count
            )
        except (MalformedCall, ValueError, IndexError):
            is_read = False
        if not is_read:
            raise TemplateError(
                "writes tool calls in a form that cannot be read back; set data.chat_template, or "
                "give the environment no tools and have it read the message's content"
            )

    def read(self, text: str, text_keys: Mapping[str, Collection[str]]) -> tuple[str, list[Json]]:
        """The text before the first call, and each call's `name` and `arguments`.

        Args:
          text_keys: each tool's parameters of type string, for forms that do not quote values.
        """
        found, calls = self._trigger.search(text), list[Json]()
        content = text[: found.start()] if found else text
        while found:
            try:
                at = _expect(self._opening, text, found.start()).end()
                own, at = (
                    self._object(text, at) if self._name_key else self._named(text, at, text_keys)
                )
                calls += json.loads(json.dumps(own, ensure_ascii=False, allow_nan=False).encode())
            except _FAULTS:
                raise MalformedCall("the tool call is not in the right format") from None
            found = self._trigger.search(text, at)
        return content, calls

    def _learn(self) -> None:
        opening, head, self._quote, after_text, self._unquoted = self._pieces("literal", 1)[:5]
        self._name_key, self._is_json = "", after_text.replace(" ", "") == '","'
        if start := re.search(r'(?:\[\s*)?\{\s*"', opening):
            self._name_key, self._arguments_key = opening.split('"')[-3], head.split('"')[2]
            text = self._written(_ENDING_IN["literal"], 1)
            self._end = re.compile(rf"\s*{_loosely(text[_decode(text, start.start())[1] :])}")
            opening = opening[: start.start()].strip()
            opening = opening[max(opening.rfind("<"), 0) :]
        elif self._is_json:
            self._exits = {"json": self._exit("literal", None, skipped=1)}
        else:
            keyed = {"name": head, "text": after_text, "literal": self._pieces("text", 1)[3]}
            self._exits = {last: self._exit(last, to_key) for last, to_key in keyed.items()}
        if opening.strip():
            tag = re.match(r"<[^<>]+>|\[\w+\]|.*", opening.strip(), re.S)
            self._trigger = re.compile(_loosely(tag[0] if tag else ""))
            self._opening = re.compile(rf"{_loosely(opening.strip())}\s*")
        else:  # Llama's call is its whole reply.
            bare = r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{.*"(?:parameters|arguments)")'
            self._trigger = self._opening = re.compile(bare, re.S)

    def _exit(self, last: str, to_key: str | None, skipped: int = 0) -> re.Pattern[str]:
        """What may follow a name or a value: another argument, another call, or the calls' end."""
        one, two = self._pieces(last, 1), self._pieces(last, 2)
        ways = []
        if to_key is not None:
            value = f"(?:(?P<quote>{_loosely(self._quote)})|{_loosely(self._unquoted)})"
            ways.append(f"{_loosely(to_key)}(?P<key>{_NAME}){value}")
        if len(two) > len(one):
            ways.append(rf"(?P<more>{_loosely(two[len(one) - 1][skipped:])})(?=\w)")
        return re.compile("|".join([*ways, _loosely(one[-1][skipped:])]))

    def _object(self, text: str, at: int) -> tuple[list[Json], int]:
        """The calls of the JSON object or list at `at`, and where they end."""
        value, at = _decode(text, at)
        calls = []
        for item in value if isinstance(value, list) and value else [value]:
            if not (isinstance(item, dict) and isinstance(item.get(self._name_key), str)):
                raise ValueError(item)
            keys = (self._arguments_key, "arguments", "parameters")
            arguments: object = next((item[key] for key in keys if key in item), {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError(arguments)
            calls.append({"name": item[self._name_key], "arguments": arguments})
        return calls, _expect(self._end, text, at).end()

    def _named(
        self, text: str, at: int, text_keys: Mapping[str, Collection[str]]
    ) -> tuple[list[Json], int]:
        """The calls from the name at `at` on, and where they end."""
        calls = []
        while True:
            name = _expect(_NAME, text, at)
            if self._is_json:
                # Between the two, gpt-oss writes other text than its template does.
                arguments, at = _decode(text, _expect(r"[^{]{0,80}(?=\{)", text, name.end()).end())
                after = _expect(self._exits["json"], text, _expect(r"\s*", text, at).end())
            else:
                arguments, after = {}, _expect(self._exits["name"], text, name.end())
                while key := after["key"]:
                    arguments[key], after = self._value(after, key in text_keys.get(name[0], ()))
            calls.append({"name": name[0], "arguments": arguments})
            if after.groupdict().get("more") is None:
                return calls, after.end()
            at = after.end()

    def _value(self, key: re.Match[str], is_text: bool) -> tuple[Any, re.Match[str]]:
        """The value after a key, and what follows that."""
        text, at, is_quoted = key.string, key.end(), key["quote"] is not None
        quote = self._quote.removeprefix(self._unquoted)
        for after in self._exits["text" if is_quoted else "literal"].finditer(text, at):
            value = text[at : after.start()]
            if is_quoted and (quote or is_text):
                with suppress(*_FAULTS):
                    value = str(_literal(quote + value + quote)) if quote in ("'", '"') else value
                return _CDATA.sub(r"\1", value), after
            with suppress(*_FAULTS):
                return _literal(value, quote), after
            if is_quoted:
                return value, after
        raise ValueError(text[at:])

    def _pieces(self, last: str, count: int) -> list[str]:
        """What the template writes around the names, keys and values of `count` calls."""
        return _PROBES.split(self._written(_ENDING_IN[last], count))

    def _written(self, arguments: Json, count: int) -> str:
        """What a model would write for some calls, up to its stop token. Empty if it cannot."""
        (ask,), tools, *_ = probe(1)
        call = {"type": "function", "function": {"name": "NameProbe", "arguments": arguments}}
        turns: list[Json] = [{"content": "", "tool_calls": [call] * count}, {"content": "Say"}]
        try:
            text, answer = (
                self._render(Conversation([ask, {"role": "assistant"} | turn], tools), False).text
                for turn in turns
            )
        except TemplateError:
            return ""
        text, answer = (each.partition(ask["content"])[2] for each in (text, answer))
        header = re.sub(r"<[^<>]*\Z", "", shared_start(text, answer))
        text = text[len(header) :].rpartition("</think>")[2]
        last = max((found.end() for found in _PROBES.finditer(text)), default=0)
        ends = (text.index(token, last) for token in self._stop_tokens if token in text[last:])
        return text[: min(ends, default=len(text))].strip()


def shared_start(text: str, other: str) -> str:
    return os.path.commonprefix([text, other])  # noqa: RUF071


def _loosely(text: str) -> str:
    """A pattern for a delimiter. A value's own white space is not taken for part of it."""
    core = r"\s*".join(map(re.escape, text.split()))
    before, after = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
    return f"(?:{re.escape(before)})?{core}(?:{re.escape(after)})?"


def _expect(pattern: str | re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := re.compile(pattern).match(text, at)):
        raise ValueError(text[at:])
    return found


def _literal(text: str, quote: str = "") -> Any:
    """A value as JSON or Python spells it or, with a token for a `quote`, as Gemma 4 does."""
    if quote.startswith("<"):
        parts = text.split(quote)
        text = "".join(
            json.dumps(part) if at % 2 else re.sub(r"(\w+):", r'"\1":', part)
            for at, part in enumerate(parts)
        )
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(text.strip())  # It takes only literals, and runs nothing.
