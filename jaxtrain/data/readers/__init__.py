"""Streams users' files as examples, in bounded memory. docs/formats.md has the rules.

Each format's reader yields records, and `records` parses them alike for all formats.
"""

from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.example_types import Document, LocatedExample
from jaxtrain.data.readers import columnar, csv_records, json_records, megatron
from jaxtrain.data.readers.decoding import TextSource, detect_encoding, read_chunks
from jaxtrain.data.readers.filtering import parse_records
from jaxtrain.data.readers.formats import format_of
from jaxtrain.data.readers.git_pointers import refuse_pointer
from jaxtrain.data.readers.keys import KeyMatcher
from jaxtrain.data.readers.options import Note, ReadOptions, Records
from jaxtrain.data.readers.records import RecordParser
from jaxtrain.data.reading import REPLIES, Reading


def has_columns(path: Path, options: ReadOptions) -> bool:
    """Whether a file holds records, and not plain text or Megatron's tokens."""
    if (kind := format_of(path).partition("+")[0]) != "text":
        return kind != "megatron"
    source = TextSource(path, detect_encoding(path, options.encoding, is_table=False))
    return json_records.holds_records(source, KeyMatcher(options))


def read_examples(
    path: Path,
    options: ReadOptions | None = None,
    note: Note = lambda text, where: None,
    reading: Reading = REPLIES,
) -> Iterator[LocatedExample]:
    """The examples of one file. `note` is told of every record that is left out or changed.

    If `reading` takes labels, every record but a pair must have one, and is given as `Labelled`.
    """
    options = options or ReadOptions()
    if format_of(path) == "megatron":
        return megatron.read_documents(path)
    records, is_table = open_records(path, keys := KeyMatcher(options))
    if isinstance(records, TextSource):
        return iter([LocatedExample(str(path), Document(read_chunks(records)))])
    return parse_records(records, path, RecordParser(keys, is_table, reading), note)


def open_records(path: Path, keys: KeyMatcher) -> tuple[Records | TextSource, bool]:
    """A file's records, or the file if it is plain text, and whether it is a CSV or a TSV."""
    kind, options = format_of(path).partition("+")[0], keys.options
    refuse_pointer(path)
    if path.stem == "metadata":
        keys.take_file_names_as_pictures()
    if kind in ("parquet", "arrow"):
        return columnar.read_columnar(path, kind, keys), False
    source = TextSource(path, detect_encoding(path, options.encoding, kind in ("csv", "tsv")))
    if kind == "text" and not json_records.holds_records(source, keys):
        return source, False
    source = source._replace(keeps_bad_bytes=options.on_error == "skip")
    if kind in ("csv", "tsv"):
        return csv_records.read_csv(source, "," if kind == "csv" else "\t", keys), True
    return json_records.read_records(source, keys), False
