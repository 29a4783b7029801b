"""Disposable files on disk. Without locks: a file is replaced whole, and checked when read."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

from clsched.log import log

LIMIT_BYTES = 1 << 30
_CHECKSUM_BYTES = 32


def folder(kind: str) -> Path:
    return Path(os.environ.get("CLSCHED_CACHE") or platformdirs.user_cache_dir("clsched"), kind)


class Cache:
    """One folder of entries for a device and driver."""

    def __init__(self, kind: str, identity: str) -> None:
        self._folder = folder(kind)
        self._identity = identity
        self._written = LIMIT_BYTES  # So that the first write prunes.

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        contents = stored[_CHECKSUM_BYTES:]
        return contents if stored[:_CHECKSUM_BYTES] == _checksum(path, contents) else None

    def write(self, key: str, contents: bytes) -> None:
        path, draft = self._path(key), self._folder / uuid.uuid4().hex
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_checksum(path, contents) + contents)
            draft.replace(path)
            self._written += len(contents)
            if self._written > LIMIT_BYTES // 16:
                self._written = 0
                self._prune()
        except OSError as error:
            log("warning", "cannot write to the cache", path=str(path), error=str(error))
            with contextlib.suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._identity}\0{key}".encode()).hexdigest()[:32]

    def _prune(self) -> None:
        """Drop the oldest entries beyond the limit."""
        entries = [(entry.stat(), entry) for entry in self._folder.iterdir()]
        total = 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            total += max(status.st_size, 4096)
            if total > LIMIT_BYTES:
                entry.unlink(missing_ok=True)


def _checksum(path: Path, contents: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(contents)
    return checksum.digest()
