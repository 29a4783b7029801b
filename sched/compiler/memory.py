"""Lets storages share buffers where the schedule already keeps them apart in time.

Sharing adds no wait, so it never serialises branches, and it holds for any sizes.
"""

import bisect
from collections.abc import Collection, Sequence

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
                life = lives.setdefault(view.storage, _Life(view.storage, index, {}, {}))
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

    shared: list[list[_Life]] = []
    scratch = [life for life in lives.values() if life.storage.kind is Kind.SCRATCH]
    for life in sorted(scratch, key=lambda life: -typical(life.storage.nbytes)):
        if not any(take_turn(turns, life) for turns in reversed(shared[-_TRIED:])):
            shared.append([life])
    private = [(storage,) for storage in lives if storage.kind is Kind.ZEROED]
    return (*(tuple(life.storage for life in turns) for turns in shared), *private)
