"""Users' own kernels and host steps."""

import threading

import anyio
import numpy as np
import pytest

import clsched
from clsched.builder import GraphBuilder
from clsched.ops.custom import HostStep, Kernel
from clsched.tensor import TensorType
from support import assert_close, engine_for, graph_of, launches, normal, plan_for, run, run_each


def mapping(expression, preamble="", **settings):
    source = f"""{preamble}
    kernel void mine(global const float* x, global float* y, int count) {{
        const int i = get_global_id(0);
        if (i < count) y[i] = {expression};
    }}"""
    return Kernel(source, "mine", **settings)


def applied(op, *arrays, **options):
    graph, inputs = graph_of(lambda g, *x: g.apply(op, *x, name="my node"), *arrays)
    return run(graph, inputs, **options)["y0"]


@pytest.mark.oclgrind
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("op", [mapping("x[i] + i"), HostStep(lambda x: x + positions(x))])
def test_a_node_sees_row_major_tensors_of_the_models_dtype(rng, op, precision):
    identity = np.eye(4, dtype=np.float32)[..., None, None]

    def network(g, x):
        return g.apply(op, g.conv(x, identity)[:, 1:]) * 1000

    requests = [{"x0": normal(rng, batch, 4, 3, 5)} for batch in (3, 4)]
    graph, _ = graph_of(network, requests[0]["x0"])
    for inputs, got in zip(requests, run_each(graph, requests, precision=precision), strict=True):
        x = inputs["x0"][:, 1:]
        assert_close(got["y0"], (x + positions(x)) * 1000, 1e-4)


def positions(x):
    return np.arange(x.size, dtype=x.dtype).reshape(x.shape)


def test_a_kernel_with_local_memory_a_constant_and_two_outputs(rng):
    """Not for Oclgrind, which gives no local memory to a kernel that another kernel calls."""
    source = """
    kernel void best(global const float* x, global const float* weights,
                     global float* score, global long* place, int columns) {
        local float scores[8];
        const int row = get_group_id(0), column = get_local_id(0);
        scores[column] = column < columns ? x[row * columns + column] * weights[column] : -INFINITY;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (column) return;
        int top = 0;
        for (int n = 1; n < 8; ++n) if (scores[n] > scores[top]) top = n;
        score[row] = scores[top];
        place[row] = top;
    }"""
    best = Kernel(
        source,
        "best",
        results=lambda x, _: [TensorType(x.dtype, x.shape[:1]), TensorType(np.int64, x.shape[:1])],
        work_items=lambda x, _: x.shape[0] * 8,
        arguments=lambda x, _: [x.shape[1]],
        group_size=8,
    )
    x, weights = normal(rng, 37, 5), normal(rng, 5)
    outputs = run(*graph_of(lambda g, x: g.apply(best, x, weights, outputs=2), x))
    assert_close(outputs, {"y0": (x * weights).max(1), "y1": (x * weights).argmax(1)})


def test_kernels_keep_their_names_and_macros_to_themselves(rng):
    first = mapping("x[i] * FACTOR", "#define FACTOR 2\n#define tanh(x) (x)")
    second = Kernel(mapping("x[i] * FACTOR").source.replace("mine", "other"), "other")
    third = mapping("x[i] * FACTOR", "#define FACTOR 3")
    x = normal(rng, 7)

    def network(g, x):
        return g.apply(first, x), g.apply(third, x), *((x + n).map("tanh") for n in range(20))

    outputs = list(run(*graph_of(network, x)).values())
    assert_close(np.stack(outputs), np.stack([x * 2, x * 3, *(np.tanh(x + n) for n in range(20))]))
    with pytest.raises(clsched.Error, match="FACTOR"):
        run(*graph_of(lambda g, x: g.apply(second, g.apply(first, x)), x))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (mapping("oops"), "(mine:4|<kernel>).*oops"),
        (Kernel(mapping("0").source, "absent"), "absent"),
        (mapping("0", arguments=lambda x: []), "argument"),
        (mapping("0", arguments=lambda x: [0.5]), "32-bit integers"),
        (mapping("0", results=lambda x: TensorType(np.int32, x.shape)), r"`global int\*`"),
        (mapping("0", results=lambda x: x.shape), "TensorType"),
        (mapping("0", group_size=1 << 20), "groups of 1 to"),
        (HostStep(lambda x: x[:2]), r"float32\[2\].*float32\[3\]"),
        (HostStep(lambda x: x.astype(float)), r"float64\[3\].*float32\[3\]"),
        (HostStep(lambda x: (x, x)), "2 results, not 1"),
        (HostStep(lambda x: None), "NoneType, not an array"),
    ],
)
def test_errors_name_the_node_and_the_cause(op, message):
    with pytest.raises(clsched.Error, match=f"(?s)my node.*{message}"):
        applied(op, np.zeros(3, np.float32))


def test_nodes_are_never_folded_or_merged():
    calls = iter(range(100))
    count = HostStep(lambda x: x + next(calls))
    g = GraphBuilder()
    zero = g.constant(np.zeros(1, np.float32))
    g.output("y", g.concat([g.apply(count, zero), g.apply(count, zero), g.input("x", (1,))], 0))
    results = run_each(g.build(), [{"x": np.float32([-1])}] * 2)
    assert [sorted(outputs["y"]) for outputs in results] == [[-1, 0, 1], [-1, 2, 3]]

    twice = mapping("x[i] * 2")
    graph, inputs = graph_of(lambda g, x: [g.apply(twice, x) for _ in range(2)], np.float32([1]))
    assert len(launches(plan_for(graph, inputs))) == 2


@pytest.mark.anyio
@pytest.mark.parametrize("batchable", [False, True])
async def test_requests_are_merged_only_for_a_batchable_node(batchable):
    rows = []

    async def doubled(x):
        rows.append(len(x))
        await anyio.sleep(0.005)
        return x * 2

    step = HostStep(doubled, batchable=batchable)
    graph, inputs = graph_of(lambda g, x: g.apply(step, x + 1), np.zeros((1, 2), np.float32))

    async def request(number):
        outputs = await engine.run({"x0": np.full((1, 2), number, np.float32)})
        assert outputs["y0"].tolist() == [[2 * number + 2] * 2]

    async with engine_for(graph) as engine, anyio.create_task_group() as group:
        await engine.warmup(inputs)
        rows.clear()
        for number in range(64):
            group.start_soon(request, number)
    assert (max(rows) > 1) == batchable


def test_a_host_step_owns_its_arrays(rng):
    kept = []

    def spoil(x):
        kept.append(x)
        x += 1
        return x

    requests = [{"x0": normal(rng, 4)} for _ in range(3)]
    originals = [inputs["x0"].copy() for inputs in requests]
    graph, _ = graph_of(lambda g, x: (g.apply(HostStep(spoil), x), x * 1), originals[0])
    for x, seen, outputs in zip(originals, kept, run_each(graph, requests), strict=True):
        assert_close(outputs, {"y0": x + 1, "y1": x})
        assert_close(seen, x + 1)


@pytest.mark.anyio
async def test_a_failing_host_step_fails_only_its_request():
    async def picky(x):
        if x[0] < 0:
            raise ValueError("negative")
        return x

    graph, _ = graph_of(lambda g, x: g.apply(HostStep(picky), x, name="picky") + 1, np.float32([0]))
    async with engine_for(graph) as engine:
        with pytest.raises(Exception, match="negative"):
            await engine.run({"x0": np.float32([-1])})
        assert (await engine.run({"x0": np.float32([1])}))["y0"] == 2


def test_empty_tensors():
    empty = np.zeros((0, 3), np.float32)
    assert applied(mapping("1"), empty).shape == (0, 3)
    one = {"results": lambda x: TensorType(x.dtype, (1,))}
    assert applied(mapping("7", **one), empty) == 7
    assert applied(HostStep(lambda x: np.float32([len(x)]), **one), empty) == 0


@pytest.mark.anyio
@pytest.mark.parametrize("queues", [None, 2, 8])
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("held_first", [False, True])
async def test_a_branch_finishes_while_anothers_host_step_is_held(
    rng, queues, blocking, held_first
):
    """The free branch ends in a host step too, which can only start once its kernels are done."""
    finished = threading.Event()

    def hold(x):
        assert finished.wait(60), "the other branch was held up"
        return x

    async def hold_async(x):
        return await anyio.to_thread.run_sync(hold, x)

    def release(x):
        finished.set()
        return x

    def network(g, x, y):
        def held():
            return g.apply(HostStep(hold if blocking else hold_async), x + 1) * 2

        def free():
            return g.apply(HostStep(release), y.softmax(0).softmax(1))

        return (held(), free()) if held_first else (free(), held())

    x = normal(rng, 3, 5)
    graph, inputs = graph_of(network, x, np.zeros((3, 5), np.float32))
    async with engine_for(graph, queues=queues) as engine:
        outputs = list((await engine.run(inputs)).values())
    assert_close(outputs[not held_first], (x + 1) * 2)
    assert_close(outputs[held_first], np.full((3, 5), 0.2, np.float32))
