"""What replaying a plan needs that is the same for every request."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from attrs import frozen

from clsched.device import Device
from clsched.device.program import Program
from clsched.errors import DeviceError, InputError
from clsched.extent import Extent, Sizes, Sym, typical
from clsched.kernel import DeviceInfo, Launch
from clsched.plan import HOST, Download, HostCall, Plan, Upload
from clsched.tensor import MAX_ELEMENTS, Array, Kind, Storage

LARGE_BYTES = 2 << 20
"""Copies from this size on are made by other threads than an event loop's."""
_BRIEF_WORK = 20_000


class Segment(NamedTuple):
    """A run of steps that can be enqueued together, or one task.

    A task is a step that the host works on: a host step, or a large upload.
    """

    gates: int
    """The bits of the tasks that must end first."""
    start: int
    stop: int
    bit: int
    """A task's own bit, else 0."""


class Script:
    """A plan, prepared for a device."""

    def __init__(self, plan: Plan, info: DeviceInfo, kept: Collection[str] = ()) -> None:
        self.plan = plan
        self.info = info
        self.kept = kept
        """The outputs that stay on the device."""
        self.programs: dict[str, Program] = {}
        steps = plan.steps
        self.queues = sorted({step.queue for step in steps} - {HOST})
        self.tails = [*{s.queue: n for n, s in enumerate(steps) if s.queue != HOST}.values()]
        self.awaited = [index for index, step in enumerate(steps) if step.flush]
        self.segments = _segments(plan)
        self.launches = [step.action for step in steps if isinstance(step.action, Launch)]
        self.calls = {n: s.action for n, s in enumerate(steps) if isinstance(s.action, HostCall)}
        self.calls_user = any(call.work is None for call in self.calls.values())
        costs = (s.action.seconds(info) if isinstance(s.action, Launch) else 0.0 for s in steps)
        self.elapsed = [0.0, *itertools.accumulate(costs)]
        """The estimated device time before each step, and at the end."""
        self.seconds = self.elapsed[-1] + len(steps) * info.launch_seconds
        self.measured = self.seconds
        """How long a request takes that has the device to itself. It at most doubles at a time."""
        self.transfers = [s.action for s in steps if isinstance(s.action, Upload | Download)]
        self.weights = list(dict.fromkeys(weights_of(self.launches)))
        """Those that steps read."""
        self.integers = _distinct(
            extent
            for launch in self.launches
            for extent in (launch.tiles, *launch.arguments)
            if not isinstance(extent, Storage)
        )
        # Layers repeat their sizes, and a decoder binds new extents for each token.
        self._transfer_bytes = [transfer.storage.nbytes for transfer in self.transfers]
        self._buffer_bytes = [
            [*_distinct(storage.nbytes for storage in turns).values()] for turns in plan.buffers
        ]
        self.retired = False
        """Whether its memory is freed as soon as no request uses it."""

    def all_launches(self) -> list[Launch]:
        """Also those that make weights."""
        makers = [maker for maker in self.plan.weights.values() if isinstance(maker, Launch)]
        return [*self.launches, *makers]

    def build(self, device: Device) -> None:
        """Blocks."""
        for name, program in device.programs.get(self.all_launches(), self.info).items():
            if isinstance(program, DeviceError):
                steps = (s for s in self.plan.steps if getattr(s.action, "name", "") == name)
                label = next((step.label for step in steps), "weights")
                raise DeviceError(f"node {label!r}: {program}")
            self.programs[name] = program

    def bind(self, sizes: Sizes) -> Binding:
        """Raises `InputError` if kernels cannot index the tensors."""
        plan = self.plan
        integers = {key: sizes(extent) for key, extent in self.integers.items()}
        largest = max(map(sizes, plan.element_counts), default=0)
        if largest > MAX_ELEMENTS or any(not -(2**31) <= n < 2**31 for n in integers.values()):
            largest = max([largest, *map(abs, integers.values())])
            raise InputError(
                f"kernels would have to count to {largest:,}, and the limit for one tensor is "
                f"{MAX_ELEMENTS:,} elements"
            )
        transfers = tuple(map(sizes, self._transfer_bytes))
        return Binding(
            self,
            sizes,
            integers,
            tuple([max(map(sizes, turns)) for turns in self._buffer_bytes]),
            transfers,
            {name: tuple(map(sizes, view.shape)) for name, view in plan.outputs.items()},
            {index: self._bound_call(index, call, sizes) for index, call in self.calls.items()},
            light=sum(transfers) < LARGE_BYTES,
        )

    def _bound_call(self, index: int, call: HostCall, sizes: Sizes) -> BoundCall:
        waits = self.plan.device_waits(self.plan.steps[index])
        return BoundCall(
            partial(call.function, sizes),
            waits,
            [(view.storage, view.picker(sizes)) for view in call.reads],
            [(view.storage, sizes(view.storage.size)) for view in call.writes],
            brief=call.work is not None and sizes(call.work) <= _BRIEF_WORK and not waits,
        )


class BoundCall(NamedTuple):
    """A host step with one request's extents."""

    function: Callable[..., Any]
    device_waits: list[int]
    reads: list[tuple[Storage, Callable[[Array], Array]]]
    writes: list[tuple[Storage, int]]
    """Each with its number of elements."""
    brief: bool
    """Whether it takes less time than handing it to a thread."""


@frozen(eq=False)
class Binding:
    """A script with one request's extents."""

    script: Script
    sizes: Sizes
    integers: Mapping[object, int]
    """The values of `Script.integers`."""
    buffer_bytes: tuple[int, ...]
    transfer_bytes: tuple[int, ...]
    output_shapes: Mapping[str, tuple[int, ...]]
    calls: Mapping[int, BoundCall]
    light: bool
    """Whether an event loop can make all its copies."""


def extent_key(extent: Extent) -> object:
    """Comparing two `Sym`s would add a guard."""
    return extent.terms if isinstance(extent, Sym) else extent


def weights_of(launches: Iterable[Launch]) -> Iterator[Storage]:
    for launch in launches:
        for argument in launch.arguments:
            if isinstance(argument, Storage) and argument.kind is Kind.WEIGHT:
                yield argument


def _distinct(extents: Iterable[Extent]) -> dict[object, Extent]:
    return {extent_key(extent): extent for extent in extents}


def _segments(plan: Plan) -> list[Segment]:
    """In an order where each segment comes after the device steps that it waits for."""
    after: list[int] = []  # For each step, the tasks that must end before its followers.
    tails: dict[int, int] = {}
    early: list[Segment] = []
    segments: list[Segment] = []
    bits = (1 << number for number in itertools.count())
    for index, step in enumerate(plan.steps):
        gates = tails.get(step.queue, 0)
        for earlier in step.waits:
            gates |= after[earlier]
        large = isinstance(step.action, Upload) and (
            typical(step.action.storage.nbytes) >= LARGE_BYTES
        )
        bit = next(bits) if large or step.queue == HOST else 0
        after.append(gates | bit)
        if step.queue != HOST:
            tails[step.queue] = gates | bit
        if step.queue == HOST and all(plan.steps[n].queue == HOST for n in step.waits):
            early.append(Segment(gates, index, index + 1, bit))
        elif segments and not bit and segments[-1] == (gates, segments[-1].start, index, 0):
            segments[-1] = segments[-1]._replace(stop=index + 1)
        else:
            segments.append(Segment(gates, index, index + 1, bit))
    return early + segments
