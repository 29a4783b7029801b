"""Times the candidates of a plan's decisions, and stores the choices by device and driver."""

import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from clsched.device import Device
from clsched.device.cache import Cache
from clsched.errors import Error
from clsched.kernel import DeviceInfo
from clsched.log import log
from clsched.plan import SCHEDULE, Plan
from clsched.queues import Binding
from clsched.queues.timeline import Span
from clsched.tensor import Array

type Choices = Mapping[str, str]
type Decisions = Mapping[str, Sequence[str]]

_MARGIN = 0.97
"""A candidate must beat the default by more than the noise."""
_REPEATS, _REQUEST_REPEATS = 5, 40
_SECONDS = 0.3
"""Repeats beyond the second stop after this long."""
_DISAGREEMENT = 0.1
"""Candidates round differently. One whose outputs are further off than this was miscompiled."""


class Store:
    """The choices for one device, driver and precision."""

    def __init__(self, device: Device, info: DeviceInfo, precision: str) -> None:
        self._cache = Cache("tuning", device.identity)
        self._key = f"{info} {precision}"

    def read(self) -> dict[str, str]:
        return dict(json.loads(self._cache.read(self._key) or "{}"))

    def add(self, choices: Choices) -> None:
        """If another process writes at the same moment, one of them tunes again some day."""
        self._cache.write(self._key, json.dumps({**self.read(), **choices}).encode())


class Bench(Protocol):
    """Runs one request through trial plans."""

    async def load(self, choices: Choices, *, serial: bool) -> Binding: ...

    async def run(self, binding: Binding, spans: list[Span] | None = None) -> Mapping[str, Array]:
        """The outputs, on the host."""

    def unload(self, binding: Binding) -> None: ...


def undecided(plan: Plan, choices: Choices) -> dict[str, Sequence[str]]:
    decisions = plan.decisions.items()
    return {key: candidates for key, candidates in decisions if choices.get(key) not in candidates}


async def tune(
    bench: Bench, plan: Plan, known: Choices, progress: Callable[[float], None]
) -> dict[str, str]:
    """A choice for each of the plan's open decisions. `progress` gets the share that is done."""
    kernels = {k: c for k, c in undecided(plan, known).items() if not k.startswith(SCHEDULE)}
    chosen = await _Rounds(bench, known, kernels).run(progress) if kernels else {}
    defaults = {key: candidates[0] for key, candidates in kernels.items()}
    schedules = {k: c for k, c in undecided(plan, known).items() if k not in kernels}
    # Kernels were timed apart. In a chain, or beside each other, the defaults may still win.
    rivals = [defaults | {key: candidates[0] for key, candidates in schedules.items()}]
    rivals += [chosen | {key: choice} for key in schedules for choice in schedules[key]] or [chosen]
    return await _race(bench, known, [r for n, r in enumerate(rivals) if r not in rivals[:n]])


class _Rounds:
    """Round r runs the whole plan on one queue, with every decision's r-th candidate.

    So each kernel is timed with real inputs, and with the caches as its neighbours leave them.
    """

    def __init__(self, bench: Bench, known: Choices, decisions: Decisions) -> None:
        self._bench = bench
        self._known = known
        self._decisions = decisions
        self._seconds: dict[str, dict[str, float]] = {key: {} for key in decisions}
        self._expected: Mapping[str, Array] = {}
        self._owners: dict[str, str] = {}
        self._loaded: Binding | None = None

    async def run(self, progress: Callable[[float], None]) -> dict[str, str]:
        rounds = max(map(len, self._decisions.values()))
        await self._time({key: candidates[0] for key, candidates in self._decisions.items()})
        for r in range(1, rounds):
            progress(r / (rounds + 1))
            await self._attempt([(key, c[r]) for key, c in self._decisions.items() if r < len(c)])
        return {key: _fastest(c[0], self._seconds[key]) for key, c in self._decisions.items()}

    async def _attempt(self, trial: Sequence[tuple[str, str]]) -> None:
        """Halve a round that fails until the candidates at fault are alone."""
        try:
            await self._time(dict(trial))
        except Error as error:
            if len(trial) == 1:
                log("warning", "skipped a candidate", candidate=trial[0], error=str(error))
                if self._loaded:  # Raises if the engine or the device is at fault.
                    await self._bench.run(self._loaded)
                return
            await self._attempt(trial[: len(trial) // 2])
            await self._attempt(trial[len(trial) // 2 :])

    async def _time(self, trial: Choices) -> None:
        binding = await self._bench.load({**self._known, **trial}, serial=True)
        try:
            outputs = await self._bench.run(binding)
            self._expected = self._expected or outputs
            if not all(_agree(outputs[name], array) for name, array in self._expected.items()):
                raise Error("its outputs differ from those of the default")
        except BaseException:
            self._bench.unload(binding)
            raise
        if self._loaded:  # Only now, so that the two shared their weights.
            self._bench.unload(self._loaded)
        self._loaded = binding

        steps, start = binding.script.plan.steps, time.perf_counter()
        best = [math.inf] * len(steps)
        for repeat in range(_REPEATS):
            spans: list[Span] = []
            await self._bench.run(binding, spans)
            best = [min(least, span.seconds) for least, span in zip(best, spans, strict=True)]
            if repeat and time.perf_counter() - start > _SECONDS:
                break
        totals: dict[str | None, float] = {}
        for step, seconds in zip(steps, best, strict=True):
            owner = step.decision
            if owner and owner in self._decisions:
                self._owners[step.label] = owner
            elif owner:  # A decision within a candidate counts towards that candidate.
                owner = self._owners.get(step.label)
            totals[owner] = totals.get(owner, 0.0) + seconds
        for key, candidate in trial.items():
            if key in totals:
                self._seconds[key][candidate] = totals[key]


async def _race(bench: Bench, known: Choices, rivals: list[dict[str, str]]) -> dict[str, str]:
    """Whole requests, taking turns so that a drift in the machine's speed favours none."""
    if len(rivals) == 1:
        return rivals[0]
    bindings = {}
    for number, rival in enumerate(rivals):
        try:
            binding = await bench.load({**known, **rival}, serial=False)
            await bench.run(binding)
            bindings[number] = binding
        except Error as error:
            if not number:
                raise
            log("warning", "skipped a candidate", candidate=rival, error=str(error))
    times: dict[int, list[float]] = {number: [] for number in bindings}
    start = time.perf_counter()
    for repeat in range(_REQUEST_REPEATS):
        for number, binding in bindings.items():
            began = time.perf_counter()
            await bench.run(binding)
            times[number].append(time.perf_counter() - began)
        if repeat >= 2 and time.perf_counter() - start > _SECONDS * len(bindings):
            break
    winner = _fastest(0, {number: statistics.median(each) for number, each in times.items()}, 1)
    # Other kernels can bring other decisions, which must not be left for the next warm-up.
    chosen = {**known, **rivals[winner]}
    left = undecided(bindings[winner].script.plan, chosen)
    return rivals[winner] | {key: candidates[0] for key, candidates in left.items()}


def _fastest[K](default: K, seconds: Mapping[K, float], margin: float = _MARGIN) -> K:
    weighed = {name: time * (margin if name == default else 1) for name, time in seconds.items()}
    return min(weighed, key=weighed.__getitem__, default=default)


def _agree(got: Array, expected: Array) -> bool:
    """Rounding may change an integer result altogether, so only floats are compared."""
    if expected.dtype.kind != "f":
        return True
    stride = max(1, expected.size // 50_000) | 1  # A sample, since this is on the event loop.
    ours, theirs = (array.reshape(-1)[::stride].astype(np.float64) for array in (got, expected))
    finite = np.isfinite(theirs)
    with np.errstate(all="ignore"):
        error, scale = np.square((ours - theirs)[finite]).sum(), np.square(theirs[finite]).sum()
    return bool(error <= _DISAGREEMENT**2 * scale)
