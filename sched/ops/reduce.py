"""Reductions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from attrs import evolve, field, frozen

from clsched import ctype
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div, product, size_class, typical
from clsched.formula import Result
from clsched.graph import AxisMap, Call, Primitive, Value, constant
from clsched.kernel import DeviceInfo
from clsched.ops.elementwise import Cast, apply
from clsched.ops.functions import LARGER, SMALLER
from clsched.ops.rows import Rows
from clsched.ops.views import Expand, Reshape, as_tuple
from clsched.site import Site, copying
from clsched.tensor import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Order,
    Shape,
    TensorType,
    View,
    normal_axis,
)


@frozen
class _Fold:
    """`join` and `prepare` are snippets that are right on vectors too."""

    reference: Callable[..., Any]
    join: str
    prepare: str = "{0}"


_FOLDS = {
    "sum": _Fold(np.sum, "{0} + {1}"),
    "mean": _Fold(np.sum, "{0} + {1}"),
    "prod": _Fold(np.prod, "{0} * {1}"),
    "max": _Fold(np.max, LARGER),
    "min": _Fold(np.min, SMALLER),
    "l1": _Fold(lambda x, **k: np.sum(np.abs(x), **k), "{0} + {1}", "{0} < {0} - {0} ? -{0} : {0}"),
    "sum_square": _Fold(lambda x, **k: np.sum(x * x, **k), "{0} + {1}", "{0} * {0}"),
}
_COMPOSED = ("l2", "log_sum", "log_sum_exp")


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({normal_axis(axis, rank) for axis in axes}))


def collapsed(shape: Shape, axes: Sequence[int], keepdims: bool = True) -> Shape:
    """The shape after a reduction."""
    return tuple(1 if n in axes else e for n, e in enumerate(shape) if keepdims or n not in axes)


class RowOp(Primitive):
    """What the ops share that work on whole rows along some axes of their one input."""

    __slots__ = ()
    takes_prologue = takes_epilogue = True

    @property
    def row_axes(self) -> tuple[int, ...]:
        raise NotImplementedError

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        return inputs[0]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [tuple(None if n in self.row_axes else n for n in range(call.inputs[0].rank))]


@frozen
class Reduce(RowOp):
    """One of sum, mean, prod, max, min, l1, l2, sum_square, log_sum and log_sum_exp.

    An empty set gives the identity, and a NaN spreads. Sums are in float32 at least.
    """

    kind: str = field()
    axes: tuple[int, ...] = field(converter=as_tuple)
    keepdims: bool = False

    @kind.validator
    def _known(self, _: object, kind: str) -> None:
        if kind not in (*_FOLDS, *_COMPOSED):
            known = ", ".join((*_FOLDS, *_COMPOSED))
            raise ModelError(f"unknown reduction {kind!r}; there are {known}")

    @property
    def row_axes(self) -> tuple[int, ...]:
        return self.axes

    @property
    def moves_extents(self) -> bool:  # type: ignore[override]
        return self.kind in ("sum", "prod", "max", "min")

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        axes = normal_axes(self.axes, source.rank)
        if self.kind in _COMPOSED:
            kept = _composed(self.kind, axes, source)
        elif any(source.shape[axis] == 0 for axis in axes):
            undefined = self.kind == "mean" and ctype.is_float(source.dtype)
            nothing = np.nan if undefined else _identity(self.kind, source.dtype)
            kept = Expand(collapsed(source.shape, axes))(constant(nothing, source.dtype))
        else:
            (kept,) = Primitive.expand(Reduce(self.kind, axes, keepdims=True), source)
        return [Reshape(collapsed(source.shape, axes, self.keepdims))(kept)]

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if source.dtype == BOOL and self.kind not in ("max", "min"):
            raise ModelError(f"the {self.kind} of bools is not defined")
        return [TensorType(source.dtype, collapsed(source.shape, self.axes))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        (source,) = inputs
        wide = source.astype(FLOAT64) if ctype.is_float(source.dtype) else source
        total = np.asarray(_FOLDS[self.kind].reference(wide, axis=self.axes, keepdims=True))
        if self.kind != "mean":
            return [total]
        count = int(product(source.shape[axis] for axis in self.axes))
        return [
            total / count
            if ctype.is_float(source.dtype)
            else np.sign(total) * (abs(total) // count)
        ]

    def needs_range(self, call: Call) -> bool:
        return self.kind not in ("mean", "max", "min")

    def lower(self, site: Site) -> None:
        lower_reduction(site, self.kind, self.axes, site.source, site.result)


def lower_reduction(
    site: Site, kind: str, axes: Sequence[int], source: Result, result: Result
) -> None:
    dtype = ctype.computed_dtype(source.view.dtype)
    divisor = product(source.view.shape[axis] for axis in axes) if kind == "mean" else None
    if kind == "mean" and dtype.kind != "f":
        dtype = np.dtype(f"{dtype.kind}8")
    rows = Rows.of(source, axes, site.device)
    if span := chunk_length(rows, site.device):
        shape = list(result.view.shape)
        shape[axes[0]] = ceil_div(rows.length, span)
        parts = View.fresh(dtype, tuple(shape), rows.order)
        _emit(site, rows, kind, dtype, source, Result(parts, dtype), None, span)
        source, kind = copying(parts, parts), kind if _FOLDS[kind].prepare == "{0}" else "sum"
        rows = Rows.of(source, axes, site.device)
    _emit(site, rows, kind, dtype, source, result, divisor)


def chunk_length(rows: Rows, device: DeviceInfo) -> int:
    """Where long rows are too few to fill the device, the parts that a first launch reduces."""
    steps = typical(rows.length) // rows.stride
    tiles = max(1, typical(product(rows.grid)) // rows.items)
    chunks = max(4 * device.compute_units // tiles, steps >> 14)
    shortest = 8192 if device.is_cpu else 16
    if chunks < 2 or steps < 4 * shortest:
        return 0
    return rows.stride * max(shortest, size_class(steps // chunks))


def _emit(
    site: Site,
    rows: Rows,
    kind: str,
    dtype: DType,
    source: Result,
    result: Result,
    divisor: Extent | None,
    span: int = 0,
) -> None:
    code = site.code()
    launch = rows.launch(
        code,
        "reduce",
        dtype,
        ceil_div(rows.length, span) if span else 1,
        span=span,
        join=_FOLDS[kind].join,
        prepare="fabs({0})" if kind == "l1" and dtype.kind == "f" else _FOLDS[kind].prepare,
        identity=ctype.literal(np.asarray(_identity(kind, dtype), dtype)),
        divisor=divisor,
        own=ctype.value_type(result.dtype),
        source=rows.read(code, source),
        out=rows.write(code, result),
    )
    site.emit(launch)


def _identity(kind: str, dtype: DType) -> float:
    if kind not in ("max", "min"):
        return int(kind == "prod")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    if dtype == BOOL:
        return kind == "min"
    return -np.inf if kind == "max" else np.inf


def _composed(kind: str, axes: Sequence[int], source: Value) -> Value:
    def over(kind: str, value: Value) -> Value:
        return Reduce(kind, axes, keepdims=True)(value)

    x = source
    if x.dtype not in (FLOAT32, FLOAT64):  # The sum on the way may not fit a narrow float.
        x = Cast(FLOAT64 if x.dtype.itemsize > 2 else FLOAT32)(x)
    if kind == "l2":
        result = apply("sqrt", over("sum_square", x))
    elif kind == "log_sum":
        result = apply("log", over("sum", x))
    else:
        # An infinite maximum would turn its own term into a NaN.
        limit = float(np.finfo(x.dtype).max)
        top = apply("clip", over("max", x), -limit, limit)
        total = over("sum", apply("exp", apply("sub", x, top)))
        result = apply("add", apply("log", total), top)
    return Cast(source.dtype)(result)


@frozen
class ArgReduce(RowOp):
    """The first (or `last`) position of the "max" or "min" along an axis. A NaN wins."""

    kind: str = field()
    axis: int
    keepdims: bool = False
    last: bool = False

    @kind.validator
    def _known(self, _: object, kind: str) -> None:
        if kind not in ("max", "min"):
            raise ModelError(f"ArgReduce finds the 'max' or the 'min', not {kind!r}")

    @property
    def row_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        axis = normal_axis(self.axis, source.rank)
        (kept,) = Primitive.expand(evolve(self, axis=axis, keepdims=True), source)
        return [Reshape(collapsed(source.shape, (axis,), self.keepdims))(kept)]

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        shape = inputs[0].shape
        if shape[self.axis] == 0:
            raise ShapeError(f"axis {self.axis} of {shape} is empty, so it has no {self.kind}")
        return [TensorType(INT64, collapsed(shape, self.row_axes))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source = np.flip(inputs[0], self.axis) if self.last else inputs[0]
        find = source.argmax if self.kind == "max" else source.argmin
        position = find(self.axis, keepdims=True)
        return [source.shape[self.axis] - 1 - position if self.last else position]

    def lower(self, site: Site) -> None:
        source = site.source
        dtype = ctype.computed_dtype(source.view.dtype)
        rows, code = Rows.of(source, self.row_axes, site.device, vectors=False), site.code()
        # A vector's comparison can only choose among positions if both are as wide.
        if site.device.is_cpu and rows.across and dtype == FLOAT32:
            rows = Rows.of(source, self.row_axes, site.device)
        launch = rows.launch(
            code,
            "arg_reduce",
            source.view.dtype,
            worse="<" if self.kind == "max" else ">",
            last=self.last,
            source=rows.read(code, source),
            out=rows.write(code, site.result),
        )
        site.emit(launch)
