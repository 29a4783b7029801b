"""The checker notices each kind of damage to a sound plan."""

import itertools

import numpy as np
import pytest
from attrs import evolve

from clsched.extent import Scope, traced
from clsched.kernel import DeviceInfo, Launch, Stage
from clsched.plan import HOST, Download, HostCall, Plan, Step, Upload
from clsched.plan_check import check_plan, tasks_of
from clsched.tensor import FLOAT16, FLOAT32, Kind, Storage, View
from random_graphs import SIZES, RandomGraph
from support import DEVICES, plan_for

SHARING = DeviceInfo(concurrent_writes=True)


def flaws(plan, device=SHARING):
    return {finding.flaw for finding in check_plan(plan, traced, device)}


def random_plans(device, queues):
    for seed in range(12):
        case = RandomGraph(seed, moves=8)
        yield plan_for(case.graph, case.inputs(SIZES[0]), device, queues=queues)


def with_step(plan, index, **changes):
    steps = list(plan.steps)
    steps[index] = evolve(steps[index], **changes)
    return evolve(plan, steps=tuple(steps))


def test_it_notices_a_removed_wait():
    """Without concurrent writes, the compiler waits only where it must."""
    device, tried = DeviceInfo(), 0
    for plan in random_plans(device, queues=4):
        assert not flaws(plan, device)
        whole = tasks_of(plan.steps)
        for index, step in enumerate(plan.steps):
            for wait in step.waits:
                damaged = with_step(plan, index, waits=tuple(set(step.waits) - {wait}))
                if tasks_of(damaged.steps)[index].after != whole[index].after:
                    assert flaws(damaged, device) & {"race", "shared buffer"}
                    tried += 1
    assert tried > 100


def test_it_notices_a_removed_flush():
    tried = 0
    for plan in itertools.islice(random_plans(SHARING, queues=3), 4):
        for index, step in enumerate(plan.steps):
            if step.flush:
                assert flaws(with_step(plan, index, flush=False)) == {"unflushed"}
                tried += 1
    assert tried > 20


def test_it_notices_a_chain_without_its_waits():
    chains = 0
    for plan in random_plans(DEVICES["hopper"], queues=None):
        assert not flaws(plan)
        for index, step in enumerate(plan.steps):
            stages = getattr(step.action, "stages", ())
            written = {view.storage for stage in stages for view in stage.launch.writes}
            if any(view.storage in written for stage in stages for view in stage.launch.reads):
                loose = evolve(step.action, stages=tuple(evolve(s, waits=()) for s in stages))
                assert "race" in flaws(with_step(plan, index, action=loose))
                chains += 1
    assert chains


def launch(reads=(), writes=()):
    return Launch("test", "", (), (), 1, 1, tuple(reads), tuple(writes))


def step(action, queue=0, waits=()):
    return Step(action, "test", queue=queue, waits=waits, flush=True)


def plan_of(steps, buffers, inputs=(), outputs=()):
    return Plan(
        steps=tuple(steps),
        inputs={str(n): (view.storage,) for n, view in enumerate(inputs)},
        outputs={str(n): view for n, view in enumerate(outputs)},
        buffers=tuple(tuple(view.storage for view in views) for views in buffers),
        nests={},
        weights={},
        faults=None,
        checks=(),
        decisions={},
        element_counts=(),
        scope=Scope(),
    )


@pytest.fixture
def a():
    return View.fresh(FLOAT32, (4, 6))


@pytest.fixture
def b():
    return View.fresh(FLOAT16, (4, 6))


def side_by_side(a, first, second):
    return plan_of([step(launch(writes=[first])), step(launch(writes=[second]), 1)], [[a]])


def test_interleaved_writes_are_apart_only_where_the_device_allows(a):
    plan = side_by_side(a, a.sliced(1, 0, 3, 2), a.sliced(1, 5, 3, -2))
    assert flaws(plan) == set()
    assert flaws(plan, DeviceInfo()) == {"shared buffer"}


def test_declared_pieces_are_not_trusted(a):
    first, second = a.sliced(1, 0, 4).piece(a, 0), a.sliced(1, 3, 3).piece(a, 1)
    assert flaws(side_by_side(a, first, second)) == {"race"}


def test_storages_race_through_their_buffer_by_bytes(a, b):
    def plan(row):
        steps = [step(launch(writes=[b])), step(launch(writes=[a.sliced(0, row, 1)]), 1)]
        return plan_of(steps, [[a, b]])

    assert flaws(plan(1)) == {"race"}
    assert flaws(plan(2)) == set()


def test_a_write_must_wait_for_readers(a):
    steps = [step(launch(writes=[a])), step(launch(reads=[a]), 1, (0,))]
    assert flaws(plan_of([*steps, step(launch(writes=[a]))], [[a]])) == {"race"}
    assert flaws(plan_of([*steps, step(launch(writes=[a]), waits=(1,))], [[a]])) == set()


def test_reads_need_their_own_storages_contents(a, b):
    half_written = [step(launch(writes=[a.sliced(1, 0, 5)])), step(launch(reads=[a]))]
    assert flaws(plan_of(half_written, [[a]])) == {"unwritten"}
    in_turn = [step(launch(writes=[a])), step(launch(writes=[b])), step(launch(reads=[a]))]
    assert flaws(plan_of(in_turn, [[a], [b]])) == set()
    assert flaws(plan_of(in_turn, [[a, b]])) == {"overwritten"}
    in_place = [step(launch(writes=[a])), step(launch(reads=[a], writes=[b]))]
    assert flaws(plan_of(in_place, [[a, b]])) == {"overwritten"}


def test_zeroed_storages_may_be_read_and_weights_need_a_source():
    zeros, weight = (View.whole(Storage(FLOAT32, 4, k), (4,)) for k in (Kind.ZEROED, Kind.WEIGHT))
    assert flaws(plan_of([step(launch(reads=[zeros]))], [[zeros]])) == set()
    assert flaws(plan_of([step(launch(reads=[weight]))], [])) == {"unwritten"}


@pytest.mark.parametrize(("start", "stride"), [(1, 1), (2, -1)])
def test_a_view_must_stay_in_its_storage(a, start, stride):
    outside = a.sliced(0, start, 4, stride)
    assert flaws(plan_of([step(launch(writes=[outside]))], [[a]])) == {"out of bounds"}


def test_hazards_on_the_host(a, b):
    call = HostCall(np.copy, (a,), (b,))

    def plan(call_waits, upload_waits):
        steps = [
            step(launch(writes=[a])),
            step(Download(a.storage)),
            step(call, HOST, call_waits),
            step(Upload(b.storage), waits=upload_waits),
        ]
        return plan_of(steps, [[a], [b]])

    assert flaws(plan((1,), (2,))) == set()
    assert flaws(plan((0,), (2,))) == flaws(plan((1,), ())) == {"race"}


def test_outputs_must_reach_the_host_finished(a):
    write, download = step(launch(writes=[a])), step(Download(a.storage))
    assert flaws(plan_of([write, download], [[a]], outputs=[a])) == set()
    assert flaws(plan_of([write], [[a]], outputs=[a])) == {"unwritten"}
    assert flaws(plan_of([write, download, write], [[a]], outputs=[a])) == {"stale"}


def test_an_input_must_be_uploaded(a):
    read = step(launch(reads=[a]))
    assert flaws(plan_of([step(Upload(a.storage)), read], [[a]], inputs=[a])) == set()
    assert flaws(plan_of([read], [[a]], inputs=[a])) == {"unwritten"}


def test_malformed_plans(a, b):
    write = launch(writes=[a])
    forwards = evolve(write, stages=(Stage(launch(), "test", (0,)),))
    for steps in (
        [step(write, waits=(0,))],
        [step(forwards)],
        [step(write, HOST)],
        [step(launch(writes=[b]))],
        [step(evolve(write, tiles=0))],
        [step(evolve(write, arguments=(b.storage,)))],
    ):
        assert flaws(plan_of(steps, [[a]])) == {"malformed"}
