"""Guesses the `data.columns` that a record needs, for an error to suggest.

A guess is never acted on. It is shown only if the record can be read with it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from jaxtrain.data.readers.keys import COLUMNS, KeyMatcher, normalized, standard_name
from jaxtrain.data.readers.loss_flags import kto_label
from jaxtrain.data.readers.messages import is_message
from jaxtrain.data.readers.metadata import is_metadata, may_be_pictures
from jaxtrain.data.readers.options import ReadOptions

Columns = dict[str, str]

# A key stands for the first of these names that one of its words suggests.
_WORDS = {
    "rejected": "rejected|reject|dispreferred|unpreferred|negative|worse|bad|losing|loser",
    "chosen": "chosen|accepted|preferred|positive|better|good|winning",
    "system": "system",
    "reasoning": "reasoning|thinking|thoughts?|cot|rationale",
    "messages": "dialog|dialogue|chat|turns|conversations?|messages",
    "output": "answer|response|reply|completion|outputs?|targets?|tgt|solution|summary|assistant|a",
    "instruction": "question|query|problem|instruction|prompt|request|task|inputs|user|human|q",
    "input": "context|passage",
    "text": "text|content|body|document|article|code|sentence|story",
}
_VERDICT_KEYS = re.compile(r"(is_)?(correct|good|desirable|preferred|keep|train|weight|thumbs_up)")
_CHAT_ONLY = {"system", "tools", "input", "history", "reasoning"}
_YAML_WORD = re.compile(r"(?!(?i:true|false|yes|no|on|off|null)$)[^\W\d][\w-]*")


def guesses(record: Mapping[str, object], keys: KeyMatcher) -> Iterator[tuple[Columns, str]]:
    """Candidates for `data.columns`, each with a phrase that says when it is the right one."""
    by_name, unknown = keys.match(tuple(record))
    pictures = [key for key in unknown if may_be_pictures(key, record[key])]
    if "images" in by_name or keys.options.picture_refusal or len(pictures) != 1:
        pictures = by_name.get("images", [])
    rest = {key: value for key, value in record.items() if key not in pictures}
    is_named = pictures and (pictures[0] in unknown or "images" in keys.columns)
    for columns, when in _guesses_for_text(rest, keys):
        yield columns | ({"images": pictures[0]} if is_named else {}), when


def _guesses_for_text(
    record: Mapping[str, object], keys: KeyMatcher
) -> Iterator[tuple[Columns, str]]:
    found, condition = _roles(record, keys)
    if "rejected" in found and "chosen" not in found:
        _rename(found, output="chosen", completion="chosen")
    if "chosen" in found:
        pair = {"chosen", "rejected", "messages", "instruction", "prompt", *_CHAT_ONLY}
        found = {name: key for name, key in found.items() if name in pair - {"reasoning"}}
        yield _needed(_rename(found, instruction="prompt"), keys), ""
        return
    is_plain = found.keys() >= {"prompt", "completion"} and not found.keys() & _CHAT_ONLY
    if is_plain or keys.match(tuple(record)).by_name.keys() >= {"instruction", "output"}:
        # The record fits a schema, and keeps it.
        found.pop("text", None)
        yield _needed(found, keys), ""
        return
    _rename(found, completion="output", prompt="instruction")
    if "output" in found and not found.keys() & {"instruction", "messages"}:
        _rename(found, input="instruction", text="instruction")
    if "messages" in found and "output" in found and _awaits_a_reply(record[found["messages"]]):
        yield _needed(_rename(found, messages="prompt", output="completion"), keys), ""
    elif "messages" in found or "output" not in found:
        takes = {"messages", "label", "system", "tools", "reasoning"}
        takes = takes if "messages" in found else {"text", "label"}
        yield _needed({name: key for name, key in found.items() if name in takes}, keys), ""
    else:
        found.pop("text", None)
        yield _needed(found, keys), f" for a chat{condition}"
        is_text = not isinstance(record.get(found.get("instruction", "")), list)
        if not (is_text and found.keys() & _CHAT_ONLY):
            _rename(found, instruction="prompt", output="completion")
            yield _needed(found, keys), " for plain text with no chat template" if is_text else ""


def columns_setting(columns: Mapping[str, str]) -> str:
    entries = (f"{name}: {_as_yaml(key)}" for name, key in columns.items())
    return f"data.columns: {{{', '.join(entries)}}}"


def ignore_setting(options: ReadOptions, more: Iterable[str]) -> str:
    return f"data.ignore: [{', '.join(map(_as_yaml, [*options.ignore, *more]))}]"


def _roles(record: Mapping[str, object], keys: KeyMatcher) -> tuple[Columns, str]:
    """The key guessed for each standard column, and the assumption, if it rests on their order."""
    by_name, unknown = keys.match(tuple(record))
    unknown = [key for key in unknown if not is_metadata(key, record[key])]
    found = {name: same[0] for name, same in by_name.items() if name in COLUMNS}
    if "label" not in keys.columns and kto_label(record.get(found.get("label", ""))) is None:
        found.pop("label", None)
    candidates: dict[str, list[str]] = {}
    for key in unknown:
        candidates.setdefault(_role(key, record[key]), []).append(key)
    taken = {*found, *(_rename(dict(found), completion="output", prompt="instruction"))}
    for name, same in candidates.items():
        if name and len(same) == 1 and name not in taken:
            found[name] = same[0]
    # Translation data has its input under a name that is otherwise metadata.
    sources = [key for key in record if normalized(key) in ("source", "src")]
    if sources and found.keys() == {"output"} and len(unknown) == 1:
        found["instruction"] = sources[0]
    if not by_name and len(unknown) == 1:
        if not found or "input" in found:
            found = {"text": unknown[0]}
    elif not found and len(unknown) == 2 and "" in candidates:
        question, answer = unknown
        condition = f" in which {answer!r} is the reply to {question!r}"
        return {"instruction": question, "output": answer}, condition
    return found, ""


def _role(key: str, value: object) -> str:
    words = re.split(r"[\W_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", key.strip()).lower())
    if kto_label(value) is not None and _VERDICT_KEYS.fullmatch(normalized(key)):
        return "label"
    for name, pattern in _WORDS.items():
        # A letter is a name only when it is the whole key: `response_a` is one of two.
        if any(re.fullmatch(pattern, word) for word in words if len(word) > 1 or len(words) == 1):
            return name
    return "messages" if isinstance(value, list) and value and is_message(value[0]) else ""


def _rename(columns: Columns, **names: str) -> Columns:
    for old, new in names.items():
        if old in columns and new not in columns:
            columns[new] = columns.pop(old)
    return columns


def _needed(columns: Columns, keys: KeyMatcher) -> Columns:
    """The entries that differ from the defaults. `label` is read only where it is named."""
    return {
        name: columns[name]
        for name in COLUMNS
        if name in columns
        and (standard_name(columns[name]) != name or name == "label" or name in keys.columns)
    }


def _awaits_a_reply(turns: object) -> bool:
    last = turns[-1] if isinstance(turns, list) and turns and is_message(turns[-1]) else {}
    return str(last.get("role") or last.get("from")).lower() in ("user", "human")


def _as_yaml(key: str) -> str:
    return key if _YAML_WORD.fullmatch(key) else json.dumps(key, ensure_ascii=False)
