"""An open engine: a loaded model, with a runner on each of its devices."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve

from clsched import log, onnx
from clsched.compiler import Options
from clsched.device import Device, describe, open_device
from clsched.dispatch.outcome import offload
from clsched.engine.inputs import converted, is_clean, is_on_device, is_quick, listed, named
from clsched.engine.plans import Case, Plans, shapes_of
from clsched.engine.runner import Runner
from clsched.engine.settings import ModelSource, Settings
from clsched.errors import EngineClosed, InputError, ModelError, Overloaded
from clsched.graph import Graph
from clsched.queues import Binding
from clsched.queues.timeline import Span

_LATENCIES = 4096
_NOTHING: frozenset[str] = frozenset()


class Model:
    def __init__(self, source: ModelSource, settings: Settings) -> None:
        """Blocks."""
        start = time.perf_counter()
        self.settings = settings
        devices = list(dict.fromkeys(map(open_device, settings.devices)))
        self.graph = source if isinstance(source, Graph) else onnx.load(source)
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else self.graph.name
        self.name = settings.name or stem
        self.runners = [self._runner(device) for device in devices]
        self.counts = Counter[str]()
        self.latencies: deque[float] = deque(maxlen=_LATENCIES)
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        names, seconds = [device.name for device in devices], time.perf_counter() - start
        log.log("info", "loaded", model=self.name, devices=names, seconds=seconds)

    async def run(
        self,
        inputs: Mapping[str, Any],
        priority: int,
        keep: Collection[str] | bool,
        spans: list[Span] | None = None,
    ) -> dict[str, Any]:
        start, ending, runner = time.perf_counter(), "cancelled", None
        try:
            arrays = named(self.graph.inputs, inputs)
            clean = all(map(is_clean, self.graph.inputs, arrays.values()))
            runner = self._admit(None if clean else arrays)
            brought = _NOTHING if clean else await self.convert(arrays, runner.device)
            kept = self._kept(keep) if keep else _NOTHING
            outputs = await runner.run(arrays, priority, brought, kept, spans)
            ending = "completed"
            return outputs
        except Exception as error:
            ending = "refused" if isinstance(error, Overloaded) else "failed"
            raise
        finally:
            self._record(runner, ending, time.perf_counter() - start)

    async def binding(self, inputs: Mapping[str, Any]) -> Binding:
        runner, arrays = self.runners[0], named(self.graph.inputs, inputs)
        brought = await self.convert(arrays, runner.device)
        found = await runner.bind(Case(self.graph, shapes_of(arrays), brought))
        if not isinstance(found, Binding):
            raise ModelError(f"{self.name!r} has no single plan: its shapes depend on its data")
        return found

    async def convert(self, arrays: dict[str, Any], device: Device) -> frozenset[str]:
        """Make the inputs clean in place. Returns the names of those that are on the device."""
        for spec in self.graph.inputs:
            if not is_clean(spec, value := arrays[spec.name]):
                convert = partial(converted, spec, value, device)
                quick = is_quick(value)
                arrays[spec.name] = convert() if quick else await offload(device.workers, convert)
        return frozenset(name for name, array in arrays.items() if is_on_device(array))

    async def close(self) -> None:
        """Everything is set in motion before the first wait, so cancelling this leaks nothing."""
        refusal = EngineClosed(f"the engine for {self.name!r} was closed")
        runners = [runner for runner in self.runners if not runner.device.forked]
        emptied = [runner.dispatcher.close(runner.tenant, refusal) for runner in runners]
        for runner in runners:
            runner.plans.close(refusal)
        for runner, outcome in zip(runners, emptied, strict=True):
            if not runner.device.failure:
                await outcome.wait()

    def _runner(self, device: Device) -> Runner:
        settings = self.settings
        info = evolve(describe(device.cl_device, portable=settings.portable), **settings.facts)
        options = Options(settings.precision, settings.queues, settings.choices)
        return Runner(self.graph, Plans(self.name, device, info, options))

    def _admit(self, inputs: Mapping[str, Any] | None) -> Runner:
        """The least loaded runner, among those on whose device the inputs are."""
        runners = self.runners
        if len(runners) > 1:
            contexts = [value.context for value in (inputs or {}).values() if is_on_device(value)]
            runners = [r for r in runners if r.device.context in contexts] or runners
            runners = sorted(runners, key=lambda r: (bool(r.device.failure), r.load))
        runner = runners[0]
        runner.device.check()
        with self._lock:
            if runner.load >= self.settings.max_waiting and (
                self.waiting() >= self.settings.max_waiting
            ):
                raise Overloaded(
                    f"{self.waiting()} requests are already waiting for {self.name!r}. "
                    "Try again later, or raise max_waiting"
                )
            runner.load += 1
        return runner

    def waiting(self) -> int:
        return sum(max(0, runner.load - runner.tenant.running) for runner in self.runners)

    def _kept(self, keep: Collection[str] | bool) -> frozenset[str]:
        outputs = [spec.name for spec in self.graph.outputs]
        kept = frozenset(
            outputs if isinstance(keep, bool) else [keep] if isinstance(keep, str) else keep
        )
        if unknown := kept.difference(outputs):
            raise InputError(f"unknown output {listed(unknown)}. The model has {listed(outputs)}")
        return kept

    def _record(self, runner: Runner | None, ending: str, seconds: float) -> None:
        if self.runners[0].device.forked:
            return
        with self._lock:
            self.counts[ending] += 1
            if runner:
                runner.load -= 1
            if ending == "completed":
                self.latencies.append(seconds)
        if log.enabled():
            number = next(self._numbers)
            log.log("debug", f"request {ending}", model=self.name, request=number, seconds=seconds)
