"""A content-addressed cache of folders on disk, which processes and hosts may share."""

import hashlib
import json
import os
import shutil
import socket
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
from filelock import FileLock

from jaxtrain.core.errors import UserError
from jaxtrain.core.files import cache_dir, commit, explain_os_errors, write_atomically

T = TypeVar("T")

FORMAT = 1
# A file may change again within one tick of a coarse file system's clock, and keep its times.
_SETTLED_SECONDS = 2
_HASHED_BYTES = 2**25
_READ_BYTES = 2**18
_OWNER, _GROUP, _OTHERS = stat.S_IRWXU, stat.S_IRWXG, stat.S_IRWXO


def cached(
    kind: str,
    key: object,
    write: Callable[[Path], None],
    read: Callable[[Path], T],
    sources: Sequence[Path],
) -> T:
    """Reads the folder for `key`, which is written first if it is absent or damaged.

    Of the processes that share a cache, one writes it while the others wait. Its permissions are
    kept no wider than those of `sources`, the files that it is derived from.
    """
    path = _entry(kind, [FORMAT, key])
    try_read = partial(_try_read, path, read, sources)
    if (found := try_read()) is not None:
        return found
    with explain_os_errors(f"write {path}; JAXTRAIN_CACHE moves it"), _lock(path):
        if path.exists():
            if (found := try_read()) is not None:
                return found
            shutil.rmtree(path)
        # Some cluster file systems lock within a host only, so another host may be writing too.
        draft = path.with_name(f"{path.name}.{socket.gethostname()}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir()
            restrict(draft, sources)  # Before there is anything in it to open.
            write(draft)
            restrict(draft, sources)
            commit(draft, path)
        except OSError:
            if try_read() is None:
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return read(path)


def find_cached(
    kind: str, key: object, read: Callable[[Path], T], sources: Sequence[Path]
) -> T | None:
    """As `cached`, but None if the folder is absent or damaged."""
    return _try_read(_entry(kind, [FORMAT, key]), read, sources)


def _try_read(path: Path, read: Callable[[Path], T], sources: Sequence[Path]) -> T | None:
    try:
        restrict(path, sources)
        return read(path)
    except (FileNotFoundError, EOFError, ValueError, KeyError):
        return None


def _entry(kind: str, key: object) -> Path:
    """The path for `key`. This user has its own if another's is private in a shared cache."""
    path = cache_dir() / kind / hash_of(key)
    is_closed = path.exists() and not os.access(path, os.R_OK)
    return path.with_name(f"{path.name}-{os.geteuid()}") if is_closed else path


def cached_arrays(
    kind: str, key: object, compute: Callable[[], Mapping[str, np.ndarray]], sources: Sequence[Path]
) -> dict[str, np.ndarray]:
    """As `cached`, for named arrays, which come back memory-mapped."""

    def write(path: Path) -> None:
        arrays = compute()
        for name, array in arrays.items():
            np.save(path / f"{name}.npy", array, allow_pickle=False)
        (path / "names.json").write_text(json.dumps(list(arrays)))

    def read(path: Path) -> dict[str, np.ndarray]:
        names = json.loads((path / "names.json").read_bytes())
        return {name: np.load(path / f"{name}.npy", mmap_mode="r") for name in names}

    return cached(kind, key, write, read, sources)


def shared_by(launch: str, kind: str, key: object, compute: Callable[[], T]) -> T:
    """What `compute` gives, as JSON, which the first process of a launch finds for the others."""
    memo = _entry(kind, key)
    with ExitStack() as stack:
        with suppress(OSError, ValueError):  # The cache may be read-only.
            stack.enter_context(_lock(memo))
            name, found = json.loads(memo.read_bytes())
            if name == launch:
                return cast(T, found)
        found = compute()
        with suppress(OSError):
            write_atomically(memo, json.dumps([launch, found]))
        return found


class FileSnapshot:
    """The sizes and times of some files, to hash their content and to detect a change."""

    def __init__(self, files: list[Path]) -> None:
        self.files, self._stamped_at = files, time.time()
        self._stamps = self._stamp()
        self.megabytes = sum(stamp[2] for stamp in self._stamps) / 1e6

    def hash(self) -> str:
        """A hash of the content, memoised by the files' stamps so that a restart reads none."""
        memo = _entry("hashes", self._stamps)
        if memo.exists():
            restrict(memo, self.files)
            return memo.read_text()
        with _lock(memo), ThreadPoolExecutor() as pool:
            if memo.exists():
                return memo.read_text()
            with self.unchanged():
                sizes = [stamp[2] for stamp in self._stamps]
                blocks = [
                    (path, start)
                    for path, size in zip(self.files, sizes, strict=True)
                    for start in range(0, size, _HASHED_BYTES)
                ]
                content = hash_of([sizes, list(pool.map(_block_hash, blocks))])
            if max(stamp[-1] for stamp in self._stamps) / 1e9 < self._stamped_at - _SETTLED_SECONDS:
                write_atomically(memo, content)
                restrict(memo, self.files)
            return content

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        yield
        for path, before, after in zip(self.files, self._stamps, self._stamp(), strict=True):
            if before != after:
                raise UserError(f"{path} changed while it was being read; retry once it is whole")

    def _stamp(self) -> list[tuple[str, int, int, int, int]]:
        """Each file's identity, size and times. No tool can restore the change time."""
        stats = ((str(path.absolute()), path.stat()) for path in self.files)
        return [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]


def hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _block_hash(block: tuple[Path, int]) -> str:
    """The hash of one block of a file, so that one large file can use all cores."""
    path, start = block
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_HASHED_BYTES // _READ_BYTES):
            digest.update(file.read(_READ_BYTES))
    return digest.hexdigest()


def _lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def restrict(derived: Path, sources: Iterable[Path]) -> None:
    """Removes access to a file, or a folder and its files, from whoever cannot read `sources`.

    It never widens access, and leaves alone what another user owns or a read-only disk holds.
    """
    own = derived.stat()
    if own.st_uid != os.geteuid():
        return
    try:
        allowed = _allowed(derived, own.st_gid, sources)
    except FileNotFoundError:  # Who could read a source that is gone is not known.
        allowed = _OWNER
    for path in (derived, *(derived.iterdir() if derived.is_dir() else ())):
        mode = stat.S_IMODE(path.stat().st_mode)
        if closed := mode & (_GROUP | _OTHERS) & ~allowed:
            # File systems that have no permissions refuse to change them.
            with suppress(OSError):
                path.chmod(mode & ~closed)


def _allowed(derived: Path, group: int, sources: Iterable[Path]) -> int:
    """The permission bits that something of `group` may have."""
    files = {path.resolve() for path in sources}
    # A folder that holds both keeps the same users from each.
    folders = {folder for path in files for folder in path.parents} - {*derived.resolve().parents}
    allowed = _OWNER | _GROUP | _OTHERS
    for paths, needed in ((files, stat.S_IROTH), (folders, stat.S_IXOTH)):
        for path in paths:
            found = path.stat()
            for_others, for_group = found.st_mode & needed, found.st_mode & needed << 3
            if not for_group or _has_acl(path):
                return _OWNER
            if not for_others:
                allowed &= _OWNER | _GROUP if found.st_gid == group else _OWNER
    return allowed


def _has_acl(path: Path) -> bool:
    """Whether a file has an access control list, so that its mode does not tell who may read."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (OSError, AttributeError):  # Only Linux has the call, and not for every file system.
        return False
