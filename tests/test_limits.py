"""Absurd models are refused before they cost anything, and large ones compile in linear time."""

import sys
import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node
from onnx_cases import parsed

from clsched import InputError, ModelError
from clsched.onnx import load
from support import DEVICES, launches, normal, onnx_model, plan_for, run

X = {"x": np.float32([2])}


def with_ones(shape, rest, output="float[?] y"):
    """`c` is a constant full of ones that the file does not hold."""
    return parsed(f"""(float[1] x) => ({output}) {{
        shape = Constant<value_ints = {shape}>()
        c = ConstantOfShape<value = float[1] {{1}}>(shape)
        {rest}
    }}""")


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


SUMMED = "e = Sqrt(c) s = ReduceSum<keepdims = 0>(e) y = Mul(x, s)"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("shape", [[2**16, 2**16], [10**6, 10**6], [2**62, 2**62]])
@pytest.mark.parametrize(
    "rest",
    [
        "y = Add(c, x)",
        "e = Exp(c) y = MatMul(e, e)",
        SUMMED,
        "n = NonZero(c) y = Cast<to = 1>(n)",
        "n = Cast<to = 7>(c) y = Reshape(x, n)",
        "n = ArgMax(c) m = ReduceMax(n) y = Expand(x, m)",
    ],
)
def test_a_huge_constant_is_refused(little_memory, shape, rest, precision):
    with pytest.raises((ModelError, InputError), match=r"limit|too large|allows|budget"):
        run(with_ones(shape, rest), X, precision=precision)


@pytest.mark.parametrize(
    "rest",
    [
        "s = SplitToSequence(c) y = ConcatFromSequence<axis = 0>(s)",
        "n = Cast<to = 7>(c) y = Reshape(x, n)",
    ],
)
def test_a_long_constant_makes_no_long_list(little_memory, rest):
    with pytest.raises((ModelError, InputError), match="too"):
        run(with_ones([10**9], rest), X)


def test_a_large_constant_is_left_to_the_device(little_memory):
    plan = plan_for(load(with_ones([2**14, 2**14], SUMMED).SerializeToString()), X)
    assert all(make().size < 9 for make in plan.weights.values())
    assert run(with_ones([2**11, 2**12], SUMMED), X)["y"] == 2**24


def test_a_constant_cannot_grow_by_doubling(little_memory):
    steps = (f"n{n} = Neg(c{n}) c{n + 1} = Concat<axis = 0>(c{n}, n{n})" for n in range(40))
    rest = f"c0 = Abs(c) {' '.join(steps)} s = ReduceMax(c40) y = Mul(x, s)"
    with pytest.raises((ModelError, InputError), match="limit"):
        run(with_ones([1], rest), X)


def test_large_weights_are_still_folded():
    weights = {"q": np.ones((4100, 2048), np.int8), "scale": np.ones((33, 2048), np.float32)}
    nodes = [
        make_node("DequantizeLinear", ["q", "scale"], ["w"], axis=0, block_size=128),
        make_node("Mul", ["x", "w"], ["y"]),
    ]
    plan = plan_for(load(onnx_model(nodes, X, constants=weights).SerializeToString()), X)
    assert len(launches(plan)) == 1
    assert [weight.dtype for weight in plan.weights] == [np.float32]


def test_a_request_beyond_32_bits_is_refused_and_the_next_works():
    model = parsed("""(float[N, 1] x) => (float y) {
        t = Transpose(x)
        table = Mul(x, t)
        y = ReduceSum<keepdims = 0>(table)
    }""")
    with pytest.raises(InputError, match=r"4,295,098,369.*limit"):
        run(model, {"x": np.ones((2**16 + 1, 1), np.float32)})
    assert run(model, {"x": np.ones((9, 1), np.float32)})["y"] == 81


def deep(count):
    layers = [
        lambda x, y: make_node("Conv", [x, "w"], [y], pads=[1] * 4),
        lambda x, y: make_node("Relu", [x], [y]),
        lambda x, y: make_node("Add", [x, "t0"], [y]),
        lambda x, y: make_node("Softmax", [x], [y], axis=1),
        lambda x, y: make_node("Transpose", [x], [y], perm=[0, 1, 3, 2]),
    ]
    return [layers[n % 5](f"t{n}", f"t{n + 1}") for n in range(count)]


def wide(count):
    nodes = []
    for n in range(count // 4):
        weights = numpy_helper.from_array(np.full((4, 4), n, np.float32))
        nodes += [
            make_node("Constant", [], [f"c{n}"], value=weights),
            make_node("Add", ["t0", f"c{n}"], [f"a{n}"]),
            make_node("MatMul", ["t0", f"c{n}"], [f"m{n}"]),
            make_node("Softmax", [f"a{n}"], [f"s{n}"]),
        ]
    ends = [f"{kind}{n}" for n in range(count // 4) for kind in "ms"]
    return [*nodes, make_node("Concat", ends, ["y"], axis=1)]


def dense(count):
    return [make_node("Concat", [f"t{n}", "t0"], [f"t{n + 1}"], axis=1) for n in range(count)]


def work_by_file(rng, nodes, device):
    """How many lines loading and compiling run in each file: a measure that no load disturbs."""
    inputs, lines = {"t0": normal(rng, 3, 4, 4, 4)}, {}
    model = onnx_model(nodes, inputs, constants={"w": normal(rng, 4, 4, 3, 3)}, varying=(0,))

    def count(frame, *_):
        name = frame.f_code.co_filename
        lines[name] = lines.get(name, 0) + 1
        return count if "sched" in name else None

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        plan_for(load(model.SerializeToString()), inputs, DEVICES[device])
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("count, most", [(150, 9), pytest.param(2500, 5, marks=pytest.mark.soak)])
@pytest.mark.parametrize("shape, device", [(deep, "cpu"), (wide, "hopper"), (dense, "hopper")])
def test_every_pass_is_close_to_linear(rng, shape, device, count, most):
    """Four times the nodes would be 16 times a quadratic's work. Bounded searches start small."""
    small, large = (work_by_file(rng, shape(n), device) for n in (count, 4 * count))
    growth = {name: n / small.get(name, 1) for name, n in large.items() if n > 100 * count}
    assert len(growth) > 5
    assert {name: factor for name, factor in growth.items() if factor > most} == {}
