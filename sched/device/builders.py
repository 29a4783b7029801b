"""Processes that build programs for NVIDIA, whose driver builds one at a time in each process.

They are only a way to be done sooner: whatever one fails to build is built here after all, which
is also where errors are reported from.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator

import pyopencl as cl

from clsched.device.cache import folder
from clsched.device.workers import CORES

_MOST = 8
_DEVICE_BYTES = 8 << 30
"""Each holds a context of about half a gigabyte, so there is one for this much device memory."""


def most_builders(device: cl.Device) -> int:
    if os.name != "posix" or getattr(sys, "frozen", False) or not sys.executable:
        return 0
    return min(_MOST, CORES - 1, int(device.global_mem_size) // _DEVICE_BYTES)


class Builder:
    """Its methods raise `OSError` or `EOFError` if the process has failed."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout

    def answer(self) -> bytes:
        """The first is empty, and says that it is ready."""
        try:
            return bytes(pickle.load(self._answers))
        except pickle.UnpicklingError as error:
            raise EOFError from error

    def binary(self, source: str, *, finishes: bool) -> bytes:
        """Its build also fills the driver's cache on disk, which makes loading this quick."""
        pickle.dump((source, finishes), self._requests)
        self._requests.flush()
        return self.answer()


@contextlib.contextmanager
def builder(device: cl.Device, seat: int) -> Iterator[Builder]:
    """Raises `OSError` if the seat is taken: all of a user's processes share the same few."""
    import fcntl

    locks = folder("builders")
    locks.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (locks / str(seat)).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "clsched.device.building", device.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        ) as process:
            try:
                started = Builder(process)
                started.answer()
                yield started
            finally:
                process.kill()
