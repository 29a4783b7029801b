"""Runs stretches of small launches as the stages of one, since launching is what bounds latency.

A chain carries out a schedule of several queues by itself: each stage waits for the one before it
on its queue and for its own waits. So the buffers that the schedule could share stay safe.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from clsched.codegen import Code
from clsched.extent import Extent, ceil_div, typical
from clsched.kernel import CHAIN_THREADS, DeviceInfo, Launch, Stage
from clsched.plan import HOST, UPLOAD_QUEUE, Action, Step, seconds_of
from clsched.tensor import INT32, Kind, Storage, View

_RESIDENT = 2
"""Work-groups on each compute unit: one computes while the next fetches its weights."""
_MAX_SECONDS = 60e-6
"""A longer stage hides its launch, and is better off with registers and local memory of its own."""
_SLICE_SECONDS = 250e-6
"""The dispatcher's shortest slice: urgent work cannot get in within a chain."""
_MAX_STAGES = 48
_FIRST_STAGES = 12
_ENQUEUE_SECONDS = 0.7e-6
"""The host's time for each stage's arguments. A chain is short until the device has other work."""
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
        and action.local_bytes <= device.local_bytes // _RESIDENT - 1024
        and action.seconds(device) <= _MAX_SECONDS
    )


def chain_steps(
    steps: Sequence[Step],
    leaders: Mapping[Storage, Storage],
    device: DeviceInfo,
    *,
    uploads_apart: bool,
) -> tuple[list[Step], list[Storage]]:
    """The steps for one compute queue, still without waits, and the chains' counters."""
    result, counters = [], []
    kept = (HOST, UPLOAD_QUEUE) if uploads_apart else (HOST,)
    for run in _runs(steps, device):
        step = steps[run.start]
        if len(run) > 1:
            stages = _stages(steps, run)
            counters.append(Storage(INT32, (len(run) + 1) * _SPACING, Kind.ZEROED))
            launch = _chain(stages, counters[-1], leaders, device)
            step = Step(launch, f"{stages[0].label} to {stages[-1].label}")
        result.append(
            evolve(step, queue=step.queue if step.queue in kept else 0, waits=(), flush=False)
        )
    return result, counters


def _runs(steps: Sequence[Step], device: DeviceInfo) -> Iterator[range]:
    """Stretches of steps that become one. Being contiguous, they hold every path between theirs."""
    start, backlog = 0, 0.0
    while start < len(steps):
        most = min(_MAX_STAGES, _FIRST_STAGES + int(backlog / _ENQUEUE_SECONDS))
        stop, bodies, arguments, seconds = start, set[str](), 0, 0.0
        for step in steps[start : start + most]:
            if not (isinstance(launch := step.action, Launch) and can_chain(launch, device)):
                break
            bodies.add(launch.name)
            arguments += len(launch.arguments) + 3
            seconds += launch.seconds(device)
            if len(bodies) > _MAX_BODIES or arguments > _MAX_ARGUMENTS or seconds > _SLICE_SECONDS:
                break
            stop += 1
        run = range(start, start := max(stop, start + 1))
        busy = (steps[index].action for index in run if steps[index].queue != HOST)
        backlog += sum(seconds_of(action, device) for action in busy)
        yield run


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


def _chain(
    stages: Sequence[Stage],
    counters: Storage,
    leaders: Mapping[Storage, Storage],
    device: DeviceInfo,
) -> Launch:
    code = Code(device)
    links = []
    bodies: defaultdict[str, list[int]] = defaultdict(list)
    total: Extent = 0
    for number, stage in enumerate(stages):
        launch = stage.launch
        share = ceil_div(typical(launch.tiles), _RESIDENT * device.compute_units)
        tickets = ceil_div(launch.tiles, max(share, 1))
        shared = (leaders.get(a, a) if isinstance(a, Storage) else a for a in launch.arguments)
        arguments = list(map(code.passed_on, shared))
        first, count, tiles = map(code.number, (total, tickets, launch.tiles))
        links.append(_Link(launch, stage.waits, arguments, first, count, tiles, share > 1))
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
