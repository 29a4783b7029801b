"""Elementwise functions and casts, on the values where they tend to go wrong."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from clsched.ctype import NARROW, limits
from clsched.ops.elementwise import BitCast, Cast, Elementwise
from clsched.ops.functions import FUNCTIONS
from support import CPU, GPU, graph_of, onnx_model, reference, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = [0.0, 1e-30, 0.5, 1.0, 1.5, 2.5, 3.0, 20.0, 88.0, 89.0, 104.0, 1e10, 3e38, math.inf]
EXTREMES = np.array([*EDGES, *(-x for x in EDGES), math.nan], np.float32)
erfc = np.vectorize(math.erfc)


def outputs_and_references(function, *arrays, **options):
    graph, inputs = graph_of(function, *arrays)
    return run(graph, inputs, **options).values(), reference(graph, inputs).values()


def grids(values, count):
    return [grid.ravel() for grid in np.meshgrid(*[values] * count)]


@pytest.mark.parametrize("facts", [CPU, GPU], ids=["cpu", "gpu"])
def test_fast_forms_are_as_accurate_as_float32(facts):
    magnitudes = np.geomspace(1e-12, 87, 20001)
    x = np.concatenate([magnitudes, -magnitudes, np.linspace(-7, 7, 40001)]).astype(np.float32)
    wide = x.astype(np.float64)
    # With the relative and the absolute error that each may have.
    exact = {
        "exp": (np.exp(wide), 4e-7, 0),
        "tanh": (np.tanh(wide), 5e-7, 0),
        "erf": (np.vectorize(math.erf)(wide), 4e-7, 0),
        "sigmoid": (1 / (1 + np.exp(-wide)), 4e-7 + 1e-7 * abs(wide) * (wide < 0), 0),
        "gelu": (wide / 2 * erfc(-wide / math.sqrt(2)), 4e-7, 1e-7 * np.minimum(abs(wide), 1)),
    }
    graph, inputs = graph_of(lambda g, x: [g.apply(Elementwise(name), x) for name in exact], x)
    for name, got in zip(exact, run(graph, inputs, facts=facts).values(), strict=True):
        want, relative, absolute = exact[name]
        assert np.max(abs(got - want) / (relative * abs(want) + absolute + 1e-37)) <= 1, name


@pytest.mark.parametrize("facts", [CPU, GPU], ids=["cpu", "gpu"])
def test_rounding_is_exact_around_every_power_of_two(facts):
    ties = (2.0 ** np.arange(-2, 26)[:, None] + np.arange(-3, 4) / 2).astype(np.float32).ravel()
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([near, -near])
    graph, inputs = graph_of(lambda g, x: g.apply(Elementwise("round"), x), x)
    (got,) = run(graph, inputs, facts=facts).values()
    np.testing.assert_array_equal(got, np.rint(x))


@pytest.mark.parametrize("arity", [1, 2, 3])
def test_floats_at_their_extremes(arity):
    names = [n for n, f in FUNCTIONS.items() if f.floats and f.arity == arity and not f.conditions]
    # Three large factors overflow or not, depending on the order and on fusing.
    values = EXTREMES if arity < 3 else EXTREMES[~(np.isfinite(EXTREMES) & (abs(EXTREMES) > 1e9))]
    results = outputs_and_references(
        lambda g, *x: [g.apply(Elementwise(name), *x) for name in names], *grids(values, arity)
    )
    for name, got, want in zip(names, *results, strict=True):
        atol = 1e-7 if name.startswith("gelu") else 1e-35
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=atol, err_msg=name)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_RULES = {
    "add": lambda a, b, bits: a + b,
    "mul": lambda a, b, bits: a * b,
    "div": lambda a, b, bits: b and truncated(a, b),
    "mod": lambda a, b, bits: b and a % b,
    "fmod": lambda a, b, bits: b and a - truncated(a, b) * b,
    "shift_left": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "shift_right": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
    "max": lambda a, b, bits: max(a, b),
}


@pytest.mark.parametrize(
    "dtype",
    [pytest.param("int8", marks=pytest.mark.oclgrind), "uint16", "int32", "int64", "uint64"],
)
def test_integers_wrap_and_never_trap(dtype):
    info = np.iinfo(dtype)
    numbers = [info.min, info.min + 1, -7, -1, 0, 1, 2, 7, info.bits - 1, info.bits, info.max]
    a, b = grids(np.array([n for n in numbers if n >= info.min], dtype), 2)
    results = outputs_and_references(
        lambda g, *x: [g.apply(Elementwise(name), *x) for name in INTEGER_RULES], a, b
    )
    for (name, rule), got, folded in zip(INTEGER_RULES.items(), *results, strict=True):
        exact = (rule(x, y, info.bits) for x, y in zip(a.tolist(), b.tolist(), strict=True))
        want = [(n - info.min) % 2**info.bits + info.min for n in exact]
        assert got.tolist() == folded.tolist() == want, name


def test_floats_become_integers_by_saturating():
    x = np.array([math.nan, math.inf, -math.inf, 3e9, -3e9, 2.9, -2.9, 300], np.float32)
    top, bottom = 2**31 - 1, -(2**31)
    want = {
        "int32": [0, top, bottom, top, bottom, 2, -2, 300],
        "int64": [0, 2**63 - 1, -(2**63), 3 * 10**9, -3 * 10**9, 2, -2, 300],
        "uint8": [0, 255, 0, 255, 0, 2, 254, 44],
        "bool": [True] * 8,
    }
    results = outputs_and_references(lambda g, x: [g.apply(Cast(kind), x) for kind in want], x)
    for numbers, got, folded in zip(want.values(), *results, strict=True):
        assert got.tolist() == folded.tolist() == numbers


@pytest.mark.parametrize("name", [name for name in NARROW if "float" in name])
def test_narrow_floats_decode_and_round_like_numpy(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}")
    values = codes.view(dtype).astype(np.float32)
    assert limits(dtype) == (values[np.isfinite(values)].min(), values[np.isfinite(values)].max())
    # A device may flush subnormal floats, and exponents have rounding modes of their own.
    normal = ~((values != 0) & (abs(values) < 2.0**-125))
    x = np.unique(values[normal & np.isfinite(values)])
    if "e8m0" not in name:
        ties = x[:-1] / 2 + x[1:] / 2
        beyond = np.array([1.01, 1.2, math.inf], np.float32) * x[-1]
        x = np.concatenate([x, ties, ties * np.float32(1.0001), beyond, -beyond])
    graph, inputs = graph_of(
        lambda g, codes, x: [
            g.apply(Cast(np.float32), g.apply(BitCast(dtype), codes)),
            g.apply(Cast(dtype), x),
        ],
        codes,
        x,
    )
    decoded, rounded = run(graph, inputs).values()
    np.testing.assert_array_equal(decoded[normal], values[normal])
    np.testing.assert_array_equal(rounded.astype(np.float32), x.astype(dtype).astype(np.float32))


def test_a_cast_rounds_within_a_fused_chain():
    x = np.array([1.0004, 2049, 70000], np.float32)
    nodes = [
        make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        make_node("Cast", ["half"], ["y"], to=TensorProto.FLOAT),
    ]
    assert run(onnx_model(nodes, {"x": x}), {"x": x})["y"].tolist() == [1, 2048, math.inf]


def test_constant_exponents():
    x, exponents = np.float32([0, 0.3, 1.7, -2.5, 1e4, math.nan]), [0, 1, 2, 3, 7, 9, 0.5, -0.5, -1]
    nodes = [make_node("Pow", ["x", f"e{n}"], [f"y{n}"]) for n in exponents]
    constants = {f"e{n}": np.float32(n) for n in exponents}
    model = onnx_model(nodes, {"x": x}, [f"y{n}" for n in exponents], constants)
    for exponent, got in zip(exponents, run(model, {"x": x}).values(), strict=True):
        np.testing.assert_allclose(got, x.astype(np.float64) ** exponent, rtol=2e-6)
