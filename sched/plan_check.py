"""Checks that a plan is free of races, for concrete sizes.

It shares no reasoning with the compiler: order comes from the queues and waits alone, and
overlap from the bytes that the views really cover.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Literal

import numpy as np
from attrs import define, evolve, field, frozen

from clsched.extent import Sizes
from clsched.kernel import DeviceInfo, Launch
from clsched.plan import HOST, Action, Download, HostCall, Plan, Step, Upload, device_regions
from clsched.tensor import Array, Kind, Storage, View

type Flaw = Literal[
    "malformed",
    "unflushed",
    "out of bounds",
    "race",
    "shared buffer",
    "unwritten",
    "overwritten",
    "stale",
]

_NOBODY = 0


@frozen
class Finding:
    flaw: Flaw
    message: str


def check_plan(plan: Plan, sizes: Sizes, device: DeviceInfo) -> list[Finding]:
    """All that could go wrong in some legal order of the steps. Memory grows with the tensors."""
    return [*_check_waits(plan.steps), *_Replay(plan, sizes, device).findings()]


@frozen
class Task:
    """A step, or one stage of a step that is a chain."""

    action: Action
    name: str
    after: int
    """A bit for each task that has surely ended when this one starts."""


def tasks_of(steps: Sequence[Step]) -> list[Task]:
    tasks: list[Task] = []

    def add(action: Action, name: str, awaited: Iterable[int]) -> int:
        """Returns the bits of the tasks that have ended once this one has."""
        tasks.append(Task(action, name, reduce(or_, awaited, 0)))
        return tasks[-1].after | 1 << len(tasks) - 1

    ends: dict[int, int] = {}
    tails: dict[int, int] = {}
    for index, step in enumerate(steps):
        action, name = step.action, _named(steps, index)
        awaited = [ends.get(earlier, 0) for earlier in (*step.waits, tails.get(step.queue, -1))]
        if isinstance(action, Launch) and action.stages:
            counters = evolve(action, arguments=(), reads=(), writes=action.writes[:1], stages=())
            start = add(counters, name, awaited)
            stages: dict[int, int] = {}
            for number, stage in enumerate(action.stages):
                waits = [start, *(stages.get(wait, 0) for wait in stage.waits)]
                stages[number] = add(stage.launch, f"{stage.label!r}, {number} in {name}", waits)
            ends[index] = reduce(or_, stages.values())
        else:
            ends[index] = add(action, name, awaited)
        if step.queue != HOST:
            tails[step.queue] = index
    return tasks


def _named(steps: Sequence[Step], index: int) -> str:
    step = steps[index]
    return f"step {index} ({type(step.action).__name__} of {step.label!r}, queue {step.queue})"


def _check_waits(steps: Sequence[Step]) -> Iterator[Finding]:
    for index, step in enumerate(steps):
        name = _named(steps, index)
        if isinstance(step.action, HostCall) != (step.queue == HOST):
            yield Finding("malformed", f"{name} is on the wrong side")
        for number, stage in enumerate(getattr(step.action, "stages", ())):
            if not all(0 <= wait < number for wait in stage.waits):  # It could wait for ever.
                yield Finding("malformed", f"stage {number} of {name} waits for no earlier stage")
        for wait in step.waits:
            if not 0 <= wait < index:
                yield Finding("malformed", f"{name} waits for {wait}, which is no earlier step")
            elif steps[wait].queue not in (HOST, step.queue) and not steps[wait].flush:
                yield Finding("unflushed", f"{name} waits for {_named(steps, wait)}, unflushed")
    for queue, last in {step.queue: index for index, step in enumerate(steps)}.items():
        if queue != HOST and not steps[last].flush:
            yield Finding("unflushed", f"{_named(steps, last)} ends its queue unflushed")


@frozen
class _Access:
    view: View
    writing: bool
    on_host: bool = False


def _accesses(action: Action) -> list[_Access]:
    """Writes come first: a launch may read back what it wrote."""
    if isinstance(action, Upload | Download):
        whole, down = _whole(action.storage), isinstance(action, Download)
        return [_Access(whole, True, on_host=down), _Access(whole, False, on_host=not down)]
    on_host = isinstance(action, HostCall)
    return [
        _Access(view, writing, on_host)
        for writing, views in ((True, action.writes), (False, action.reads))
        for view in views
    ]


def _whole(storage: Storage) -> View:
    return View.whole(storage, (storage.size,))


@define
class _Memory:
    """A device buffer, or the host's copy of a storage, in cells of its smallest element."""

    storages: Sequence[Storage]
    sizes: Sizes
    history: dict[int, list[tuple[Array, bool]]] = field(factory=dict)
    """For each task, the regions that it touched, and whether it wrote them."""
    touched: int = 0
    written: int = 0
    """Like `touched`, a bit for each task."""
    _cell: int = field(init=False)
    _owners: Array = field(init=False)
    """Whose element each cell holds."""

    def __attrs_post_init__(self) -> None:
        self._cell = math.gcd(*(storage.dtype.itemsize for storage in self.storages))
        cells = max(self.sizes(storage.nbytes) for storage in self.storages) // self._cell
        self._owners = np.full(cells, _NOBODY, np.min_scalar_type(len(self.storages)))

    def owner(self, storage: Storage) -> int:
        return self.storages.index(storage) + 1

    def region(self, view: View) -> Array:
        cells = view.dtype.itemsize // self._cell
        width = cells * self._owners.itemsize
        strides = [self.sizes(stride) * width for stride in view.strides]
        shape = [self.sizes(n) if step else 1 for n, step in zip(view.shape, strides, strict=True)]
        return np.ndarray(
            (*shape, cells),
            self._owners.dtype,
            self._owners,
            self.sizes(view.offset) * width,
            (*strides, self._owners.itemsize),
        )

    def fill(self, storage: Storage) -> None:
        self._owners[:] = self.owner(storage)


class _Replay:
    """Follows the tasks in the plan's order. Where nothing races, every order gives the same."""

    def __init__(self, plan: Plan, sizes: Sizes, device: DeviceInfo) -> None:
        self.plan, self.sizes, self.device = plan, sizes, device
        self.tasks = tasks_of(plan.steps)
        self.hosted: dict[Storage, _Memory] = {}
        self.buffers: dict[Storage, _Memory] = {}
        self.downloaded: set[Storage] = set()
        for storages in plan.buffers:
            self.buffers |= dict.fromkeys(storages, _Memory(storages, sizes))
            if storages[0].kind is Kind.ZEROED:
                self.buffers[storages[0]].fill(storages[0])
        outputs = [view.storage for view in plan.outputs.values()]
        inputs = [storage for pieces in plan.inputs.values() for storage in pieces]
        self.brought = {s for s in (*inputs, *outputs) if s not in self.buffers}
        self.buffers |= {storage: _Memory([storage], sizes) for storage in self.brought}
        for storage in inputs:
            self._memory(storage, on_host=True).fill(storage)
            if storage in self.brought:
                self.buffers[storage].fill(storage)

    def findings(self) -> Iterator[Finding]:
        yield from self._check_buffers()
        for index, task in enumerate(self.tasks):
            yield from self._check_action(task.action, task.name)
            for access in _accesses(task.action):
                yield from self._touch(index, access)
            if isinstance(task.action, Download):
                self.downloaded.add(task.action.storage)
        yield from self._check_nests()
        yield from self._check_results()

    def _memory(self, storage: Storage, *, on_host: bool) -> _Memory:
        if on_host and storage not in self.hosted:
            self.hosted[storage] = _Memory([storage], self.sizes)
        return (self.hosted if on_host else self.buffers)[storage]

    def _check_buffers(self) -> Iterator[Finding]:
        placed = [storage for storages in self.plan.buffers for storage in storages]
        if len(set(placed)) < len(placed):
            yield Finding("malformed", "a storage lies in two buffers")
        for storages in self.plan.buffers:
            if len(storages) > 1 and any(s.kind is not Kind.SCRATCH for s in storages):
                yield Finding("malformed", "only scratch storages may share a buffer")
        for maker in self.plan.weights.values():
            if isinstance(maker, Launch):
                yield from self._check_action(maker, f"the weight of {maker.family}")

    def _check_nests(self) -> Iterator[Finding]:
        """A buffer and one inside it: of any two of their storages, one must end first."""
        users: dict[Storage, list[int]] = {}
        for index, task in enumerate(self.tasks):
            for view in device_regions(task.action):
                users.setdefault(view.storage, []).append(index)

        def precedes(early: Storage, late: Storage) -> bool:
            return all(self.tasks[b].after >> a & 1 for a in users[early] for b in users[late])

        for host, guests in self.plan.nests.items():
            inside = [storage for guest in guests for storage in self.plan.buffers[guest]]
            for outer, inner in itertools.product(self.plan.buffers[host], inside):
                if not (precedes(outer, inner) or precedes(inner, outer)):
                    names = (self.tasks[users[storage][0]].name for storage in (outer, inner))
                    yield Finding("race", "{} and {} use nested buffers at once".format(*names))

    def _check_action(self, action: Action, name: str) -> Iterator[Finding]:
        views = [access.view for access in _accesses(action)]
        if not all(map(self._in_bounds, views)):
            yield Finding("out of bounds", f"{name} has a view that leaves its storage")
        if any(v.storage.kind is Kind.WEIGHT and v.storage not in self.plan.weights for v in views):
            yield Finding("unwritten", f"{name} uses a weight that nothing fills")
        if isinstance(action, Launch):
            bound = {argument for argument in action.arguments if isinstance(argument, Storage)}
            if bound - {view.storage for view in views}:
                yield Finding("malformed", f"{name} takes a storage that it does not declare")
        if not isinstance(action, HostCall):
            work = action.tiles if isinstance(action, Launch) else action.storage.size
            if self.sizes(work) < 1:
                yield Finding("malformed", f"{name} is empty")

    def _in_bounds(self, view: View) -> bool:
        axes = zip(view.shape, view.strides, strict=True)
        spans = [(self.sizes(extent) - 1) * self.sizes(stride) for extent, stride in axes]
        first = self.sizes(view.offset) + sum(span for span in spans if span < 0)
        last = self.sizes(view.offset) + sum(span for span in spans if span > 0)
        if view.storage.kind is Kind.COUNTING or self.sizes(view.size) == 0:
            return True
        return first >= 0 and last < self.sizes(view.storage.size)

    def _touch(self, index: int, access: _Access) -> Iterator[Finding]:
        view, storage = access.view, access.view.storage
        name = self.tasks[index].name
        if storage.kind in (Kind.WEIGHT, Kind.COUNTING):
            if access.writing or access.on_host:
                yield Finding("malformed", f"{name} needs a request's own storage, not a weight")
            return
        if not access.on_host and storage not in self.buffers:
            yield Finding("malformed", f"{name} uses a storage that lies in no buffer")
            return
        if self.sizes(view.size) == 0 or not self._in_bounds(view):
            return
        memory = self._memory(storage, on_host=access.on_host)
        region = memory.region(view)
        yield from self._check_order(index, access, memory, region)
        memory.history.setdefault(index, []).append((region, access.writing))
        memory.touched |= 1 << index
        if not access.writing:
            yield from _check_contents(region, memory.owner(storage), f"{name} reads")
            return
        memory.written |= 1 << index
        region[...] = memory.owner(storage)
        if storage in self.downloaded and not access.on_host:
            yield Finding("stale", f"{name} writes a storage after its download")

    def _check_order(
        self, index: int, access: _Access, memory: _Memory, region: Array
    ) -> Iterator[Finding]:
        rivals = memory.touched if access.writing else memory.written
        rivals &= ~(self.tasks[index].after | 1 << index)
        while rivals:
            other = rivals.bit_length() - 1
            rivals ^= 1 << other
            pair = f"{self.tasks[other].name} and {self.tasks[index].name}"
            if any(
                (writing or access.writing) and np.shares_memory(region, theirs)
                for theirs, writing in memory.history[other]
            ):
                side = "host" if access.on_host else "device"
                yield Finding("race", f"{pair} race for the same bytes on the {side}")
            elif not access.on_host and not self.device.concurrent_writes:
                yield Finding("shared buffer", f"{pair} use one buffer at once, and one writes")

    def _check_results(self) -> Iterator[Finding]:
        results = {f"the output {name!r}": view for name, view in self.plan.outputs.items()}
        if self.plan.faults:
            results["the checks' result"] = _whole(self.plan.faults)
        for name, view in results.items():
            if not self._in_bounds(view):
                yield Finding("out of bounds", f"{name} leaves its storage")
            elif self.sizes(view.size):
                stays = view.storage in self.brought and self.buffers[view.storage].written
                memory = self._memory(view.storage, on_host=not stays)
                owner = memory.owner(view.storage)
                yield from _check_contents(memory.region(view), owner, f"{name} holds")


def _check_contents(region: Array, owner: int, subject: str) -> Iterator[Finding]:
    foreign = region != owner
    if foreign.any():
        if np.any(region[foreign] == _NOBODY):
            yield Finding("unwritten", f"{subject} elements that nothing wrote")
        else:
            yield Finding("overwritten", f"{subject} elements that belong to another storage")
