"""Records that a program has in memory. They become a file, for the readers of any file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

from jaxtrain.core.errors import UserError, record_files
from jaxtrain.core.user_code import describe
from jaxtrain.data.failures import explain_failures
from jaxtrain.data.hf_datasets import as_file, cached_lines
from jaxtrain.data.pictures.reference import as_data_uri


@dataclass(frozen=True)
class Records:
    """A JSONL file with a record on each line. Messages call its third line `argument[2]`."""

    argument: str
    path: Path
    digest: str

    def __post_init__(self) -> None:
        record_files[str(self.path)] = self.argument

    @classmethod
    def of_list(cls, argument: str, records: Sequence[object]) -> Self:
        def lines() -> Iterator[bytes]:
            return (_line(f"{argument}[{at}]", record) for at, record in enumerate(records))

        return cls(argument, path := cached_lines(lines), path.parent.name[:32])

    @classmethod
    def of_dataset(cls, argument: str, dataset: object) -> Self:
        with explain_failures(f"reading {argument}"):
            return cls(argument, path := as_file([dataset]), path.parent.name[:32])


def _line(where: str, record: object) -> bytes:
    if isinstance(record, list | tuple):  # A reader would take it for a file's array of records.
        raise UserError(f'{where} is a list; make it a dict, such as {{"messages": [...]}}')
    try:
        return json.dumps(record, default=_as_json).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{where} must hold only what JSON can: {error}") from None
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _as_json(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if text := str(value) if isinstance(value, PurePath) else as_data_uri(value):
        return text
    for method in ("tolist", "isoformat"):  # Arrays and dates.
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it has {describe(value)}; make that text, or remove it")
