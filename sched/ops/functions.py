"""The functions that `Elementwise` knows: for each, OpenCL C and its NumPy reference."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import evolve, frozen

from clsched.ctype import computed_dtype
from clsched.extent import Extent
from clsched.tensor import Array, DType


@frozen
class Function:
    """Snippets follow `Term`. The inputs after the first `conditions` share one dtype."""

    arity: int
    reference: Callable[..., Any]
    floats: str | None = None
    signed: str | None = None
    unsigned: str | None = None
    bools: str | None = None
    predicate: bool = False
    conditions: int = 0
    all_vector: bool = False
    """Whether the other snippets are right on vectors, as `floats` must be."""
    on_extents: bool = False
    grows: bool = False
    """Whether ordinary inputs give results beyond half precision's range."""

    def snippet(self, dtype: DType) -> str | None:
        by_kind = {"f": self.floats, "i": self.signed, "u": self.unsigned, "b": self.bools}
        return by_kind.get(computed_dtype(dtype).kind)


def _numeric(arity: int, reference: Callable[..., Any], snippet: str, **flags: Any) -> Function:
    return Function(
        arity, reference, snippet, snippet, snippet, on_extents=True, all_vector=True, **flags
    )


def _truth(condition: str) -> str:
    """A comparison gives 1 on scalars, but -1 on vectors."""
    return f"convert_{{T}}({condition}) & ({{T}})1"


def _logical(arity: int, reference: Callable[..., Any], condition: str, **flags: Any) -> Function:
    return Function(arity, reference, bools=_truth(condition), all_vector=True, **flags)


def _comparison(reference: Callable[..., Any], symbol: str) -> Function:
    snippet = _truth(f"{{0}} {symbol} {{1}}")
    return _numeric(2, reference, snippet, bools=snippet, predicate=True)


def _divide_extents(a: Extent, b: Extent) -> Extent:
    """Asks only for signs, so that one plan serves extents with and without a remainder."""
    return 0 if b == 0 else abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if a.dtype == object:
        return np.frompyfunc(_divide_extents, 2, 1)(a, b)
    divisor = np.where(b == 0, np.ones_like(b), b)
    inexact = (a % divisor != 0) & ((a < 0) != (divisor < 0))
    return np.where(b == 0, np.zeros_like(a), a // divisor + np.asarray(inexact).astype(a.dtype))


def _remainder(sign_of_divisor: bool) -> Callable[[Array, Array], Any]:
    def reference(a: Array, b: Array) -> Any:
        if a.dtype.kind == "f":
            return np.mod(a, b) if sign_of_divisor else np.fmod(a, b)
        divisor = np.where(b == 0, np.ones_like(b), b)
        return a % divisor if sign_of_divisor else a - _divide(a, divisor) * divisor

    return reference


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(whole), whole)


def _clip(x: Array, low: Array, high: Array) -> Any:
    raised = np.where(x < low, low, x)
    return np.where(raised > high, high, raised)


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _real(reference: Callable[..., Any], snippet: str, **flags: Any) -> Function:
    return Function(1, lambda x: reference(x.astype(np.float64)), snippet, **flags)


def _rounding(reference: Callable[..., Any], name: str) -> Function:
    return Function(1, reference, f"{name}({{0}})", "{0}", "{0}")


def _bitwise(arity: int, reference: Callable[..., Any], snippet: str) -> Function:
    return Function(arity, reference, None, snippet, snippet)


def _wrapping(arity: int, reference: Callable[..., Any], snippet: str) -> Function:
    """Signed overflow is undefined in C, so signed integers take a detour."""
    signed = snippet.replace("{0}", "(u{T}){0} * 1u")
    unsigned = snippet.replace("{0}", "{0} * 1u")
    return Function(arity, reference, snippet, signed, unsigned, on_extents=True)


LARGER = "({0} < {1} || {1} != {1}) ? {1} : {0}"
SMALLER = "({1} < {0} || {1} != {1}) ? {1} : {0}"
_RAISED = "({0} < {1} ? {1} : {0})"
_WHERE = "convert_{T}({0}) != ({T})0 ? {1} : {2}"
_LINE = "fma({0}, {1}, {2})"
_NEGATED = "-(u{T}){0}"
_REMAINDER = "({1} == 0 || {1} == -1 ? 0 : {0} % {1})"
_UNSIGNED_REMAINDER = "{1} == 0 ? 0 : {0} % {1}"
_TOO_FAR = "(ulong){1} >= 8 * sizeof({T})"
_BUILT_IN = ("expm1", "log1p", "log", "sqrt", "sinh", "cosh")
_PERIODIC = "fabs({0}) < ({T})0x1p23f ? NAME(fabs({0}) < ({T})0x1p23f ? {0} : ({T})0) : NAME({0})"
"""One huge lane makes PoCL 3.1 reduce a whole vector in a way that is wrong for small ones."""
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")


def _floored(remainder: str) -> str:
    """Give a truncated remainder the divisor's sign."""
    other_sign = f"({remainder} < ({{T}})0) != ({{1}} < ({{T}})0)"
    return f"{remainder} != ({{T}})0 && {other_sign} ? {remainder} + {{1}} : {remainder}"


FUNCTIONS: dict[str, Function] = {
    "add": _wrapping(2, np.add, "{0} + {1}"),
    "sub": _wrapping(2, np.subtract, "{0} - {1}"),
    "mul": _wrapping(2, np.multiply, "{0} * {1}"),
    # A CPU traps on both x / 0 and the smallest integer / -1.
    "div": Function(
        2,
        _divide,
        "{0} / {1}",
        f"{{1}} == 0 ? 0 : {{1}} == -1 ? ({{T}}){_NEGATED} : {{0}} / {{1}}",
        "{1} == 0 ? 0 : {0} / {1}",
        on_extents=True,
    ),
    "mod": Function(
        2,
        _remainder(sign_of_divisor=True),
        f"copysign({_floored('fmod({0}, {1})')}, {{1}})",
        _floored(_REMAINDER),
        _UNSIGNED_REMAINDER,
        on_extents=True,
    ),
    "fmod": Function(
        2,
        _remainder(sign_of_divisor=False),
        "fmod({0}, {1})",
        _REMAINDER,
        _UNSIGNED_REMAINDER,
        on_extents=True,
    ),
    "square": Function(1, np.square, "{0} * {0}", grows=True),
    "neg": Function(1, np.negative, "-{0}", _NEGATED, "-{0}", on_extents=True),
    "abs": Function(1, np.abs, "fabs({0})", "abs({0})", "{0}", on_extents=True),
    "sign": Function(
        1, np.sign, "{0} != {0} ? {0} : sign({0})", "({0} > 0) - ({0} < 0)", "{0} > 0"
    ),
    "floor": _rounding(np.floor, "floor"),
    "ceil": _rounding(np.ceil, "ceil"),
    "round": _rounding(np.rint, "rint_{T}"),
    "max": _numeric(2, np.maximum, LARGER),
    "min": _numeric(2, np.minimum, SMALLER),
    "clip": evolve(
        _numeric(3, _clip, f"{_RAISED} > {{2}} ? {{2}} : {_RAISED}"),
        floats="clip_{T}({0}, {1}, {2})",
    ),
    "relu": _numeric(1, lambda x: np.maximum(x, 0), "{0} < ({T})0 ? ({T})0 : {0}"),
    "relu6": evolve(
        _numeric(1, lambda x: np.clip(x, 0, 6), "clamp({0}, ({T})0, ({T})6)"),
        floats="clip_{T}({0}, 0, 6)",
    ),
    "prelu": _numeric(
        2, lambda x, slope: np.where(x < 0, x * slope, x), "{0} < ({T})0 ? {0} * {1} : {0}"
    ),
    "elu": Function(
        2,
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        "{0} < ({T})0 ? {1} * expm1({0}) : {0}",
    ),
    "hard_sigmoid": Function(
        3,
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        f"clip_{{T}}({_LINE}, 0, 1)",
    ),
    "affine": Function(3, lambda x, alpha, beta: alpha * x + beta, _LINE),
    "scaled_tanh": Function(
        3, lambda x, alpha, beta: alpha * np.tanh(beta * x), "{1} * tanh_{T}({2} * {0})"
    ),
    "thresholded_relu": Function(
        2, lambda x, alpha: np.where(x > alpha, x, 0), "{0} > {1} ? {0} : ({T})0"
    ),
    "softsign": _real(lambda x: x / (1 + np.abs(x)), "{0} / (({T})1 + fabs({0}))"),
    "sigmoid": _real(_sigmoid, "sigmoid_{T}({0})"),
    "silu": _real(lambda x: x * _sigmoid(x), "{0} * sigmoid_{T}({0})"),
    "gelu": _real(lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))), "gelu_{T}({0})"),
    "gelu_tanh": _real(
        _gelu_tanh,
        "{0} * sigmoid_{T}({0} * (({T})1.59576912f + ({T})0.0713548163f * {0} * {0}))",
    ),
    "softplus": _real(lambda x: np.logaddexp(x, 0), "fmax({0}, ({T})0) + log1p(exp(-fabs({0})))"),
    "tanh": _real(np.tanh, "tanh_{T}({0})"),
    "erf": _real(_erf, "erf_{T}({0})"),
    "exp": _real(np.exp, "exp_{T}({0})", grows=True),
    **{name: _real(getattr(np, name), f"{name}({{0}})") for name in _BUILT_IN},
    **{n: _real(getattr(np, n), _PERIODIC.replace("NAME", n)) for n in ("sin", "cos", "tan")},
    **{f"a{name}": _real(getattr(np, f"arc{name}"), f"a{name}({{0}})") for name in _INVERSES},
    "pow": Function(2, _power, "pow({0}, {1})", "whole_power({0}, {1})", grows=True),
    "is_nan": Function(1, np.isnan, _truth("{0} != {0}"), predicate=True),
    "equal": _comparison(np.equal, "=="),
    "less": _comparison(np.less, "<"),
    "less_equal": _comparison(np.less_equal, "<="),
    "and": _logical(2, np.logical_and, "{0} && {1}", on_extents=True),
    "or": _logical(2, np.logical_or, "{0} || {1}", on_extents=True),
    "xor": _logical(2, np.logical_xor, "!{0} != !{1}"),
    "not": _logical(1, np.logical_not, "!{0}", on_extents=True),
    "where": _numeric(3, np.where, _WHERE, bools=_WHERE, conditions=1),
    "bitwise_and": _bitwise(2, np.bitwise_and, "{0} & {1}"),
    "bitwise_or": _bitwise(2, np.bitwise_or, "{0} | {1}"),
    "bitwise_xor": _bitwise(2, np.bitwise_xor, "{0} ^ {1}"),
    "bitwise_not": _bitwise(1, np.invert, "~{0}"),
    # OpenCL C takes the distance modulo the width.
    "shift_left": _bitwise(2, np.left_shift, f"{_TOO_FAR} ? 0 : (ulong){{0}} << {{1}}"),
    "shift_right": _bitwise(2, np.right_shift, f"{_TOO_FAR} ? -({{0}} < 0) : {{0}} >> {{1}}"),
}
