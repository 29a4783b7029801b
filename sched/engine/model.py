"""An open engine: a loaded model, with a runner on each of its devices."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve

from clsched import log, onnx
from clsched.compiler import Options
from clsched.device import Device, describe, open_device
from clsched.dispatch.tenant import Request, numbers
from clsched.engine.batching import Batcher
from clsched.engine.inputs import (
    clean_shapes,
    converted,
    is_clean,
    is_on_device,
    is_quick,
    named,
)
from clsched.engine.plans import Case, Plans, shapes_of
from clsched.engine.runner import Runner
from clsched.engine.settings import Kept, ModelSource, Settings
from clsched.engine.stats import QUANTILES, Stats
from clsched.errors import EngineClosed, InputError, Overloaded, listed
from clsched.graph import Graph
from clsched.outcome import offload
from clsched.queues import Binding
from clsched.tune import Store

type Turns = AbstractAsyncContextManager[object]
_LATENCIES = 4096


class Model:
    def __init__(self, source: ModelSource, settings: Settings) -> None:
        """Blocks."""
        start = time.perf_counter()
        self.settings = settings
        devices = list(dict.fromkeys(map(open_device, settings.devices)))
        on_disk = any(device.is_cpu for device in devices)
        self.graph = source if isinstance(source, Graph) else onnx.load(source, on_disk=on_disk)
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else self.graph.name
        self.name = settings.name or stem
        self.runners = [self._runner(device) for device in devices]
        self._counts = Counter[str]()
        self._latencies: deque[float] = deque(maxlen=_LATENCIES)
        self._lock = threading.Lock()
        names, seconds = [device.name for device in devices], time.perf_counter() - start
        log.log("info", "loaded", model=self.name, devices=names, seconds=seconds)

    async def run(
        self, inputs: Mapping[str, Any], priority: int, keep: Kept, turns: Turns | None = None
    ) -> dict[str, Any]:
        """A stream's items come with its `turns`."""
        start, ending, runner, request = time.perf_counter(), "cancelled", None, None
        try:
            arrays = named(self.graph.inputs, inputs)
            runner = self._admit(arrays)
            if keep or (shapes := clean_shapes(self.graph.inputs, arrays)) is None:
                case = await self.case(arrays, runner.device, keep)
            else:
                case = Case(self.graph, shapes)
            found = runner.plans.find(case) or await runner.bind(case)
            if isinstance(found, Binding):
                request = runner.request(case, found, arrays, priority)
                if turns is None or not runner.dispatcher.escort.suits_stream(request):
                    outputs = await runner.dispatcher.run(request)
                else:
                    request.streamed = True
                    async with turns:
                        outputs = await runner.dispatcher.run(request)
            else:
                outputs = await runner.execute(case, arrays, partial(runner.submit, priority, None))
            ending = "completed"
            return outputs
        except Exception as error:
            ending = "refused" if isinstance(error, Overloaded) else "failed"
            raise
        finally:
            self._record(runner, request, ending, time.perf_counter() - start)

    async def case(self, arrays: dict[str, Any], device: Device, keep: Kept = False) -> Case:
        """Make the inputs clean in place, and say what plan they need."""
        device.check()
        for spec in self.graph.inputs:
            if not is_clean(spec, value := arrays[spec.name]):
                convert = partial(converted, spec, value, device)
                quick, queue = is_quick(value), device.workers.queue
                arrays[spec.name] = convert() if quick else await offload(queue, convert)
        brought = frozenset(name for name, array in arrays.items() if is_on_device(array))
        return Case(self.graph, shapes_of(arrays), brought, self._kept(keep))

    async def example(self, inputs: Mapping[str, Any]) -> tuple[Runner, Case, dict[str, Any]]:
        """Inputs that stand for others, on the first device that can take them."""
        arrays = named(self.graph.inputs, inputs)
        runner = self.runners_for(arrays.values())[0]
        return runner, await self.case(arrays, runner.device), arrays

    def runners_for(self, inputs: Iterable[object]) -> list[Runner]:
        """Those on whose device the inputs are, if any is on one. Else those that work."""
        contexts = [getattr(value, "context", None) for value in inputs if is_on_device(value)]
        holders = [runner for runner in self.runners if runner.device.context in contexts]
        return holders or [r for r in self.runners if not r.device.failure] or self.runners

    def stats(self) -> Stats:
        runners = self.runners
        if runners[0].device.forked:
            runners[0].device.check()
        with self._lock:
            counts, latencies = self._counts.copy(), sorted(self._latencies)
        batches, memory = Counter[int](), Counter[str]()
        for runner in runners:
            batches.update(dict(runner.tenant.batches))
            memory.update(runner.plans.memory.usage())
        return Stats(
            completed=counts["completed"],
            failed=counts["failed"],
            cancelled=counts["cancelled"],
            refused=counts["refused"],
            waiting=self._waiting(),
            running=sum(runner.tenant.running for runner in runners),
            batches=dict(sorted(batches.items())),
            latency={q: latencies[int(q * len(latencies))] for q in QUANTILES if latencies},
            plans=sum(len(runner.plans) for runner in runners),
            compiled=sum(runner.plans.compiled for runner in runners),
            tuned=sum(runner.tuned for runner in runners),
            programs_built=sum(runner.device.programs.built for runner in runners),
            memory=dict(memory),
        )

    async def close(self, *, wait: bool) -> None:
        """Everything is set in motion before the first wait, so cancelling this leaks nothing."""
        refusal = EngineClosed(f"the engine for {self.name!r} was closed")
        runners = [runner for runner in self.runners if not runner.device.forked]
        emptied = [runner.dispatcher.close(runner.tenant, refusal) for runner in runners]
        for runner in runners:
            runner.plans.close(refusal)
            runner.batcher.close()
        for runner, outcome in zip(runners, emptied, strict=True):
            if wait and not runner.device.failure:
                await outcome.wait()
                await offload(runner.device.workers.start, runner.plans.memory.sweep)

    def _runner(self, device: Device) -> Runner:
        settings = self.settings
        info = evolve(describe(device.cl_device, portable=settings.portable), **settings.facts)
        store = Store(device, info, settings.precision) if settings.choices is None else None
        choices = store.read() if store else settings.choices
        assert choices is not None
        plans = Plans(
            self.name, device, info, Options(settings.precision, settings.queues, choices)
        )
        return Runner(plans, Batcher(self.graph, plans, settings.max_batch), store)

    def _admit(self, inputs: Mapping[str, Any]) -> Runner:
        runner = self.runners[0]
        if len(self.runners) > 1 and not runner.device.forked:
            able = self.runners_for(inputs.values())
            runner = min(able, key=_burden)
        runner.device.check()
        with self._lock:
            limit = self.settings.max_waiting
            if (runner.load >= limit or len(self.runners) > 1) and self._waiting() >= limit:
                raise Overloaded(
                    f"{limit} requests are already waiting for {self.name!r}. "
                    "Try again later, or raise max_waiting"
                )
            runner.load += 1
        return runner

    def _waiting(self) -> int:
        return sum(max(0, runner.load - runner.tenant.running) for runner in self.runners)

    def _kept(self, keep: Kept) -> frozenset[str]:
        outputs = [spec.name for spec in self.graph.outputs]
        if isinstance(keep, bool):
            return frozenset(outputs if keep else ())
        kept = frozenset([keep] if isinstance(keep, str) else keep)
        if unknown := kept.difference(outputs):
            raise InputError(f"unknown output {listed(unknown)}. The model has {listed(outputs)}")
        return kept

    def _record(
        self, runner: Runner | None, request: Request | None, ending: str, seconds: float
    ) -> None:
        if self.runners[0].device.forked:
            return
        with self._lock:
            self._counts[ending] += 1
            if runner:
                runner.load -= 1
            if ending == "completed":
                self._latencies.append(seconds)
        if log.enabled():
            number = request.number if request else next(numbers)
            log.log("debug", f"request {ending}", model=self.name, request=number, seconds=seconds)


def _burden(runner: Runner) -> int:
    return runner.load + runner.dispatcher.schedule.others(runner.tenant)
