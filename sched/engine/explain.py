"""Says how a request would run."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import frozen

from clsched.compiler import traced_for
from clsched.compiler.fuse import fuse
from clsched.compiler.rows import Unproven
from clsched.engine.plans import Case
from clsched.engine.runner import Runner
from clsched.kernel import Launch
from clsched.outcome import offload
from clsched.plan import Download, Upload
from clsched.queues import Binding, Script
from clsched.queues.slot import Capacity
from clsched.queues.timeline import StepKind, queue_name, step_kind
from clsched.turns import short_turns


@frozen
class StepSummary:
    kind: StepKind
    label: str
    """The node, input or output that it came from."""
    nodes: tuple[str, ...]
    """All the nodes that a launch computes: more than one if they were fused or chained."""
    kernel: str
    """A launch's family, else empty."""
    choice: str
    """The tuning candidate in use, if there were several."""
    queue: str
    waits: tuple[int, ...]
    """The steps on other queues that must end first."""
    nbytes: int
    """What a transfer moves."""
    flops: int


@frozen
class PlanSummary:
    steps: tuple[StepSummary, ...]
    weight_bytes: int
    activation_bytes: int
    """For each request in flight."""


@frozen
class Explanation:
    device: str
    precision: str
    plans: tuple[PlanSummary, ...]
    """More than one if the model's shapes or control flow depend on its data."""
    max_batch: int
    """The most rows that such requests are joined into; 1 if they are not."""
    batching: str
    """Why."""


async def explain(runner: Runner, case: Case, inputs: Mapping[str, Any]) -> Explanation:
    offloaded, plans = partial(offload, runner.device.workers.start), runner.plans
    parts: dict[Script, tuple[Case, Binding]] = {}

    async def note(part: Case, binding: Binding, arrays: Mapping[str, Any]) -> dict[str, Any]:
        parts.setdefault(binding.script, (part, binding))
        return {} if part is case else await runner.submit(0, None, part, binding, arrays)

    await runner.execute(case, inputs, note)
    choices = plans.options.choices
    summaries = [await offloaded(partial(_summary, *part, choices)) for part in parts.values()]
    try:
        if not isinstance(binding := await runner.bind(case), Binding):
            raise Unproven("its shapes or its control flow depend on its data")
        if case.device_inputs:
            raise Unproven("an input is on the device")
        merger = runner.batcher.merger(case.shapes, binding)
        await offloaded(partial(merger.require, case.shapes[0][0]))
        most, reason = merger.most, "no row of the inputs affects another"
    except Unproven as unproven:
        most, reason = 1, str(unproven)
    return Explanation(runner.device.name, plans.options.precision, tuple(summaries), most, reason)


@short_turns()
def _summary(case: Case, binding: Binding, choices: Mapping[str, str]) -> PlanSummary:
    fused: dict[str, list[str]] = {}
    for group in fuse(traced_for(case.graph, case.shapes)[2]):
        fused.setdefault(group.calls[0].label, []).extend(call.label for call in group.calls)
    plan, sizes, steps = binding.script.plan, binding.sizes, []
    for step in plan.steps:
        action, nodes, choice = step.action, list[str](), ""
        if isinstance(action, Launch):
            staged = [label for s in action.stages for label in s.launch.labels or [s.label]]
            for label in staged or [step.label]:
                nodes += fused.get(label, [label])
        if step.decision and (candidates := plan.decisions.get(step.decision)):
            choice = choices.get(step.decision, "")
            choice = choice if choice in candidates else candidates[0]
        summary = StepSummary(
            step_kind(action),
            step.label,
            tuple(dict.fromkeys(nodes)),
            action.family if isinstance(action, Launch) else "",
            choice,
            queue_name(step.queue),
            step.waits,
            sizes(action.storage.nbytes) if isinstance(action, Upload | Download) else 0,
            sizes(action.flops) if isinstance(action, Launch) else 0,
        )
        steps.append(summary)
    weights = sum(sizes(weight.nbytes) for weight in binding.script.weights)
    return PlanSummary(tuple(steps), weights, sum(Capacity.of(binding).allocations()))
