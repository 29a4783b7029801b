"""Compiles and tunes ahead of traffic."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve

from clsched.compiler.rows import Unproven
from clsched.dispatch import Request
from clsched.engine.inputs import named
from clsched.engine.model import Model
from clsched.engine.plans import Case, shapes_of
from clsched.engine.runner import Runner, fetched
from clsched.engine.settings import Kept
from clsched.log import log
from clsched.outcome import offload
from clsched.queues import Binding, Script
from clsched.queues.timeline import Span
from clsched.tensor import Array
from clsched.tune import Choices, tune, undecided
from clsched.turns import short_turns


async def warm_up(
    model: Model,
    inputs: Mapping[str, Any],
    keep: Kept,
    tuning: bool,
    progress: Callable[[float], None],
) -> None:
    """Prepare each device for a request, and for the batches that it can be joined into."""
    arrays, jobs = named(model.graph.inputs, inputs), []
    progress(0.0)
    for runner in model.runners_for(arrays.values()):
        case = await model.case(arrays, runner.device, keep)
        binding, batches = await runner.bind(case), []
        if isinstance(binding, Binding) and not (case.device_inputs or case.device_outputs):
            batches = await offload(
                runner.device.workers.start, partial(_batches, runner, case, binding)
            )
        jobs += [(runner, each) for each in (case, *batches)]

    def report(done: int, share: float) -> None:
        progress((done + share) / len(jobs))

    for index, (runner, case) in enumerate(jobs):
        batch = arrays
        if case.shapes != shapes_of(arrays):
            batch = await offload(runner.device.workers.start, partial(_repeated, arrays, case))
        await runner.execute(
            case, batch, partial(_rehearse, runner, tuning, partial(report, index))
        )
        report(index, 1)


def _batches(runner: Runner, case: Case, alone: Binding) -> list[Case]:
    try:
        merger, rows = runner.batcher.merger(case.shapes, alone), case.shapes[0][0]
        merger.require(rows)
    except Unproven:
        return []
    for size in merger.classes():
        if 2 * rows <= size <= merger.most:
            merger.prepare(size)
    return [merger.case(size) for size in merger.classes() if size >= 2 * rows]


def _repeated(inputs: Mapping[str, Array], case: Case) -> dict[str, Array]:
    pairs = zip(inputs.items(), case.shapes, strict=True)
    return {name: array[np.arange(shape[0]) % len(array)] for (name, array), shape in pairs}


async def _rehearse(
    runner: Runner,
    tuning: bool,
    progress: Callable[[float], None],
    case: Case,
    binding: Binding,
    inputs: Mapping[str, Any],
) -> dict[str, Any]:
    """Tune one plan, and run it: some runtimes compile a kernel at its first launch."""
    plans, store, bench = runner.plans, runner.store, _Bench(runner, case, inputs)
    offloaded = partial(offload, runner.device.workers.start)
    try:
        if tuning and store and undecided(binding.script.plan, plans.options.choices):
            known = {**plans.options.choices, **await offloaded(store.read)}
            if chosen := await tune(bench, binding.script.plan, known, progress):
                await offloaded(partial(store.add, chosen))
                runner.tuned += len(chosen)
                log("info", "tuned", model=plans.name, shapes=case.shapes, decisions=len(chosen))
            bench.scripts += plans.choose({**plans.options.choices, **known, **chosen})
            binding = await plans.get(case)
        return await bench.submit(binding)
    finally:
        for script in bench.scripts:
            plans.memory.retire(script)


class _Bench:
    def __init__(self, runner: Runner, case: Case, inputs: Mapping[str, Any]) -> None:
        self._runner = runner
        self._case = case
        self._inputs = inputs
        self.scripts: list[Script] = []
        """Holding them keeps their programs for the final plan."""

    async def load(self, choices: Choices, *, serial: bool) -> Binding:
        plans = self._runner.plans
        queues = 1 if serial else plans.options.queues

        @short_turns()
        def build() -> Binding:
            binding = plans.compile(
                self._case, evolve(plans.options, choices=choices, queues=queues)
            )
            binding.script.build(plans.device)
            return binding

        binding = await offload(plans.device.workers.start, build)
        self.scripts.append(binding.script)
        return binding

    async def run(self, binding: Binding, spans: list[Span] | None = None) -> Mapping[str, Array]:
        outputs, device = await self.submit(binding, spans), self._runner.device
        if self._case.device_outputs:
            return await offload(device.workers.start, partial(fetched, outputs, device))
        return outputs

    def unload(self, binding: Binding) -> None:
        self._runner.plans.memory.retire(binding.script)

    async def submit(self, binding: Binding, spans: list[Span] | None = None) -> dict[str, Any]:
        request = Request(self._runner.tenant, binding, self._inputs, 0)
        request.spans, request.counted = spans, False
        return await self._runner.dispatcher.run(request)
