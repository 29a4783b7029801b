"""Fuses a CPU's launch with the next one, where the image between them would outgrow the caches.

Each core takes a strip of the last launch's tiles, and runs the earlier ones just far enough
ahead. An image in between is never whole: the core holds a few of its lines. So a depthwise
convolution or a pool fuses with its neighbours, and their kernels stay as they are.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

from attrs import evolve, frozen

from clsched.bands import Bands, Lines
from clsched.codegen import Code
from clsched.compiler.cpu_chain import can_chain_on_cpu, stage_function
from clsched.extent import Extent, ceil_div, typical
from clsched.kernel import DeviceInfo, Launch
from clsched.plan import Step, device_regions
from clsched.tensor import FLOAT32, Kind, Storage, View

_MOST_LAUNCHES = 6
_STRIP_LINES, _FEWEST_STRIP_LINES = 48, 16
"""Neighbouring strips both compute the lines at their border."""
_MOST_STRIPS = 32
"""For each core."""
_CACHE_LINE = 16


@frozen(eq=False)
class _Link:
    """The lines that a core holds between two launches."""

    lines: Lines
    capacity: Extent

    @property
    def size(self) -> Extent:
        """With room to move whole vectors."""
        return (ceil_div(self.capacity * self.lines.pitch, _CACHE_LINE) + 1) * _CACHE_LINE


def pipelined(steps: Sequence[Step], kept: Collection[Storage], device: DeviceInfo) -> list[Step]:
    """For steps on one queue that are about to be chained. Storages in `kept` must stay whole."""
    uses = Counter(view.storage for step in steps for view in device_regions(step.action))
    links = {
        index: link
        for index, (first, second) in enumerate(itertools.pairwise(steps))
        if (link := _link(first, second, device))
        and uses[link.lines.storage] == 2
        and link.lines.storage not in kept
    }
    joined: set[int] = set()
    for index in sorted(links, key=lambda index: -typical(links[index].lines.storage.size)):
        run = _run_around(index, joined | {index})
        held = [_launch(steps[n]) for n in run], [links[n] for n in run[:-1]]
        if len(run) <= _MOST_LAUNCHES and _working_bytes(*held) <= device.cache_bytes:
            joined.add(index)

    result = []
    for index, step in enumerate(steps):
        if index not in joined and index - 1 not in joined:
            result.append(step)
        elif index not in joined:
            run = _run_around(index, joined)
            labels = tuple(dict.fromkeys(steps[n].label for n in run))
            launch = _fused([_launch(steps[n]) for n in run], [links[n] for n in run[:-1]], device)
            result.append(Step(evolve(launch, labels=labels), labels[0], queue=step.queue))
    return result


def _launch(step: Step) -> Launch:
    assert isinstance(step.action, Launch)
    return step.action


def _run_around(index: int, joined: Collection[int]) -> range:
    """`joined` has the steps that are fused with their successors."""
    start = next(n for n in itertools.count(index, -1) if n - 1 not in joined)
    return range(start, next(n for n in itertools.count(index) if n not in joined) + 1)


def _link(first: Step, second: Step, device: DeviceInfo) -> _Link | None:
    if not all(can_chain_on_cpu(step.action, device) for step in (first, second)):
        return None
    writer, reader = _launch(first).bands, _launch(second).bands
    if not (writer and reader and (lines := writer.target) and reader.source):
        return None
    storage, cores = lines.storage, device.compute_units
    if (
        not lines.matches(reader.source)
        or storage.dtype != FLOAT32
        or typical(storage.nbytes) <= cores * device.cache_bytes // 2
        or _line_count(lines) < cores * _FEWEST_STRIP_LINES
    ):
        return None
    needed = reader.most_read + writer.most_written - 1
    return _Link(lines, needed + needed // 2 + 1)  # The rest saves moving lines up every time.


def _line_count(lines: Lines) -> int:
    return typical(lines.storage.size) // typical(lines.pitch)


def _working_bytes(launches: Sequence[Launch], links: Sequence[_Link]) -> int:
    read = {view.storage for launch in launches for view in launch.reads}
    weights = sum(typical(storage.nbytes) for storage in read if storage.kind is Kind.WEIGHT)
    return weights + sum(4 * typical(link.size) for link in links)


@frozen
class _Part:
    """A launch as the template needs it."""

    name: str
    bands: Bands | None
    kinds: list[str]
    arguments: list[str]


def _fused(launches: Sequence[Launch], links: Sequence[_Link], device: DeviceInfo) -> Launch:
    code, cores = Code(device), device.compute_units
    # Where a launch addresses the whole image, it is given a pointer that lies before the lines.
    inner = {
        link.lines.storage: f"held{n} - (long)base{n} * {code.number(link.lines.pitch)}"
        for n, link in enumerate(links)
    }

    def spelled(argument: Storage | Extent) -> str:
        held = inner.get(argument) if isinstance(argument, Storage) else None
        return held or code.passed_on(argument)

    parts = [
        _Part(each.name, each.bands, each.parameter_types, list(map(spelled, each.arguments)))
        for each in launches
    ]
    room = View.fresh(FLOAT32, (cores, sum(link.size for link in links)))
    strips = min(_line_count(link.lines) for link in links) // (cores * _STRIP_LINES)
    strips = cores * min(max(strips, 1), _MOST_STRIPS)
    fused = code.launch(
        "pipeline",
        tiles=strips,
        threads=1,
        local_bytes=max(launch.local_bytes for launch in launches),
        flops=sum(launch.flops for launch in launches),
        definitions="\n".join(map(stage_function, launches)),
        parts=parts,
        links=links,
        strips=strips,
        last_tiles=launches[-1].tiles,
        room=code.write(room),
    )
    return evolve(
        fused,
        reads=tuple(v for each in launches for v in each.reads if v.storage not in inner),
        writes=(room, *(v for each in launches for v in each.writes if v.storage not in inner)),
    )
