"""What the benchmark asks of an engine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.samples import Arrays

_UNTIMED = 2
"""Calls that bring back the caches, threads and clocks after another engine's turn."""


@dataclass(frozen=True)
class Job:
    model: Path
    inputs: Arrays
    threads: int
    device: str | None


class Runner:
    """One model at one batch size. It is made while other processes are busy, and run alone."""

    where = "cpu"

    def settle(self) -> None:
        """The preparation that needs a quiet machine."""

    def run(self) -> Sequence[np.ndarray]:
        """From the job's NumPy inputs to NumPy outputs that the caller may keep."""
        raise NotImplementedError

    def times(self, seconds: float) -> list[float]:
        return timed(self.run, seconds)

    def device_times(self, seconds: float) -> list[float]:
        """Times without transfers or the host's work, if the engine can tell."""
        return []

    def figures(self) -> dict[str, float]:
        """Anything else that the report has a table for."""
        return {}

    def close(self) -> None:
        pass


def more(times: Sequence[float], until: float) -> bool:
    return len(times) < _UNTIMED + 2 or time.perf_counter() < until


def settled(times: list[float]) -> list[float]:
    return times[_UNTIMED:]


def repeated(measure: Callable[[], float], seconds: float) -> list[float]:
    times: list[float] = []
    until = time.perf_counter() + seconds
    while more(times, until):
        times.append(measure())
    return settled(times)


def timed(call: Callable[[], object], seconds: float) -> list[float]:
    def measure() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return repeated(measure, seconds)
