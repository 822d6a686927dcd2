"""Finds the files that a config names."""

import glob
import logging
from pathlib import Path

from jaxtrain.data import pydoc
from jaxtrain.data.readers import READERS
from jaxtrain.errors import UserError, either
from jaxtrain.files import user_path

log = logging.getLogger(__name__)


def find_files(names: str | list[str], key: str) -> list[Path]:
    """Each file once, in the order of `names`, and sorted within a folder or a glob."""
    files: dict[Path, Path] = {}
    for name in [names] if isinstance(names, str) else names:
        for path in _expand(name, key):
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
        raise UserError(f"{key}: no file or folder matches {name} (from {Path.cwd()})")

    found = []
    for match in matches:
        inside = _glob(f"{glob.escape(str(match))}/**/*") if match.is_dir() else []
        # A file that the glob itself matched was asked for, whatever its suffix.
        found += [(p, p.suffix.lower() in READERS) for p in inside] or [(match, True)]
    found = [
        (p, is_known and p.stat().st_size > 0)
        for p, is_known in found
        if not (p.is_dir() or _is_a_runs_own(p))
    ]
    if not (files := [p for p, is_taken in found if is_taken]):
        raise UserError(f"{key}: {name} holds no {either(READERS)} file with anything in it")
    if left := [p for p, is_taken in found if not is_taken]:
        message = "%s: leaving out %d file(s) that are empty or not %s, such as %s"
        log.warning(message, key, len(left), either(READERS), left[0])
    return files


def _is_a_runs_own(path: Path) -> bool:
    """A run folder may lie among its data."""
    return path.name == "metrics.jsonl" and path.with_name("run.json").exists()


def _glob(pattern: str) -> list[Path]:
    """Unlike `Path.glob`, takes absolute patterns and passes over hidden files."""
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
