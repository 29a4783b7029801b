"""Ops that compute each element from the same element of their broadcast inputs."""

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from clsched.ctype import computed_dtype, from_bits, is_float, limits, to_bits
from clsched.errors import ModelError, ShapeError
from clsched.extent import Sym, same_shape
from clsched.formula import Term
from clsched.graph import AxisMap, Call, Primitive, Value, constant
from clsched.ops.counting import from_extents
from clsched.ops.functions import FUNCTIONS
from clsched.ops.views import broadcast_axes
from clsched.site import Site
from clsched.tensor import (
    BOOL,
    INT32,
    INT64,
    Array,
    DType,
    Order,
    TensorType,
    as_dtype,
    broadcast_shapes,
    row_major,
)


class Pointwise(Primitive):
    """What every op with a `term` shares."""

    __slots__ = ()

    def lower(self, site: Site) -> None:
        site.fill(site.result)

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        result = call.outputs[0]
        full = (
            o for o, v in zip(inputs, call.inputs, strict=True) if same_shape(v.shape, result.shape)
        )
        plain = row_major(result.rank)
        return next((order for order in full if order != plain), plain)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [broadcast_axes(value, call.outputs[0]) for value in call.inputs]


@frozen
class Elementwise(Pointwise):
    """A function by name, such as "add" or "relu", with NumPy's broadcasting."""

    function: str = field()

    @function.validator
    def _known(self, _: object, name: str) -> None:
        if name not in FUNCTIONS:
            raise ModelError(f"unknown function {name!r}; there are {', '.join(sorted(FUNCTIONS))}")

    @property
    def moves_extents(self) -> bool:  # type: ignore[override]
        return FUNCTIONS[self.function].on_extents

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        function = FUNCTIONS[self.function]
        if len(inputs) != function.arity:
            raise ModelError(f"{self.function} takes {function.arity} inputs, not {len(inputs)}")
        dtype = inputs[-1].dtype
        expected = [BOOL] * function.conditions + [dtype] * (function.arity - function.conditions)
        if [kind.dtype for kind in inputs] != expected or function.snippet(dtype) is None:
            dtypes = ", ".join(str(kind.dtype) for kind in inputs)
            raise ModelError(f"{self.function} is not defined for {dtypes}")
        shape = broadcast_shapes(*(kind.shape for kind in inputs))
        return [TensorType(BOOL if function.predicate else dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [FUNCTIONS[self.function].reference(*map(_computed, inputs))]

    def term(self, call: Call) -> Term:
        function, dtype = FUNCTIONS[self.function], call.inputs[-1].dtype
        snippet = function.snippet(dtype)
        assert snippet is not None
        return Term(snippet, call.outputs[0].dtype, is_float(dtype) or function.all_vector)

    def needs_range(self, call: Call) -> bool:
        return FUNCTIONS[self.function].grows


@frozen
class Cast(Pointwise):
    """Floats become integers by dropping their fraction. NaN becomes 0.

    Beyond the range of int32, int64 or uint64 they saturate; narrower integers then wrap.
    """

    dtype: DType = field(converter=as_dtype)
    moves_extents = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        if source.dtype == self.dtype:
            return inputs
        if self._truncates(source.dtype) and self.dtype not in (INT32, INT64, np.uint64):
            source = Cast(INT64 if self.dtype == np.uint32 else INT32)(source)
        return super().expand(source)

    def _truncates(self, source: DType) -> bool:
        return is_float(source) and computed_dtype(self.dtype).kind in "iu"

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(self.dtype, inputs[0].shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source = _computed(inputs[0])
        keeps_extents = source.dtype == object and self.dtype.kind == "i"
        if keeps_extents and any(isinstance(item, Sym) for item in source.flat):
            return [source]
        if not self._truncates(source.dtype):
            return [source.astype(computed_dtype(self.dtype), copy=False).astype(self.dtype)]
        lowest, highest = (np.array(limit, self.dtype) for limit in limits(self.dtype))
        inside = np.where(source > lowest, source.astype(self.dtype), lowest)
        return [np.where(source >= highest, highest, inside * (source == source))]

    def term(self, call: Call) -> Term:
        if self.dtype == BOOL:
            return Term("{0} != 0", BOOL, vector=False)
        if computed_dtype(self.dtype) != self.dtype:
            rounded = from_bits(self.dtype, to_bits(self.dtype, "({T}){0}"))
            return Term(rounded, self.dtype, vector=False)
        if self._truncates(call.inputs[0].dtype):  # NVIDIA turns NaN into the lowest int64.
            return Term("convert_{T}_sat(isnan({0}) ? 0.0f : {0})", self.dtype, vector=True)
        return Term("convert_{T}({0})", self.dtype, vector=True)

    def needs_range(self, call: Call) -> bool:
        return call.inputs[0].dtype.itemsize > 1 or is_float(call.inputs[0].dtype)


@frozen
class BitCast(Pointwise):
    """The same bits as another dtype of the same width."""

    dtype: DType = field(converter=as_dtype)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        if inputs[0].dtype.itemsize != self.dtype.itemsize:
            raise ModelError(f"{inputs[0].dtype} and {self.dtype} differ in width")
        return [TensorType(self.dtype, inputs[0].shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].view(self.dtype)]

    def term(self, call: Call) -> Term:
        bits = to_bits(call.inputs[0].dtype, "{0}")
        return Term(from_bits(self.dtype, bits), self.dtype, vector=False)

    def needs_range(self, call: Call) -> bool:
        return True


def _computed(array: Array) -> Array:
    return array.astype(computed_dtype(array.dtype), copy=False)


def apply(function: str, *operands: Value | Sym | float) -> Value:
    """`Elementwise(function)` where numbers take the dtype of the last tensor among them."""
    tensors = [operand for operand in operands if isinstance(operand, Value)]
    if not tensors:
        raise ShapeError(f"{function} needs a tensor")
    dtype = tensors[-1].dtype

    def as_value(operand: Value | Sym | float) -> Value:
        if isinstance(operand, Sym):
            return Cast(dtype)(from_extents(np.array(operand, object)))
        return operand if isinstance(operand, Value) else constant(operand, dtype)

    return Elementwise(function)(*map(as_value, operands))
