"""Derives which steps must wait for which, from what they read and write."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from attrs import define, evolve, field

from clsched.kernel import DeviceInfo
from clsched.plan import HOST, Download, HostCall, Step, Upload, device_reads, device_writes
from clsched.tensor import Kind, Storage, View

type Clock = dict[int, int]
"""For each queue, the last step that has surely ended when some step starts."""


@define
class _Region:
    """Who has touched a storage, or one piece of it."""

    readers: list[int] = field(factory=list)
    writers: list[int] = field(factory=list)
    pieces: dict[object, dict[int, _Region]] = field(factory=dict)

    def within(self) -> Iterator[_Region]:
        stack = [self]
        while stack:
            yield (region := stack.pop())
            stack.extend(piece for split in region.pieces.values() for piece in split.values())

    def locate(self, part: Sequence[tuple[object, int]]) -> tuple[_Region, list[_Region]]:
        """The region at a path, and all that may overlap it."""
        region, overlapping = self, []
        for whole, index in part:
            overlapping.append(region)
            for other, split in region.pieces.items():
                if other is not whole:
                    overlapping += [inner for piece in split.values() for inner in piece.within()]
            region = region.pieces.setdefault(whole, {}).setdefault(index, _Region())
        return region, [*overlapping, *region.within()]


def dependencies(steps: Sequence[Step], device: DeviceInfo) -> list[set[int]]:
    """For each step, the earlier ones that it conflicts with."""
    regions: defaultdict[Storage, _Region] = defaultdict(_Region)
    host_writers: dict[Storage, int] = {}
    result = []

    def touch(view: View, index: int, *, writing: bool) -> Iterator[int]:
        if view.storage.kind is Kind.WEIGHT:
            return
        part = view.part if device.concurrent_writes else ()
        region, overlapping = regions[view.storage].locate(part)
        for other in overlapping:
            yield from other.writers
            if writing:
                yield from other.readers
        if writing:  # Whoever conflicts with those also conflicts with this one.
            region.readers, region.writers = [], [index]
        else:
            region.readers.append(index)

    for index, step in enumerate(steps):
        action = step.action
        needs = {n for view in device_reads(action) for n in touch(view, index, writing=False)}
        needs |= {n for view in device_writes(action) for n in touch(view, index, writing=True)}
        taken = [action.storage] if isinstance(action, Upload) else []
        if isinstance(action, HostCall):
            taken = [view.storage for view in action.reads]
            host_writers.update((view.storage, index) for view in action.writes)
        elif isinstance(action, Download):
            host_writers[action.storage] = index
        needs |= {host_writers[storage] for storage in taken if storage in host_writers}
        result.append(needs - {index})
    return result


def add_waits(steps: Sequence[Step], needs: Sequence[set[int]]) -> tuple[list[Step], list[Clock]]:
    """Give each step the waits that its queue's order and earlier waits do not imply."""
    clocks: list[Clock] = []
    tails: dict[int, int] = {}
    waits: list[list[int]] = []

    def follow(clock: Clock, earlier: int) -> None:
        for queue, last in (*clocks[earlier].items(), (steps[earlier].queue, earlier)):
            if queue != HOST:
                clock[queue] = max(clock.get(queue, -1), last)

    for index, step in enumerate(steps):
        clock: Clock = {}
        if step.queue in tails:
            follow(clock, tails[step.queue])
        waits.append([])
        for need in sorted(needs[index], reverse=True):
            if clock.get(steps[need].queue, -1) < need:
                waits[index].append(need)
                follow(clock, need)
        clocks.append(clock)
        if step.queue != HOST:
            tails[step.queue] = index
    awaited = {need for each in waits for need in each} | set(tails.values())
    return [
        evolve(step, waits=tuple(waits[index]), flush=index in awaited and step.queue != HOST)
        for index, step in enumerate(steps)
    ], clocks
