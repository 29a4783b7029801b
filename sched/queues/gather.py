"""Many copies within this process, with one turn at the GIL for all of them.

A thread that copies array by array must win the GIL back after each, which takes longer than the
copy wherever an event loop is busy. Linux has a call that takes a list of regions.
"""

import ctypes
import os
import platform
import sys
import time
from collections.abc import Callable
from ctypes import c_ulong, c_void_p
from functools import partial

from clsched.tensor import Array

_NO_FLAGS = c_ulong(0)
_libc = None
# Callers take one copy's bytes as the sign that those before it are there. x86 keeps that order.
if sys.platform == "linux" and platform.machine() == "x86_64":
    _libc = ctypes.CDLL(None)
    _libc.process_vm_readv.restype = ctypes.c_ssize_t
    if _libc.process_vm_readv(os.getpid(), None, _NO_FLAGS, None, _NO_FLAGS, _NO_FLAGS):
        _libc = None  # A sandbox refuses it.

relax: Callable[[], object] = _libc.sched_yield if _libc else partial(time.sleep, 50e-6)
"""For a thread that watches the copies: it lets go of the GIL, for as long as they may need it."""


class Gather:
    """A list of copies. Whoever makes it keeps their memory alive."""

    def __init__(self, regions: Array) -> None:
        """`regions[0]` has each target's address and length, and `regions[1]` each source's."""
        self._regions = regions
        self._targets = regions.ctypes.data
        self._sources = self._targets + regions.strides[0]
        self._process = os.getpid()

    def copy(self, start: int, stop: int, nbytes: int) -> None:
        """Make some of the copies, in order. They come to `nbytes`."""
        if _libc:
            offset, count = 16 * start, c_ulong(stop - start)
            lists = c_void_p(self._targets + offset), count, c_void_p(self._sources + offset), count
            if _libc.process_vm_readv(self._process, *lists, _NO_FLAGS) == nbytes:
                return
        # That call takes at most 1,024 regions and 2 GB, and no memory that a driver has mapped.
        targets, sources = self._regions[:, start:stop].tolist()
        for (target, length), (source, _) in zip(targets, sources, strict=True):
            ctypes.memmove(target, source, length)
