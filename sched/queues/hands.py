"""Threads that make a list of copies, where possible without ever taking the GIL.

Python's threads get the GIL one after another, 50 µs apart on a virtual machine, and wait far
longer beside a busy event loop. That costs more than the copies of a large request do.
"""

import contextlib
import ctypes
import itertools
import os
import platform
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from ctypes import c_int, c_size_t, c_void_p
from functools import partial
from queue import SimpleQueue

import numpy as np

type Copy = tuple[int, int, int]
"""The target's address, the source's, and the number of bytes."""


class Hand(ABC):
    """It has one list at a time. Its last copy should tell the giver that all are made."""

    def __init__(self, cores: Collection[int]) -> None:
        self.held: object = None
        """Whatever keeps the memory of its list alive."""
        threading.Thread(None, self._live, "clsched copies", [cores], daemon=True).start()

    @abstractmethod
    def give(self, copies: Sequence[Copy]) -> None:
        """They are made, and become visible, in order."""

    @abstractmethod
    def doze(self) -> None:
        """Block until its list has ended, or for less long."""

    @abstractmethod
    def _serve(self) -> None: ...

    def _live(self, cores: Collection[int]) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
            os.sched_setaffinity(0, cores)
        self._serve()


class PythonHand(Hand):
    def __init__(self, cores: Collection[int]) -> None:
        self._lists = SimpleQueue[Sequence[Copy]]()
        self._ended = threading.Event()
        super().__init__(cores)

    def give(self, copies: Sequence[Copy]) -> None:
        self._lists.put(copies)

    def doze(self) -> None:
        self._ended.wait()
        self._ended.clear()

    def _serve(self) -> None:
        while True:
            for copy in self._lists.get():
                ctypes.memmove(*copy)
            self._ended.set()


class _Context(ctypes.Structure):
    """glibc's `ucontext_t` on x86-64, which has 968 bytes."""

    _fields_ = (
        ("flags", c_size_t),
        ("link", c_void_p),
        ("stack", c_void_p),
        ("stack_flags", c_int),
        ("stack_bytes", c_size_t),
        ("rest", ctypes.c_char * 2048),
    )


class _Call:
    """One call of a C function, on a stack of its own. When that returns, its link is called."""

    _STACK_BYTES = 64 << 10
    """Enough for a signal's handler. Otherwise only the top page is touched."""

    def __init__(self) -> None:
        self._stack = np.empty(self._STACK_BYTES, np.uint8)
        self.context = _Context()
        self.address = ctypes.addressof(self.context)
        _held.getcontext(ctypes.byref(self.context))
        self.context.stack, self.context.stack_bytes = self._stack.ctypes.data, self._STACK_BYTES


class NativeHand(Hand):
    """Runs chains of calls into the C library, which `makecontext` links to each other.

    Each chain ends by waiting at a barrier, and goes on to the next. Two sets of calls take
    turns, so the one that is rewritten is never the one that the thread is still leaving.
    """

    def __init__(self, cores: Collection[int]) -> None:
        self._barrier, self._ended = (c_size_t * 8)(), (c_size_t * 8)()
        _held.pthread_barrier_init(self._barrier, None, 2)
        _held.sem_init(self._ended, 0, 0)
        self._ending = (
            (_function("sem_post"), (ctypes.addressof(self._ended), 0, 0)),
            (_function("pthread_barrier_wait"), (ctypes.addressof(self._barrier), 0, 0)),
        )
        self._memcpy = itertools.repeat(_function("memcpy"))
        self._next, self._last = [_Call()], [_Call()]
        self._link(())
        super().__init__(cores)
        self.doze()

    def give(self, copies: Sequence[Copy]) -> None:
        _held.sem_trywait(self._ended)  # Nobody need have dozed.
        self._link(copies)
        _held.pthread_barrier_wait(self._barrier)

    def doze(self) -> None:
        while _released.sem_wait(self._ended):
            pass  # A signal interrupted it.

    def _link(self, copies: Sequence[Copy]) -> None:
        calls, work = self._next, [*zip(self._memcpy, copies, strict=False), *self._ending]
        calls += [_Call() for _ in range(len(work) - len(calls))]
        link = self._last[0].address
        for index in reversed(range(len(work))):
            call, (function, arguments) = calls[index], work[index]
            call.context.link = link
            _held.makecontext(link := call.address, function, 3, *arguments)
        self._next, self._last = self._last, calls

    def _serve(self) -> None:
        _released.setcontext(c_void_p(self._last[0].address))


def _function(name: str) -> int:
    return ctypes.cast(getattr(_held, name), c_void_p).value or 0


NewHand: Callable[[Collection[int]], Hand] = PythonHand
relax: Callable[[], object] = partial(time.sleep, 20e-6)
"""For a thread that polls: it lets others have the GIL and the core."""

# There `makecontext` passes pointers whole, and stores become visible in order.
if platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc":
    _held, _released = ctypes.PyDLL(None), ctypes.CDLL(None)
    _held.makecontext.argtypes = (c_void_p, c_void_p, c_int, c_size_t, c_size_t, c_size_t)
    _held.makecontext.restype = None
    NewHand, relax = NativeHand, _released.sched_yield
