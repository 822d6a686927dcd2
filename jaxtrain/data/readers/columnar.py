"""Streams the rows of Parquet and Arrow files as records."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain.core.errors import UserError
from jaxtrain.data.readers import decoding, json_text
from jaxtrain.data.readers.keys import KeyMatcher
from jaxtrain.data.readers.labels import class_label
from jaxtrain.data.readers.messages import is_message, is_parts
from jaxtrain.data.readers.options import Records

if TYPE_CHECKING:
    from pyarrow import Array, DataType, RecordBatch

_BATCH_ROWS = 128
_TEXTS = ("content", "text", "completion", "output")
_ARROW_FILE_START = b"ARROW1"
_ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def read_columnar(path: Path, kind: str, keys: KeyMatcher) -> Records:
    """The rows of a file. Metadata columns are left null, undecoded, for errors to list."""
    import pyarrow

    row = 0
    try:
        for names, batch in (_parquet if kind == "parquet" else _arrow)(path, keys):
            # Arrow trusts a file's offsets, and would read out of bounds.
            batch.validate(full=True)
            if batch.nbytes > decoding.MAX_RECORD_CHARS:
                for i in range(len(batch)):
                    if batch.slice(i, 1).nbytes > decoding.MAX_RECORD_CHARS:
                        raise decoding.too_long(f"{path}, row {row + i + 1}", "bytes")
            columns = {name: _values(batch[name]) for name in batch.schema.names}
            for name, classes in _class_names(batch).items():
                columns[name] = [class_label(value, classes) for value in columns[name]]
            typed = [field for field in batch.schema if _needs_converting(field.type)]
            unread = dict.fromkeys(names)
            for i in range(len(batch)):
                row += 1
                where, record = f"{path}, row {row}", {k: v[i] for k, v in columns.items()}
                try:
                    record |= {f.name: _converted(record[f.name], f.type, f.name) for f in typed}
                except UserError as error:
                    yield where, UserError(f"{where}: {error}")
                else:
                    yield where, unread | record
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(
            f"{path}{f', after row {row}' if row else ''}: cut short, damaged or not "
            f"{kind.title()} ({str(error).strip():.200}); copy it again, or correct its suffix"
        ) from None


def _parquet(path: Path, keys: KeyMatcher) -> Iterator[tuple[list[str], "RecordBatch"]]:
    import pyarrow.parquet

    with pyarrow.OSFile(os.fsencode(path)) as source:
        # With a buffer it reads page by page, where a row group may be the whole file.
        file = pyarrow.parquet.ParquetFile(
            source,
            buffer_size=2**20,
            pre_buffer=False,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        names = file.schema_arrow.names
        keys.check_header(names, str(path))
        columns = list(filter(keys.is_looked_at, names))
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            yield names, batch


def _arrow(path: Path, keys: KeyMatcher) -> Iterator[tuple[list[str], "RecordBatch"]]:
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
        keys.check_header(names, str(path))
        for batch in batches:
            batch = batch.select(list(filter(keys.is_looked_at, names)))
            for start in range(0, len(batch), _BATCH_ROWS):
                yield names, batch.slice(start, _BATCH_ROWS)


def _class_names(batch: "RecordBatch") -> dict[str, object]:
    """The names that `datasets` has recorded for the numbers in each `ClassLabel` column."""
    try:
        features = json.loads(batch.schema.metadata[b"huggingface"])["info"]["features"]
        return {k: features[k]["names"] for k in batch.schema.names if "names" in features[k]}
    except (KeyError, TypeError, ValueError):
        return {}


def _values(column: "Array") -> list[object]:
    if _is_integer_list(column.type):
        # Token ids, which are too many to become Python's integers.
        return [c.values.to_numpy(zero_copy_only=False) if c.is_valid else None for c in column]
    return column.to_pylist(maps_as_pydicts="strict")


def _is_integer_list(kind: "DataType") -> bool:
    from pyarrow import types

    return (
        kind.num_fields == 1 and not types.is_struct(kind) and types.is_integer(kind.field(0).type)
    )


def _is_json(kind: "DataType") -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_converting(kind: "DataType") -> bool:
    return _is_json(kind) or (kind.num_fields > 0 and not _is_integer_list(kind))


def _converted(value: object, kind: "DataType", name: str = "") -> object:
    """An Arrow value as a JSON file would have it. `name` is its column's or its field's."""
    if isinstance(value, list):
        return [_converted(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        # A struct has every key that any row has. Left in, they would reach a tool's arguments.
        item_type = getattr(kind, "item_type", None)
        return {
            key: _converted(item, item_type or kind.field(key).type, key)
            for key, item in value.items()
            if item is not None
        }
    if not (isinstance(value, str) and _is_json(kind)):
        return value
    parsed = json_text.parse(value, "a value of the JSON type")
    # `datasets` stores a string that is itself JSON without quotes. Here it was a string.
    if name in _TEXTS and not (isinstance(parsed, str | None) or _is_turns_or_parts(parsed)):
        return value
    return parsed


def _is_turns_or_parts(value: object) -> bool:
    return is_parts(value) or any(map(is_message, value if isinstance(value, list) else [value]))
