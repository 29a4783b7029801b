"""Large copies on the host, in pieces for several threads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from clsched.device.workers import CORES, Workers
from clsched.queues.script import LARGE_BYTES
from clsched.tensor import Array

COPY_THREADS = min(8, CORES)
"""More would add no memory bandwidth."""
_PIECE_BYTES = 1 << 20


class Pinned(np.ndarray[Any, Any]):
    """An input that lies in pinned memory already, and needs no staging."""


def raw(array: Array) -> Array:
    """The bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def pieces(parts: Iterable[Array]) -> Iterator[tuple[int, Array]]:
    """The bytes of contiguous arrays laid end to end, with each piece's offset."""
    offset = 0
    for part in map(raw, parts):
        for start in range(0, part.size, _PIECE_BYTES):
            yield offset + start, part[start : start + _PIECE_BYTES]
        offset += part.size


def copy_all(pairs: Sequence[tuple[Array, Array]], workers: Workers) -> None:
    """Fill each contiguous target from its source. Blocks."""
    if sum(target.nbytes for target, _ in pairs) < LARGE_BYTES:
        for target, source in pairs:
            target[...] = source
        return
    jobs: list[tuple[Array, Array]] = []
    for target, source in pairs:
        if source.flags.c_contiguous:
            flat = raw(target)
            jobs += [(flat[at : at + piece.size], piece) for at, piece in pieces([source])]
        else:
            jobs.append((target, source))
    workers.map(lambda job: np.copyto(*job), jobs, COPY_THREADS)
