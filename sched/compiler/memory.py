"""Lets storages share buffers where the schedule already keeps them apart in time.

Sharing adds no wait, so it never serialises branches, and it holds for any sizes.
"""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from attrs import define

from clsched.compiler.hazards import Clock
from clsched.extent import typical
from clsched.plan import Step, allocations, device_regions
from clsched.tensor import Kind, Storage

_TRIED = 48
"""How many buffers a storage is offered, which keeps huge graphs close to linear."""
_NESTING = 0.9
"""Sub-buffers are only used where they cut the bytes to this share."""
_HOST_SIZES = 3


@define
class _Life:
    storage: Storage
    nbytes: int
    start: int
    before: Clock
    """For each queue, the last step that has ended before any touches the storage."""
    lasts: dict[int, int]
    """For each queue, the last step that touches it."""


type _Turns = list[_Life]


class _Packing(NamedTuple):
    buffers: list[_Turns]
    nests: dict[int, tuple[int, ...]]

    def nbytes(self) -> int:
        return sum(allocations([*map(_largest, self.buffers)], self.nests).values())


def share_buffers(
    steps: Sequence[Step], clocks: Sequence[Clock], brought: Collection[Storage], *, nest: bool
) -> tuple[tuple[tuple[Storage, ...], ...], dict[int, tuple[int, ...]]]:
    """A plan's `buffers` and `nests`."""
    lives: dict[Storage, _Life] = {}
    for index, (step, clock) in enumerate(zip(steps, clocks, strict=True)):
        for storage in (view.storage for view in device_regions(step.action)):
            if storage.kind is not Kind.WEIGHT and storage not in brought:
                if storage not in lives:
                    lives[storage] = _Life(storage, typical(storage.nbytes), index, clock, {})
                life = lives[storage]
                if step.queue not in life.lasts:
                    life.before = {q: min(n, clock.get(q, -1)) for q, n in life.before.items()}
                life.lasts[step.queue] = index

    scratch = [life for life in lives.values() if life.storage.kind is Kind.SCRATCH]
    flat = _Packing(_tightest(scratch), {})
    sizes = sorted({life.nbytes for life in scratch}, reverse=True)[: _HOST_SIZES if nest else 0]
    nested = min((_nested(scratch, n) for n in sizes), key=_Packing.nbytes, default=flat)
    buffers, nests = nested if nested.nbytes() < _NESTING * flat.nbytes() else flat
    private = [(storage,) for storage in lives if storage.kind is Kind.ZEROED]
    return (*(tuple(life.storage for life in turns) for turns in buffers), *private), nests


def _tightest(lives: Sequence[_Life]) -> list[_Turns]:
    orders: list[Callable[[_Life], int]] = [lambda life: -life.nbytes, lambda life: life.start]
    packings = (_packed(sorted(lives, key=order)) for order in orders)
    return min(packings, key=lambda buffers: sum(map(_largest, buffers)))


def _nested(lives: Sequence[_Life], large: int) -> _Packing:
    """Storages of `large` bytes or more get buffers of their own, with others' inside."""
    hosts = _packed(life for life in lives if life.nbytes >= large)
    guests: list[list[_Turns]] = [[] for _ in hosts]
    room = [_largest(turns) for turns in hosts]
    outside: list[_Life] = []
    for life in sorted((x for x in lives if x.nbytes < large), key=lambda life: -life.nbytes):
        free = [n for n, turns in enumerate(hosts[:_TRIED]) if _fits(turns, life)]
        if any(_take_turn(turns, life) for n in free for turns in guests[n][-_TRIED:]):
            continue
        if (host := next((n for n in free if 2 * room[n] >= life.nbytes), None)) is None:
            outside.append(life)
        else:
            guests[host].append([life])
            room[host] -= life.nbytes
    buffers, nests = [*hosts, *_packed(outside)], {}
    for host, each in enumerate(guests):
        if each:
            nests[host] = tuple(range(len(buffers), len(buffers) + len(each)))
            buffers += each
    return _Packing(buffers, nests)


def _packed(lives: Iterable[_Life]) -> list[_Turns]:
    """Each storage takes the buffer that must grow least for it, and of those the smallest."""
    buffers: list[_Turns] = []
    sizes: list[int] = []
    for life in lives:
        offered = range(max(0, len(buffers) - _TRIED), len(buffers))
        for n in sorted(offered, key=lambda n: (max(0, life.nbytes - sizes[n]), sizes[n])):
            if _take_turn(buffers[n], life):
                sizes[n] = max(sizes[n], life.nbytes)
                break
        else:
            buffers.append([life])
            sizes.append(life.nbytes)
    return buffers


def _take_turn(turns: _Turns, life: _Life) -> bool:
    if fits := _fits(turns, life):
        bisect.insort(turns, life, key=lambda turn: turn.start)
    return fits


def _fits(turns: _Turns, life: _Life) -> bool:
    # Turns are totally ordered, so only the neighbours matter.
    at = bisect.bisect(turns, life.start, key=lambda turn: turn.start)
    return (not at or _precedes(turns[at - 1], life)) and (
        at == len(turns) or _precedes(life, turns[at])
    )


def _precedes(early: _Life, late: _Life) -> bool:
    return all(late.before.get(queue, -1) >= last for queue, last in early.lasts.items())


def _largest(turns: _Turns) -> int:
    return max(life.nbytes for life in turns)
