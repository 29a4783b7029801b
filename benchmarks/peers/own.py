"""clsched, through `await engine.run`."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from benchmarks.peers.base import Job, Runner, more, repeated, settled
from clsched import Engine, ModelError, Span


def kernel_span(spans: Sequence[Span]) -> float:
    """The seconds from the first kernel's start to the last one's end."""
    kernels = [span for span in spans if span.kind == "launch"] or spans
    return max(span.end for span in kernels) - min(span.start for span in kernels)


async def request_times(engine: Engine, inputs: Mapping[str, Any], seconds: float) -> list[float]:
    times: list[float] = []
    until = time.perf_counter() + seconds
    while more(times, until):
        start = time.perf_counter()
        await engine.run(inputs)
        times.append(time.perf_counter() - start)
    return settled(times)


class Clsched(Runner):
    def __init__(self, job: Job, tune: str, **settings: Any) -> None:
        self._inputs, self._tune = job.inputs, tune
        self._loop = asyncio.Runner()
        # Requests come one by one, so there are no merged batches to tune for.
        self._engine = Engine(job.model, device=job.device, max_batch=1, **settings)
        self._loop.run(self._engine.__aenter__())
        self.where = self._engine.device.name
        if tune == "parallel":
            self._loop.run(self._engine.warmup(self._inputs))

    def settle(self) -> None:
        if self._tune == "alone":
            self._loop.run(self._engine.warmup(self._inputs))

    def run(self) -> Sequence[np.ndarray]:
        return list(self._loop.run(self._engine.run(self._inputs)).values())

    def times(self, seconds: float) -> list[float]:
        return self._loop.run(request_times(self._engine, self._inputs, seconds))

    def device_times(self, seconds: float) -> list[float]:
        """From the first kernel's start to the last one's end, with any gaps between."""

        def measure() -> float:
            return kernel_span(self._loop.run(self._engine.profile(self._resident)))

        return repeated(measure, seconds)

    @cached_property
    def _resident(self) -> dict[str, Any]:
        """Kernels would wait between an input's pieces, so such an input is on the device."""
        from pyopencl.array import to_device

        inputs = dict(self._inputs)
        with suppress(ModelError):  # It has no single plan.
            for name, pieces in self._loop.run(self._engine.plan(inputs)).inputs.items():
                if len(pieces) > 1:
                    inputs[name] = to_device(self._engine.device.queue, inputs[name])
        return inputs

    def close(self) -> None:
        self._loop.run(self._engine.aclose())
        self._loop.close()
