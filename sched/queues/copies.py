"""Large copies on the host, in pieces for several threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from clsched.device import Device
from clsched.device.workers import CORES, Workers
from clsched.queues.script import LARGE_BYTES
from clsched.tensor import Array

_THREADS = min(8, CORES)
"""More would add no memory bandwidth."""
_PIECE_BYTES = 640 << 10
_ROUND_PIECES = 8


class Pinned(np.ndarray[Any, Any]):
    """An input that lies in pinned memory already, and needs no staging."""


def raw(array: Array) -> Array:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


class Stager:
    """One for each device. Inputs take turns, so that the first reaches the device soonest."""

    def __init__(self, device: Device) -> None:
        self._workers = device.workers
        self._turn = threading.Lock()

    def stage(
        self, parts: Sequence[Array], staging: Array, send: Callable[[int, int], None]
    ) -> None:
        """Lay the parts end to end. `send(start, stop)` is told which bytes are ready."""
        pairs, offset = [], 0
        for part in parts:
            pairs += _pieces(staging[offset : offset + part.nbytes], raw(part))
            offset += part.nbytes
        sent = 0
        with self._turn:
            for first in range(0, len(pairs), _ROUND_PIECES):
                pieces = pairs[first : first + _ROUND_PIECES]
                self._workers.map(_copy, pieces, _THREADS)
                start, sent = sent, sent + sum(target.size for target, _ in pieces)
                send(start, sent)


def copy_all(pairs: Sequence[tuple[Array, Array]], workers: Workers) -> None:
    """Fill each target from its source. Blocks."""
    total = sum(target.nbytes for target, _ in pairs)
    if total < LARGE_BYTES // 2:
        for target, source in pairs:
            target[...] = source
        return
    jobs: list[tuple[Array, Array]] = []
    for target, source in pairs:
        flat = source.flags.c_contiguous and target.flags.c_contiguous
        jobs += _pieces(raw(target), raw(source)) if flat else [(target, source)]
    workers.map(_copy, jobs, min(_THREADS, 2 * total // _PIECE_BYTES))


def _pieces(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    """Of about equal size, and whole cache lines."""
    count = max(1, -(-source.size // _PIECE_BYTES))
    step = 64 * max(1, -(-source.size // (64 * count)))
    return ((target[at : at + step], source[at : at + step]) for at in range(0, source.size, step))


def _copy(pair: tuple[Array, Array]) -> None:
    pair[0][...] = pair[1]
