"""Random graphs: their plans are race-free on any device, and their results are the references'."""

import numpy as np
import pytest

from clsched.compiler import Signature
from clsched.plan_check import check_plan
from random_graphs import SIZES, RandomGraph
from support import CPU, DEVICES, GPU, SMALL_GPU, launches, plan_for, reference, run_each


def check_plans(seed):
    """Returns a plan, and how many shapes it served."""
    case = RandomGraph(seed, moves=3 + seed % 13)
    device = list(DEVICES.values())[seed % 3]
    on_device = seed % 7 == 0
    requests = [case.inputs(sizes) for sizes in SIZES]
    plan = plan_for(
        case.graph,
        requests[0],
        device,
        queues=None if device.chains and seed % 4 else 1 + seed // 3 % 8,
        precision="fp16" if seed % 5 < 2 else "fp32",
        device_inputs=frozenset(["x0"] * on_device),
        device_outputs=frozenset(["y0"] * on_device),
    )
    served = 0
    for inputs in requests[:2]:
        _, values = Signature.of(case.graph, [array.shape for array in inputs.values()])
        if sizes := plan.scope.bind(values):
            assert check_plan(plan, sizes, device) == [], f"seed {seed}"
            served += 1
    return plan, served


@pytest.mark.parametrize("first", range(0, 300, 60))
def test_plans_are_race_free(first):
    plans, served = zip(*map(check_plans, range(first, first + 60)), strict=True)
    # The seeds must reach what could go wrong.
    assert min(served) > 0 and served.count(2) > 20
    assert any(len(storages) > 2 for plan in plans for storages in plan.buffers)
    assert any(step.queue > 2 and step.waits for plan in plans for step in plan.steps)
    assert any(launch.stages for plan in plans for launch in launches(plan))


def check_results(seed, moves, facts, queue_counts):
    case = RandomGraph(seed, moves)
    precision = "fp16" if seed % 3 == 0 else "fp32"
    requests = [case.inputs(sizes) for sizes in SIZES[: 2 + (seed % 4 == 1)]]
    expected = [reference(case.graph, inputs) for inputs in requests]
    for queues in queue_counts:
        results = run_each(case.graph, requests, queues=queues, precision=precision, facts=facts)
        for got, want in zip(results, expected, strict=True):
            for name, array in want.items():
                bound = (2e-2 if precision == "fp16" else 5e-5) * max(1, np.abs(array).max())
                np.testing.assert_allclose(got[name], array, 0, bound, strict=True, err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_results_match_the_references(seed):
    check_results(seed, 8, GPU if seed % 4 == 2 else None, [None, *range(1, 9)])


@pytest.mark.oclgrind
@pytest.mark.parametrize(("seed", "facts"), [(100, SMALL_GPU), (102, GPU), (104, CPU)])
def test_small_graphs_on_each_kind_of_device(seed, facts):
    check_results(seed, 5, facts, [2])


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(1000, 1200))
def test_many_more_seeds(seed):
    check_plans(seed)
    check_results(seed, 4 + seed % 11, (None, None, None, GPU, CPU)[seed % 5], [None, 1 + seed % 8])
