"""Tells metadata keys, such as `id` or `source_url`, from those that hold a record's content."""

import re
from functools import lru_cache
from typing import Literal

# English puts the head of a compound last: `prompt_id` is an id, and `source_code` is code.
_HEADS = """
    id identifier uid uuid guid idx index offset no hash sha md5 checksum ip
    meta metadata stat statistic attribute tag keyword title
    source src origin dataset subset split dump crawl shard file filename filepath path ext
    extension url uri link permalink host hostname site website repo repository license licence
    copyright author annotator contributor creator owner username generator model provider version
    revision date time timestamp datetime year month added created updated modified published
    duration latency lang language locale country category subcategory class type kind topic
    subject domain genre level difficulty quality score rating rank reward vote upvote like view
    count length len size usage cost temperature seed status moderation config
    perplexity ppl prob probability confidence ratio bucket star
"""
_HEAD_WORDS = frozenset(_HEADS.split())
# `task` may be "summarisation", or the whole instruction.
_AMBIGUOUS_HEADS = frozenset(
    ("task", "skill", "note", "remark", "comment", "annotation", "key", "signature", "state")
)
_WHOLE = re.compile(
    r"|__\w+__|unnamed: 0\w*|#|row|num|number|(extra_|warc)?info"
    r"|cache_control|logprobs|finish_reason|stop_reason|top_[pk]|redacted|toxic"
    r"|parallel_tool_calls|(num|n|is|has|max|min|avg|score|meta)_\w+|\w+ed_(at|on|by)"
    r"|\w*(repo|set|file|model|source|task|author)_name|(row|line|page|turn)_(num|number)"
    r"|(total|prompt|completion|input|output)_tokens"
)
_MEASURE = re.compile(r"\w+_(prob|score|count)|special_tokens_mask")
# These change what a record teaches, however short their values are.
_CONTENT = re.compile(
    r"(.*_)?(loss|mask|masked|weight|train|trainable|training|image|img|audio|video)s?(_.*)?"
    r"|(.*_)?(token|input|label|target|prompt|completion|response)_ids|seq_lengths?"
    r"|(answer|reasoning)_(key|path)|keep|skip|ignore|exclude|thumbs_up|[a-e]|q|column_\d+"
    r"|(is_)?(correct|good|bad|chosen|rejected|preferred|desirable)"
)
_TEXT_OF_A_RECORD = re.compile(
    r"(^|_)(answer|response|reply|completion|output|target|solution|summary|translation|question"
    r"|query|problem|instruction|prompt|input|context|passage|choice|option|hint|message|content"
    r"|system|reasoning|thinking|thought|cot|rationale|explanation|chosen|rejected)s?(_\w)?$"
)
# Four words, a sentence, or as much in a script that has no spaces.
_PROSE = re.compile(
    r"[^\W\d]\S{0,40}(?:\s+[^\w\s]*[^\W\d]\S{0,40}){3}|\s\S{0,40}[^\W\d][.?!]\s*$"
    r"|[\u0e00-\u0eff\u3040-\u9fff]{6}"
)
_PICTURE_NAME = re.compile(r"(image|img|picture|pic|photo)s?_?(\d+|(path|url|file|base64|byte)s?)?")
_PATH_NAME = re.compile(r"(\w+_)?(file|file_?name|(file)?path)s?")
PICTURE_SUFFIX = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|mpo|gif|webp|bmp|tiff?|avif|hei[cf]|jp2|j2k|jxl|p[bgpn]m)\Z", re.I
)
_ABOUT_A_PICTURE = re.compile(
    r"(image|img)s?_(id|index|name|path|url|file|filename|source|width|height|size|count|hash)s?"
)

_Kind = Literal["metadata", "ambiguous", "content", "unknown"]


def names_metadata(key: str) -> bool:
    """Whether a key is metadata by its name alone, whatever its value."""
    return _kind(key) == "metadata"


def is_metadata(key: str, value: object) -> bool:
    """Whether a field of a record or a turn plainly holds nothing to train on."""
    kind = _kind(key)
    return kind == "metadata" or (kind == "ambiguous" and not _has_prose(value))


def looks_like_metadata(key: str, value: object) -> bool:
    """Whether a field of an unknown name has only numbers, flags or short labels."""
    is_text = _TEXT_OF_A_RECORD.search(_snake_case(key)) and str(value).lower() != "false"
    return _kind(key) == "unknown" and not is_text and not _has_prose(value)


def may_be_pictures(key: str, value: object) -> bool:
    """Whether a field that is not read seems to hold pictures, by its name or by its value."""
    if isinstance(value, list) and value:
        return may_be_pictures(key, value[0])
    if isinstance(value, dict):
        return bool(value) and value.keys() <= {"bytes", "path"}
    if not isinstance(value, str):
        return isinstance(value, bytes)
    if value.startswith(("data:image/", "data:;")) or PICTURE_SUFFIX.search(value[-6:]):
        return True
    return bool(value and _PICTURE_NAME.fullmatch(_snake_case(key)))


@lru_cache(1024)
def may_name_pictures(key: str) -> bool:
    """Whether a key may be that of pictures, though it is named as metadata: `file_name`, say."""
    return any(name.fullmatch(_snake_case(key)) for name in (_PATH_NAME, _PICTURE_NAME))


def describes_a_picture(key: str) -> bool:
    """Whether a key is metadata in a record that has its pictures under another."""
    return names_metadata(key) or bool(_ABOUT_A_PICTURE.fullmatch(_snake_case(key)))


@lru_cache(1024)
def _kind(key: str) -> _Kind:
    name = _snake_case(key)
    if _MEASURE.fullmatch(name):
        return "metadata"
    if _CONTENT.fullmatch(name):
        return "content"
    head = name.rstrip("0123456789_").rpartition("_")[2] if name != "md5" else name
    singular = {head, head.removesuffix("s"), re.sub("ies$", "y", head)}
    if _WHOLE.fullmatch(name) or singular & _HEAD_WORDS:
        return "metadata"
    return "ambiguous" if singular & _AMBIGUOUS_HEADS else "unknown"


@lru_cache(1024)
def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<!:)[ .-]+", "_", key.strip()).lower()


def _has_prose(value: object) -> bool:
    """Whether a value has running text, or media, at any depth."""
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return True
    return isinstance(value, str) and _PROSE.search(value) is not None
