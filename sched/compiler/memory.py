"""Lets storages share buffers where the schedule already keeps them apart in time.

Sharing adds no wait, so it never serialises branches, and it holds for any sizes.
"""

import bisect
from collections.abc import Callable, Collection, Sequence

from attrs import define

from clsched.compiler.hazards import Clock
from clsched.extent import typical
from clsched.plan import Step, device_regions
from clsched.tensor import Kind, Storage

_TRIED = 48
"""How many buffers a storage is offered, which keeps huge graphs close to linear."""


@define
class _Life:
    """The first and the last step that touch a storage, on each queue."""

    storage: Storage
    nbytes: int
    start: int
    firsts: dict[int, int]
    lasts: dict[int, int]


def share_buffers(
    steps: Sequence[Step], clocks: Sequence[Clock], brought: Collection[Storage]
) -> tuple[tuple[Storage, ...], ...]:
    lives: dict[Storage, _Life] = {}
    for index, step in enumerate(steps):
        for view in device_regions(step.action):
            if view.storage.kind is not Kind.WEIGHT and view.storage not in brought:
                life = lives.setdefault(
                    view.storage, _Life(view.storage, typical(view.storage.nbytes), index, {}, {})
                )
                life.firsts.setdefault(step.queue, index)
                life.lasts[step.queue] = index

    def precedes(early: _Life, late: _Life) -> bool:
        return all(
            clocks[first].get(queue, -1) >= last
            for first in late.firsts.values()
            for queue, last in early.lasts.items()
        )

    def take_turn(turns: list[_Life], life: _Life) -> bool:
        # Turns are totally ordered, so only the neighbours matter.
        at = bisect.bisect(turns, life.start, key=lambda turn: turn.start)
        if (at and not precedes(turns[at - 1], life)) or (
            at < len(turns) and not precedes(life, turns[at])
        ):
            return False
        turns.insert(at, life)
        return True

    def packed(order: Callable[[_Life], int]) -> list[list[_Life]]:
        """Each storage takes the buffer that must grow least for it, and of those the smallest."""
        buffers: list[list[_Life]] = []
        sizes: list[int] = []
        for life in sorted(scratch, key=order):
            offered = range(max(0, len(buffers) - _TRIED), len(buffers))
            for n in sorted(offered, key=lambda n: (max(0, life.nbytes - sizes[n]), sizes[n])):
                if take_turn(buffers[n], life):
                    sizes[n] = max(sizes[n], life.nbytes)
                    break
            else:
                buffers.append([life])
                sizes.append(life.nbytes)
        return buffers

    scratch = [life for life in lives.values() if life.storage.kind is Kind.SCRATCH]
    shared = min(
        map(packed, (lambda life: -life.nbytes, lambda life: life.start, lambda life: -life.start)),
        key=lambda buffers: sum(max(life.nbytes for life in turns) for turns in buffers),
    )
    private = [(storage,) for storage in lives if storage.kind is Kind.ZEROED]
    return (*(tuple(life.storage for life in turns) for turns in shared), *private)
