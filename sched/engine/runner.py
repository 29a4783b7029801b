"""A model on one device."""

import weakref
from collections.abc import Awaitable, Callable, Generator, Mapping
from functools import partial
from typing import Any

import numpy as np

from clsched.compiler.split import Split
from clsched.device import Device
from clsched.dispatch import Dispatcher, Request, Tenant
from clsched.engine.batching import Batcher
from clsched.engine.plans import MAX_STAGES, Case, Plans, shapes_of
from clsched.errors import ModelError
from clsched.graph import Graph, Undecided
from clsched.outcome import offload
from clsched.plan import Plan
from clsched.queues import Binding
from clsched.queues.timeline import Span
from clsched.tensor import Array
from clsched.tune import Store

type Submit = Callable[[Case, Binding, Mapping[str, Any]], Awaitable[dict[str, Any]]]
"""Runs one plan on some inputs."""
type _Stages = Generator[tuple[Graph, dict[str, Array]], dict[str, Array], dict[str, Array]]


class Runner:
    def __init__(self, plans: Plans, batcher: Batcher, store: Store | None) -> None:
        self.plans = plans
        self.batcher = batcher
        self.store = store
        self.device = plans.device
        self.dispatcher = self.device.part(Dispatcher)
        self.tenant = Tenant(plans.name)
        self.load = 0
        """Requests that have not ended."""
        self.tuned = 0
        self._splits = weakref.WeakKeyDictionary[Graph, Split]()

    def request(
        self, case: Case, binding: Binding, inputs: Mapping[str, Any], priority: int
    ) -> Request:
        """One that may be joined with others."""
        request = Request(self.tenant, binding, inputs, priority)
        if not (case.device_inputs or case.device_outputs):
            self.batcher.seat(request, case.shapes)
        return request

    async def submit(
        self,
        priority: int,
        spans: list[Span] | None,
        case: Case,
        binding: Binding,
        inputs: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Run one plan for one request alone, adding its steps' times to `spans`."""
        request = Request(self.tenant, binding, inputs, priority)
        request.spans = spans
        return await self.dispatcher.run(request)

    async def plan(self, case: Case) -> Plan:
        if isinstance(found := await self.bind(case), Split):
            raise ModelError("the model has no single plan, since its shapes depend on its data")
        return found.script.plan

    async def bind(self, case: Case) -> Binding | Split:
        if split := self._splits.get(case.graph):
            return split
        try:
            return self.plans.find(case) or await self.plans.get(case)
        except Undecided:
            return self._splits.setdefault(case.graph, Split(case.graph))

    async def execute(
        self, case: Case, inputs: Mapping[str, Any], submit: Submit
    ) -> dict[str, Any]:
        """Submit the graph's plan, or each of a series if its shapes depend on its data."""
        found, workers = await self.bind(case), self.device.workers
        if isinstance(found, Binding):
            return await submit(case, found, inputs)
        if case.device_inputs:
            inputs = await offload(workers.start, partial(fetched, inputs, self.device))
        stack: list[_Stages] = [found.run(dict(inputs))]
        arrays: Any = None
        seen: set[Graph] = set()
        while stack:
            graph, arrays = await offload(workers.start, partial(_resume, stack[-1], arrays))
            if graph is None:
                stack.pop()
                continue
            if len(seen) < MAX_STAGES:
                seen.add(graph)
                self.plans.expect(len(seen))
            part = Case(graph, shapes_of(arrays))
            if isinstance(found := await self.bind(part), Binding):
                arrays = await submit(part, found, arrays)
            else:
                stack.append(found.run(arrays))
                arrays = None
        return await offload(workers.start, partial(self._delivered, arrays, case.device_outputs))

    def _delivered(self, outputs: Mapping[str, Array], kept: frozenset[str]) -> dict[str, Any]:
        """Copies, since a split may hand back its inputs and constants."""
        results: dict[str, Any] = {name: np.array(a, order="C") for name, a in outputs.items()}
        for name in kept:
            array = self.plans.memory.array(results[name].shape, results[name].dtype)
            array.set(results[name])
            results[name] = array
        return results


def fetched(arrays: Mapping[str, Any], device: Device) -> dict[str, Array]:
    """The arrays on the host. Blocks."""
    return {n: a if isinstance(a, np.ndarray) else a.get(device.queue) for n, a in arrays.items()}


def _resume(stages: _Stages, outputs: Any) -> tuple[Graph | None, dict[str, Array]]:
    """The next graph with its inputs, or else the final outputs."""
    try:
        graph, inputs = stages.send(outputs)
    except StopIteration as stop:
        return None, stop.value
    return graph, {
        spec.name: np.asarray(inputs[spec.name], spec.dtype, "C") for spec in graph.inputs
    }
