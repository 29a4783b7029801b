"""If, Loop, Scan, sequences, and shapes that depend on data, against ONNX Runtime."""

import anyio
import numpy as np
import pytest
from onnx_cases import KINDS, parsed

from clsched import InputError
from clsched.onnx import load
from support import assert_close, engine_for, normal, onnxruntime_outputs, plan_for, run, run_each


def check_requests(text, requests, tolerance=1e-5, **options):
    model = parsed(text)
    requests = [{name: np.asarray(x) for name, x in each.items()} for each in requests]
    for inputs, got in zip(requests, run_each(model, requests, **options), strict=True):
        assert_close(got, onnxruntime_outputs(model, inputs), tolerance)


NESTED_IF = """(float[N, 3] x, bool c) => (float[?, ?] y, float[?] z) {
    w = Constant<value = float[3] {1, 2, 3}>()
    e = Exp(x)
    p = If(c) <
        then_branch = a () => (float[?, ?] r) {
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value = float {0}>()
            up = Greater(total, zero)
            r = If(up) <
                then_branch = b () => (float[?, ?] s) { s = Concat<axis = 0>(e, x) },
                else_branch = c () => (float[?, ?] s) { s = Mul(e, w) }
            >
        },
        else_branch = d () => (float[?, ?] r) { r = Transpose(x) }
    >
    y = Tanh(p)
    z = Identity(w)
}"""


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-5), ("fp16", 1e-2)])
def test_branches_of_other_shapes_read_the_graphs_around_them(rng, precision, tolerance):
    requests = [
        {"x": sign * abs(normal(rng, rows, 3)), "c": condition}
        for rows in (3, 4, 0)
        for sign, condition in ((1, True), (1, False), (-1, True))
    ]
    check_requests(NESTED_IF, requests, tolerance, precision=precision)


def test_a_branch_that_shapes_decide_stays_in_one_plan(rng):
    text = """(float[N, M] x) => (float[?] y) {
        n = Shape<end = 1>(x)
        one = Constant<value = int64[1] {1}>()
        single = Equal(n, one)
        y = If(single) <
            then_branch = a () => (float[?] r) {
                axes = Constant<value = int64[1] {0}>()
                r = Squeeze(x, axes)
            },
            else_branch = b () => (float[?] r) { r = ReduceMax<keepdims = 0>(x, one) }
        >
    }"""
    requests = [{"x": normal(rng, rows, 5)} for rows in (1, 3, 1)]
    check_requests(text, requests)
    assert plan_for(load(parsed(text).SerializeToString()), requests[1]).steps


def test_a_bad_index_counts_only_in_the_branch_that_is_taken():
    model = parsed("""(float[3] x, int64 i, bool c) => (float y) {
        y = If(c) <
            then_branch = a () => (float r) { [pick] r = Gather(x, i) },
            else_branch = b () => (float r) { r = ReduceSum<keepdims = 0>(x) }
        >
    }""")
    inputs = {"x": np.float32([1, 2, 4]), "i": np.array(9)}
    assert run(model, inputs | {"c": np.array(False)})["y"] == 7
    with pytest.raises(InputError, match=r"'pick'.* 9"):
        run(model, inputs | {"c": np.array(True)})


def doubling(limit, condition, prelude=""):
    """Doubles x, and says to go on while the sum is under 100."""
    return f"""(float[N] x, int64 n, bool c) => (float[N] y, float[?, N] rows) {{
        {prelude}
        y, rows = Loop({limit}, {condition}, x) <
            body = b (int64 i, bool going, float[N] s) => (bool more, float[N] t, float[N] row) {{
                t = Add(s, s)
                most = Constant<value = float {{100}}>()
                total = ReduceSum<keepdims = 0>(t)
                more = Less(total, most)
                number = Cast<to = 1>(i)
                row = Mul(x, number)
            }}
        >
    }}"""


@pytest.mark.parametrize(
    "text",
    [
        doubling("n", "c"),
        doubling('""', "c"),
        doubling("k", "c", "k = Constant<value = int64 {3}>()"),
        doubling("k", "t0", "k = Size(x) t0 = Constant<value = bool {1}>()"),
        doubling("k", "c", "k = Constant<value = int64 {9223372036854775807}>()"),
    ],
    ids=["both", "while", "constant count", "count from a shape", "endless count"],
)
def test_loops_end_by_count_or_by_condition(text):
    starts = [([1, 2, 3], 2), ([1, 2, 3], 50), ([60, 1, 1, 1], 50), ([0.5], 1)]
    check_requests(text, [{"x": np.float32(x), "n": n, "c": True} for x, n in starts])


@pytest.mark.parametrize("count, condition", [(0, True), (-3, True), (5, False)])
def test_a_loop_that_never_runs(count, condition):
    outputs = run(parsed(doubling("n", "c")), {"x": [1, 2], "n": count, "c": condition})
    assert_close(outputs, {"y": np.float32([1, 2]), "rows": np.empty((0, 2), np.float32)})


@pytest.mark.parametrize("limit", ["n", "k"])
def test_a_loop_with_no_first_condition_ignores_its_bodys(limit):
    """So says ONNX's text. ONNX Runtime stops early."""
    model = parsed(doubling(limit, '""', "k = Constant<value = int64 {3}>()"))
    assert run(model, {"x": [200], "n": 3, "c": True})["y"] == 1600


GROWING = """(float[N, 4] x, float[4, 4] w, int64 n) => (float[?, 4] y) {
    y = Loop(n, "", x) <
        body = b (int64 i, bool going, float[?, 4] s) => (bool more, float[?, 4] t) {
            more = Identity(going)
            axes = Constant<value = int64[1] {0}>()
            mean = ReduceMean(s, axes)
            product = MatMul(mean, w)
            next = Tanh(product)
            t = Concat<axis = 0>(s, next)
        }
    >
}"""


def test_a_state_that_grows_needs_a_plan_only_for_each_size_class(rng):
    inputs = {"x": normal(rng, 9, 4), "w": normal(rng, 4, 4), "n": np.array(50)}

    async def main():
        async with engine_for(parsed(GROWING)) as engine:
            return await engine.run(inputs), engine.stats().compiled

    outputs, compiled = anyio.run(main)
    assert_close(outputs, onnxruntime_outputs(parsed(GROWING), inputs))
    assert compiled <= 4


def test_rows_that_do_not_stack_are_refused():
    model = parsed("""(int64 n) => (int64[?, ?] y) {
        y = Loop(n, "") <body = b (int64 i, bool going) => (bool more, int64[?] row) {
            more = Identity(going)
            one = Constant<value = int64 {1}>()
            row = Range(one, i, one)
        }>
    }""")
    with pytest.raises(InputError, match="do not stack"):
        run(model, {"n": 4})


def test_nested_loops_fill_a_sequence(rng):
    text = """(float[N, 3] x, int64 n) => (float[?, 3] y, int64 length, float[?, 3] second) {
        none = SequenceEmpty()
        yes = Constant<value = bool {1}>()
        one = Constant<value = int64 {1}>()
        all = Loop(n, yes, none) <
            body = outer (int64 i, bool c, seq(float[?, 3]) s) => (bool d, seq(float[?, 3]) t) {
                d = Identity(c)
                item = Loop(i, c, x) <
                    body = inner (int64 j, bool e, float[?, 3] u) => (bool f, float[?, 3] v) {
                        f = Identity(e)
                        p = Mul(u, x)
                        v = Sin(p)
                    }
                >
                t = SequenceInsert(s, item)
            }
        >
        fewer = SequenceErase(all, one)
        y = ConcatFromSequence<axis = 0>(fewer)
        length = SequenceLength(fewer)
        second = SequenceAt(all, one)
    }"""
    check_requests(text, [{"x": normal(rng, rows, 3), "n": n} for rows, n in ((2, 4), (5, 2))])


@pytest.mark.parametrize("length", ["T", "4"], ids=["on the host", "unrolled"])
@pytest.mark.parametrize("directions", ["0, 1", "1, 0"])
def test_scan_along_any_axes_in_either_direction(rng, length, directions):
    text = f"""(float[3] h, float[3, {length}] a, float[{length}, 3] b)
        => (float[3] last, float[3, ?] p, float[?, 3] q) {{
        last, p, q = Scan(h, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_output_axes = [1, 0],
            scan_input_directions = [{directions}], scan_output_directions = [{directions}],
            body = s (float[3] g, float[3] u, float[3] v) => (float[3] n, float[3] r, float[3] t) {{
                m = Mul(g, u)
                n = Add(m, v)
                r = Sub(n, h)
                t = Neg(m)
            }}
        >
    }}"""
    requests = [
        {"h": normal(rng, 3), "a": normal(rng, 3, steps), "b": normal(rng, steps, 3)}
        for steps in ((4, 1, 7) if length == "T" else (4,))
    ]
    check_requests(text, requests)


SELECTING = """(float[N, 5] x)
    => (int64[2, ?] places, float[?] values, float[?, 5] rows, float sum) {
    zero = Constant<value = float {0}>()
    one = Constant<value = int64[1] {1}>()
    mask = Greater(x, zero)
    places = NonZero(mask)
    pairs = Transpose(places)
    found = GatherND(x, pairs)
    values = Sqrt(found)
    sum = ReduceSum<keepdims = 0>(values)
    totals = ReduceSum<keepdims = 0>(x, one)
    keep = Less(totals, sum)
    rows = Compress<axis = 0>(x, keep)
}"""


@pytest.mark.oclgrind
@KINDS
def test_selections_of_some_none_and_all(rng, facts):
    x = normal(rng, 7, 5)
    check_requests(SELECTING, [{"x": each} for each in (x, -abs(x), abs(x))], facts=facts)


@pytest.mark.anyio
async def test_concurrent_requests_take_their_own_ways(rng):
    model = parsed(doubling("n", "c"))

    async def ask(start):
        inputs = {"x": np.float32([start, 1]), "n": np.array(start % 5 + 1), "c": np.array(True)}
        assert_close(await engine.run(inputs), onnxruntime_outputs(model, inputs))

    async with engine_for(model) as engine, anyio.create_task_group() as group:
        for start in range(32):
            group.start_soon(ask, start)


@pytest.mark.anyio
@pytest.mark.parametrize("step", ["Identity", "Neg"], ids=["on the host", "on the device"])
async def test_an_endless_loop_can_be_cancelled(step):
    model = parsed(f"""(float[2] x, bool c) => (float[2] y) {{
        y = Loop("", c, x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {{
            d = Identity(c)
            t = {step}(s)
        }}>
    }}""")
    async with engine_for(model) as engine:
        with anyio.move_on_after(0.2) as scope:
            await engine.run({"x": [1, 2], "c": True})
        assert scope.cancelled_caught
        assert (await engine.run({"x": [1, 2], "c": False}))["y"].tolist() == [1, 2]


def test_shapes_that_arrive_as_inputs(rng):
    text = """(float[N] x, int64[2] shape, int64[1] k) => (float[?, ?] y, int64[?, ?] at) {
        grid = Reshape(x, shape)
        y, at = TopK(grid, k)
    }"""
    cases = [(12, [3, 4], 2), (12, [-1, 6], 6), (15, [5, 3], 1), (12, [3, 4], 3)]
    check_requests(text, [{"x": normal(rng, n), "shape": s, "k": [k]} for n, s, k in cases])
    with pytest.raises(InputError, match="cannot be reshaped"):
        run(parsed(text), {"x": normal(rng, 12), "shape": [5, 3], "k": [1]})


def test_a_range_up_to_an_input_cast_to_float():
    text = """(int64 n) => (float[?] y) {
        limit = Cast<to = 1>(n)
        one = Constant<value = float {1}>()
        y = Range(one, limit, one)
    }"""
    check_requests(text, [{"n": n} for n in (10, 3, 0)])


def test_a_slice_between_two_inputs_of_one_size_class(rng):
    text = """(float[40, 8] x, int64[1] start, int64[1] end) => (float[1, 8] y) {
        zero = Constant<value = int64[1] {0}>()
        bag = Slice(x, start, end)
        y = ReduceMean(bag, zero)
    }"""
    spans = [(17, 30), (9, 12), (20, 21), (5, 5)]
    check_requests(text, [{"x": normal(rng, 40, 8), "start": [a], "end": [b]} for a, b in spans])


@pytest.mark.oclgrind
@KINDS
@pytest.mark.parametrize("centred", [0, 1])
def test_non_maximum_suppression(rng, facts, centred):
    text = f"""(float[2, N, 4] boxes, float[2, 3, N] scores, int64 most, float iou, float least)
        => (int64[?, 3] y) {{
        y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, iou, least)
    }}"""
    requests = [
        {"boxes": rng.random((2, n, 4), np.float32), "scores": normal(rng, 2, 3, n), "most": most}
        | {"iou": np.float32(iou), "least": np.float32(least)}
        for n, most, iou, least in [(37, 99, 0.3, -9), (50, 3, 0.1, 0), (37, 5, 0.5, 9)]
    ]
    check_requests(text, requests, facts=facts)


@pytest.mark.parametrize(
    "attributes",
    [pytest.param("sorted = 0", marks=pytest.mark.oclgrind), "sorted = 1, axis = 0", "axis = -1"],
)
def test_unique(rng, attributes):
    shape = "?, ?" if "axis" in attributes else "?"
    text = f"""(int64[N, M] x) => (int64[{shape}] y, int64[?] first, int64[?] which, int64[?] n) {{
        y, first, which, n = Unique<{attributes}>(x)
    }}"""
    check_requests(text, [{"x": rng.integers(-1, top, (13, 3))} for top in (2, 0)])
