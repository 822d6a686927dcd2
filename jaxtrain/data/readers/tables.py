"""Streams the rows of CSV, Parquet and Arrow files as records."""

import csv
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.readers import decoding
from jaxtrain.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any]]]
Wanted = Callable[[str], bool]
"""Whether a column of this name can matter."""

MAX_ROW_LINES = 2**20

_DELIMITERS = ",;\t|"
_BATCH_ROWS = 128
_ARROW_FILE_START = b"ARROW1"
_ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def read_csv(path: Path, usual_delimiter: str, wanted: Wanted) -> Rows:
    rows = _csv_rows(path, usual_delimiter, wanted)
    where, header = next(rows, (str(path), []))
    _check_header(header, wanted, where)
    for where, cells in rows:
        if len(cells) != len(header):
            raise UserError(
                f"{where}: found {len(cells)} cell(s) under the header {header!r:.200}; give each "
                "row a cell for each column, and quote any that holds the delimiter or a line end"
            )
        # Files that were joined end to end repeat their header.
        if len(cells) == 1 or [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:
            yield where, dict(zip(header, cells, strict=True))


def _csv_rows(path: Path, usual: str, wanted: Wanted) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    # The module's limit is for the whole process, and at first only 128 KiB.
    csv.field_size_limit(max(csv.field_size_limit(), decoding.MAX_RECORD_CHARS))
    start, lines_read, size = 1, 0, 0

    def read_lines(file: decoding.TextFile) -> Iterator[str]:
        nonlocal lines_read, size
        while line := file.readline(decoding.MAX_RECORD_CHARS + 1):
            lines_read, size = lines_read + 1, size + len(line)
            if size > decoding.MAX_RECORD_CHARS:
                raise decoding.too_long(f"{path}, line {start}")
            if lines_read - start >= MAX_ROW_LINES:
                fault = f"a row may have {MAX_ROW_LINES:,} lines; close its quotes, or split it"
                raise UserError(f"{path}, line {start}: {fault}")
            yield line

    with decoding.open_text(path) as file:
        lines = read_lines(file)
        first = next((line for line in lines if line.strip(f'{_DELIMITERS}" \n')), "")
        start = lines_read
        try:
            if first.lower().startswith("sep=") and len(first) == len("sep=;\n"):  # Excel's hint
                delimiter, first, start = first[4], "", start + 1
            else:
                delimiter = _delimiter(first, usual, wanted)
            is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
            for cells in csv.reader(
                itertools.chain([first] if first else [], lines),
                delimiter=delimiter,
                skipinitialspace=is_spaced,
                strict=True,
            ):
                if any(map(str.strip, cells)):
                    yield f"{path}, line {start}", cells
                start, size = lines_read + 1, 0
        except csv.Error as error:
            raise UserError(
                f"{path}, line {start}: broken quoting ({error}); put a cell that has quotes "
                'in quotes, and write each of its own as ""'
            ) from None


def _delimiter(header: str, usual: str, wanted: Wanted) -> str:
    """Only the header is asked, since the cells below it are prose, full of commas."""

    def merit(delimiter: str) -> tuple[int, int, bool]:
        names = next(csv.reader([header], delimiter=delimiter), [])
        return sum(map(wanted, names)), len(names), delimiter == usual

    return max(_DELIMITERS, key=merit)


def _check_header(names: list[str], wanted: Wanted, where: str) -> None:
    for name in filter(wanted, names):
        if names.count(name) > 1:
            raise UserError(f"{where}: the column {name!r} is given twice; keep one")


def read_columnar(path: Path, kind: str, wanted: Wanted) -> Rows:
    """Columns that cannot matter are not decoded. They are null, so that errors can list them."""
    import pyarrow

    row = 0
    try:
        for names, batch in (_parquet if kind == "parquet" else _arrow)(path, wanted):
            # Arrow trusts a file's offsets, and would read out of bounds.
            batch.validate(full=True)
            if batch.nbytes > decoding.MAX_RECORD_CHARS:
                for i in range(len(batch)):
                    if batch.slice(i, 1).nbytes > decoding.MAX_RECORD_CHARS:
                        raise decoding.too_long(f"{path}, row {row + i + 1}", "bytes")
            columns = {name: _values(batch[name]) for name in batch.schema.names}
            unread = dict.fromkeys(names)
            for i in range(len(batch)):
                row += 1
                yield f"{path}, row {row}", unread | {k: v[i] for k, v in columns.items()}
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(
            f"{path}{f', after row {row}' if row else ''}: cut short, damaged or not "
            f"{kind.title()} ({str(error).strip():.200}); copy it again, or correct its suffix"
        ) from None


def _parquet(path: Path, wanted: Wanted) -> Iterator[tuple[list[str], Any]]:
    import pyarrow.parquet

    with pyarrow.OSFile(os.fsencode(path)) as source:
        # With a buffer it reads page by page, where a row group may be the whole file.
        file = pyarrow.parquet.ParquetFile(
            source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        names = file.schema_arrow.names
        _check_header(names, wanted, str(path))
        columns = list(filter(wanted, names))
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            yield names, batch


def _arrow(path: Path, wanted: Wanted) -> Iterator[tuple[list[str], Any]]:
    import pyarrow

    # Mapped, since a batch may be the whole file.
    with pyarrow.memory_map(os.fsencode(path)) as source:
        content = source.read_buffer()
        if content[:6].to_pybytes() == _ARROW_FILE_START:
            file = pyarrow.ipc.open_file(content)
            batches = map(file.get_batch, range(file.num_record_batches))
        elif content[-8:].to_pybytes() == _ARROW_STREAM_END:
            file = batches = pyarrow.ipc.open_stream(content)
        else:
            raise ValueError("it lacks the mark that ends a stream")
        names = file.schema.names
        _check_header(names, wanted, str(path))
        for batch in batches:
            batch = batch.select(list(filter(wanted, names)))
            for start in range(0, len(batch), _BATCH_ROWS):
                yield names, batch.slice(start, _BATCH_ROWS)


def _values(column: Any) -> list[Any]:
    from pyarrow import types

    if not types.is_nested(column.type):
        return column.to_pylist()
    if hasattr(column.type, "value_type") and types.is_integer(column.type.value_type):
        # Token ids, which are too many to become Python's integers.
        return [c.values.to_numpy(zero_copy_only=False) if c.is_valid else None for c in column]
    return _without_nulls(column.to_pylist(maps_as_pydicts="strict"))


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row has. Left in, they would reach a tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
