"""Finds the files that a config names."""

import glob
import logging
import re
from pathlib import Path

from jaxtrain.data import pydoc
from jaxtrain.data.readers import files_behind, format_of, is_megatron
from jaxtrain.data.readers.formats import READABLE, has_data_suffix
from jaxtrain.errors import UserError
from jaxtrain.files import user_path

log = logging.getLogger(__name__)

# Prose that describes a data set when it lies beside records, and may be the data when it does not.
_NOTES = re.compile(
    r"(readme|licen[cs]es?|copying|notice|changelog|citation|sources|data(set)?[_-]?card"
    r"|(md5|sha\d+|check)sums?)([._-].*)?|.*\.(ya?ml|py)",
    re.I,
)
_METADATA = re.compile(
    r"(dataset_infos?|dataset[_-]metadata|state|meta|metadata|manifest|croissant|(\w+_)?config"
    r"|tokenizer|special_tokens_map|vocab)\.json",
    re.I,
)
_RUN_FILES = (
    *("run.json", "pretrained.json", "config.yaml", "metrics.jsonl", "report.html"),
    *("goodput.jsonl", "hang.txt", "assets", "checkpoints", "profile", "tensorboard", "wandb"),
)


def find_files(names: str | list[str], key: str) -> list[Path]:
    """Each file once, in the order of `names`, and sorted within a folder or a glob.

    A Megatron pair is given as its .bin.
    """
    files: dict[Path, Path] = {}
    for name in [names] if isinstance(names, str) else names:
        for path in _expand(name, key):
            path = files_behind(path)[0]
            files.setdefault(path.resolve(), path)
    return list(files.values())


def _expand(name: str, key: str) -> list[Path]:
    if name in pydoc.SPLITS:
        return [pydoc.write_split(name)]
    if "://" in name:
        raise UserError(f"{key}: {name} is a URL; download it, or mount it as a folder")
    path = user_path(name)
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        raise UserError(f"{key}: {name} is a pipe or a device; save its text to a file")
    matches = [path] if path.is_dir() else _glob(str(path))
    if not matches:
        if is_megatron(path) and path.suffix not in (".bin", ".idx"):
            return [path]
        raise UserError(f"{key}: no file or folder matches {name} (from {Path.cwd()})")

    found: dict[Path, bool] = {}
    for match in matches:
        inside = _glob(f"{glob.escape(str(match))}/**/*") if match.is_dir() else []
        # A file that the glob itself matched was asked for, whatever its suffix.
        found |= {p: found.get(p) or has_data_suffix(p) for p in inside} or {match: True}
    found = {p: is_data for p, is_data in found.items() if not (p.is_dir() or _is_a_runs_own(p))}
    for file in found:
        if file.name == "dataset_dict.json":
            raise UserError(f"{key}: {file.parent} holds a data set's splits; name one's folder")
    # An empty half of a pair is a fault to report, not a file to pass over.
    files = [p for p, is_data in found.items() if is_data and (p.stat().st_size or is_megatron(p))]
    if not (files := _without_metadata(files, key)):
        raise UserError(f"{key}: {name} holds no {READABLE} file with anything in it")
    if left := sorted(found.keys() - files):
        message = "%s: leaving out %d file(s) that are empty, metadata or not %s, such as %s"
        log.warning(message, key, len(left), READABLE, left[0])
    return files


def _without_metadata(files: list[Path], key: str) -> list[Path]:
    files = [p for p in files if not (_METADATA.fullmatch(p.name) or _is_a_cached_table(p))]
    texts = [p for p in files if format_of(p).startswith("text")]
    if len(texts) == len(files):
        return files
    notes = {p for p in texts if _NOTES.fullmatch(p.name)}
    if kept := [p for p in texts if p not in notes]:
        message = "%s: training on %d file(s) of plain text beside the records, such as %s"
        log.warning(message, key, len(kept), kept[0])
    return [p for p in files if p not in notes]


def _is_a_cached_table(path: Path) -> bool:
    """`datasets` writes what it derives from a data set into that set's folder."""
    return path.match("cache-*.arrow") and path.with_name("dataset_info.json").exists()


def _is_a_runs_own(path: Path) -> bool:
    """A run folder may lie among its data."""
    return any(
        part.name in _RUN_FILES and part.with_name("run.json").exists()
        for part in (path, *path.parents)
    )


def _glob(pattern: str) -> list[Path]:
    """Unlike `Path.glob`, takes absolute patterns and passes over hidden files."""
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
