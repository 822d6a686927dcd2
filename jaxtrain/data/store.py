"""The token store: a corpus tokenised once, and memory-mapped from then on.

A store is a folder named by a hash of the files' content and of the tokenizer, so it cannot be
stale. It holds `tokens.bin` (the documents end to end), `offsets.bin` (int64: where each starts,
and where the last ends), both little-endian, and `store.json`.
"""

import hashlib
import json
import logging
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from jaxtrain.data.encoding import encode_documents
from jaxtrain.data.readers import read_documents
from jaxtrain.data.tokenizers import Tokenizer
from jaxtrain.errors import UserError
from jaxtrain.files import cache_dir, commit, explain_os_errors, write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
_REPORT_SECONDS = 10
# A file may change again within one tick of a coarse file system's clock, and keep its times.
_SETTLED_SECONDS = 2


@dataclass(frozen=True)
class TokenStore:
    path: Path
    tokens: np.ndarray
    offsets: np.ndarray
    digest: str
    """A hash of the tokens and the offsets."""

    @property
    def documents(self) -> int:
        return len(self.offsets) - 1


def tokenise(files: list[Path], tokenizer: Tokenizer) -> TokenStore:
    """The store of these files, which is written first if need be.

    Of the processes that share a cache, one writes it while the others wait.
    """
    stamps, stamped_at = _stamps(files), time.time()
    content = _content_hash(files, stamps, stamped_at)
    key = _hash([FORMAT, tokenizer.fingerprint, tokenizer.prefix, tokenizer.suffix, content])
    path = cache_dir() / "tokens" / key
    if store := _open(path):
        return store
    with explain_os_errors(f"write the token store {path}; JAXTRAIN_CACHE moves it"), _lock(path):
        if path.exists():
            if store := _open(path):
                return store
            shutil.rmtree(path)
        # Some cluster file systems lock within a host only, so another host may be writing too.
        partial = path.with_name(f"{key}.{socket.gethostname()}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            _write(partial, files, tokenizer)
            _check_unchanged(files, stamps)
            commit(partial, path)
        except OSError:
            if not _open(path):
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    store = _open(path)
    assert store is not None
    return store


def _lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def _open(path: Path) -> TokenStore | None:
    """None if the store is absent, or damaged and so to be written again."""
    try:
        facts = json.loads((path / "store.json").read_bytes())
        tokens = np.memmap(path / "tokens.bin", facts["dtype"], "r")
        offsets = np.memmap(path / "offsets.bin", "<i8", "r")
        is_whole = len(tokens) == offsets[-1] and len(offsets) == facts["documents"] + 1
        return TokenStore(path, tokens, offsets, facts["digest"]) if is_whole else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _write(path: Path, files: list[Path], tokenizer: Tokenizer) -> None:
    log.info("Tokenising %d file(s), %.1f MB", len(files), _megabytes(files))
    path.mkdir()
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    hashes = hashlib.sha256(), hashlib.sha256()
    count, documents, reported_at = 0, 0, time.monotonic()
    with (path / "tokens.bin").open("wb") as tokens, (path / "offsets.bin").open("wb") as offsets:
        offsets.write(bytes(8))
        stream = (document for file in files for document in read_documents(file))
        for ids, ends in encode_documents(stream, tokenizer):
            blocks = ids.astype(dtype).tobytes(), (count + ends).astype("<i8").tobytes()
            for file, digest, block in zip((tokens, offsets), hashes, blocks, strict=True):
                file.write(block)
                digest.update(block)
            count, documents = count + len(ids), documents + len(ends)
            if time.monotonic() > reported_at + _REPORT_SECONDS:
                log.info("Tokenised %s tokens in %s documents", f"{count:,}", f"{documents:,}")
                reported_at = time.monotonic()
    if count <= documents:
        raise UserError(f"{files[0]} has no document of two tokens or more, so nothing to predict")
    facts = {"format": FORMAT, "dtype": dtype.str, "documents": documents}
    facts["digest"] = _hash([digest.hexdigest() for digest in hashes])
    (path / "store.json").write_text(json.dumps(facts))


def _content_hash(files: list[Path], stamps: list[tuple], stamped_at: float) -> str:
    """Reads the files only when their stamps are new, so that starting up reads no corpus."""
    memo = cache_dir() / "hashes" / _hash(stamps)
    if memo.exists():
        return memo.read_text()
    with _lock(memo), ThreadPoolExecutor() as pool:
        if memo.exists():
            return memo.read_text()
        content = _hash(list(pool.map(_file_hash, files)))
        _check_unchanged(files, stamps)
        if max(stamp[-1] for stamp in stamps) / 1e9 < stamped_at - _SETTLED_SECONDS:
            write_atomically(memo, content)
        return content


def _file_hash(path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        return path.suffix.lower(), hashlib.file_digest(file, "sha256").hexdigest()


def _stamps(files: list[Path]) -> list[tuple]:
    """The change time is in them because, unlike the modification time, no tool can restore it."""
    stats = ((str(path.absolute()), path.stat()) for path in files)
    return [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]


def _check_unchanged(files: list[Path], stamps: list[tuple]) -> None:
    for path, before, after in zip(files, stamps, _stamps(files), strict=True):
        if before != after:
            raise UserError(f"{path} changed while it was being read; try again once it is whole")


def _megabytes(files: list[Path]) -> float:
    return sum(path.stat().st_size for path in files) / 1e6


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
