"""The functions that `Elementwise` knows: for each, OpenCL C and its NumPy reference."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import frozen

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
    vector: bool = True
    """Whether `floats` is right on vectors too."""
    on_extents: bool = False
    grows: bool = False
    """Whether ordinary inputs give results beyond half precision's range."""

    def snippet(self, dtype: DType) -> str | None:
        by_kind = {"f": self.floats, "i": self.signed, "u": self.unsigned, "b": self.bools}
        return by_kind.get(dtype.kind)


def _numeric(arity: int, reference: Callable[..., Any], snippet: str, **flags: Any) -> Function:
    return Function(arity, reference, snippet, snippet, snippet, on_extents=True, **flags)


def _comparison(reference: Callable[..., Any], symbol: str) -> Function:
    snippet = f"{{0}} {symbol} {{1}}"
    return _numeric(2, reference, snippet, bools=snippet, predicate=True)


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    divisor = np.where(b == 0, np.ones_like(b), b)
    inexact = (a % divisor != 0) & ((a < 0) != (divisor < 0))
    return np.where(b == 0, np.zeros_like(a), a // divisor + np.asarray(inexact).astype(a.dtype))


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


_MAX = "({0} < {1} || {1} != {1}) ? {1} : {0}"
_MIN = "({1} < {0} || {1} != {1}) ? {1} : {0}"
_RAISED = "({0} < {1} ? {1} : {0})"

FUNCTIONS: dict[str, Function] = {
    "add": _numeric(2, np.add, "{0} + {1}"),
    "sub": _numeric(2, np.subtract, "{0} - {1}"),
    "mul": _numeric(2, np.multiply, "{0} * {1}"),
    # A CPU traps on both x / 0 and the smallest integer / -1.
    "div": Function(
        2,
        _divide,
        "{0} / {1}",
        "{1} == 0 ? 0 : {1} == -1 ? -{0} : {0} / {1}",
        "{1} == 0 ? 0 : {0} / {1}",
        on_extents=True,
    ),
    "neg": _numeric(1, np.negative, "-{0}"),
    "abs": Function(1, np.abs, "fabs({0})", "abs({0})", "{0}", on_extents=True),
    "max": _numeric(2, np.maximum, _MAX),
    "min": _numeric(2, np.minimum, _MIN),
    "clip": _numeric(
        3,
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        f"{_RAISED} > {{2}} ? {{2}} : {_RAISED}",
    ),
    "relu": _numeric(1, lambda x: np.maximum(x, 0), "{0} < ({T})0 ? ({T})0 : {0}"),
    "relu6": _numeric(
        1, lambda x: np.clip(x, 0, 6), "{0} < ({T})0 ? ({T})0 : {0} > ({T})6 ? ({T})6 : {0}"
    ),
    "sigmoid": Function(1, lambda x: 1 / (1 + np.exp(-x)), "({T})1 / (({T})1 + exp(-{0}))"),
    "tanh": Function(1, np.tanh, "tanh({0})"),
    "erf": Function(1, _erf, "erf({0})"),
    "exp": Function(1, np.exp, "exp({0})", grows=True),
    "log": Function(1, np.log, "log({0})"),
    "sqrt": Function(1, np.sqrt, "sqrt({0})"),
    "pow": Function(2, np.power, "pow({0}, {1})", grows=True),
    "equal": _comparison(np.equal, "=="),
    "less": _comparison(np.less, "<"),
    "less_equal": _comparison(np.less_equal, "<="),
    "and": Function(2, np.logical_and, bools="{0} && {1}", on_extents=True),
    "or": Function(2, np.logical_or, bools="{0} || {1}", on_extents=True),
    "not": Function(1, np.logical_not, bools="!{0}", on_extents=True),
    "where": _numeric(3, np.where, "{0} ? {1} : {2}", bools="{0} ? {1} : {2}", conditions=1),
}
