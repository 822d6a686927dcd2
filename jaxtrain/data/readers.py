"""Streams the documents of a file. A document comes in chunks, so it may be of any size."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from jaxtrain.errors import UserError, either

Document = Iterable[str]
Reader = Callable[[TextIO, Path], Iterator[Document]]

CHUNK_CHARS = 2**16
MAX_RECORD_CHARS = 2**26

# As text, these would train without complaint on their markup or their compressed bytes.
_OTHER_FORMATS = {
    *(".json", ".csv", ".tsv", ".parquet", ".arrow", ".bin", ".idx", ".npy", ".pdf"),
    *(".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"),
}


def read_documents(path: Path) -> Iterator[Document]:
    """A file whose suffix is not known is plain text. Line ends of any kind become "\\n"."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise UserError(f"{path}: {suffix} files cannot be read; convert it to {either(READERS)}")
    with path.open("rb") as raw:
        is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bad bytes pass as surrogates, so that the reader can name their line.
    encoding, errors = ("utf-16", "strict") if is_utf16 else ("utf-8-sig", "surrogateescape")
    with path.open(encoding=encoding, errors=errors) as file:
        yield from READERS.get(suffix, _read_text)(file, path)


def _read_text(file: TextIO, path: Path) -> Iterator[Document]:
    """The file is one document."""

    def chunks() -> Iterator[str]:
        line, is_blank = 1, True
        while chunk := _read(file.read, CHUNK_CHARS, path, line):
            yield chunk
            line += chunk.count("\n")
            is_blank = is_blank and chunk.isspace()
        if is_blank:
            raise UserError(f"{path} is empty")

    yield chunks()


def _read_jsonl(file: TextIO, path: Path) -> Iterator[Document]:
    """Each line is an object, whose "text" is a document."""
    number, is_blank = 1, True
    while line := _read(file.readline, MAX_RECORD_CHARS + 1, path, number):
        if not line.isspace():
            text = _text_of(line, f"{path}, line {number}")
            is_blank = is_blank and not text.strip()
            yield (text[i : i + CHUNK_CHARS] for i in range(0, len(text), CHUNK_CHARS))
        number += 1
    if is_blank:
        raise UserError(f"{path} is empty: it has no line with any text")


def _text_of(line: str, where: str) -> str:
    if len(line) > MAX_RECORD_CHARS:
        raise UserError(f"{where}: a line may have {MAX_RECORD_CHARS:,} characters; split it")
    try:
        # Files that were joined end to end keep their byte-order marks.
        record = json.loads(line.removeprefix("\ufeff"), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise UserError(f"{where}: not JSON ({cause}); write one object on each line") from None
    except (RecursionError, ValueError):
        raise UserError(f"{where}: the JSON is nested too deeply or has a huge number") from None
    if not isinstance(record, tuple):
        raise UserError(f'{where}: expected an object such as {{"text": "..."}}')
    texts = [value for key, value in record if key.lower() == "text"]
    if len(texts) != 1:
        keys = [key for key, _ in record]
        raise UserError(f'{where}: expected one "text" key; found the keys {keys!r:.200}')
    if not isinstance(text := texts[0], str):
        raise UserError(f'{where}: "text" must be a string; found {json.dumps(text):.40}')
    if _first_surrogate(text) is not None:
        raise UserError(f'{where}: "text" has half of a UTF-16 pair, such as \\ud83d; remove it')
    return text


def _read(read: Callable[[int], str], size: int, path: Path, line: int) -> str:
    """Reads on from `line`, and refuses what is not text."""
    try:
        text = read(size)
    except UnicodeError:
        raise UserError(f"{path}: broken UTF-16 after line {line}; save it as UTF-8") from None
    if (at := _first_surrogate(text)) is not None:
        fault = f"byte 0x{ord(text[at]) & 0xFF:02x} is not UTF-8"
    elif (at := text.find("\0")) >= 0:
        fault = "a NUL byte, as in binary files or UTF-16 with no byte-order mark"
    else:
        return text
    line += text.count("\n", 0, at)
    raise UserError(f"{path}, line {line}: {fault}; save the file as UTF-8 text")


def _first_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


READERS: dict[str, Reader] = {
    ".txt": _read_text,
    ".md": _read_text,
    ".rst": _read_text,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
}
