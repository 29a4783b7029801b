"""Runs stretches of a CPU's launches as the stages of one.

Between launches the cores stand still for several microseconds, and the runtime deals the tiles
out anew. In a chain each core keeps its part of the tensors from stage to stage, in its own cache.

A chain reads its stages from a table, so one kernel serves many chains.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from attrs import define, evolve, field

from clsched.extent import Extent, Sym, size_class
from clsched.graph import digest
from clsched.kernel import DeviceInfo, Launch, Stage, render
from clsched.plan import Action, Step
from clsched.site import Draft
from clsched.tensor import INT32, Kind, Storage, View

FEWEST_LAUNCHES = 12
"""A smaller plan gains little, and its own kernels can be shared with other plans."""
_MAX_SECONDS = 2e-3
"""No longer than the dispatcher's shortest slice."""
_BUFFERS, _EXTENTS = 64, 64
"""A chain's parameters, within the 1 KB that OpenCL promises."""
_FEWEST_BODIES = 12
_SPACING = 32
"""Ints between counters, so that no two share a pair of cache lines."""


def can_chain_on_cpu(action: Action, device: DeviceInfo) -> bool:
    return (
        isinstance(action, Launch)
        and device.is_cpu
        and device.prefetch  # Those runtimes' compiler also has atomics that order memory.
        and action.chainable
        and action.threads == 1
        and "barrier(" not in action.body
        and sum(isinstance(item, Storage) for item in action.arguments) < _BUFFERS
        and sum(isinstance(item, Sym) for item in action.arguments) < _EXTENTS - 1
    )


def stage_function(launch: Launch) -> str:
    """The source of the function `launch.name`_stage."""
    return render("cpu_stage.cl", {"launch": launch, "digest": digest(launch.definitions).hex()})


@define
class _Run:
    """Consecutive steps that become one, with the arguments that a table cannot hold."""

    leaders: Mapping[Storage, Storage]
    """Storages that share a buffer need only one parameter."""
    steps: list[Step] = field(factory=list)
    bodies: dict[str, Launch] = field(factory=dict)
    buffers: dict[Storage, None] = field(factory=dict)
    extents: dict[object, Extent] = field(factory=lambda: {(): 0})
    seconds: float = 0

    def add(self, step: Step, launch: Launch, device: DeviceInfo, most_bodies: int) -> bool:
        """False if there is no room."""
        bodies = self.bodies | {launch.name: launch}
        storages = (item for item in launch.arguments if isinstance(item, Storage))
        buffers = self.buffers | {self.leaders.get(item, item): None for item in storages}
        numbers = (launch.tiles, *launch.arguments)
        extents = self.extents | {a.terms: a for a in numbers if isinstance(a, Sym)}
        seconds = self.seconds + launch.seconds(device)
        if self.steps and (
            len(bodies) > most_bodies
            or len(buffers) > _BUFFERS
            or len(extents) > _EXTENTS
            or seconds > _MAX_SECONDS
        ):
            return False
        self.steps.append(step)
        self.bodies, self.buffers, self.extents, self.seconds = bodies, buffers, extents, seconds
        return True


def chain_on_cpu(
    steps: Sequence[Step], leaders: Mapping[Storage, Storage], draft: Draft
) -> tuple[list[Step], list[Storage]]:
    """The steps of one queue, still without waits, and the chains' counters."""
    device = draft.device
    distinct = {step.action.name for step in steps if isinstance(step.action, Launch)}
    # Kernels are built side by side, but a body that two of them need is built twice.
    most_bodies = max(_FEWEST_BODIES, -(-4 * len(distinct) // (3 * device.compute_units)))
    parts = list(_runs(steps, leaders, device, most_bodies))
    runs = [part for part in parts if isinstance(part, _Run)]
    if not runs:
        return [evolve(step, waits=(), flush=False) for step in steps], []

    stages = max(len(run.steps) for run in runs)
    counters = Storage(INT32, (1 + stages * (1 + device.compute_units)) * _SPACING, Kind.ZEROED)
    kernels = iter(_kernels(runs, most_bodies, device))
    result = []
    for part in parts:
        if isinstance(part, _Run):
            first, last = part.steps[0], part.steps[-1]
            label = first.label if first is last else f"{first.label} to {last.label}"
            result.append(Step(_chain(part, next(kernels), counters, draft), label))
        else:
            result.append(evolve(part, waits=(), flush=False))
    return result, [counters]


def _runs(
    steps: Iterable[Step], leaders: Mapping[Storage, Storage], device: DeviceInfo, most_bodies: int
) -> Iterator[_Run | Step]:
    run = _Run(leaders)
    for step in steps:
        if isinstance(step.action, Launch) and can_chain_on_cpu(step.action, device):
            while not run.add(step, step.action, device, most_bodies):
                yield run
                run = _Run(leaders)
        else:
            yield from (run, step) if run.steps else (step,)
            run = _Run(leaders)
    if run.steps:
        yield run


def _kernels(runs: Sequence[_Run], most_bodies: int, device: DeviceInfo) -> list[Launch]:
    """For each run, a kernel that has its bodies. Its `stages` are all of the kernel's bodies."""
    families: list[dict[str, Launch]] = [{}]
    homes = []
    for run in runs:
        fitting = [n for n, each in enumerate(families) if len(each | run.bodies) <= most_bodies]
        home = min(fitting, key=lambda n: len(run.bodies.keys() - families[n]), default=None)
        if home is None:
            home = len(families)
            families.append({})
        families[home] |= run.bodies
        homes.append(home)
    # Each parameter adds to the time of a launch. Round numbers let more plans share a kernel.
    buffers = -(-max(len(run.buffers) for run in runs) // 8) * 8
    extents = size_class(max(len(run.extents) for run in runs))
    kernels = [
        _kernel([family[name] for name in sorted(family)], buffers, extents, device)
        for family in families
    ]
    return [kernels[home] for home in homes]


def _kernel(bodies: Sequence[Launch], buffers: int, extents: int, device: DeviceInfo) -> Launch:
    """Its arguments are still to come."""
    context = {
        "bodies": bodies,
        "most_numbers": 1 + max(len(body.arguments) for body in bodies),
        "buffers": range(buffers),
        "extents": range(extents),
        "cores": device.compute_units,
        "spacing": _SPACING,
    }
    parameters = (
        "const global int* table",
        "global int* counters",
        *(f"global uchar* buffer{n}" for n in range(buffers)),
        *(f"int extent{n}" for n in range(extents)),
    )
    return Launch(
        "cpu_chain",
        render("cpu_chain.cl", context),
        parameters,
        arguments=(),
        tiles=device.compute_units,
        threads=1,
        reads=(),
        writes=(),
        local_bytes=max(body.local_bytes for body in bodies),
        definitions="\n".join(map(stage_function, bodies)),
        attributes=bodies[0].attributes,
        stages=tuple(Stage(body, "", ()) for body in bodies),
    )


def _chain(run: _Run, kernel: Launch, counters: Storage, draft: Draft) -> Launch:
    bodies = [body.launch.name for body in kernel.stages]
    buffers = {storage: n for n, storage in enumerate(run.buffers)}
    extents = {terms: n for n, terms in enumerate(run.extents)}
    stages, words = list[Stage](), [len(run.steps)]
    for step in run.steps:
        launch = step.action
        assert isinstance(launch, Launch)
        stages.append(Stage(launch, step.label, (len(stages) - 1,) if stages else ()))
        words += [bodies.index(launch.name), 1 + len(launch.arguments)]
        for item in (launch.tiles, *launch.arguments):
            if isinstance(item, Storage):
                words += [buffers[run.leaders.get(item, item)], 0]
            else:
                words += [0, extents[item.terms]] if isinstance(item, Sym) else [item, 0]
    # A number beyond 32 bits belongs to a tensor that is refused before anything runs.
    table = draft.table(np.array(words, np.int64).astype(INT32))
    pointers = sum("*" in parameter for parameter in kernel.parameters)
    arguments: list[Storage | Extent] = [table.storage, counters, *buffers]
    arguments += [*[table.storage] * (pointers - len(arguments)), *run.extents.values()]
    arguments += [0] * (len(kernel.parameters) - len(arguments))
    launches = [stage.launch for stage in stages]
    return evolve(
        kernel,
        arguments=tuple(arguments),
        reads=(table, *(view for launch in launches for view in launch.reads)),
        writes=(
            View.whole(counters, (counters.size,)),
            *(view for launch in launches for view in launch.writes),
        ),
        flops=sum(launch.flops for launch in launches),
        stages=tuple(stages),
    )
