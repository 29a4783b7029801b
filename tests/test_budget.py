"""One memory budget for a device, and memory that levels off."""

import gc
import tracemalloc
import weakref

import anyio
import numpy as np
import pytest
from onnx.helper import make_node
from onnx_cases import parsed
from traffic import (
    PATIENCE,
    assert_adds_one,
    calling,
    filled,
    model_of,
    own_device,
    plus_one,
    together,
    until,
)

import clsched
from clsched.engine import plans
from clsched.onnx import load
from clsched.ops.custom import HostStep
from clsched.ops.views import Expand
from clsched.queues import memory
from support import GPU, assert_close, engine_for, normal, onnx_model, reference

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
MB = 1 << 20


@pytest.fixture
def device():
    with own_device() as device:
        yield device


def held(engine):
    return sum(engine.stats().memory.values())


async def test_a_conv_is_right_at_batch_1_then_4_then_1(rng):
    weights = normal(rng, 4, 3, 3, 3)
    graph = model_of(lambda g, x: g.conv(x, weights, pads=1), ("batch", 3, 5, 5))
    async with engine_for(graph) as engine:
        for batch in (1, 4, 1, 3, 4):
            inputs = {"x": normal(rng, batch, 3, 5, 5)}
            assert_close(await engine.run(inputs), reference(graph, inputs))


async def test_memory_levels_off_over_4000_widths(rng, device):
    weights, x = normal(rng, 2, 1, 1, 3), normal(rng, 1, 1, 2, 8200)
    graph = model_of(lambda g, x: g.conv(x, weights), (1, 1, 2, "width"))

    async def run_at(widths):
        for width in widths:
            inputs = {"x": x[..., :width]}
            outputs = await engine.run(inputs)
            if width % 97 == 0:
                assert_close(outputs, reference(graph, inputs))
        gc.collect()
        return held(engine), tracemalloc.get_traced_memory()[0]

    widths = rng.permutation(np.arange(4100, 8100)).tolist()
    async with engine_for(graph, device=device) as engine:
        await run_at(widths[:2500])
        tracemalloc.start()
        try:
            early, late = await run_at(widths[2500:3100]), await run_at(widths[3100:])
        finally:
            tracemalloc.stop()
        assert engine.stats().compiled <= 4
    assert late[0] <= 1.3 * early[0]
    assert late[1] - early[1] < 100_000


async def test_plans_and_their_buffers_are_evicted(device, monkeypatch):
    """Here each length needs a plan of its own."""
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    pinned = clsched.builder.Traced(lambda x: clsched.ops.Reshape((int(x.shape[0]), 4))(x))
    async with engine_for(model_of(lambda g, x: g.apply(pinned, x) + 1), device=device) as engine:
        for rows in [*range(1030, 1036), 1030]:
            await assert_adds_one(engine, rows=rows)
        stats = engine.stats()
    assert (stats.plans, stats.compiled) == (2, 7)
    assert stats.memory["activations"] <= 2 * 4 * 1036 * 16


async def test_a_request_of_many_plans_does_not_evict_its_own(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    steps = (
        f"""s{n} = ReduceSum<keepdims = 0>(x{n})
        c{n} = Cast<to = 9>(s{n})
        x{n + 1} = If(c{n}) <
            then_branch = a () => (float[4] r) {{ r = Neg(x{n}) }},
            else_branch = b () => (float[4] r) {{ r = Abs(x{n}) }}
        >"""
        for n in range(3)
    )
    model = parsed(f"(float[4] x0) => (float[4] x3) {{ {' '.join(steps)} }}")
    async with engine_for(model) as engine:
        for _ in range(2):
            assert (await engine.run({"x0": [1, 2, 3, 4]}))["x3"].tolist() == [-1, -2, -3, -4]
        assert engine.stats().compiled == engine.stats().plans > 2


async def test_weights_are_held_once_whatever_the_number_of_requests(rng, device):
    table = normal(rng, 256, 1024)
    graph = model_of(lambda g, x: g.gather(table, x), ("batch",), np.int64)
    async with engine_for(graph, device=device, max_batch=4) as engine:
        await engine.warmup({"x": [0]}, tune=False)
        async with engine_for(graph, device=device) as twin, calling() as calls:
            for number in range(32):
                await calls.start((engine, twin)[number % 2], {"x": np.array([number])})
            await until(lambda: len(calls.order) == 32)
            assert MB <= engine.stats().memory["weights"] < 1.1 * MB
    async with engine_for(plus_one(), device=device) as later:
        assert held(later) == 0


@pytest.mark.parametrize("ending", ["Relu", "NonZero"])
async def test_a_closed_engines_weights_go_without_the_garbage_collector(rng, ending):
    """In a large application a full collection is rare, and reloaded models would pile up."""
    nodes = [
        make_node("Gather", ["table", "x"], ["rows"]),
        make_node("Neg", ["table"], ["folded"]),
        make_node("MatMul", ["rows", "folded"], ["product"]),
        make_node("Concat", ["rows", "product"], ["both"], axis=1),
        make_node(ending, ["both"], ["y"]),
    ]
    inputs = {"x": np.array([1])}
    model = onnx_model(nodes, inputs, constants={"table": normal(rng, 64, 64)}, varying=(0,))

    async def use(graph):
        async with engine_for(graph, max_batch=2) as engine:
            await engine.warmup(inputs, tune=False)
            for outputs in await together(engine, [inputs, {"x": [1, 2]}, inputs]):
                assert outputs["y"].any()
            gc.collect()  # Only what is dropped young can count on the collector.
        return weakref.ref(graph.constants["table"].data)

    gc.disable()
    try:
        table = await use(load(model.SerializeToString()))
        await until(lambda: table() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("facts", [None, GPU])
async def test_models_that_do_not_fit_together_take_turns(rng, device, facts):
    device.memory_budget = 3 * MB // 2
    tables = [normal(rng, 256, 1024) for _ in range(2)]
    first, second = (
        engine_for(model_of(lambda g, x, t=t: g.gather(t, x), ("b",), np.int64), **options)
        for t in tables
        for options in [{"device": device, "facts": facts, "max_batch": 2}]
    )
    async with first, second, calling() as calls:
        for number in range(24):
            await calls.start((first, second)[number % 2], {"x": np.array([number])})
            assert held(first) <= device.memory_budget
        await until(lambda: held(first) <= device.memory_budget and len(calls.order) == 24)
    for number, outputs in enumerate(calls.endings):
        assert_close(outputs["y"], tables[number % 2][[number]], 0)


async def test_requests_take_turns_when_there_is_room_for_only_one(device):
    async with engine_for(plus_one(), device=device) as engine:
        await assert_adds_one(engine, rows=1 << 16)
        device.memory_budget = 3 * held(engine) // 2
        async with calling() as calls:
            for number in range(12):
                await calls.start(engine, filled(number, 1 << 16))
        assert held(engine) <= device.memory_budget
    assert [outputs["y"].max() for outputs in calls.endings] == list(range(1, 13))


async def test_a_host_step_that_needs_its_own_requests_memory_does_not_hang(device, monkeypatch):
    monkeypatch.setattr(memory, "_STALL_SECONDS", 0.05)

    async def nested(x):
        return (await inner.run({"x": x}))["y"]

    graph = model_of(lambda g, x: g.apply(HostStep(nested), x * 2) * 2)
    inner, outer = (engine_for(each, device=device) for each in (plus_one(), graph))
    async with inner, outer:
        await outer.run(filled(0, 1 << 16))
        device.memory_budget = held(outer) - 1
        with anyio.fail_after(PATIENCE), pytest.raises(clsched.Overloaded, match="host steps"):
            await outer.run(filled(0, 1 << 16 | 1))
        assert (await outer.run(filled(1)))["y"].tolist() == [[6] * 4]


async def test_what_exceeds_the_budget_is_refused_and_the_rest_goes_on(rng, device):
    device.memory_budget = MB
    table = normal(rng, 512, 1024)
    heavy = model_of(lambda g, x: g.gather(table, x), ("batch",), np.int64)
    async with engine_for(heavy, device=device) as engine:
        with pytest.raises(clsched.ModelError, match=r"weights need 2\.1 MB.*budget"):
            await engine.run({"x": [0]})
    async with engine_for(plus_one(), device=device) as engine:
        for x in (filled(0, 1 << 16)["x"], np.broadcast_to(0.0, (1 << 28, 4))):
            with pytest.raises(clsched.InputError, match="memory budget"):
                await engine.run({"x": x})
        kept = []
        with pytest.raises(clsched.Overloaded, match="kept on the device"):
            for _ in range(10):
                kept.append(await engine.run(filled(0, 1 << 13), keep_on_device=True))
        kept.clear()
        gc.collect()
        await assert_adds_one(engine, rows=1 << 13)


@pytest.mark.parametrize("rows", [1 << 15, 1 << 16, (1 << 16) + 1, 1 << 17])
async def test_a_tensor_beyond_2_to_the_31_elements_is_refused_and_never_wrapped(rows):
    graph = model_of(lambda g, x: x.reshape(-1, 1) > np.ones(1 << 16, np.float32), ("rows",))
    async with engine_for(graph) as engine:
        with pytest.raises(clsched.InputError, match="elements"):
            await engine.run({"x": np.ones(rows, np.float32)})


async def test_a_sum_over_a_view_of_too_many_elements_is_refused():
    graph = model_of(lambda g, x: g.apply(Expand((1 << 16, (1 << 16) + 1)), x).sum(0, 1), (1, 1))
    async with engine_for(graph) as engine:
        with pytest.raises(clsched.Error, match="elements"):
            await engine.run({"x": [[1]]})


@pytest.mark.parametrize("side", [40_000, 1 << 20])
async def test_a_huge_constant_is_refused_before_it_is_made(device, side):
    device.memory_budget = 100 * MB
    nodes = [
        make_node("ConstantOfShape", ["shape"], ["zeros"]),
        make_node("Exp", ["zeros"], ["ones"]),
        make_node("MatMul", ["x", "ones"], ["y"]),
    ]
    inputs = {"x": np.ones((1, side), np.float32)}
    model = onnx_model(nodes, inputs, constants={"shape": np.array([side, side])})
    tracemalloc.start()
    try:
        with pytest.raises(clsched.Error, match=r"MB|elements"):
            async with engine_for(model, device=device) as engine:
                await engine.run(inputs)
        assert tracemalloc.get_traced_memory()[1] < 100 * MB
    finally:
        tracemalloc.stop()
