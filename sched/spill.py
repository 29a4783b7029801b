"""Private copies of a model's files, in memory or on disk.

Weights stay on the host for later plans. A CPU device has its own in the same memory, so there the
host's copy goes to a nameless temporary file, whose pages the system can take back.
"""

import contextlib
import mmap
import tempfile
import weakref
from io import BufferedReader
from typing import IO

import numpy as np

from clsched.log import log

_KEPT_BYTES = 16 << 20
"""A smaller model is not worth a file descriptor."""
_FILE_BYTES = 1 << 30
"""Tensors share sparse files of this size, since each mapping holds a descriptor."""
_PIECE_BYTES = 1 << 20
_mappings: set[weakref.ref[mmap.mmap]] = set()


class Copies(contextlib.ExitStack):
    """Makes one model's copies, which outlive it."""

    def __init__(self, *, on_disk: bool = False) -> None:
        super().__init__()
        self._on_disk = on_disk and hasattr(mmap, "MADV_DONTNEED")
        self._total = 0
        self._last: tuple[IO[bytes], mmap.mmap] | None = None

    def read(self, source: BufferedReader, offset: int, length: int) -> memoryview:
        """Fewer bytes if the source ends early."""
        self._total += length
        if self._on_disk and self._total > _KEPT_BYTES:
            source.seek(offset)
            try:
                return self._spilled(source, length)
            except OSError as error:
                log("warning", "keeping the model in memory", error=str(error))
                self._on_disk = False
        source.seek(offset)
        contents = np.empty(length, np.uint8).data
        return contents[: source.readinto(contents)].toreadonly()

    def _spilled(self, source: BufferedReader, length: int) -> memoryview:
        if not self._last or self._last[0].tell() + length > len(self._last[1]):
            file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            file.truncate(max(length, _FILE_BYTES))
            self._last = file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            _mappings.add(weakref.ref(self._last[1], _mappings.discard))
        target, mapping = self._last
        start, piece = target.tell(), np.empty(min(length, _PIECE_BYTES), np.uint8).data
        # Written rather than stored through the mapping, where a full disk would be a signal.
        while count := source.readinto(piece[: start + length - target.tell()]):
            if target.write(piece[:count]) != count:
                raise OSError("the temporary folder is full")
        contents = memoryview(mapping)[start : target.tell()]
        target.seek(-target.tell() % 64, 1)
        return contents


def release_pages() -> None:
    """What has been read of the copies on disk no longer counts as this process's memory."""
    for reference in _mappings.copy():
        if (mapping := reference()) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
