"""Large copies on the host, shared out among threads."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clsched.device import Device
from clsched.device.workers import CORES
from clsched.outcome import checkpoint, current_loop
from clsched.queues import hands
from clsched.tensor import Array

type Fill = tuple[Array, Sequence[Array]]
"""A target, and the parts to lay end to end in it. All are contiguous."""
type _Row = tuple[int, int, int, int, int]
"""A copy: which array is its target and where in it, the same for its source, and its bytes."""

_THREADS = min(8, CORES)
"""A request gets no faster with more."""
_MOST_HANDS = min(2 * _THREADS, CORES)
BRIEF_BYTES = _THREADS * (8 << 20)
"""So much is copied in about a millisecond."""
_SHARE_BYTES = 768 << 10
"""Less is copied sooner than a thread wakes."""
_CHUNK_BYTES = 1 << 20
_MOST_WAVES = 8
_HELD_BYTES = 256 << 10
"""Less is copied sooner than the GIL comes back from a busy event loop."""
_RAISED = np.ones(1, np.uint8)


class Pinned(np.ndarray[Any, Any]):
    """An input that lies in pinned memory already, and needs no staging."""


def is_pinned(parts: Sequence[Array]) -> bool:
    return len(parts) == 1 and type(parts[0]) is Pinned


@functools.lru_cache(256)
def _shares(
    sizes: tuple[tuple[int, ...], ...], threads: int, waves: int
) -> tuple[int, int, list[list[_Row]]]:
    """The bytes of a chunk, how many there are, and each thread's copies.

    Threads take chunks in turn, and raise a flag after each. Array 0 holds the flags and array 1
    a raised one. Then come each target and its parts.
    """
    total = sum(map(sum, sizes))
    step = 4096 * max(1, -(-total // (4096 * waves * threads)))
    chunks: list[list[_Row]] = [[] for _ in range(-(-total // step))]
    arrays, done = itertools.count(2), 0
    for parts in sizes:
        target, base = next(arrays), done
        for size in parts:
            source, start = next(arrays), done
            while length := min(start + size - done, step - done % step):
                chunks[done // step].append((target, done - base, source, done - start, length))
                done += length
    for number, chunk in enumerate(chunks):
        chunk.append((0, number, 1, 0, 1))
    shares = [[*itertools.chain(*chunks[n::threads])] for n in range(min(threads, len(chunks)))]
    return step, len(chunks), shares


class Copying:
    """Copies that are under way. One thread at a time may use it, and must `wait` in the end."""

    def __init__(self, copier: Copier, fills: Sequence[Fill], *, in_chunks: bool) -> None:
        sizes = tuple([tuple([part.nbytes for part in parts]) for _, parts in fills])
        self.nbytes = sum(map(sum, sizes))
        if any(sum(each) > target.nbytes for each, (target, _) in zip(sizes, fills, strict=True)):
            raise ValueError("the parts are larger than their target")
        self._idle = copier.idle
        self._hands = copier.hire(self.nbytes // _SHARE_BYTES)
        waves = self.nbytes // (len(self._hands) * _CHUNK_BYTES) if in_chunks else 1
        waves = min(max(waves, 1), _MOST_WAVES)
        waves += -waves % len(fills) if in_chunks else 0  # Equal targets then end with a wave.
        shares = _shares(sizes, len(self._hands), waves)
        self._chunk_bytes, chunks, lists = shares
        self._flags = bytearray(chunks)
        arrays = [np.frombuffer(self._flags, np.uint8), _RAISED]
        for target, parts in fills:
            arrays += (target, *parts)
        at = [array.ctypes.data for array in arrays]
        for hand, rows in zip(self._hands, lists, strict=False):
            hand.held = arrays
            hand.give([(at[t] + to, at[s] + start, n) for t, to, s, start, n in rows])

    def follow(self, start: int, stop: int, send: Callable[[int, int], None]) -> None:
        """Spin, and tell `send` of each stretch of these bytes that is ready, counted from `start`.

        This thread copies nothing: with its caches full of a copy, each call of a driver would
        take five times as long.
        """
        sent = start
        while sent < stop:
            pending = self._flags.find(0)
            if (ready := stop if pending < 0 else min(stop, pending * self._chunk_bytes)) > sent:
                send(sent - start, ready - start)
                sent = ready
            else:
                hands.relax()
        if stop == self.nbytes:
            self.wait()

    async def polled(self) -> None:
        """For brief copies, where being woken by a thread would take nearly as long as they do."""
        loop = current_loop()
        try:
            while 0 in self._flags:
                hands.relax()
                await checkpoint(loop)
        finally:
            self.wait()

    def wait(self) -> None:
        while (pending := self._flags.find(0)) >= 0:
            self._hands[pending % len(self._hands)].doze()
        while self._hands:
            hand = self._hands.pop()
            hand.held = self._flags  # It may not have left the last copy yet.
            self._idle.append(hand)


class Copier:
    """One for each device."""

    def __init__(self, device: Device) -> None:
        self.idle: list[hands.Hand] = []
        self._hired = 0

    def hire(self, wanted: int) -> list[hands.Hand]:
        """At least one, however many are at work for others."""
        hired: list[hands.Hand] = []
        for _ in range(min(max(wanted, 1), _THREADS)):
            try:
                hired.append(self.idle.pop())
            except IndexError:
                if hired and self._hired >= _MOST_HANDS:
                    break
                self._hired += 1
                hired.append(hands.NewHand(_cores_of(self._hired)))
        return hired

    def start(self, fills: Sequence[Fill], *, in_chunks: bool = False) -> Copying:
        """`in_chunks` has the leading bytes ready early, for a caller who will `follow`."""
        return Copying(self, fills, in_chunks=in_chunks)

    def fill(self, fills: Sequence[Fill]) -> None:
        """Blocks."""
        self.start(fills).wait()

    def copies(self, arrays: Sequence[Array]) -> list[Array]:
        """New contiguous arrays. Blocks."""
        if not all(array.flags.c_contiguous for array in arrays):
            return [array.copy() for array in arrays]
        if sum([array.nbytes for array in arrays]) < _HELD_BYTES:
            return [np.ndarray(a.shape, a.dtype, bytearray(a.tobytes())) for a in arrays]
        targets = [np.empty(array.shape, array.dtype) for array in arrays]
        self.fill([(target, [array]) for target, array in zip(targets, arrays, strict=True)])
        return targets


def _cores_of(number: int) -> list[int]:
    """Each hand has its own, since Linux tends to wake a brief job on the waker's core."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores[number % _THREADS :: _THREADS]
