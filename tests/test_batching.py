"""Concurrent requests are joined where that is proven safe, and nowhere else."""

import os
from pathlib import Path

import anyio
import numpy as np
import pytest
from onnx.helper import make_node
from traffic import (
    TABLE,
    assert_adds_one,
    filled,
    jammed,
    lookup,
    model_of,
    plus_one,
    together,
    until,
)

import clsched
from clsched.ops.custom import HostStep
from support import (
    GPU,
    assert_close,
    engine_for,
    normal,
    onnx_model,
    onnxruntime_outputs,
    reference,
)

pytestmark = pytest.mark.anyio
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])
MODELS = Path(os.environ.get("MODELS", "models"))


@pytest.mark.parametrize("facts", [None, GPU])
async def test_each_request_of_a_batch_gets_its_own_answer(facts):
    requests = [filled(number, 1 + 2 * (number % 2)) for number in range(32)]
    async with engine_for(plus_one(), facts=facts, max_batch=16) as engine:
        await engine.warmup(filled(0), tune=False)
        endings = await together(engine, requests)
        assert engine.stats().batches == {8: 4}
    for inputs, outputs in zip(requests, endings, strict=True):
        assert_close(outputs, {"y": inputs["x"] + 1}, 0)
        assert outputs["y"].flags.carray
    first, *others = (outputs["y"] for outputs in endings)
    assert not any(np.shares_memory(first, other) for other in others)


async def test_batching_begins_by_itself_under_load():
    async def client(number):
        while max(engine.stats().batches, default=0) < 16:
            await assert_adds_one(engine, number)

    async with engine_for(plus_one()) as engine:
        with anyio.fail_after(120):
            async with anyio.create_task_group() as group:
                for number in range(128):
                    group.start_soon(client, number)


async def test_a_lone_request_is_not_held_back_and_max_batch_1_joins_none():
    async with engine_for(plus_one()) as engine:
        await engine.warmup(filled(0), tune=False)
        await assert_adds_one(engine)
        assert engine.stats().batches == {1: 1}
    async with engine_for(plus_one(), max_batch=1) as engine:
        await engine.warmup(filled(0), tune=False)
        await together(engine, [filled(0)] * 5)
        assert engine.stats().batches == {1: 5}
        assert (await engine.explain(filled(0))).batching == "max_batch is 1"


@once
async def test_only_rows_of_one_shape_are_joined():
    requests = [filled(number, columns=5 + number % 2) for number in range(8)]
    async with engine_for(plus_one(("batch", "length")), max_batch=4) as engine:
        for inputs in requests[:2]:
            await engine.warmup(inputs, tune=False)
        for inputs, outputs in zip(requests, await together(engine, requests), strict=True):
            assert_close(outputs["y"], inputs["x"] + 1, 0)
        assert engine.stats().batches == {4: 2}


@pytest.mark.parametrize("computed", [False, True])
async def test_one_bad_request_fails_alone(computed):
    """The host checks the indices that it is given, and a kernel those that are computed."""
    graph = lookup(lambda x: x * x) if computed else lookup()
    indices = [0, 1, 12, 3, 2]
    async with engine_for(graph, max_batch=8) as engine:
        await engine.warmup({"x": [0]}, tune=False)
        endings = await together(engine, [{"x": np.array([n])} for n in indices])
        assert engine.stats().batches[5] == 1
    for index, ending in zip(indices, endings, strict=True):
        if index == 12:
            assert isinstance(ending, clsched.InputError)
            assert "lookup" in str(ending) and str(12 ** (1 + computed)) in str(ending)
        else:
            assert_close(ending["y"], TABLE[[index ** (1 + computed)]], 0)


@once
@pytest.mark.parametrize("facts", [None, GPU])
async def test_a_request_of_nans_does_not_spoil_its_neighbours(rng, facts):
    weights, matrix = normal(rng, 16, 16, 3, 3), normal(rng, 16, 8)

    def network(g, x):
        features = g.pool(g.conv(x, weights, pads=1), "average", 3, pads=1).reshape(-1, 16, 49)
        tokens = features.transpose(0, 2, 1) * 0.1
        return (tokens @ tokens.transpose(0, 2, 1)).softmax() @ tokens @ matrix

    graph = model_of(network, ("batch", 16, 7, 7))
    requests = [{"x": normal(rng, 1, 16, 7, 7)} for _ in range(4)]
    requests[1]["x"][:], requests[3]["x"][:] = np.nan, np.inf
    async with engine_for(graph, facts=facts, max_batch=4) as engine:
        await engine.warmup(requests[1], tune=False)
        endings = await together(engine, requests)
        assert engine.stats().batches == {4: 1}
    for number in (0, 2):
        assert_close(endings[number], reference(graph, requests[number]), 1e-4)


async def test_the_rest_of_a_batch_outlives_the_request_that_ran_its_host_step():
    batches = []

    async def slow(x):
        batches.append(x[:, 0].tolist())
        if len(x) == 4 and x[0, 0] == 1:
            await anyio.sleep_forever()
        return x + 1

    graph = model_of(lambda g, x: g.apply(HostStep(slow, batchable=True), x))

    async def cancel_the_first():
        await until(lambda: [1, 2, 3, 4] in batches)
        calls.scopes[0].cancel()

    async with engine_for(graph, max_batch=4) as engine, anyio.create_task_group() as group:
        await engine.warmup(filled(0), tune=False)
        async with jammed(engine.device) as calls:
            for number in (1, 2, 3, 4):
                await calls.start(engine, filled(number))
            group.start_soon(cancel_the_first)
    assert [outputs and outputs["y"][0, 0] for outputs in calls.endings] == [None, 3, 4, 5]


def _ints(*values):
    return np.array(values, np.int64)


def _nodes(*steps):
    """Each step is (op, inputs, attributes). Step n writes "tn"."""
    return [
        make_node(op, inputs.split(), [f"t{n}"], f"{op} {n}", **dict(*attributes))
        for n, (op, inputs, *attributes) in enumerate(steps)
    ]


_CONSTANTS = {
    "zero": _ints(0),
    "one": _ints(1),
    "last": _ints(-1),
    "far": _ints(-99),
    "first": np.int64(0),
    "pads": _ints(1, 0, 0, 0, 0, 0),
    "tile": _ints(2, 1, 1),
    "swapped": _ints(6, -1, 4),
    "row": _ints(1, -1),
    "heads": _ints(2, 2, 6),
    "steps": _ints(4, 6),
    "back": _ints(4, 1, 6),
    "token": np.ones((1, 1, 6), np.float32),
    "by_head": np.float32([1, -2]).reshape(2, 1, 1),
    "matrix": np.arange(36, dtype=np.float32).reshape(6, 6) / 36,
    "order": _ints(3, 0, 1),
}
_COUNT = [("Shape", "x"), ("Gather", "t0 first"), ("Cast", "t1", {"to": 1})]
MIXING = {
    "Softmax 0": [("Softmax", "x", {"axis": 0})],
    "ReduceMean 0": [("ReduceMean", "x zero"), ("Sub", "x t0")],
    "CumSum 0": [("CumSum", "x first")],
    "Pad 0": [("Pad", "x pads")],
    "Concat 0": [("Concat", "x x", {"axis": 0})],
    "MatMul 2": [("Flatten", "x"), ("Transpose", "t0"), ("MatMul", "t0 t1")],
    "Slice 0": [("Slice", "x last far zero last")],
    "Div 3": [*_COUNT, ("Div", "x t2")],
    "Reshape 0": [("Reshape", "x swapped")],
    "Gather 0": [("Gather", "x zero"), ("Add", "x t0")],
    "interleaved": [("Tile", "x tile")],
}


@once
@pytest.mark.parametrize("culprit", MIXING)
async def test_rows_that_affect_each_other_are_never_joined(rng, culprit):
    requests = [{"x": normal(rng, 2, 4, 6)} for _ in range(2)]
    model = onnx_model(_nodes(*MIXING[culprit]), requests[0], None, _CONSTANTS, varying=(0,))
    async with engine_for(model, max_batch=4) as engine:
        await engine.warmup(requests[0], tune=False)
        for inputs, outputs in zip(requests, await together(engine, requests), strict=True):
            assert_close(outputs, onnxruntime_outputs(model, inputs))
        assert engine.stats().batches == {1: 2}
        explanation = await engine.explain(requests[0])
    assert explanation.max_batch == 1
    if culprit.startswith(("Softmax", "ReduceMean", "CumSum", "MatMul", "Pad")):
        assert culprit in explanation.batching


@once
async def test_a_quantisation_scale_across_the_batch_rules_it_out(rng):
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "offset"], "quantise"),
        make_node("DequantizeLinear", ["q", "scale", "offset"], ["y"]),
    ]
    requests = [{"x": normal(rng, 1, 8) * 10**power} for power in range(4)]
    model = onnx_model(nodes, requests[0], varying=(0,))
    async with engine_for(model) as engine:
        await engine.warmup(requests[0], tune=False)
        for inputs, outputs in zip(requests, await together(engine, requests), strict=True):
            assert_close(outputs, onnxruntime_outputs(model, inputs))
        assert "'quantise'" in (await engine.explain(requests[0])).batching


FOR_ONE_ROW = {
    "flattened": [("Reshape", "x row"), ("Softmax", "t0")],
    "heads": [("Reshape", "x heads"), ("Mul", "t0 by_head"), ("MatMul", "t1 matrix")],
    "class token": [("Concat", "token x", {"axis": 1}), ("Softmax", "t0", {"axis": 1})],
    "squeezed": [("Squeeze", "x zero"), ("Gemm", "t0 matrix")],
    "gathered": [("Gather", "x order", {"axis": 1})],
    "counted": [*_COUNT, ("Div", "x t2")],
    "steps first": [
        ("Transpose", "x", {"perm": [1, 0, 2]}),
        ("Reshape", "t0 steps"),
        ("Gemm", "t1 matrix"),
        ("Reshape", "t2 back"),
    ],
}


@once
@pytest.mark.parametrize(
    ("name", "varying"), [*((name, ()) for name in FOR_ONE_ROW), ("counted", (0,))]
)
async def test_a_model_that_was_exported_for_one_row_is_batched(rng, name, varying):
    requests = [{"x": normal(rng, 1, 4, 6)} for _ in range(2)]
    model = onnx_model(_nodes(*FOR_ONE_ROW[name]), requests[0], None, _CONSTANTS, varying=varying)
    async with engine_for(model, max_batch=2) as engine:
        await engine.warmup(requests[0], tune=False)
        for inputs, outputs in zip(requests, await together(engine, requests), strict=True):
            assert_close(outputs, onnxruntime_outputs(model, inputs))
        assert engine.stats().batches == {2: 1}
        if not varying:
            with pytest.raises(clsched.InputError, match=r"not \(1, 4, 6\)"):
                await engine.run({"x": normal(rng, 2, 4, 6)})


def _minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"cannot download: {error}")


@once
@pytest.mark.parametrize(
    "name",
    ["resnet50", "googlenet", "bert", "dlrm", pytest.param("minilm", marks=pytest.mark.download)],
)
async def test_real_models_are_batched(rng, name):
    path = _minilm() if name == "minilm" else MODELS / f"{name}.onnx"
    if not os.path.exists(path):  # noqa: ASYNC240
        pytest.skip("run `make models` first")

    def drawn(spec):
        shape = (1, *(extent if isinstance(extent, int) else 16 for extent in spec.shape[1:]))
        if spec.dtype.kind == "f":
            return normal(rng, *shape)
        return rng.integers(2 if "mask" in spec.name or "type" in spec.name else 999, size=shape)

    async with engine_for(path, max_batch=2) as engine:
        requests = [{spec.name: drawn(spec) for spec in engine.inputs} for _ in range(2)]
        await engine.warmup(requests[0], tune=False)
        endings = await together(engine, requests)
        assert engine.stats().batches == {2: 1}
    for inputs, outputs in zip(requests, endings, strict=True):
        assert_close(outputs, onnxruntime_outputs(path, inputs), 1e-4)
