"""Puts steps in order and on queues."""

import heapq
from collections.abc import Sequence

from attrs import evolve

from clsched.compiler.chain import can_chain
from clsched.compiler.cpu_chain import FEWEST_LAUNCHES, can_chain_on_cpu
from clsched.compiler.hazards import dependencies
from clsched.extent import typical
from clsched.graph import digest
from clsched.kernel import DeviceInfo, Launch
from clsched.plan import (
    DOWNLOAD_QUEUE,
    HOST,
    SCHEDULE,
    UPLOAD_QUEUE,
    Download,
    HostCall,
    Step,
    Upload,
    seconds_of,
)
from clsched.site import Draft

DEFAULT_QUEUES = 8
_CROSSING_SECONDS = 5e-6
"""What a wait on another queue costs: an event, a flush and the device's semaphore."""
_WORTHWHILE = 0.8
"""The estimates are rough, so spreading must promise this share of the serial time or less."""
_CHAINED_SHARE = 0.4
"""With fewer small launches than this, queues overlap more than chains save."""

type _Placement = list[tuple[int, int]]  # (step, queue) in the order of enqueueing


def assign_queues(draft: Draft, queues: int | None) -> tuple[list[Step], bool]:
    """The steps in the order of enqueueing, and whether chains should stand in for the queues."""
    schedule = _Schedule(draft.steps, draft.device)
    placements = {"serial": schedule.serial()}
    if queues != 1:
        placements["spread"] = schedule.spread(queues or DEFAULT_QUEUES)
    choice = (
        "serial" if queues == 1 else "spread" if queues else _choose(draft, schedule, placements)
    )
    within_chains = "serial" if draft.device.is_cpu else "spread"
    placement = placements[within_chains if choice == "chained" else choice]
    if choice == "chained":  # Transfers in the middle would cut the chains.
        early = schedule.before_launches()
        placement.sort(key=lambda placed: (placed[0] not in early, placed[1] == DOWNLOAD_QUEUE))
    steps = [evolve(draft.steps[index], queue=queue) for index, queue in placement]
    return steps, choice == "chained"


def _choose(draft: Draft, schedule: _Schedule, placements: dict[str, _Placement]) -> str:
    actions = [step.action for step in draft.steps]
    if any(isinstance(action, HostCall) and action.work is None for action in actions):
        return "spread"  # A user's step may take any time, and must hold up no other branch.
    candidates = ["serial"]
    uploads = sum(isinstance(action, Upload) for action in actions)
    if uploads > 1 or any(queue > 0 for _, queue in placements["spread"]):
        spread, serial = (schedule.duration(placements[name]) for name in ("spread", "serial"))
        candidates.insert(0 if spread < _WORTHWHILE * serial else 1, "spread")
    small = sum(can_chain(action, draft.device) for action in actions)
    if small > 2:
        often = small > _CHAINED_SHARE * sum(isinstance(action, Launch) for action in actions)
        candidates.insert(0 if often else len(candidates), "chained")
    if sum(can_chain_on_cpu(action, draft.device) for action in actions) >= FEWEST_LAUNCHES:
        candidates = ["chained"]
    if len(candidates) == 1:
        return candidates[0]
    # Not the launches, which depend on other decisions.
    work = sorted({step.label for step in draft.steps})
    sizes = [typical(a.storage.size) for a in actions if isinstance(a, Upload | Download)]
    return draft.decide(f"{SCHEDULE} {digest(work, sizes, draft.half).hex()}", tuple(candidates))


class _Schedule:
    def __init__(self, steps: Sequence[Step], device: DeviceInfo) -> None:
        self.actions = [step.action for step in steps]
        self.device = device
        self.needs = dependencies(steps, device)
        self.seconds = [seconds_of(action, device) for action in self.actions]
        self.users: list[list[int]] = [[] for _ in steps]
        self.gates: list[int] = []
        """For each step, a bit for each host step that must end before it can be enqueued."""
        bits: dict[int, int] = {}
        for index, needs in enumerate(self.needs):
            gates = 0
            for need in needs:
                self.users[need].append(index)
                gates |= self.gates[need] | bits.get(need, 0)
            self.gates.append(gates)
            if isinstance(self.actions[index], HostCall):
                bits[index] = 1 << len(bits)

    def before_launches(self) -> set[int]:
        """The uploads and host steps that wait for no kernel."""
        early: set[int] = set()
        for index, action in enumerate(self.actions):
            if isinstance(action, Upload | HostCall) and early.issuperset(self.needs[index]):
                early.add(index)
        return early

    def serial(self) -> _Placement:
        """Program order, except that whatever waits for the host goes last."""
        order = sorted(range(len(self.actions)), key=lambda index: self.gates[index].bit_count())
        return [
            (index, HOST if isinstance(self.actions[index], HostCall) else 0) for index in order
        ]

    def spread(self, queues: int) -> _Placement:
        """List scheduling by critical path."""
        remaining = list(self.seconds)
        for index in reversed(range(len(remaining))):
            remaining[index] += max((remaining[user] for user in self.users[index]), default=0)

        def priority(index: int) -> tuple[int, float, int]:
            return self.gates[index].bit_count(), -remaining[index], index

        missing = [len(needs) for needs in self.needs]
        ready = sorted(priority(index) for index, count in enumerate(missing) if not count)
        placed: dict[int, int] = {}
        ends: dict[int, float] = {}
        tails: dict[int, int] = {}
        while ready:
            index = heapq.heappop(ready)[-1]
            options = [
                (
                    self._obstructed(index, tails.get(q)),
                    self._start(index, q, placed, ends, tails),
                    q,
                )
                for q in self._allowed(index, queues)
            ]
            _, start, queue = min(options)
            placed[index], ends[index] = queue, start + self.seconds[index]
            if queue != HOST:
                tails[queue] = index
            for user in self.users[index]:
                missing[user] -= 1
                if not missing[user]:
                    heapq.heappush(ready, priority(user))
        return list(placed.items())

    def duration(self, placement: _Placement) -> float:
        """An estimate that counts the host's time for each step, and the device's capacity."""
        placed, host, busy = dict(placement), 0.0, 0.0
        ends: dict[int, float] = {}
        tails: dict[int, int] = {}
        for index, queue in placement:
            crossings = len({placed[need] for need in self.needs[index]} - {queue})
            host += self.device.launch_seconds + crossings * _CROSSING_SECONDS / 2
            ends[index] = max(host, self._start(index, queue, placed, ends, tails))
            ends[index] += self.seconds[index]
            if queue != HOST:
                tails[queue] = index
            if isinstance(action := self.actions[index], Launch):
                share = min(1, typical(action.tiles) / self.device.compute_units)
                busy += self.seconds[index] * share
        return max(busy, *ends.values())

    def _allowed(self, index: int, queues: int) -> Sequence[int]:
        """Transfers around host steps stay with their branch, so that none blocks another's."""
        action = self.actions[index]
        if isinstance(action, HostCall):
            return [HOST]
        if isinstance(action, Upload) and not self.needs[index]:
            return [UPLOAD_QUEUE]
        if isinstance(action, Download) and not self.users[index]:
            return [DOWNLOAD_QUEUE]
        return range(queues)

    def _obstructed(self, index: int, tail: int | None) -> bool:
        """Whether a queue is held up by a host step that this step does not need."""
        return tail is not None and bool(self.gates[tail] & ~self.gates[index])

    def _start(
        self,
        index: int,
        queue: int,
        placed: dict[int, int],
        ends: dict[int, float],
        tails: dict[int, int],
    ) -> float:
        inputs = (ends[n] + (placed[n] != queue) * _CROSSING_SECONDS for n in self.needs[index])
        return max(ends[tails[queue]] if queue in tails else 0.0, *inputs, 0.0)
