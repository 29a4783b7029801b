"""A model on one device."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from clsched.dispatch import Dispatcher, Request, Tenant
from clsched.dispatch.outcome import offload
from clsched.engine.plans import Case, Plans, shapes_of
from clsched.graph import Graph, Undecided
from clsched.queues import Binding
from clsched.queues.timeline import Span
from clsched.tensor import Array

if TYPE_CHECKING:
    from clsched.compiler.split import Split

_NOTHING: frozenset[str] = frozenset()
_Stages = Generator[tuple[Graph, dict[str, Array]], dict[str, Array], dict[str, Array]]


class Runner:
    def __init__(self, graph: Graph, plans: Plans) -> None:
        self.graph = graph
        self.plans = plans
        self.device = plans.device
        self.dispatcher = self.device.part(Dispatcher)
        self.tenant = Tenant(plans.name)
        self.load = 0
        """Requests that have not ended."""
        self._splits = weakref.WeakKeyDictionary[Graph, "Split"]()

    async def run(
        self,
        inputs: dict[str, Any],
        priority: int,
        device_inputs: frozenset[str] = _NOTHING,
        device_outputs: frozenset[str] = _NOTHING,
        spans: list[Span] | None = None,
    ) -> dict[str, Any]:
        """`inputs` are clean, and in the graph's order. Each step's time is added to `spans`."""
        case = Case(self.graph, shapes_of(inputs), device_inputs, device_outputs)
        binding = self.plans.find(case) or await self.bind(case)
        if not isinstance(binding, Binding):
            return await self._run_split(binding, inputs, priority, case, spans)
        request = Request(self.tenant, binding, inputs, priority)
        request.spans = spans
        return await self.dispatcher.run(request)

    async def bind(self, case: Case) -> Binding | Split:
        if split := self._splits.get(case.graph):
            return split
        try:
            return self.plans.find(case) or await self.plans.get(case)
        except Undecided as undecided:
            from clsched.compiler.split import Split

            split = await offload(self.device.workers, partial(Split, case.graph, undecided))
            return self._splits.setdefault(case.graph, split)

    async def _run_split(
        self,
        split: Split,
        inputs: Mapping[str, Any],
        priority: int,
        case: Case,
        spans: list[Span] | None,
    ) -> dict[str, Any]:
        """Run a graph whose shapes depend on its data as a series of smaller ones."""
        workers = self.device.workers
        if case.device_inputs:
            inputs = await offload(workers, partial(self._fetched, inputs))
        stack: list[_Stages] = [split.run(dict(inputs))]
        outputs: Any = None
        while stack:
            graph, outputs = await offload(workers, partial(_resume, stack[-1], outputs))
            if graph is None:
                stack.pop()
                continue
            arrays = {s.name: np.asarray(outputs[s.name], s.dtype, "C") for s in graph.inputs}
            part = await self.bind(Case(graph, shapes_of(arrays)))
            if not isinstance(part, Binding):
                stack.append(part.run(arrays))
                outputs = None
            else:
                request = Request(self.tenant, part, arrays, priority)
                request.spans = spans
                outputs = await self.dispatcher.run(request)
        return await offload(workers, partial(self._delivered, outputs, case.device_outputs))

    def _fetched(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        queue = self.device.queue
        return {n: a if isinstance(a, np.ndarray) else a.get(queue) for n, a in inputs.items()}

    def _delivered(self, outputs: Mapping[str, Array], kept: frozenset[str]) -> dict[str, Any]:
        """Copies, since a split may hand back its inputs and constants."""
        results: dict[str, Any] = {name: np.array(a, order="C") for name, a in outputs.items()}
        for name in kept:
            array = self.plans.memory.array(results[name].shape, results[name].dtype)
            array.set(results[name])
            results[name] = array
        return results


def _resume(stages: _Stages, outputs: Any) -> tuple[Graph | None, dict[str, Array]]:
    """The next graph with its inputs, or else the final outputs."""
    try:
        return stages.send(outputs)
    except StopIteration as stop:
        return None, stop.value
