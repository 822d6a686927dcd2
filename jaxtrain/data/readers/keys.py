"""Matches a file's keys and columns with the standard column names."""

import functools
from typing import NamedTuple

from jaxtrain.core.errors import UserError, suggest
from jaxtrain.data.readers.messages import REASONING
from jaxtrain.data.readers.metadata import may_name_pictures, names_metadata
from jaxtrain.data.readers.options import ReadOptions
from jaxtrain.data.readers.picture_parts import PICTURE_KEYS
from jaxtrain.data.readers.schemas import SCHEMAS

COLUMNS = (
    *("text", "prompt", "completion", "instruction", "input", "output", "system", "history"),
    *("reasoning", "messages", "tools", "chosen", "rejected", "label", "input_ids", "labels"),
    "images",
)

_NAMES = {
    **{name: name for schema in SCHEMAS for name in schema.columns},
    **dict.fromkeys(("conversations", "conversation"), "messages"),
    **dict.fromkeys(("label", "kto_tag"), "label"),
    **dict.fromkeys(REASONING, "reasoning"),
    **dict.fromkeys(PICTURE_KEYS, "images"),
    "functions": "tools",
    "system_prompt": "system",
}

_FILE_NAMES = ("file_name", "file_names")


class UnreadKeys(UserError):
    """A valid record has keys that would go unread. `data.on_error=skip` does not skip it."""


class Match(NamedTuple):
    """A record's keys by standard name, and the unknown ones. Metadata is in neither."""

    by_name: dict[str, list[str]]
    unknown: list[str]


class KeyMatcher:
    """Matches the keys of one file, under `data.columns` and `data.ignore`."""

    def __init__(self, options: ReadOptions) -> None:
        self.options, self.columns = options, options.columns or {}
        self.ignored = frozenset(map(normalized, options.ignore))
        for name, key in self.columns.items():
            if name not in COLUMNS:
                raise UserError(f"data.columns: {name} is not known; {suggest(name, COLUMNS)}")
            if normalized(key) in self.ignored:
                raise UserError(f"data.columns.{name} and data.ignore both name {key!r}; keep one")
        self._named = {normalized(key) for key in self.columns.values()}
        self._picture_keys: tuple[str, ...] = ()
        self.unseen = dict(self.columns)
        """The entries of `columns` that no record has had yet."""
        # Records mostly repeat their keys, and this keeps the work for each one small.
        self.match = functools.lru_cache(256)(self._match)

    def take_file_names_as_pictures(self) -> None:
        """Reads the file as the `metadata` of a folder of pictures, as `datasets` does."""
        if self.options.picture_refusal is None and "images" not in self.columns:
            self._picture_keys = tuple(key for key in _FILE_NAMES if key not in self.ignored)

    def is_ignored(self, key: str) -> bool:
        return normalized(key) in self.ignored

    def is_known(self, key: str) -> bool:
        """Whether a key marks a record. Pictures alone make none."""
        is_standard = standard_name(key) not in (None, "images") and not self.is_ignored(key)
        return is_standard or normalized(key) in self._named

    def is_record(self, value: object) -> bool:
        return isinstance(value, dict) and any(map(self.is_known, value))

    def may_matter(self, key: str) -> bool:
        is_passed_over = self.is_ignored(key) or names_metadata(key) or normalized(key) == "name"
        return self.is_known(key) or not is_passed_over or normalized(key) in self._picture_keys

    def is_looked_at(self, key: str) -> bool:
        """Whether a record's value matters, or may be a picture that would be passed over."""
        takes_pictures = self.options.picture_refusal is None and not self.is_ignored(key)
        return self.may_matter(key) or (takes_pictures and may_name_pictures(key))

    def check_header(self, names: list[str], where: str) -> None:
        for name in filter(self.may_matter, names):
            if names.count(name) > 1:
                raise UserError(f"{where}: the column {name!r} is given twice; keep one")

    def _match(self, keys: tuple[str, ...]) -> Match:
        found = Match({}, [])
        for name, named in self.columns.items():
            if alike := [key for key in keys if normalized(key) == normalized(named)]:
                found.by_name[name] = [named] if named in alike else alike
                self.unseen.pop(name, None)
        for key in keys:
            if normalized(key) not in self._named and self.is_looked_at(key):
                standard = "images" if normalized(key) in self._picture_keys else standard_name(key)
                if standard is None or standard in self.columns:
                    found.unknown.append(key)
                else:
                    found.by_name.setdefault(standard, []).append(key)
        return found


def normalized(key: str) -> str:
    return key.strip().lower()


def standard_name(key: str) -> str | None:
    """The standard column that a key stands for, unless `data.columns` says otherwise."""
    return _NAMES.get(normalized(key))


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or (isinstance(value, list | dict) and not value)
