"""Quantised operators are exact, also where float32 could not hold their sums."""

import numpy as np
import pytest
from onnx import helper
from onnx_cases import KINDS, check_cases, together

from clsched.kernel import DeviceInfo
from clsched.onnx import load
from support import (
    CPU,
    assert_close,
    launches,
    normal,
    onnx_model,
    onnxruntime_outputs,
    plan_for,
    run,
)

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


@PRECISIONS
@KINDS
def test_long_matrix_products_are_exact(rng, facts, precision):
    a, b = rng.integers(200, 256, (2, 9, 1100), np.uint8), rng.integers(-128, -90, (1100, 33), "i1")
    zeros = rng.integers(100, 128, 33, np.int8)
    cases = [("MatMulInteger", ["a", b], {}), ("MatMulInteger", ["a", b, np.uint8(3), zeros], {})]
    got = run(together(cases, {"a": a}), {"a": a}, facts=facts, precision=precision).values()
    a, b = a.astype(np.int32), b.astype(np.int32)
    for result, want in zip(got, [a @ b, (a - 3) @ (b - zeros)], strict=True):
        assert_close(result, want)


@PRECISIONS
@pytest.mark.parametrize("groups", [1, 2, 96])
def test_convolutions_are_exact(rng, groups, precision):
    inputs = {"x": rng.integers(0, 256, (1, 96, 16, 16), np.uint8)}
    weights = rng.integers(0, 256, (96, 96 // groups, 3, 3), np.uint8)
    operands = ["x", weights, np.uint8(7), np.uint8(1)]
    model = together([("ConvInteger", operands, {"pads": [1] * 4, "group": groups})], inputs)
    assert_close(run(model, inputs, precision=precision), onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.oclgrind), *range(1, 6)])
def test_pairs_of_terms_are_exact_in_any_geometry(seed):
    rng = np.random.default_rng(seed)
    groups, channels = int(rng.integers(1, 3)), 2 * int(rng.integers(1, 40 if seed else 6))
    columns, depth = int(rng.integers(48, 70)), 2 * int(rng.integers(1, 400 if seed else 40))

    def extremes(*shape):
        return rng.choice(np.uint8([0, 1, 254, 255]), shape)

    inputs = {
        "x": extremes(2, groups * channels, 5, 6),
        "a": extremes(2, int(rng.integers(1, 12)), depth),
        "b": extremes(2, depth, columns),
    }
    cases = [
        ("MatMulInteger", ["a", "b", np.uint8(255)], {}),
        ("MatMulInteger", ["a", extremes(depth, columns)], {}),
    ]
    for taps in (1, 3):
        weights = extremes(groups * columns, channels, taps, taps)
        geometry = {
            name: rng.integers(low, 3, count).tolist()
            for name, low, count in (("pads", 0, 4), ("strides", 1, 2), ("dilations", 1, 2))
        }
        cases.append(("ConvInteger", ["x", weights, np.uint8(9)], {"group": groups, **geometry}))
    model, facts = together(cases, inputs), {**CPU, "vector_width": 8, "pairs": True}
    plan = plan_for(load(model.SerializeToString()), inputs, DeviceInfo(**facts))
    assert sum("add_pairs" in launch.body for launch in launches(plan)) >= len(cases)
    want = onnxruntime_outputs(model, inputs)
    for name, got in run(model, inputs, facts=facts, precision=f"fp{16 << seed % 2}").items():
        np.testing.assert_array_equal(got, want[name])


def test_requantisation(rng):
    inputs = {"x": rng.integers(0, 256, (2, 4, 6, 5), np.uint8)}
    source, result = ["x", np.float32(0.02), np.uint8(120)], [np.float32(0.11), np.uint8(99)]
    scales = rng.uniform(0.005, 0.02, 6).astype(np.float32)
    filters = [rng.integers(-60, 60, (6, 4, 3, 3), np.int8), scales, np.zeros(6, np.int8)]
    matrix = [rng.integers(-60, 60, (5, 6), np.int8), scales, np.zeros(6, np.int8)]
    other = [rng.integers(0, 256, 5, np.uint8), np.float32(0.0313), np.uint8(7)]
    cases = [
        ("QLinearConv", [*source, *filters, *result, rng.integers(-999, 999, 6, np.int32)], {}),
        ("QLinearMatMul", [*source, *matrix, *result], {}),
        ("com.microsoft::QLinearAdd", [*source, *other, *result], {}),
        ("com.microsoft::QLinearMul", [*source, *other, *result], {}),
        ("com.microsoft::QLinearGlobalAveragePool", [*source, *result], {}),
    ]
    check_cases(cases, inputs)


def test_ties_round_to_even_and_extremes_saturate():
    x = np.float32([*np.arange(-300, 300) * 1.5, np.inf, -np.inf, 1e30])
    want = np.clip(np.rint(x / 3) + 5, -128, 127).astype(np.int8)
    check_cases([("QuantizeLinear", ["x", np.float32(3), np.int8(5)], {})], {"x": x}, want=[want])


@PRECISIONS
@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-7), np.uint8(131), np.uint16(3001)])
def test_a_round_trip_gives_what_the_integers_hold(zero, precision):
    x = np.float32([*np.arange(-300, 300) / 2, -0.1, np.nan, np.inf, -np.inf, 1e30])
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    constants = {"scale": np.array(1, "f"), "zero": np.array(zero)}
    model = onnx_model(nodes, {"x": x}, ["q", "y"], constants)
    got = run(model, {"x": x}, precision=precision)
    bounds = np.iinfo(zero.dtype)
    want = np.nan_to_num(np.clip(np.rint(x) + zero, bounds.min, bounds.max)).astype(zero.dtype)
    np.testing.assert_array_equal(got["q"], want)
    assert got["y"].tobytes() == (want.astype("f") - zero).tobytes()


def test_a_last_block_may_be_short(rng):
    scales, zeros = rng.uniform(0.1, 1, (3, 3, 2)).astype("f"), rng.integers(-9, 9, (3, 3, 2), "i1")
    inputs = {"x": 9 * normal(rng, 3, 10, 2), "q": rng.integers(-128, 128, (3, 10, 2), np.int8)}
    cases = [
        (operator, [name, scales, zeros], {"axis": -2, "block_size": 4})
        for operator, name in (("QuantizeLinear", "x"), ("DequantizeLinear", "q"))
    ]
    check_cases(cases, inputs)


def test_dynamic_quantisation(rng):
    inputs = {"x": normal(rng, 7, 33), "positive": abs(normal(rng, 5)), "zeros": np.zeros(4, "f")}
    check_cases([("DynamicQuantizeLinear", [name], {}) for name in inputs], inputs, outputs=3)
