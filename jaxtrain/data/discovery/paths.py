"""Finds the files that a config names."""

import glob
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import expand
from jaxtrain.core.object_stores import is_url
from jaxtrain.data.discovery import pydoc, remote
from jaxtrain.data.discovery.split_names import splits_of
from jaxtrain.data.pictures.reference import begins_as_a_picture
from jaxtrain.data.readers.formats import READABLE, format_of, has_data_suffix, is_named_as_data
from jaxtrain.data.readers.megatron import is_megatron, underlying_files
from jaxtrain.data.readers.metadata import PICTURE_SUFFIX

# Prose that describes a data set when it lies beside records, and may be the data when it does not.
_DOCS = re.compile(
    r"(readme|licen[cs]es?|copying|notice|changelog|citation|sources|data(set)?[_-]?card"
    r"|(md5|sha\d+|check)sums?)([._-].*)?|.*\.(ya?ml|py)",
    re.I,
)
_METADATA = re.compile(
    r"(dataset_(infos?|dict)|dataset[_-]metadata|state|meta|metadata|manifest|croissant|(\w+_)?config"
    r"|tokenizer|special_tokens_map|vocab)\.json",
    re.I,
)
# Files that hold no text to train on: media, weights, settings and tools' leftovers.
_NOT_DATA = re.compile(
    r"_(success|committed|started|(common_)?metadata).*|thumbs\.db|makefile"
    r"|.*\.(svg|ico|wav|mp[34]|flac|ogg|mov|webm|ttf|woff2?"
    r"|safetensors|gguf|jinja|pyc|crc|md5|sha\d+|lock|dvc|cff|bib|ya?ml|toml|cfg|ini)",
    re.I,
)
# Beside records these made the data. Beside plain text they may be the data, if they are large.
_SCRIPT_SUFFIXES = (".py", ".sh", ".ipynb", ".log")
_SCRIPTS_SHARE = 0.1
# Beside records these describe the data too.
_REPOSITORY_FILES = re.compile(
    r"(authors|contributors|contributing|code_of_conduct|version|requirements)(\.(txt|md))?", re.I
)
_RUN_FILES = (
    *("run.json", "pretrained.json", "config.yaml", "metrics.jsonl", "report.html", "samples"),
    *("goodput.jsonl", "hang.txt", "assets", "checkpoints", "profile", "tensorboard", "wandb"),
    "pipeline.json",
)
_SHOWN = 3


class FoundFiles(NamedTuple):
    splits: dict[Path, str | None]
    """Each file, with the split that it is named for in its folder or glob."""
    notes: list[str]
    """What was passed over, for the report."""

    def of(self, *splits: str | None) -> list[Path]:
        return [path for path, split in self.splits.items() if split in splits]


Finder = Callable[[str | list[str], str, str], FoundFiles]


def find_files(names: str | list[str], key: str, on_error: str) -> FoundFiles:
    """Each file once, in the order of `names`, and sorted within a folder or a glob.

    A Megatron pair is given as its .bin. A file that is named itself belongs to no split.
    """
    splits: dict[Path, str | None] = {}
    notes: list[str] = []
    for name in [names] if isinstance(names, str) else names:
        if file := single_file(name, key):
            splits[file] = None
            continue
        own = splits_of(files := _data_in(name, key, on_error, notes), _is_text)
        _check_saved_splits(key, own)
        # Files of one split alone, as in `test-*.jsonl`, are the ones that were meant.
        is_split = len({*own.values()}) > 1
        splits |= {path: splits.get(path, own[path] if is_split else None) for path in files}
    return FoundFiles(deduplicated(splits), notes)


def deduplicated(splits: dict[Path, str | None]) -> dict[Path, str | None]:
    """The files, without a second name for one, or the .idx of a Megatron pair."""
    distinct: dict[Path, tuple[Path, str | None]] = {}
    for name, split in splits.items():
        path = underlying_files(name)[0]
        first, known = distinct.get(path.resolve(), (path, split))
        distinct[path.resolve()] = first, known and split
    return dict(distinct.values())


def counted(key: str, files: list[Path], what: str) -> str:
    """A line for the report that counts `files` and names the first few."""
    names = ", ".join(map(str, files[:_SHOWN])) + (", ..." if files[_SHOWN:] else "")
    return f"{key}: {len(files):,} file(s) {what}: {names}"


def single_file(name: str, key: str) -> Path | None:
    """The file that `name` names, or None if it is a folder or a glob."""
    if name in pydoc.SPLITS:
        return pydoc.write_split(name)
    place = expand(name, key)
    if not (path := remote.fetch_file(place, _pair_names) if is_url(place) else Path(place)):
        return None
    if path.is_file():
        return path
    if path.exists() and not path.is_dir():
        raise UserError(f"{key}: {name} is a pipe or a device; save its text to a file")
    is_prefix = not path.exists() and is_megatron(path) and path.suffix not in (".bin", ".idx")
    return path if is_prefix else None


def walk(name: str, key: str) -> dict[Path, bool]:
    """The files of a folder or a glob, and whether the glob itself matched each."""
    if is_url(place := expand(name, key)):
        matches, start = remote.fetch_matches(place, is_named_as_data, _read_beside), ""
    else:
        path, start = Path(place), f" (from {Path.cwd()})"
        matches = [path] if path.is_dir() else _glob(str(path))
    if not matches:
        raise UserError(f"{key}: no file or folder matches {name}{start}")
    found: dict[Path, bool] = {}
    for match in matches:
        inside = _glob(f"{glob.escape(str(match))}/**/*") if match.is_dir() else []
        found |= {p: found.get(p, False) for p in inside} or {match: True}
    return {
        p: is_matched for p, is_matched in found.items() if not (p.is_dir() or _is_run_output(p))
    }


def _pair_names(name: str) -> list[str]:
    """The Megatron pair that `name` would be a half of, or the prefix of."""
    if (prefix := re.sub(r"\.(bin|idx)$", "", name)) == name and is_named_as_data(name):
        return []
    return [f"{prefix}.bin", f"{prefix}.idx"]


def _read_beside(name: str) -> list[str]:
    return ["state.json", *_pair_names(name)]


def is_blank_or_metadata(path: Path) -> bool:
    # An empty half of a pair is a fault to report, not a file to pass over.
    is_blank = not (path.stat().st_size or is_megatron(path))
    return is_blank or bool(_METADATA.fullmatch(path.name)) or _is_cached_table(path)


def without_docs(files: list[Path], is_text: Callable[[Path], bool]) -> list[Path]:
    """The files, without a README and the like if there are records for it to describe."""
    if all(map(is_text, files)):
        return files
    return [path for path in files if not (is_text(path) and _DOCS.fullmatch(path.name))]


def _data_in(name: str, key: str, on_error: str, notes: list[str]) -> list[Path]:
    """The data among a folder's or a glob's files. All others are refused, or added to `notes`."""
    found = walk(name, key)
    stale = _stale_shards(key, list(found))
    others = [path for path in found if path not in stale and not PICTURE_SUFFIX.search(path.name)]
    filled = [path for path in others if not is_blank_or_metadata(path)]
    # A file that the glob itself matched was asked for, whatever its suffix.
    known = dict.fromkeys(path for path in filled if found[path] or has_data_suffix(path))
    if not (files := without_docs(list(known), _is_text)):
        raise UserError(
            f"{key}: {name} holds no {READABLE} file with anything in it; to read files of "
            "another suffix as plain text, name them with a glob"
        )
    if has_records := not all(map(_is_text, files)):
        files = [path for path in files if not (_is_text(path) and _is_repository_file(path))]
    texts = [path for path in files if _is_text(path)]
    unread = [path for path in filled if path not in known and _may_be_data(path)]
    scripts = [path for path in unread if path.suffix.lower() in _SCRIPT_SUFFIXES]
    if scripts and (has_records or _bytes(scripts) < _SCRIPTS_SHARE * _bytes(files)):
        unread = [path for path in unread if path.suffix.lower() not in _SCRIPT_SUFFIXES]
    if unread and on_error == "stop":
        raise UserError(
            counted(key, unread, f"may hold data, and are not named as {READABLE}")
            + "; convert, rename or move them, name the files to read with a glob, or pass over "
            "them with data.on_error=skip"
        )
    for paths, what in (
        (unread, "were skipped, since their format is not known"),
        (sorted(stale), "are left out, since state.json does not list them"),
        (sorted(found.keys() - {*files, *unread, *stale}), "are empty, metadata or media"),
        (texts if has_records else [], "of plain text are read beside the records"),
    ):
        if paths:
            notes.append(counted(key, paths, what))
    return files


def _may_be_data(path: Path) -> bool:
    """Whether a file of an unknown format might hold something to train on."""
    if path.suffix.lower() in _SCRIPT_SUFFIXES:
        return True
    is_note = _DOCS.fullmatch(path.name) and (
        path.suffix.lower() in ("", ".html", ".pdf") or path.name.startswith(("README", "LICEN"))
    )
    if is_note or _is_repository_file(path) or _NOT_DATA.fullmatch(path.name):
        return False
    # Downloaded pictures are often named by a hash alone.
    with suppress(OSError), path.open("rb") as file:
        return not begins_as_a_picture(file.read(16))
    return True


def _is_repository_file(path: Path) -> bool:
    return bool(_REPOSITORY_FILES.fullmatch(path.name)) or path.parent.name == "LICENSES"


def _bytes(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _is_text(path: Path) -> bool:
    return format_of(path).startswith("text")


def _is_run_output(path: Path) -> bool:
    """Whether a run wrote the file, since a run directory may lie among its data."""
    return any(
        part.name in _RUN_FILES and part.with_name("run.json").exists()
        for part in (path, *path.parents)
    )


def _glob(pattern: str) -> list[Path]:
    """Unlike `Path.glob`, takes absolute patterns and passes over hidden files."""
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _stale_shards(key: str, files: list[Path]) -> set[Path]:
    """Shards that an earlier `save_to_disk` left behind, which `state.json` no longer lists."""
    shards = [path for path in files if path.suffix == ".arrow" and not _is_cached_table(path)]
    listed = {folder: _listed_shards(key, folder) for folder in {path.parent for path in shards}}
    return {p for p in shards if (own := listed[p.parent]) is not None and p.name not in own}


def _listed_shards(key: str, folder: Path) -> set[str] | None:
    """The shards that `state.json` lists, or None if `save_to_disk` did not write the folder."""
    if not (state := folder / "state.json").is_file():
        return None
    try:
        if "_data_files" not in (saved := json.loads(state.read_bytes())):
            return None
        names = {entry["filename"] for entry in saved["_data_files"]}
        missing = sorted(name for name in names if not (folder / name).is_file())
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{key}: {state} is damaged ({error!r}); save the data set again") from None
    if missing:
        raise UserError(
            f"{key}: {state} lists {missing[0]}, which is missing; copy the whole folder"
        )
    return names


def _check_saved_splits(key: str, splits: dict[Path, str | None]) -> None:
    """Refuses a saved `DatasetDict` with a split whose name does not say what it is for."""
    folders = {path.parent: split for path, split in splits.items()}
    for folder, split in folders.items() if len(folders) > 1 else ():
        if split is None and (folder.parent / "dataset_dict.json").exists():
            raise UserError(
                f"{key}: {folder.parent} holds a data set's splits, and {folder.name} is "
                "not named for training, validation or testing; name one's folder"
            )


def _is_cached_table(path: Path) -> bool:
    """Whether Hugging Face `datasets` derived the file, as by `map`, from its folder's data."""
    return path.match("cache-*.arrow") and path.with_name("dataset_info.json").exists()
