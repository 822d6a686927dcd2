"""Data sets of the `datasets` library, by their names on the hub or as objects, as sources.

A cached one becomes files, and a streamed one shards of records, for the readers of any file.
"""

import hashlib
import json
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants

from jaxtrain.core.errors import RunError, UserError, either
from jaxtrain.core.types import Json
from jaxtrain.data.cache import cached
from jaxtrain.data.discovery.inputs import Inputs
from jaxtrain.data.discovery.paths import FoundFiles, find_files
from jaxtrain.data.discovery.split_names import TEST, TRAIN, VALIDATION, split_of_name
from jaxtrain.data.failures import cause_of, explain_failures
from jaxtrain.data.hf_pictures import undecoded
from jaxtrain.data.pictures.reference import as_data_uri
from jaxtrain.data.readers.labels import class_label
from jaxtrain.data.readers.origin import hub_folders

_SCHEME = "hf://"
_NAME = re.compile(
    r"hf://(?:datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>[\w.+-]+))?"
    r"(?:@(?P<revision>[\w./-]+))?(?::(?P<split>[\w.]+))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OLDEST_MAJOR = 5
"""`datasets` runs no data set's script since 4, and never takes a hub name for a folder since 5."""

Shards = dict[Path, Callable[[], Any]]
"""By its name, what makes each shard's `IterableDataset`."""


class Catalog:
    """Finds what `data.train` and `data.eval` name: files, hub data sets, or `given` objects.

    Args:
      revisions: the commit of each hub name, as an earlier attempt of the run pinned it.
    """

    def __init__(
        self,
        is_streamed: bool = False,
        revisions: Mapping[str, str] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self.is_streamed, self._given = is_streamed, given or {}
        self._pinned, self.revisions = revisions or {}, dict[str, str]()
        self._streams: dict[Path, Shards] = {}
        """The shards of each streamed data set, by the path that stands for it."""

    def find(self, names: str | list[str], key: str, on_error: str) -> FoundFiles:
        """As `find_files`. A streamed data set is one path, which names no file."""
        names = [names] if isinstance(names, str) else names
        others = [name for name in names if name in self._given or name.startswith(_SCHEME)]
        files = [name for name in names if name not in others]
        found = find_files(files, key, on_error) if files else FoundFiles({}, [])
        for name in others:
            if name in self._given:
                found.splits.update(dict.fromkeys(self._of_object(name)))
            else:
                with _explain_hub_errors(f"{key}: {name}"):
                    self._add_from_hub(name, key, found)
        return found

    def shards(self, path: Path) -> Shards:
        """The shards of a path that was found, or none if it is a file."""
        return self._streams.get(path, {})

    def read_held_out(self, inputs: Inputs) -> None:
        """Replaces each streamed data set among the held-out files by a file of all its rows."""
        for files in inputs.eval:
            for at, path in enumerate(files.paths):
                if shards := self.shards(path):
                    with explain_failures(f"reading {path}"):
                        files.paths[at] = as_file([make() for make in shards.values()])
                    if path in hub_folders:
                        hub_folders[files.paths[at]] = hub_folders[path]

    def _of_object(self, name: str) -> list[Path]:
        if isinstance(dataset := self._given[name], Path):
            return [dataset]
        if not self.is_streamed:
            with explain_failures(name):
                return [as_file([dataset])]
        dataset = undecoded(dataset)
        if not is_iterable(dataset):
            dataset = dataset.to_iterable_dataset(min(len(dataset), 64) or 1)
            self._streams[Path(name)] = _shards_of(name, dataset)
        else:  # Its `take`, `skip` and `shuffle` are of the whole.
            self._streams[Path(name)] = {Path(name): lambda: dataset}
        return [Path(name)]

    def _add_from_hub(self, name: str, key: str, found: FoundFiles) -> None:
        if not (match := _NAME.fullmatch(name)):
            raise UserError(
                f"{key}: {name} must be like hf://OWNER/NAME, with any of /SUBSET, @REVISION and "
                ":SPLIT after it, in that order"
            )
        library, commit = _library(name), self._commit(name, match["id"], match["revision"])
        path = f"{_SCHEME}datasets/{match['id']}"
        revision = commit or match["revision"]
        splits = library.load_dataset(
            path, match["subset"], revision=revision, streaming=self.is_streamed
        )
        uses = _uses(f"{key}: {name}", [*map(str, splits)], match["split"])
        if unused := [str(split) for split in splits if split not in uses and not match["split"]]:
            found.notes.append(f"{key}: of {name}, these splits are not read: {', '.join(unused)}")
        for split, use in uses.items():
            if self.is_streamed:
                title = "/".join(filter(None, match.group("id", "subset"))) + f"@{commit}:{split}"
                self._streams[Path(title)] = _shards_of(title, undecoded(splits[split]))
                paths = [Path(title)]
            else:
                paths = [Path(file["filename"]) for file in splits[split].cache_files]
            found.splits.update(dict.fromkeys(paths, use))
            folder = cache(partial(_folder_of_split, path, match["subset"], revision, split))
            hub_folders.update(
                dict.fromkeys([*paths, *self.shards(paths[0])] if paths else [], folder)
            )

    def _commit(self, name: str, repository: str, revision: str | None) -> str | None:
        """The commit to read. With the hub switched off, the library's cache decides."""
        commit = self.revisions.get(name) or self._pinned.get(name)
        if not commit and _COMMIT.fullmatch(revision or ""):
            commit = revision
        if not (commit or is_offline()):
            commit = huggingface_hub.dataset_info(repository, revision=revision, timeout=30).sha
        if commit:
            self.revisions[name] = commit
        return commit


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def is_dataset(value: object) -> bool:
    """Whether it is a `datasets.Dataset` or an `IterableDataset`. The library is not imported."""
    library = sys.modules.get("datasets")
    return is_iterable(value) or isinstance(value, getattr(library, "Dataset", ()))


def is_iterable(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def train_and_held_out(argument: str, given: Any) -> tuple[object, object]:
    """The splits to train and to evaluate on, of a `DatasetDict`. Anything else has no second."""
    if not (isinstance(given, Mapping) and given and all(map(is_dataset, given.values()))):
        return given, None
    by_use = {split_of_name(str(name)): split for name, split in reversed([*given.items()])}
    if len(given) == 1:
        return next(iter(given.values())), None
    if (train := given.get(TRAIN, by_use.get(TRAIN))) is None:
        raise UserError(f"{argument} has no split {TRAIN}; give one of its splits, {either(given)}")
    return train, by_use.get(VALIDATION, by_use.get(TEST))


def first_row(dataset: Any) -> Json:
    if is_iterable(dataset):
        dataset.load_state_dict(None)  # An earlier run in this process may have left it one.
    if not isinstance(row := next(iter(dataset), None), Mapping):
        raise UserError("the data set must have rows, each a dict; give it some, and no format")
    return dict(row)


def as_record(value: Any, feature: Any = None) -> Any:
    """A row as a JSON file would have it.

    An Arrow struct has every key that any row has. Left in, they would reach a tool's arguments.
    """
    if hasattr(value, "tolist"):  # The data set has the format of NumPy, or the like.
        value = value.tolist()
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, list):
        return [_field(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict):
        return {key: _field(item, (feature or {}).get(key)) for key, item in value.items()}
    return value


def _field(value: Any, feature: Any) -> Any:
    if isinstance(value, int | float | str):
        return class_label(value, getattr(feature, "names", None))
    if isinstance(value, dict) and type(feature).__name__ != "Json":
        value = {key: item for key, item in value.items() if item is not None}
        feature = feature if isinstance(feature, dict) else None
    return as_record(value, feature)


def _uses(what: str, splits: list[str], named: str | None) -> dict[str, str | None]:
    """The splits to read, each with what it is for, as if they were the subfolders of a folder."""
    if named in splits or (not named and len(splits) == 1):
        return {named or splits[0]: None}
    if named or TRAIN not in splits:
        raise UserError(
            f"{what} has no split {named or TRAIN}; end the name with "
            + either(f":{split}" for split in splits)
        )
    held = {name: use for name in splits if (use := split_of_name(name)) in (VALIDATION, TEST)}
    return {TRAIN: TRAIN, **held}


def _folder_of_split(path: str, subset: str | None, revision: str | None, split: str) -> str:
    """The URL of the folder that holds a split's files. Only a record with pictures asks."""
    with _explain_hub_errors(path):
        builder = _library(path).load_dataset_builder(path, subset, revision=revision)
    # With the hub switched off, the library knows of no files.
    files = (builder.config.data_files or {}).get(split, ())
    folders = [
        posixpath.dirname(url.removeprefix(_SCHEME)) for url in files if url.startswith(path)
    ]
    root = f"{path}@{revision}" if revision else path
    return _SCHEME + posixpath.commonpath(folders) if folders else root


def _shards_of(name: str, dataset: Any) -> Shards:
    count = dataset.num_shards
    return {Path(f"{name}, shard {i + 1}"): partial(dataset.shard, count, i) for i in range(count)}


def as_file(datasets: Iterable[Any]) -> Path:
    """A private JSONL file in the cache with these data sets' rows, named by their content."""

    def lines() -> Iterator[bytes]:
        for dataset in map(undecoded, datasets):
            if is_iterable(dataset):
                dataset.load_state_dict(None)
            features = dataset.features
            for row in dataset:
                yield json.dumps(as_record(row, features), default=_as_json).encode() + b"\n"

    return cached_lines(lines)


def cached_lines(lines: Callable[[], Iterable[bytes]]) -> Path:
    """A private file in the cache with these lines, in a folder that is named by their content."""

    def write(folder: Path) -> None:
        (file := folder / "rows.jsonl").touch(0o600)
        with suppress(OSError):  # Another user of a shared cache then writes a folder of its own.
            folder.chmod(0o700)
        with file.open("wb") as opened:
            opened.writelines(lines())

    def read(folder: Path) -> Path:
        if (file := folder / "rows.jsonl").stat().st_size != size:
            raise ValueError(f"{file} has the wrong size")
        return file

    digest, size = hashlib.sha256(), 0
    for line in lines():
        digest.update(line)
        size += len(line)
    return cached("records", digest.hexdigest(), write, read, [])


def _as_json(value: object) -> Json | str:
    """A date or a picture as text. Anything else, such as sound, is for the readers to refuse."""
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return as_data_uri(value) or {"type": type(value).__name__}


def _library(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        datasets = None
    if not datasets or int(getattr(datasets, "__version__", "0").split(".")[0]) < _OLDEST_MAJOR:
        raise UserError(
            f"{name} needs datasets {_OLDEST_MAJOR} or later: pip install 'jaxtrain[datasets]'"
        )
    return datasets


@contextmanager
def _explain_hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # The library passes on those of Arrow and of its HTTP client.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"The cause: {cause_of(error)}"
        if status in (401, 403, 404) or isinstance(error, FileNotFoundError):
            advice = "check the name, and for a gated or a private one set HF_TOKEN"
            raise UserError(f"{what} is not offered by the hub; {advice}. {cause}") from None
        if isinstance(error, ValueError | RuntimeError):
            raise UserError(f"{what} cannot be read as it is named. {cause}") from None
        raise RunError(f"{what} cannot be had from the hub now; try again. {cause}") from None
