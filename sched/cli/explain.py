"""Prints a model's plan."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from attrs import asdict, evolve

from clsched import Engine, Explanation, PlanSummary, Span, StepSummary
from clsched.cli import text
from clsched.cli.arrays import Arrays
from clsched.cli.destination import Destination
from clsched.cli.inputs import declared, described
from clsched.cli.timeline import draw, length

_PROFILES = 9
_NODES_SHOWN = 6


async def show_plan(
    engine: Engine, inputs: Arrays, picture: Destination | None, as_json: bool
) -> None:
    explanation, spans = await engine.explain(inputs), list[Span]()
    if picture:
        await engine.run(inputs)
        profiles = [await engine.profile(inputs) for _ in range(_PROFILES)]
        spans = sorted(profiles, key=length)[_PROFILES // 2]
        title = f"{engine.name} on {explanation.device}, {explanation.precision}"
        with picture.open() as file:
            file.write(draw(_relabelled(spans, explanation), title, described(inputs)))
    if as_json:
        print(json.dumps(asdict(explanation) | {"spans": [asdict(s) for s in spans]}, indent=2))
        return
    for number, plan in enumerate(explanation.plans, 1):
        if len(explanation.plans) > 1:
            print(f"Plan {number} of {len(explanation.plans)}")
        _print_steps(plan, spans if len(explanation.plans) == 1 else [])
        print()
    facts = [
        ("Model", engine.name),
        ("Inputs", declared(engine.inputs)),
        ("Outputs", declared(engine.outputs)),
        ("Request", described(inputs)),
        *_totals(explanation),
    ]
    if picture:
        facts.append(("Timeline", f"{text.duration(length(spans))}, drawn in {picture.path}"))
    text.print_table(["", ""], facts)


def _relabelled(spans: Sequence[Span], explanation: Explanation) -> list[Span]:
    """A chain is named after its first node, which says little of a launch that has dozens."""
    counts = {
        (number, step.label): len(step.nodes)
        for plan in explanation.plans
        for number, step in enumerate(plan.steps)
    }
    return [
        evolve(span, label=f"{count} nodes from {span.label}")
        if (count := counts.get((span.step, span.label), 0)) > _NODES_SHOWN
        else span
        for span in spans
    ]


def _print_steps(plan: PlanSummary, spans: Sequence[Span]) -> None:
    times = {span.step: [text.duration(span.seconds)] for span in spans}
    text.print_table(
        [">Step", "Queue", "Awaits", "Runs", ">Work", *[">Time"] * bool(spans), "For"],
        [
            [
                *(number, step.queue, ", ".join(map(str, step.waits)), step.kernel or step.kind),
                *(_work(step), *times.get(number, []), _nodes(step)),
            ]
            for number, step in enumerate(plan.steps)
        ],
    )


def _work(step: StepSummary) -> str:
    if step.nbytes:
        return text.size(step.nbytes)
    return text.operations(step.flops) if step.flops else ""


def _nodes(step: StepSummary) -> str:
    nodes = list(step.nodes or [step.label])
    if len(nodes) > _NODES_SHOWN:
        nodes[_NODES_SHOWN - 2 : -1] = [f"{len(nodes) - _NODES_SHOWN + 1} more"]
    return " + ".join(nodes)


def _totals(explanation: Explanation) -> Iterator[tuple[str, str]]:
    plans = explanation.plans
    steps = [step for plan in plans for step in plan.steps]
    launches = [step for step in steps if step.kind == "launch"]
    nodes = {node for step in launches for node in step.nodes}
    queues = Counter(step.queue for step in steps)
    weights = text.size(sum(plan.weight_bytes for plan in plans))
    activations = text.size(sum(plan.activation_bytes for plan in plans))
    yield "Device", f"{explanation.device}, in {explanation.precision}"
    yield (
        "Fusion",
        f"{text.counted(len(nodes), 'node')} in {text.counted(len(launches), 'launch')}, "
        f"of which {sum(len(step.nodes) > 1 for step in launches)} compute several",
    )
    yield "Queues", "; ".join(f"{q}: {text.counted(n, 'step')}" for q, n in sorted(queues.items()))
    yield "Memory", f"{weights} of weights, and {activations} for each request in flight"
    verdict = f"up to {explanation.max_batch} rows" if explanation.max_batch > 1 else "none"
    yield "Batching", f"{verdict}: {explanation.batching}"
