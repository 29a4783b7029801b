"""Large copies on the host, shared out among threads."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from clsched.device import Device
from clsched.device.workers import CORES, Workers
from clsched.queues.gather import Gather, relax
from clsched.tensor import Array

Fill: TypeAlias = tuple[Array, Sequence[Array]]
"""A target, and the parts to lay end to end in it. All are contiguous."""

_THREADS = max(1, min(8, CORES - 1))
_BUSY_THREADS = min(4, _THREADS)
"""Beside other requests, more threads' turns at the GIL would cost more than their speed gains."""
_STREAM_THREADS = _THREADS
BRIEF_BYTES = _THREADS * (8 << 20)
"""So much is copied in about a millisecond."""
_SHARE_BYTES = 600 << 10
"""Less is copied sooner than a thread wakes."""
_PIECE_BYTES = 512 << 10
_MOST_WAVES = 8
_SEND_BYTES = 1 << 20
_HELD_BYTES = 256 << 10
"""Less is copied sooner than the GIL comes back from a busy event loop."""
_WAKE_SECONDS = 300e-6
_RAISED = np.ones(1, np.uint8)


class Pinned(np.ndarray[Any, Any]):
    """An input that lies in pinned memory already, and needs no staging."""


class _Layout(NamedTuple):
    """The threads take pieces in turn, and after each they copy a raised flag to its place."""

    piece_bytes: int
    pieces: int
    regions: Array
    """As for `Gather`, but with offsets for addresses."""
    owners: Array
    """Whose offsets those are: the flags', the raised flag's, then each target's and its parts'."""
    shares: list[tuple[int, int, int]]
    """Each thread's arguments for `Gather.copy`."""


@functools.lru_cache(256)
def _layout(sizes: tuple[tuple[int, ...], ...], threads: int) -> _Layout:
    total = sum(map(sum, sizes))
    waves = min(max(1, total // (threads * _PIECE_BYTES)), _MOST_WAVES)
    step = 4096 * max(1, -(-total // (4096 * waves * threads)))
    pieces: list[list[tuple[int, ...]]] = [[] for _ in range(max(1, -(-total // step)))]
    owners, done = itertools.count(2), 0
    for parts in sizes:
        target, base = next(owners), done
        for size in parts:
            source, start = next(owners), done
            while length := min(start + size - done, step - done % step):
                pieces[done // step].append((target, source, done - base, done - start, length))
                done += length
    rows: list[tuple[int, ...]] = []
    shares = []
    for thread in range(min(threads, len(pieces))):
        first = len(rows)
        for number in range(thread, len(pieces), threads):
            rows += [*pieces[number], (0, 1, number, 0, 1)]
        shares.append((first, len(rows), sum(row[-1] for row in rows[first:])))
    table = np.array(rows, np.uintp).T
    regions = np.stack([table[2:4], table[[4, 4]]], axis=-1)
    return _Layout(step, len(pieces), regions, table[:2].astype(np.intp), shares)


class Copying:
    """Copies that are under way once their `jobs` are. One thread may wait for them."""

    def __init__(
        self, fills: Sequence[Fill], threads: int, then: Callable[[], object] | None = None
    ) -> None:
        sizes = tuple([tuple([part.nbytes for part in parts]) for _, parts in fills])
        self.nbytes = sum(map(sum, sizes))
        layout = self._layout = _layout(sizes, min(threads, max(1, self.nbytes // _SHARE_BYTES)))
        self._flags = bytearray(layout.pieces)
        self._arrays = [np.frombuffer(self._flags, np.uint8), _RAISED]
        for target, parts in fills:
            self._arrays += (target, *parts)
        addresses = np.array([array.ctypes.data for array in self._arrays], np.uintp)
        regions = layout.regions.copy()
        regions[..., 0] += addresses[layout.owners]
        self._gather = Gather(regions)
        self._unstarted = len(layout.shares)
        self._started, self._ended = SimpleQueue[None](), SimpleQueue[None]()
        self._then = [then] if then else []

    def jobs(self) -> list[Callable[[], None]]:
        return [partial(self._work, share) for share in self._layout.shares]

    def await_start(self) -> None:
        """Leave the GIL to the threads until they need it no more."""
        with contextlib.suppress(Empty):
            self._started.get(timeout=_WAKE_SECONDS)

    def follow(self, send: Callable[[int, int], None]) -> None:
        """Spin, and tell `send(start, stop)` which bytes have become ready."""
        sent = 0
        while (pending := self._flags.find(0)) >= 0:
            if (ready := pending * self._layout.piece_bytes) - sent >= _SEND_BYTES:
                send(sent, ready)
                sent = ready
            else:
                relax()
        send(sent, self.nbytes)

    def wait(self) -> None:
        if 0 in self._flags:
            self._ended.get()

    def _work(self, share: tuple[int, int, int]) -> None:
        self._unstarted -= 1
        if not self._unstarted:
            self._started.put(None)
        self._gather.copy(*share)
        if 0 not in self._flags:  # The first to have the GIL again speaks for all.
            self._ended.put(None)
            with contextlib.suppress(IndexError):
                self._then.pop()()


class _Crew(Workers):
    """A fixed few, each on its own cores: Linux tends to wake a brief job on the waker's core."""

    def __init__(self) -> None:
        super().__init__()
        self._inboxes = [SimpleQueue[Callable[[], object] | None]() for _ in range(_THREADS)]
        self._turns = itertools.cycle(self._inboxes)
        for number, inbox in enumerate(self._inboxes):
            inbox.put(partial(_keep_to_cores, number))
            threading.Thread(target=self._serve, args=[inbox], name="clsched", daemon=True).start()

    def start(self, job: Callable[[], object]) -> None:
        self._idle.clear()
        next(self._turns).put(job)


def _keep_to_cores(number: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[number::_THREADS])


class Copier:
    """One for each device."""

    def __init__(self, device: Device) -> None:
        self._crew = _Crew()

    def start(self, fills: Sequence[Fill], then: Callable[[], object]) -> None:
        """`then` is called on another thread, once the targets are filled."""
        self._begin(Copying(fills, _STREAM_THREADS, then))

    def fill(self, fills: Sequence[Fill], *, alone: bool = True) -> None:
        """Blocks."""
        copying = Copying(fills, _THREADS if alone else _BUSY_THREADS)
        own, *others = copying.jobs()
        for job in others:
            self._crew.start(job)
        own()
        copying.wait()

    def stage(self, fill: Fill, send: Callable[[int, int], None]) -> None:
        """Tell `send(start, stop)` of bytes as they become ready. Blocks.

        This thread copies nothing: with its caches full of a copy, each call of a driver would
        take five times as long.
        """
        copying = self._begin(Copying([fill], _THREADS))
        try:
            copying.follow(send)
        finally:
            copying.wait()

    def copies(self, arrays: Sequence[Array], *, alone: bool) -> list[Array]:
        """New contiguous arrays. Blocks."""
        if not all(array.flags.c_contiguous for array in arrays):
            return [array.copy() for array in arrays]
        if sum([array.nbytes for array in arrays]) < _HELD_BYTES:
            return [np.ndarray(a.shape, a.dtype, bytearray(a.tobytes())) for a in arrays]
        targets = [np.empty(array.shape, array.dtype) for array in arrays]
        self.fill([(t, [array]) for t, array in zip(targets, arrays, strict=True)], alone=alone)
        return targets

    def _begin(self, copying: Copying) -> Copying:
        for job in copying.jobs():
            self._crew.start(job)
        copying.await_start()
        return copying
