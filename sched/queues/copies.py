"""Large copies on the host, shared out among threads."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np

from clsched.device import Device
from clsched.device.workers import CORES, Workers
from clsched.tensor import Array

_Pair: TypeAlias = tuple[Array, Array]

_THREADS = min(4, CORES)
"""With more, what was just copied lies in more cores' caches, from where a GPU reads it slowly."""
_PIECE_BYTES = 2 << 20
"""Each piece costs a turn at the GIL."""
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
        total, offset = sum(part.nbytes for part in parts), 0
        least = min(_PIECE_BYTES, total // _THREADS) * 3 // 4
        shares: list[tuple[int, list[_Pair]]] = []
        for part in parts:
            for target, source in _pieces(staging[offset : offset + part.nbytes], raw(part), total):
                if not shares or offset - shares[-1][0] >= least:
                    shares.append((offset, []))
                shares[-1][1].append((target, source))
                offset += source.size

        def stage(share: tuple[int, list[_Pair]]) -> None:
            start, pieces = share
            _copy(pieces)
            send(start, start + sum(source.size for _, source in pieces))

        self._crew.map(stage, shares, _THREADS)

    def copy(self, pairs: Sequence[_Pair]) -> None:
        """Fill each contiguous target from its source."""
        total = sum([target.nbytes for target, _ in pairs])
        threads = _THREADS if total >= _SHARED_BYTES else 1
        pieces: list[_Pair] = []
        for target, source in pairs:
            flat = source.flags.c_contiguous
            if flat and target.nbytes < _HELD_BYTES:
                raw(target).data[:] = raw(source).data
            elif flat and target.nbytes * threads > total:
                pieces += _pieces(raw(target), raw(source), total)
            else:
                pieces.append((target, source))
        threads = min(threads, len(pieces))
        self._crew.map(_copy, [pieces[n::threads] for n in range(threads)], threads)


def _pieces(target: Array, source: Array, total: int) -> Iterator[_Pair]:
    """Of equal size, such that `total` bytes make whole waves of one for each thread."""
    waves = max(1, round(total / (_THREADS * _PIECE_BYTES)))
    count = max(1, round(source.size * waves * _THREADS / max(total, 1)))
    step = 64 * max(1, -(-source.size // (64 * count)))
    return ((target[at : at + step], source[at : at + step]) for at in range(0, source.size, step))


def _copy(pieces: Sequence[_Pair]) -> None:
    for target, source in pieces:
        target[...] = source
