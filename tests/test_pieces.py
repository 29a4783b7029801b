"""Large inputs that a GPU takes in pieces, so that it starts while the rest is on its way."""

import numpy as np
import pytest
from traffic import together

from clsched.compiler import Signature, pieces
from clsched.plan import UPLOAD_QUEUE, Upload
from clsched.plan_check import check_plan
from random_graphs import SIZES, RandomGraph
from support import (
    DEVICES,
    GPU,
    assert_close,
    engine_for,
    graph_of,
    launches,
    normal,
    plan_for,
    reference,
    run_each,
)


@pytest.fixture
def eager(monkeypatch):
    """Even the smallest input is cut, and as much as can be runs for each piece."""
    for name, value in {"_LEAST_BYTES": 1, "_LEAST_ROWS": 4, "_BUSY_ELEMENTS": 0}.items():
        monkeypatch.setattr(pieces, name, value)
    monkeypatch.setattr(pieces, "_ELEMENTS_A_BYTE", 1000)


def network(rng):
    first, second = normal(rng, 16, 3, 3, 3), normal(rng, 16, 16, 3, 3)

    def function(g, x):
        features = g.conv(x, first, pads=1).relu()
        return (g.conv(features, second, pads=1) + features).mean(2, 3) - features.mean(0, 2, 3)

    return function


def test_the_first_pieces_kernels_need_not_wait_for_the_second(rng):
    graph, inputs = graph_of(network(rng), np.zeros((32, 3, 224, 224), np.float32))
    device = DEVICES["hopper"]
    plan = plan_for(graph, inputs, device)
    first, second = (n for n, step in enumerate(plan.steps) if isinstance(step.action, Upload))
    assert first + 1 < second and not plan.steps[second].waits
    assert plan.steps[first].queue == plan.steps[second].queue == UPLOAD_QUEUE
    for rows in (17, 31, 32):
        assert check_plan(plan, plan.scope.bind([rows]), device) == []
    whole = plan_for(graph, inputs, device, device_inputs=frozenset(inputs))
    assert len(whole.inputs["x0"]) == len(plan_for(graph, inputs, DEVICES["cpu"]).inputs["x0"]) == 1
    flops = [sum(launch.flops for launch in launches(each)) for each in (plan, whole)]
    assert flops[0] == pytest.approx(flops[1], rel=0.1)


@pytest.mark.parametrize("varying", [(0,), ()])
@pytest.mark.parametrize(
    ("function", "cut"),
    [
        (lambda conv, x, w: conv(conv(x).relu()), True),
        (lambda conv, x, w: conv(conv(x).softmax(0)), True),
        (lambda conv, x, w: [y := conv(x), y.reshape(-1, 8, 8).max(2)], True),
        (lambda conv, x, w: conv(conv(x.softmax(1)).relu().max(1, keepdims=True) + w), True),
        (lambda conv, x, w: conv(x + w), False),  # That addend has rows of its own.
        (lambda conv, x, w: conv(x.softmax(0)), False),
        (lambda conv, x, w: conv(x.transpose(1, 0, 2, 3)), False),
        (lambda conv, x, w: conv(conv(x)) + x.sum(0), False),
    ],
)
def test_only_what_keeps_rows_apart_runs_for_each_piece(eager, rng, function, cut, varying):
    weights = normal(rng, 8, 8, 1, 1)
    graph, inputs = graph_of(
        lambda g, x: function(lambda y: g.conv(y, weights), x, weights),
        normal(rng, 8, 8, 2, 4),
        varying=varying,
    )
    assert len(plan_for(graph, inputs).inputs["x0"]) == 1 + cut
    assert_close(run_each(graph, [inputs], facts=GPU)[0], reference(graph, inputs))


@pytest.mark.anyio
@pytest.mark.parametrize("queues", [None, 1])
async def test_pieces_are_cut_from_a_request_a_batch_and_a_streams_item(eager, rng, queues):
    weights = normal(rng, 4, 1, 1, 1)
    requests = [{"x0": normal(rng, rows, 1, 400, 400)} for rows in (7, 8, 3, 2, 3)]
    graph, _ = graph_of(lambda g, x: g.conv(x, weights, strides=7), requests[0]["x0"])
    async with engine_for(graph, facts=GPU, max_batch=8, queues=queues) as engine:
        await engine.warmup(requests[3], tune=False)
        assert len((await engine.plan(requests[0])).inputs["x0"]) == 2
        got = [await engine.run(inputs) for inputs in requests[:2]]
        got += await together(engine, requests[2:])
        assert 3 in engine.stats().batches
        async with engine.stream(requests) as results:
            got += [outputs async for outputs in results]
    for outputs, inputs in zip(got, 2 * requests, strict=True):
        assert_close(outputs, reference(graph, inputs))


def test_random_graphs_in_pieces_are_race_free_and_right(eager, monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_ROWS", 2)
    cut = []
    for seed in range(150):
        case, device = RandomGraph(seed, moves=3 + seed % 9), DEVICES["hopper"]
        inputs = case.inputs(SIZES[0])
        plan = plan_for(case.graph, inputs, device, queues=[None, None, 1, 4][seed % 4])
        if any(len(each) > 1 for each in plan.inputs.values()):
            _, values = Signature.of(case.graph, [array.shape for array in inputs.values()])
            assert check_plan(plan, plan.scope.bind(values), device) == [], f"seed {seed}"
            cut.append((case.graph, inputs))
    assert len(cut) > 10
    for graph, inputs in cut[:6]:
        assert_close(run_each(graph, [inputs], facts=GPU)[0], reference(graph, inputs), 1e-4)
