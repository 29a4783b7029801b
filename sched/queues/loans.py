"""Memory that a large output arrives in, and that its caller then keeps.

That saves a copy, and the page faults of a new array, which cost more than the download. A GPU
downloads into it, and a CPU's kernels write it themselves.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from clsched.device import Device
from clsched.log import log
from clsched.tensor import Array

LEAST_BYTES = 256 << 10
_MOST_BLOCKS = 4
"""For one output of one slot. While callers hold them all, its results are copied instead."""
_MOST_BYTES = 512 << 20
"""For the process."""


class _Block:
    """Ordinary memory, which outlives its pin for as long as a caller uses it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        pages = -(-nbytes // mmap.PAGESIZE)
        memory = np.ones((pages + 1) * mmap.PAGESIZE, np.uint8)  # Touched without the GIL.
        start = -memory.ctypes.data % mmap.PAGESIZE
        self.memory = memory[start : start + pages * mmap.PAGESIZE]
        # Merely making this has a GPU's driver pin the memory.
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        self.buffer = cl.Buffer(device.context, flags, hostbuf=self.memory)
        self.loan: Callable[[], object] = lambda: None


_trusted = weakref.WeakSet[_Block]()
_growing = threading.Lock()
if hasattr(os, "register_at_fork"):
    # Before Linux 5.12, copy-on-write may part a process from the pages that its device knows.
    os.register_at_fork(after_in_parent=_trusted.clear)


class Loans:
    """The blocks of one slot's output."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._nbytes = nbytes
        self._blocks: list[_Block] = []
        self._refused = False

    def take(self) -> tuple[Array, cl.Buffer] | None:
        """Bytes that are lent until no array refers to them. A miss has more made for later."""
        usable = self._usable()
        for block in usable:
            if block.loan() is None:
                # Views of an array on a memoryview have that array as their base.
                lent = np.frombuffer(block.memory.data, np.uint8)
                block.loan = weakref.ref(lent)
                return lent, block.buffer
        if len(usable) < _MOST_BLOCKS and not (self._refused or _growing.locked()):
            self._device.workers.queue(self._grow)
        return None

    def _grow(self) -> None:
        with _growing:
            self._blocks = [b for b in self._blocks if b in _trusted or b.loan() is not None]
            held = sum(block.memory.size for block in _trusted)
            if len(self._usable()) < _MOST_BLOCKS and held + self._nbytes <= _MOST_BYTES:
                try:
                    block = _Block(self._device, self._nbytes)
                except cl.Error as error:
                    log("info", "outputs are copied", device=self._device.name, why=str(error))
                    self._refused = True
                    return
                _trusted.add(block)
                self._blocks.append(block)

    def _usable(self) -> list[_Block]:
        return [block for block in self._blocks if block in _trusted]
