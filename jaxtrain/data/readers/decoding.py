"""From a file's bytes, compressed or not, to text whose line ends are all "\\n"."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxtrain.data.readers.formats import codec_of
from jaxtrain.errors import UserError

CHUNK_CHARS = 2**16
MAX_RECORD_CHARS = 2**26


class TextFile:
    """Refuses what is not text, and names its line."""

    def __init__(self, file: io.TextIOWrapper, path: Path) -> None:
        self._file, self._path = file, path

    def read(self, size: int) -> str:
        return self._checked(self._file.read, size)

    def readline(self, size: int) -> str:
        return self._checked(self._file.readline, size)

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        with suppress(UnicodeError):
            if "\0" not in (text := read(size)):
                return text
        raise UserError(f"{self._path}{_first_fault(self._path)}; save the file as UTF-8 text")


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    with _decoded(path, "strict") as file:
        yield TextFile(file, path)


@contextmanager
def _decoded(path: Path, utf8_errors: str) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as raw:
        stream = raw
        if codec := codec_of(path):
            import pyarrow

            stream = io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))
        try:
            is_utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            decoding = ("utf-16", "strict") if is_utf16 else ("utf-8-sig", utf8_errors)
            with io.TextIOWrapper(stream, *decoding) as file:
                yield file
        except OSError as error:
            # The system's own failures have a number, and the decompressor's have none.
            if error.errno or not codec:
                raise
            fault = f"is cut short, damaged or not {codec} ({error})"
            raise UserError(f"{path} {fault}; copy it again, or correct its suffix") from None


def _first_fault(path: Path) -> str:
    """Reads the file again: counting lines and looking for bad bytes would slow every good one."""
    line = 1
    with suppress(UnicodeError), _decoded(path, "surrogateescape") as file:
        while text := file.read(CHUNK_CHARS):
            if (at := first_surrogate(text)) is not None:
                fault = f"byte 0x{ord(text[at]) & 0xFF:02x} is not UTF-8"
            elif (at := text.find("\0")) >= 0:
                fault = "a NUL byte, as in binary files or UTF-16 with no byte-order mark"
            else:
                line += text.count("\n")
                continue
            line += text.count("\n", 0, at)
            return f", line {line}: {fault}"
    return f": broken UTF-16 after line {line}"


def read_chunks(path: Path) -> Iterator[str]:
    is_blank = True
    with open_text(path) as file:
        while chunk := file.read(CHUNK_CHARS):
            yield chunk
            is_blank = is_blank and chunk.isspace()
    if is_blank:
        raise UserError(f"{path} is empty")


def first_surrogate(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def too_long(where: str, unit: str = "characters") -> UserError:
    return UserError(f"{where}: a record may have {MAX_RECORD_CHARS:,} {unit}; split it")
