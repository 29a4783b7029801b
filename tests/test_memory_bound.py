"""A request's buffers stay within 1.5 times the most that its schedule can have alive at once."""

import os
from collections import defaultdict, deque
from pathlib import Path

import pytest
from attrs import evolve

from clsched.compiler import Options, compile_plan
from clsched.extent import traced
from clsched.onnx import load
from clsched.plan import device_regions
from clsched.plan_check import check_plan, tasks_of
from clsched.queues.slot import Capacity
from random_graphs import SIZES, RandomGraph
from support import DEVICES, check, graph_of, normal, plan_for

BOUND = 1.5
MODELS = Path(os.environ.get("MODELS", "models"))
NAMES = [
    "resnet50",
    "googlenet",
    "mobilenet_v2",
    "inception_v3",
    "squeezenet1_1",
    "unet",
    "bert",
    "dlrm",
]


def most_alive(plan):
    """The heaviest set of storages of which none ends before another starts.

    By Dilworth's theorem that is all their bytes, less a greatest flow from earlier to later ones.
    """
    placed = {storage for sharers in plan.buffers for storage in sharers}
    users, before_all = defaultdict(int), defaultdict(lambda: -1)
    for index, task in enumerate(tasks_of(plan.steps)):
        for storage in placed & {view.storage for view in device_regions(task.action)}:
            users[storage] |= 1 << index
            before_all[storage] &= task.after
    room = defaultdict(lambda: defaultdict(int))
    for early in users:
        room["source"][early, "ends"] = room[early, "starts"]["sink"] = traced(early.nbytes)
        for late in users:
            if not users[early] & ~before_all[late]:
                room[early, "ends"][late, "starts"] = traced(early.nbytes)
    return sum(traced(storage.nbytes) for storage in users) - greatest_flow(room)


def greatest_flow(room):
    total = 0
    while True:
        paths, frontier = {"source": []}, deque(["source"])
        while frontier and "sink" not in paths:
            node = frontier.pop()
            for other, left in room[node].items():
                if left and other not in paths:
                    paths[other] = [*paths[node], (node, other)]
                    frontier.append(other)
        if "sink" not in paths:
            return total
        amount = min(room[a][b] for a, b in paths["sink"])
        for a, b in paths["sink"]:
            room[a][b] -= amount
            room[b][a] += amount
        total += amount


def overhead(plan):
    sizes = [max(traced(storage.nbytes) for storage in sharers) for sharers in plan.buffers]
    return Capacity(sizes, (), plan.nests).nbytes / most_alive(plan)


def many_after_one(g, x):
    """Eight small tensors are alive at once, after one as large as all of them."""
    x = g.concat([x] * 8, 1).softmax(1).reshape(-1, 8, 37).max(1)
    parts = [(x * n).softmax(1) for n in range(1, 8)]
    return sum(part.softmax(0) for part in parts).softmax(1)


@pytest.mark.oclgrind
@pytest.mark.parametrize("queues", [None, 1, 4])
def test_small_buffers_lie_within_a_large_one(rng, queues):
    x = normal(rng, 3, 37)
    plan = plan_for(*graph_of(many_after_one, x), DEVICES["cpu"], queues=queues)
    assert plan.nests and overhead(plan) <= BOUND
    assert check_plan(plan, traced, DEVICES["cpu"]) == []
    check(many_after_one, x, queues=queues)


def test_the_checker_notices_a_buffer_in_one_that_is_in_use(rng):
    plan = plan_for(*graph_of(many_after_one, normal(rng, 3, 37)), DEVICES["cpu"], queues=1)
    crowded = evolve(plan, nests={0: tuple(range(1, len(plan.buffers)))})
    assert {finding.flaw for finding in check_plan(crowded, traced, DEVICES["gpu"])} == {"race"}


def test_most_alive_counts_branches_that_may_run_together(rng):
    def branches(g, x):
        return [x.softmax(axis).softmax(2).max(1, 2) for axis in (0, 1)]

    graph, inputs = graph_of(branches, normal(rng, 2, 50, 50))
    tensors = [most_alive(plan_for(graph, inputs, queues=n)) // inputs["x0"].nbytes for n in (1, 2)]
    assert tensors == [3, 5]


@pytest.mark.parametrize("queues", [1, 2, 8])
def test_random_graphs(queues):
    for seed in range(40):
        case = RandomGraph(seed, moves=14)
        plan = plan_for(case.graph, case.inputs(SIZES[0]), DEVICES["cpu"], queues=queues)
        assert 1 <= overhead(plan) <= BOUND, f"seed {seed}"


@pytest.mark.parametrize("queues", [None, 1, 8])
def test_residual_and_inception_stages(rng, queues):
    def network(g, x):
        def conv(x, inputs, outputs, taps=1, strides=1):
            weights = normal(rng, outputs, inputs, taps, taps)
            return g.conv(x, weights, strides=strides, pads=taps // 2).relu()

        x, width = conv(x, 3, 32, 3, strides=2), 32
        for _ in range(4):
            x = x + conv(conv(conv(x, width, 8), 8, 8, 3), 8, width)
            towers = [conv(conv(x, width, 8), 8, width // 2, taps) for taps in (1, 3, 5)]
            pooled = conv(g.pool(x, "max", 3, pads=1), width, width // 2)
            x, width = g.pool(g.concat([*towers, pooled], 1), "max", 2, strides=2), width * 2
        return x.mean(2, 3)

    graph, inputs = graph_of(network, normal(rng, 2, 3, 128, 128))
    for device in DEVICES.values():
        assert 1 <= overhead(plan_for(graph, inputs, device, queues=queues)) <= BOUND


@pytest.mark.parametrize("name", NAMES)
def test_exported_models(name):
    if not (path := MODELS / f"{name}.onnx").exists():
        pytest.skip("needs `make models`")
    graph = load(path)
    shapes = [
        [dim if isinstance(dim, int) else 128 if axis else 1 for axis, dim in enumerate(spec.shape)]
        for spec in graph.inputs
    ]
    for kind, options in [
        ("cpu", Options()),
        ("gpu", Options(queues=8)),
        ("hopper", Options("fp16")),
    ]:
        plan = compile_plan(graph, shapes, DEVICES[kind], options)
        assert check_plan(plan, traced, DEVICES[kind]) == []
        assert 1 <= overhead(plan) <= BOUND, kind
