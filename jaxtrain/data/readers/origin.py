"""Finds the folder that the paths in a file's records are relative to."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxtrain.core.errors import mirrored_urls
from jaxtrain.core.files import expand
from jaxtrain.core.object_stores import is_url
from jaxtrain.data.pictures.reference import Folder
from jaxtrain.data.readers.options import ReadOptions

hub_folders: dict[Path, Callable[[], str]] = {}
"""For each file or shard that stands for a data set on the hub, what finds its folder there."""

_WRITTEN = re.compile(r"\brecords/([0-9a-f]{32}(-\d+)?/rows|(train|eval)-[0-9a-f]{32})\.jsonl\Z")
"""The file of a program's records in the cache, or a run's copy of it."""


class Origin(NamedTuple):
    """Where a record comes from, and how it is read."""

    where: str
    path: Path | None
    """Its file, if it has one."""
    options: ReadOptions


def folders_of(path: Path | None, options: ReadOptions) -> list[Folder]:
    """Where the pictures of a file's records are looked for, in order."""
    if options.image_folder:
        named = expand(options.image_folder, "data.image_folder")
        return [named.rstrip("/") if is_url(named) else Path(named).absolute()]
    if path in hub_folders:
        return [hub_folders[path]()]
    # A program's records have no file, or one that was written for them.
    if path is None or not path.is_file() or _WRITTEN.search(path.as_posix()):
        return [Path.cwd()]
    for copy, url in [*mirrored_urls.items()]:
        if str(path).startswith(copy):
            return [url + str(path.parent).removeprefix(copy)]
    # In the hub's cache pictures lie beside the link. A user's link may lead to where they lie.
    return [path.absolute().parent, *([path.resolve().parent] if path.is_symlink() else [])]
