"""Runs stretches of small launches as the stages of one, since launching is what bounds latency.

A chain carries out a schedule of several queues by itself: each stage waits for the one before it
on its queue and for its own waits. So the buffers that the schedule could share stay safe.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from clsched.extent import Extent, ceil_div, typical
from clsched.codegen import Code
from clsched.kernel import CHAIN_THREADS, DeviceInfo, Launch, Stage
from clsched.plan import HOST, Action, Step
from clsched.tensor import INT32, Kind, Storage, View

_RESIDENT = 2
"""Work-groups on each compute unit: one computes while the next fetches its weights."""
_MAX_SECONDS = 25e-6
"""A longer stage hides its launch, and is better off with registers and local memory of its own."""
_MAX_STAGES = 48
_MAX_BODIES = 10
"""Chains are built side by side, each in a time that grows with its distinct bodies."""
_MAX_ARGUMENTS = 400
"""NVIDIA takes 4 KB of them."""
_SPACING = 32
"""Ints between counters, so that each has a cache line."""


def can_chain(action: Action, device: DeviceInfo) -> bool:
    return (
        isinstance(action, Launch)
        and device.chains
        and action.chainable
        and not action.images
        and action.threads <= CHAIN_THREADS
        and action.threads % 32 == 0
        and action.local_bytes <= device.local_bytes // _RESIDENT - 2048
        and action.seconds(device) <= _MAX_SECONDS
    )


def chain_steps(
    steps: Sequence[Step], buffers: Sequence[Sequence[Storage]], device: DeviceInfo
) -> tuple[list[Step], list[Storage]]:
    """The steps for one queue, still without waits, and the chains' counters."""
    leaders = {storage: sharers[0] for sharers in buffers for storage in sharers}
    result, counters = [], []
    for run in _runs(steps, device):
        step = steps[run.start]
        if len(run) > 1:
            stages = _stages(steps, run)
            counters.append(Storage(INT32, (len(run) + 1) * _SPACING, Kind.ZEROED))
            launch = _chain(stages, counters[-1], leaders, device)
            step = Step(launch, f"{stages[0].label} to {stages[-1].label}")
        result.append(evolve(step, queue=HOST if step.queue == HOST else 0, waits=(), flush=False))
    return result, counters


def _runs(steps: Sequence[Step], device: DeviceInfo) -> Iterator[range]:
    """Stretches of steps that become one. Being contiguous, they hold every path between theirs."""
    start, arguments = 0, 0
    bodies: set[str] = set()
    for index, step in enumerate(steps):
        launch = step.action if can_chain(step.action, device) else None
        if isinstance(launch, Launch):
            bodies.add(launch.name)
            arguments += len(launch.arguments) + 3
        full = len(bodies) > _MAX_BODIES or arguments > _MAX_ARGUMENTS
        if index > start and (launch is None or full or index - start == _MAX_STAGES):
            yield range(start, index)
            start = index
            if isinstance(launch, Launch):
                bodies, arguments = {launch.name}, len(launch.arguments) + 3
        if launch is None:
            yield range(index, index + 1)
            start, bodies, arguments = index + 1, set(), 0
    if start < len(steps):
        yield range(start, len(steps))


def _stages(steps: Sequence[Step], run: range) -> tuple[Stage, ...]:
    stages, tails = [], dict[int, int]()
    for index in run:
        step = steps[index]
        assert isinstance(step.action, Launch)
        earlier = {*step.waits, tails.get(step.queue, -1)}
        waits = tuple(sorted(wait - run.start for wait in earlier if wait in run))
        stages.append(Stage(step.action, step.label, waits))
        tails[step.queue] = index
    return tuple(stages)


@frozen
class _Link:
    """A stage as the template needs it, with its numbers as source text."""

    launch: Launch
    waits: tuple[int, ...]
    arguments: list[str]
    first: str
    tickets: str
    tiles: str
    repeats: bool
    """Whether a ticket may stand for several tiles."""


class _ChainCode(Code):
    def buffer(self, storage: Storage) -> str:
        """A bare pointer, for each stage to cast."""
        return self._parameter("global uchar*", "b", storage)


def _chain(
    stages: Sequence[Stage],
    counters: Storage,
    leaders: Mapping[Storage, Storage],
    device: DeviceInfo,
) -> Launch:
    code = _ChainCode(device)
    pointers: dict[Storage, str] = {}

    def spelled(argument: Storage | Extent) -> str:
        if not isinstance(argument, Storage):
            return code.number(argument)
        leader = leaders.get(argument, argument)
        if leader not in pointers:
            pointers[leader] = code.buffer(leader)
        return pointers[leader]

    links = []
    bodies: defaultdict[str, list[int]] = defaultdict(list)
    total: Extent = 0
    for number, stage in enumerate(stages):
        launch = stage.launch
        share = ceil_div(typical(launch.tiles), _RESIDENT * device.compute_units)
        tickets = ceil_div(launch.tiles, max(share, 1))
        arguments = [spelled(argument) for argument in launch.arguments]
        numbers = map(code.number, (total, tickets, launch.tiles))
        links.append(_Link(launch, stage.waits, arguments, *numbers, repeats=share > 1))
        bodies[launch.name].append(number)
        total += tickets
    stage_bytes = -(-max(stage.launch.local_bytes for stage in stages) // 16) * 16
    chain = code.launch(
        "chain",
        tiles=total,
        threads=CHAIN_THREADS,
        local_bytes=stage_bytes + 16,
        flops=sum(stage.launch.flops for stage in stages),
        links=links,
        bodies=bodies,
        total=total,
        spacing=_SPACING,
        stage_bytes=stage_bytes,
        counters=code.write(View.whole(counters, (counters.size,))).pointer,
    )
    return evolve(
        chain,
        reads=tuple(view for stage in stages for view in stage.launch.reads),
        writes=(*chain.writes, *(view for stage in stages for view in stage.launch.writes)),
        stages=tuple(stages),
        resident=_RESIDENT,
    )
