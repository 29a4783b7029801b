"""A program's lifetime.

Intel's CPU runtime keeps a program in the compiler of the thread that built it, whatever the
context. Releasing it while that thread builds another crashes or hangs, so those never overlap.
"""

import ctypes
import threading
import weakref
from collections import deque
from ctypes import byref, c_size_t, c_void_p

import pyopencl as cl

from clsched.device import api
from clsched.device.workers import Workers

_lock = threading.Lock()
_building: set[int | None] = set()
_spent: deque[c_void_p] = deque()


class Program:
    """Lives for as long as a plan uses one of its kernels."""

    def __init__(self, handle: c_void_p, workers: Workers) -> None:
        self.handle = handle
        weakref.finalize(self, _drop, handle, workers).atexit = False

    def build(self, options: bytes) -> int:
        """Returns OpenCL's status. Blocks."""
        with _lock:
            _building.add(self.handle.value)
        try:
            return int(api.blocking.clBuildProgram(self.handle, 0, None, options, None, None))
        finally:
            _building.remove(self.handle.value)
            _release_spent()

    def kernel(self, name: str) -> c_void_p:
        """A new kernel, which the caller releases before it drops the program."""
        return api.create("clCreateKernel", self.handle, name.encode())

    def binary(self) -> bytes:
        size, query = c_size_t(), api.blocking.clGetProgramInfo
        sizes, binaries = int(cl.program_info.BINARY_SIZES), int(cl.program_info.BINARIES)
        api.check(query(self.handle, sizes, api.HANDLE_BYTES, byref(size), None), "saving")
        binary = ctypes.create_string_buffer(size.value)
        targets = api.handles([ctypes.addressof(binary)])
        api.check(query(self.handle, binaries, api.HANDLE_BYTES, targets, None), "saving")
        return binary.raw


def _drop(handle: c_void_p, workers: Workers) -> None:
    """The collector may call this on an event loop, or under any lock."""
    _spent.append(handle)
    workers.queue(_release_spent)


def _release_spent() -> None:
    with _lock:
        while _spent and not _building:
            api.blocking.clReleaseProgram(_spent.popleft())
