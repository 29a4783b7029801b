"""Streams, and arrays that stay on the device."""

import contextlib
import gc
import itertools
import threading

import anyio
import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import to_device
from traffic import (
    PATIENCE,
    TABLE,
    assert_adds_one,
    calling,
    filled,
    late_array,
    lookup,
    model_of,
    plus_one,
    until,
)

import clsched
from clsched.ops.custom import HostStep
from support import GPU, assert_close, engine_for, normal

pytestmark = pytest.mark.anyio
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def asynchronous(items):
    for item in items:
        yield item


async def firsts(results):
    return [outputs["y"].flat[0] async for outputs in results]


@pytest.mark.parametrize("kind", [list, iter, asynchronous])
@pytest.mark.parametrize("count", [0, 50])
async def test_results_come_in_order(kind, count):
    source = kind([filled(number, 1 + number % 2) for number in range(count)])
    async with engine_for(plus_one()) as engine, engine.stream(source) as results:
        assert await firsts(results) == list(range(1, count + 1))
        assert await firsts(results) == []


@pytest.mark.parametrize("facts", [None, GPU])
@pytest.mark.parametrize("columns", [4, 1 << 20])
@pytest.mark.parametrize("kind", [iter, asynchronous])
async def test_a_source_may_reuse_its_buffer(kind, columns, facts):
    def frames():
        inputs = filled(0, columns=columns)
        for number in range(20):
            inputs["x"][:] = number
            yield inputs
            inputs["x"][:] = np.nan

    engine = engine_for(plus_one(("batch", "length")), facts=facts, max_batch=2)
    async with engine, engine.stream(kind(frames()), in_flight=4) as results:
        kept = [outputs["y"] async for outputs in results]
    assert [(y.min(), y.max()) for y in kept] == [(n, n) for n in range(1, 21)]


async def test_items_overlap_and_one_that_ends_early_waits_for_its_turn():
    later_ended = anyio.Event()

    async def first_is_last(x):
        if x[0, 0] == 0:
            await later_ended.wait()
        elif x[0, 0] == 3:
            later_ended.set()
        return x

    graph = model_of(lambda g, x: g.apply(HostStep(first_is_last), x) + 1)
    with anyio.fail_after(PATIENCE):
        async with engine_for(graph) as engine, engine.stream(map(filled, range(5))) as results:
            assert await firsts(results) == [1, 2, 3, 4, 5]


async def test_a_bounded_number_is_taken_from_the_source():
    numbers = itertools.count()
    async with engine_for(plus_one()) as engine:
        async with engine.stream(map(filled, numbers), in_flight=3) as results:
            await until(lambda: engine.stats().completed == 3)
            await anext(results)
            await until(lambda: engine.stats().completed == 4)
            await assert_adds_one(engine)  # Time enough to take another.
        assert next(numbers) == 4


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_result_is_delivered_while_the_source_waits(blocking):
    answered = threading.Semaphore(0)

    def camera():
        for number in range(3):
            yield filled(number)
            assert answered.acquire(timeout=PATIENCE)

    async def socket():
        for number in range(3):
            yield filled(number)
            await until(lambda: answered.acquire(blocking=False))

    seen, source = [], camera() if blocking else socket()
    async with engine_for(plus_one()) as engine, engine.stream(source) as results:
        async for outputs in results:
            seen.append(outputs["y"][0, 0])
            answered.release()
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("bad", [{"x": [12]}, {"z": [0]}, {"x": [0.5]}, np.zeros(1)])
async def test_an_error_arrives_at_its_item_and_the_stream_can_go_on(bad):
    source = [{"x": [0]}, {"x": [1]}, bad, {"x": [3]}]
    async with engine_for(lookup()) as engine, engine.stream(source) as results:
        for row in (0, 1):
            assert_close((await anext(results))["y"], TABLE[[row]])
        with pytest.raises(clsched.InputError):
            await anext(results)
        assert await firsts(results) == [TABLE[3, 0]]


@pytest.mark.parametrize("kind", [iter, asynchronous])
async def test_the_sources_own_error_comes_after_the_earlier_results_and_is_not_wrapped(kind):
    def broken():
        yield from map(filled, range(3))
        raise OSError("unplugged")

    seen = []
    async with engine_for(plus_one()) as engine:
        with pytest.raises(OSError, match="unplugged"):
            async with engine.stream(kind(broken())) as results:
                async for outputs in results:
                    seen.append(outputs["y"][0, 0])
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("way", ["break", "raise", "cancel"])
async def test_leaving_early_cleans_up(way, blocking):
    closed = []

    def frames():
        try:
            yield from map(filled, itertools.count())
        finally:
            closed.append(True)

    async def packets():
        try:
            for number in itertools.count():
                yield filled(number)
        finally:
            closed.append(True)

    source = frames() if blocking else packets()
    async with engine_for(plus_one()) as engine:
        with contextlib.suppress(KeyError), anyio.CancelScope() as scope:
            async with engine.stream(source) as results:
                async for _ in results:
                    if way == "break":
                        break
                    if way == "raise":
                        raise KeyError
                    scope.cancel()
        await until(lambda: closed and engine.stats().running == engine.stats().waiting == 0)
        with pytest.raises(clsched.EngineClosed, match="stream"):
            await anext(results)
        await assert_adds_one(engine)


async def test_closing_the_engine_ends_its_streams():
    engine = engine_for(plus_one())
    async with engine, engine.stream(map(filled, itertools.count())) as results:
        await anext(results)
        await engine.aclose()
        with pytest.raises(clsched.EngineClosed):
            await firsts(results)


@once
@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (filled(0), {}, "one request"),
        (7, {}, "iterable"),
        ([], {"in_flight": 0}, "in_flight"),
        ([], {"in_flight": 1.5}, "in_flight"),
    ],
)
async def test_a_wrong_argument_is_named(source, options, error):
    async with engine_for(plus_one()) as engine:
        with pytest.raises((TypeError, ValueError), match=error):
            async with engine.stream(source, **options):
                pass


@pytest.mark.parametrize("facts", [None, GPU])
async def test_one_engines_stream_feeds_anothers_on_the_device(facts):
    async def renamed(results):
        async for outputs in results:
            assert isinstance(outputs["y"], cl.array.Array)
            yield {"x": outputs["y"]}

    async with (
        engine_for(plus_one(), facts=facts) as first,
        engine_for(model_of(lambda g, x: x * 2), facts=facts) as second,
        first.stream(map(filled, range(20)), keep_on_device=True) as middle,
        second.stream(renamed(middle)) as results,
    ):
        with second.trace() as trace:
            assert await firsts(results) == [2 * number + 2 for number in range(20)]
    kinds = {(batch.model, span.kind) for batch in trace.batches for span in batch.spans}
    assert kinds >= {("plus one", "launch"), ("model", "download")}
    assert not kinds & {("plus one", "download"), ("model", "upload")}


@once
@pytest.mark.parametrize(("facts", "precision"), [(None, "fp32"), (GPU, "fp16")])
async def test_a_growing_cache_goes_back_into_its_engine(rng, facts, precision):
    g = clsched.GraphBuilder()
    cache = g.concat([g.input("past", ("length", 4)), g.input("x", (1, 4))], 0)
    g.output("present", cache)
    g.output("sum", cache.sum(0))
    steps, past, earlier = normal(rng, 8, 1, 4), np.zeros((0, 4), np.float32), []
    async with engine_for(g.build(), facts=facts, precision=precision) as engine:
        for count, x in enumerate(steps, 1):
            outputs = await engine.run({"past": past, "x": x}, keep_on_device=["present"])
            earlier.append(past := outputs["present"])
            assert_close(outputs["sum"], steps[:count, 0].sum(0), 1e-2)
    for count, array in enumerate(earlier, 1):
        assert_close(array.get(), steps[:count, 0], 1e-3)


@once
async def test_kept_outputs_of_every_kind_are_the_callers_own(rng):
    g = clsched.GraphBuilder()
    x = g.input("x", ("batch", 4))
    doubled = x * 2
    outputs = {"same": x, "one": doubled, "two": doubled, "view": doubled.transpose(1, 0)}
    outputs |= {"constant": g.constant(TABLE), "empty": x[:, :0], "scalar": x.sum(0, 1)}
    outputs["host"] = g.apply(HostStep(np.negative), x)
    for name, tensor in outputs.items():
        g.output(name, tensor)
    a = normal(rng, 3, 4)
    want = [a, a * 2, a * 2, a.T * 2, TABLE, a[:, :0], np.asarray(a.sum()), -a]
    async with engine_for(g.build()) as engine:
        for given in (a, to_device(engine.device.queue, a)):
            kept = await engine.run({"x": given}, keep_on_device=True)
            await engine.run({"x": a * 0}, keep_on_device=True)
            for array, expected in zip(kept.values(), want, strict=True):
                assert_close(array.get(), expected)
                if array.size:
                    array.set(np.zeros(expected.shape, np.float32))
        assert_close(given.get(), a)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_device_input_is_read_only_after_its_events(streamed):
    async def result(inputs):
        async with engine.stream([inputs]) as results:
            return await anext(results)

    async with engine_for(plus_one()) as engine:
        await engine.run({"x": to_device(engine.device.queue, filled(0)["x"])})
        caller = type("Caller", (), {"run": staticmethod(result)}) if streamed else engine
        async with calling() as calls:
            with late_array(engine.device, filled(5)["x"]) as late:
                await calls.start(caller, {"x": late})
                await anyio.sleep(0.05)
                assert not calls.order
    assert_close(calls.endings[0]["y"], filled(6)["x"])


@once
async def test_device_inputs_are_checked():
    async with engine_for(lookup()) as engine:
        queue = engine.device.queue
        foreign = cl.CommandQueue(context := cl.Context([engine.device.cl_device]))
        for array, message in [
            (to_device(queue, np.array([3, 12])), "12"),
            (to_device(queue, np.zeros(2, np.float32)), "int64"),
            (to_device(queue, np.zeros((2, 2), np.int64)), "shape"),
            (to_device(foreign, np.zeros(2, np.int64)), "another OpenCL context"),
        ]:
            with pytest.raises(clsched.InputError, match=message):
                await engine.run({"x": array})
        with pytest.raises(clsched.InputError, match="unknown output 'z'"):
            await engine.run({"x": [0]}, keep_on_device="z")
        tail = to_device(queue, np.arange(5))[3:]
        assert_close((await engine.run({"x": tail}))["y"], TABLE[3:5])
        del array, foreign, context


@once
async def test_kept_outputs_count_until_they_are_dropped():
    async with engine_for(plus_one()) as engine:
        gc.collect()
        before = engine.stats().memory["outputs"]
        kept = await engine.run(filled(0, 100), keep_on_device=True)
        assert engine.stats().memory["outputs"] == before + 1600
        del kept
        await until(lambda: gc.collect() >= 0 and engine.stats().memory["outputs"] == before)
