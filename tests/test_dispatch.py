"""Sharing a device: loops, priority, fairness, limits, cancellation and closing."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from onnx.helper import make_node
from traffic import (
    PATIENCE,
    assert_adds_one,
    calling,
    filled,
    jammed,
    late_array,
    model_of,
    plus_one,
    until,
)

import clsched
from clsched.dispatch import Dispatcher, schedule
from clsched.ops.custom import HostStep, Kernel
from clsched.queues import Replay
from support import GPU, assert_close, engine_for, normal, onnx_model

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("facts", [None, GPU])
async def test_loops_of_both_kinds_on_several_threads_share_an_engine(facts):
    async def client(number):
        for turn in range(20):
            await assert_adds_one(engine, 100 * number + turn, 1 + turn % 2, priority=number % 3)

    async def clients(first):
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as group:
                for number in range(first, first + 8):
                    group.start_soon(client, number)

    def on_threads():
        backends = ["asyncio", "trio"] * 2
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: anyio.run(clients, 8 * n, backend=backends[n]), range(4)))

    async with engine_for(plus_one(), facts=facts) as engine:
        await anyio.to_thread.run_sync(on_threads)
        assert engine.stats().completed == 640


def test_a_loop_that_stops_with_requests_pending_holds_up_no_other():
    engine, stopped = engine_for(plus_one()), asyncio.new_event_loop()
    stopped.run_until_complete(engine.__aenter__())
    stopped.run_until_complete(engine.warmup(filled(0), tune=False))
    tasks = [stopped.create_task(assert_adds_one(engine, number)) for number in range(8)]
    stopped.stop()
    stopped.run_forever()  # For one turn.
    asyncio.run(asyncio.wait_for(assert_adds_one(engine), PATIENCE))
    stopped.run_until_complete(asyncio.gather(*tasks))
    stopped.run_until_complete(engine.aclose())
    stopped.close()


async def test_two_models_with_equal_names_and_other_weights_stay_apart(rng):
    x, matrices = normal(rng, 1, 64), [normal(rng, 64, 64) for _ in range(2)]
    first, second = (engine_for(model_of(lambda g, x, m=m: x @ m, ("b", 64))) for m in matrices)
    async with first, second, calling() as calls:
        for engine in (first, second) * 4:
            await calls.start(engine, {"x": x})
        await until(lambda: len(calls.order) == 8)
    for outputs, matrix in zip(calls.endings, matrices * 4, strict=True):
        assert_close(outputs["y"], x @ matrix)


async def test_higher_priority_goes_first_and_equals_keep_their_order():
    async with engine_for(plus_one(), max_batch=1) as engine:
        await assert_adds_one(engine)
        with engine.trace() as trace:
            async with jammed(engine.device) as calls:
                for priority in (0, -1, 5, 0, 5, 1):
                    await calls.start(engine, filled(0), priority=priority)
    numbers = [batch.requests[0] for batch in trace.batches if batch.model == "plus one"]
    assert [sorted(numbers).index(number) for number in numbers] == [2, 4, 5, 0, 3, 1]


async def test_a_flood_on_one_engine_does_not_starve_another(monkeypatch):
    departures = []

    class Noted(schedule.Flight):
        def __init__(self, requests, *arguments, **options):
            super().__init__(requests, *arguments, **options)
            departures.append(requests[0].tenant.name)

    flood, modest = (engine_for(plus_one(), max_batch=1, name=n) for n in ("flood", "modest"))
    async with flood, modest:
        await assert_adds_one(flood)
        await assert_adds_one(modest)
        async with jammed(flood.device, then=4) as calls:
            monkeypatch.setattr(schedule, "Flight", Noted)
            for engine in [flood] * 100 + [modest] * 2:
                await calls.start(engine, filled(0))
    assert departures[:4].count("modest") == 2


async def test_urgent_work_gets_in_between_the_slices_of_a_long_plan(monkeypatch):
    source = """kernel void next(global const float* x, global float* y, int count) {
        if (get_global_id(0) < count) y[get_global_id(0)] = x[get_global_id(0)] + 1;
    }"""

    def long(g, x):
        for _ in range(20):
            x = g.apply(Kernel(source, "next"), x)
        return x

    paused, resumed, advance = threading.Event(), threading.Event(), Replay.advance
    slices = []

    def watched(replay, *arguments, **options):
        if len(replay.script.plan.steps) > 20:
            slices.append(replay)
            if len(slices) == 3:
                paused.set()
                assert resumed.wait(PATIENCE)
        advance(replay, *arguments, **options)

    async with engine_for(model_of(long)) as bulk, engine_for(plus_one()) as urgent:
        await bulk.run(filled(0))
        monkeypatch.setattr(bulk.device.part(Dispatcher), "_slices", (1e-12, 1e-12))
        monkeypatch.setattr(Replay, "advance", watched)
        async with calling() as calls:
            await calls.start(bulk, filled(0))
            await until(paused.is_set)
            await assert_adds_one(urgent, priority=1)
            assert not calls.order
            resumed.set()
    assert len(slices) >= 10
    assert_close(calls.endings[0]["y"], filled(20)["x"])


async def test_requests_wait_their_turn_up_to_a_limit():
    async with engine_for(plus_one(), max_waiting=5) as engine:
        await assert_adds_one(engine)
        async with jammed(engine.device) as calls:
            for number in range(5):
                await calls.start(engine, filled(number))
            with pytest.raises(clsched.Overloaded, match=r"5 requests.*max_waiting"):
                await engine.run(filled(0))
            calls.scopes[0].cancel()
            await until(lambda: calls.order)
            await calls.start(engine, filled(5))
            assert engine.stats().waiting == 5
        assert [outputs["y"][0, 0] for outputs in calls.endings[1:]] == [2, 3, 4, 5, 6]
        stats = engine.stats()
    assert (stats.completed, stats.refused, stats.cancelled, stats.waiting) == (6, 1, 1, 0)


async def test_cancelled_requests_that_were_waiting_never_reach_the_device():
    seen = []
    step = HostStep(lambda x: seen.extend(x[:, 0]) or x, batchable=True)
    async with engine_for(model_of(lambda g, x: g.apply(step, x + 1))) as engine:
        await engine.warmup(filled(0), tune=False)
        seen.clear()
        async with jammed(engine.device) as calls:
            for number in range(100):
                await calls.start(engine, filled(number))
            for scope in calls.scopes[:40] + calls.scopes[41:]:
                scope.cancel()
            await until(lambda: len(calls.order) == 99)
    assert seen == [41]


async def test_a_deadline_ends_a_request_that_is_queued():
    async with engine_for(plus_one()) as engine:
        await assert_adds_one(engine)
        async with jammed(engine.device):
            with pytest.raises(TimeoutError), anyio.fail_after(0.05):
                await engine.run(filled(0))
        assert engine.stats().batches == {1: 1}


@pytest.mark.parametrize("facts", [None, GPU])
async def test_a_running_request_is_cancelled_at_once_and_keeps_its_memory(facts):
    async with engine_for(plus_one(), facts=facts) as engine:
        with late_array(engine.device, filled(1)["x"]) as ready:
            pass
        await engine.run({"x": ready})
        with late_array(engine.device, filled(1)["x"]) as late:
            with pytest.raises(TimeoutError), anyio.fail_after(0.2):
                await engine.run({"x": late})
            assert engine.stats().running == 1
        await until(lambda: engine.stats().running == 0)
        assert_close((await engine.run({"x": ready}))["y"], filled(2)["x"])


async def test_the_caller_may_drop_its_inputs_while_they_are_in_use():
    async with engine_for(plus_one(("batch", "length"))) as engine:
        await engine.run(filled(0, 1, 1 << 20))
        async with jammed(engine.device, then=2) as calls:
            for number in range(4):
                await calls.start(engine, inputs := filled(number, 1, 1 << 20))
                inputs.clear()
            gc.collect()
            litter = [np.full(1 << 20, -1, np.float32) for _ in range(4)]
    assert litter and all((each["y"] == n + 1).all() for n, each in enumerate(calls.endings))


async def test_closing_fails_the_waiting_and_the_running_and_frees_their_memory():
    entered = anyio.Event()

    async def never(x):
        entered.set()
        await anyio.sleep_forever()

    graph = model_of(lambda g, x: g.apply(HostStep(never), x + 1))
    async with engine_for(plus_one()) as other:
        await assert_adds_one(other)
        before = other.stats().memory
        async with calling() as running, engine_for(graph) as engine:
            await running.start(engine, filled(0))
            await entered.wait()
            async with jammed(engine.device) as waiting:
                await waiting.start(engine, filled(0))
                await waiting.start(engine, filled(0, rows=3))  # It has no plan yet.
                await engine.aclose()
        assert [type(e) for e in running.endings + waiting.endings] == [clsched.EngineClosed] * 3
        await assert_adds_one(other)
        await until(lambda: other.stats().memory["activations"] <= before["activations"])


async def test_an_engine_says_when_it_is_not_open_and_can_be_opened_again():
    engine = engine_for(plus_one())
    with pytest.raises(clsched.EngineClosed, match="async with"):
        await engine.run(filled(0))
    for _ in range(2):
        async with engine:
            await assert_adds_one(engine)
            with pytest.raises(RuntimeError, match="open already"):
                await engine.__aenter__()
        await engine.aclose()
        for use in (engine.stats, lambda: engine.stream([])):
            with pytest.raises(clsched.EngineClosed, match="was closed"):
                use()


@pytest.mark.parametrize("ends_at_once", [False, True])
async def test_opening_can_be_cancelled_and_tried_again(monkeypatch, ends_at_once):
    def run_to_its_end(job):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(job)

    if ends_at_once:  # As it can on a busy machine, before the task has begun to wait.
        monkeypatch.setattr("clsched.engine._on_new_thread", run_to_its_end)
    engine = engine_for(plus_one())
    with anyio.move_on_after(0) as scope:
        await engine.__aenter__()
    assert scope.cancelled_caught
    async with engine:
        await assert_adds_one(engine)


async def test_requests_whose_shapes_depend_on_data_run_together_and_can_be_cancelled():
    nodes = [make_node("NonZero", ["x"], ["at"]), make_node("Neg", ["at"], ["y"])]
    requests = [{"x": np.float32(np.arange(8) >= number % 4 + 1)} for number in range(24)]
    async with engine_for(onnx_model(nodes, requests[0])) as engine:
        async with calling() as calls:
            for number, inputs in enumerate(requests):
                await calls.start(engine, inputs, keep_on_device=number % 3 == 1)
            for scope in calls.scopes[::3]:
                scope.cancel()
        assert "depend on its data" in (await engine.explain(requests[0])).batching
    for number, (inputs, outputs) in enumerate(zip(requests, calls.endings, strict=True)):
        if number % 3:
            y = outputs["y"].get() if number % 3 == 1 else outputs["y"]
            assert_close(y, -np.array(inputs["x"].nonzero()))


async def test_the_loop_goes_on_while_a_model_is_loaded_compiled_and_built(monkeypatch):
    """Each of those waits for the loop to tick, which it cannot if it is on the loop."""
    from clsched.engine import model, plans
    from clsched.queues import Script, memory

    ticked, held = threading.Event(), set()

    def hold(owner, name):
        function = getattr(owner, name)

        def after_a_tick(*arguments, **options):
            ticked.clear()
            assert ticked.wait(20), f"{name} blocks the loop"
            held.add(name)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, after_a_tick)

    slow = [(model, "open_device"), (plans, "compile_plan"), (Script, "build")]
    slow += [(memory.Recipe, "make"), (memory.Slot, "close")]
    for owner, name in slow:
        hold(owner, name)
    async with anyio.create_task_group() as group:
        group.start_soon(until, ticked.set)
        async with engine_for(plus_one()) as engine:
            await assert_adds_one(engine)
        group.cancel_scope.cancel()
    assert held == {name for _, name in slow}
    await until(lambda: sys.getswitchinterval() == pytest.approx(0.005))  # It is put back.
