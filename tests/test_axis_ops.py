"""TopK, running totals, Einsum, Fourier transforms and their kin, against NumPy."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_cases import KINDS, check_cases, together

from clsched import ModelError
from clsched.onnx_backend import run_node
from clsched.ops.cumulative import Cumulative
from clsched.ops.determinant import Determinant
from clsched.ops.top_k import TopK
from support import CPU, GPU, assert_close, check, normal, run


@KINDS
@pytest.mark.parametrize(
    "shape, axis, k, dtype",
    [
        pytest.param((3, 7, 2), 1, 4, "float32", marks=pytest.mark.oclgrind),
        pytest.param((300, 2), 0, 21, "float16", marks=pytest.mark.oclgrind),
        pytest.param((2, 203), 1, 5, "float32", marks=pytest.mark.oclgrind),
        ((1500, 3), 0, 37, "int32"),
        ((2, 30011), -1, 300, "float32"),
        ((5001,), 0, 5001, "int64"),
        ((3, 700), 1, 1, "uint8"),
    ],
)
def test_top_k_breaks_ties_by_index(rng, shape, axis, k, dtype, facts):
    x = (normal(rng, *shape) * (shape[axis] / 20)).round().astype(int).astype(dtype)
    for largest in (True, False):
        values, indices = check(
            lambda g, x, largest=largest: g.apply(TopK(k, axis, largest), x, outputs=2),
            x,
            facts=facts,
        ).values()
        order = np.argsort(x.astype(int) * (-1 if largest else 1), axis, kind="stable")
        assert_close(indices, order.take(range(k), axis))
        assert_close(values, np.take_along_axis(x, indices, axis), 0)


@pytest.mark.parametrize("padding", [0, 400])
def test_top_k_puts_nan_first_and_holds_zeros_equal(padding):
    x = np.float32([-0.0, np.nan, 0.0, np.inf, -0.0, -np.nan, *[-np.inf] * padding])
    got = check(lambda g, x: g.apply(TopK(6), x, outputs=2), x)
    assert got["y1"].tolist() == [1, 5, 3, 0, 2, 4]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [19, 640])
def test_top_k_of_rows_that_are_sorted_equal_or_masked(rng, largest, k):
    ramp = np.arange(640, dtype=np.float32)
    fills = (np.where(rng.random(640) < 0.01, ramp, x) for x in (-np.inf, np.inf, np.nan))
    x = np.stack([ramp, -ramp, 0 * ramp, *fills])
    check(lambda g, x: g.apply(TopK(k, largest=largest), x, outputs=2), x, facts=CPU)


@KINDS
@pytest.mark.parametrize("length", [pytest.param(37, marks=pytest.mark.oclgrind), 3001])
@pytest.mark.parametrize("columns", [3, 6])
def test_running_totals(rng, length, columns, facts):
    x = normal(rng, 2, length, columns)
    ops = [
        Cumulative("sum", 1),
        Cumulative("sum", -2, exclusive=True, reverse=True),
        Cumulative("log_sum_exp", 1),
        Cumulative("prod", 2, reverse=True),
    ]
    got = check(lambda g, x: [g.apply(op, x) for op in ops], x, facts=facts, varying=(1,))
    assert_close(got["y0"], x.cumsum(1))
    assert_close(got["y1"], x.sum(1, keepdims=True) - x.cumsum(1), 1e-4)


def test_positions_summed_in_fp16_stay_exact():
    x = np.ones(5000, np.float32)
    got = check(lambda g, x: g.apply(Cumulative("sum", 0), x)[::-1], x, precision="fp16", facts=GPU)
    assert got["y0"].tolist() == list(range(5000, 0, -1))


def test_einsum(rng):
    equations = {
        "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
        "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
        "iji->j": [(3, 2, 3)],
        "ii": [(4, 4)],
        "Ba,c": [(2, 3), (4,)],
        "ij,kl,jk->li": [(2, 3), (4, 5), (3, 4)],
        "a...b, b -> ...a": [(2, 3, 4), (1,)],
        "ab,->": [(2, 3), ()],
    }
    inputs, cases, want = {}, [], []
    for equation, shapes in equations.items():
        operands = {f"x{len(inputs) + n}": normal(rng, *shape) for n, shape in enumerate(shapes)}
        inputs |= operands
        cases.append(("Einsum", list(operands), {"equation": equation}))
        want.append(np.einsum(equation, *operands.values()))
    check_cases(cases, inputs, want=want)


def test_a_lone_einsum_node_has_the_type_of_its_operands():
    (trace,) = run_node(make_node("Einsum", ["x"], ["y"], equation="ii"), [np.eye(3, dtype="i4")])
    np.testing.assert_array_equal(trace, np.int32(3), strict=True)


@pytest.mark.parametrize("equation", ["ij,jk->ik", "i->i", "ij->ii", "ij->k", "i.j", "ii"])
def test_a_bad_equation_is_refused(rng, equation):
    with pytest.raises(ModelError, match="Einsum"):
        run_node(make_node("Einsum", ["x"], ["y"], equation=equation), [normal(rng, 2, 3)])


@pytest.mark.parametrize("length", [15, 1200, 1031])
def test_fourier_transforms(rng, length):
    inputs = {"z": normal(rng, 2, length, 2), "x": normal(rng, 2, length, 1)}
    z, x = inputs["z"].astype(float).view(complex), inputs["x"].astype(float)
    cases = [
        ("DFT", ["z"], {"inverse": 1}),
        ("DFT", ["x"], {"onesided": 1}),
        ("DFT", ["z", np.array(length)], {"inverse": 1, "onesided": 1}),
    ]
    want = [np.fft.ifft(z, axis=1), np.fft.rfft(x, axis=1), np.fft.irfft(z, length, axis=1)]
    for got, exact in zip(run(together(cases, inputs), inputs).values(), want, strict=True):
        assert_close(got, exact.copy().view(float).astype(np.float32))


def test_against_onnx_runtime(rng):
    inputs = {"x": normal(rng, 3, 7, 4, 5), "signal": normal(rng, 2, 50, 1)}
    cases = [
        ("LRN", ["x"], {"size": 5, "alpha": 0.3, "beta": 0.6, "bias": 1.5}),
        ("LpNormalization", ["x"], {"p": 1, "axis": 1}),
        ("GlobalLpPool", ["x"], {"p": 3}),
        ("Trilu", ["x", np.array(-1)], {"upper": 0}),
        ("ReverseSequence", ["x", np.array([7, 1, 4])], {"batch_axis": 0, "time_axis": 1}),
        ("STFT", ["signal", np.array(5), normal(rng, 16)], {}),
    ]
    check_cases(cases, inputs, varying=(0,))


@pytest.mark.oclgrind
def test_determinants(rng):
    x = normal(rng, 4, 5, 5)
    x[0, 0, 0], x[1, :, 2], x[2] = 0, 0, np.diag([1e30, 1e30, 1e-30, 1e-30, -2])
    assert check(lambda g, x: g.apply(Determinant(), x), x)["y0"][1:3] == pytest.approx([0, -2])
