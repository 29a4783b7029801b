"""Large copies on the host, shared out among threads."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from clsched.device import Device
from clsched.device.workers import CORES, Workers
from clsched.tensor import Array

_THREADS = min(6, CORES)
"""More would add no memory bandwidth, and each piece costs a turn at the GIL."""
_PIECE_BYTES = 4 << 20
_SHARED_BYTES = 1 << 20
"""Less is copied sooner than a thread wakes."""
_HELD_BYTES = 64 << 10
"""Less is copied sooner than the GIL comes back from a busy event loop."""


class Pinned(np.ndarray[Any, Any]):
    """An input that lies in pinned memory already, and needs no staging."""


def raw(array: Array) -> Array:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


class _Crew(Workers):
    """A fixed few, each on its own cores: Linux tends to wake a brief job on the waker's core."""

    def __init__(self) -> None:
        super().__init__()
        self._inboxes = [SimpleQueue[Callable[[], object] | None]() for _ in range(_THREADS - 1)]
        self._turns = itertools.cycle(self._inboxes)
        for number, inbox in enumerate(self._inboxes):
            inbox.put(partial(_keep_to_cores, number))
            threading.Thread(target=self._serve, args=[inbox], name="clsched", daemon=True).start()

    def start(self, job: Callable[[], object]) -> None:
        self._idle.clear()
        next(self._turns).put(job)


def _keep_to_cores(number: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[number :: _THREADS - 1])


class Copier:
    """One for each device. Its methods block."""

    def __init__(self, device: Device) -> None:
        self._crew = _Crew()

    def stage(
        self, parts: Sequence[Array], staging: Array, send: Callable[[int, int], None]
    ) -> None:
        """Lay the parts end to end. `send(start, stop)` is told which bytes are ready."""
        pieces, offset = list[tuple[Array, Array]](), 0
        total = sum(part.nbytes for part in parts)
        for part in parts:
            pieces += _pieces(staging[offset : offset + part.nbytes], raw(part), total)
            offset += part.nbytes
        edges = [0, *itertools.accumulate(target.size for target, _ in pieces)]
        # Sending a piece at a time would cost more than it overlaps.
        waves = [range(n, min(n + _THREADS, len(pieces))) for n in range(0, len(pieces), _THREADS)]
        ended = [itertools.count(1) for _ in waves]

        def stage(index: int) -> None:
            _copy(pieces[index])
            if next(ended[index // _THREADS]) == len(wave := waves[index // _THREADS]):
                send(edges[wave.start], edges[wave.stop])

        self._crew.map(stage, range(len(pieces)), _THREADS)

    def copy(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Fill each contiguous target from its source."""
        total = sum(target.nbytes for target, _ in pairs)
        pieces: list[tuple[Array, Array]] = []
        for target, source in pairs:
            if not source.flags.c_contiguous:
                pieces.append((target, source))
            elif target.nbytes < _HELD_BYTES:
                raw(target).data[:] = raw(source).data
            else:
                pieces += _pieces(raw(target), raw(source), total)
        self._crew.map(_copy, pieces, _THREADS if total >= _SHARED_BYTES else 1)


def _pieces(target: Array, source: Array, total: int) -> Iterator[tuple[Array, Array]]:
    """Of equal size, such that `total` bytes make whole waves of one for each thread."""
    waves = max(1, round(total / (_THREADS * _PIECE_BYTES)))
    count = max(1, round(source.size * waves * _THREADS / max(total, 1)))
    step = 64 * max(1, -(-source.size // (64 * count)))
    return ((target[at : at + step], source[at : at + step]) for at in range(0, source.size, step))


def _copy(pair: tuple[Array, Array]) -> None:
    pair[0][...] = pair[1]
