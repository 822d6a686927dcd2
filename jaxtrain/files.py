"""Writing files so that a crash leaves either the old content or the new."""

import os
import re
import resource
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxtrain.errors import RunError, UserError


def user_path(name: str) -> Path:
    """Expands `~`. `Path.expanduser` would raise on a name such as `~notes.txt`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def local_folder(key: str, name: str) -> Path:
    """One of this host's own, which may be named by its variables."""
    folder = os.path.expandvars(name)
    if unset := re.search(r"\$\{?(\w+)", folder):
        raise UserError(f"{key}={name} needs {unset[1]}, which is not set")
    if "://" in folder:
        raise UserError(f"{key}={name} is a URL; use a folder of the host")
    return user_path(folder)


def cache_dir() -> Path:
    """Where everything that can be made again is kept."""
    if chosen := os.environ.get("JAXTRAIN_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrain"


def allow_open_files(more: int) -> None:
    """As far as the hard limit allows. The soft one is often as low as 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if more and soft != resource.RLIM_INFINITY:
        wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
        with suppress(OSError, ValueError):  # macOS has a further limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def commit(partial: Path, path: Path) -> None:
    """Renames a finished file, or a folder of files, once its content is on the disk."""
    sync_tree(partial)
    rename_durably(partial, path)


def sync_tree(root: os.PathLike[str]) -> None:
    for written in (*Path(root).rglob("*"), Path(root)):
        sync(written)


def rename_durably(old: os.PathLike[str], new: os.PathLike[str]) -> None:
    # Opened first, since another process may rename the folder as soon as it sees `new` there.
    folder = os.open(Path(new).parent, os.O_RDONLY)
    try:
        Path(old).replace(new)
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def explain_os_errors(doing: str, kind: type[RunError] = RunError) -> Iterator[None]:
    """Reports a full disk or a missing permission as "cannot `doing`", with its cause."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot {doing}: {error}") from error


def sync(path: os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
