"""Ops that compute each element from the same element of their broadcast inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from clsched.ctype import computed_dtype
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
    FLOAT16,
    FLOAT32,
    Array,
    DType,
    Order,
    TensorType,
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
        return [FUNCTIONS[self.function].reference(*inputs)]

    def term(self, call: Call) -> Term:
        function, dtype = FUNCTIONS[self.function], call.inputs[-1].dtype
        snippet = function.snippet(dtype)
        assert snippet is not None
        vector = dtype.kind == "f" and not function.predicate and not function.conditions
        return Term(snippet, call.outputs[0].dtype, vector and function.vector)

    def needs_range(self, call: Call) -> bool:
        return FUNCTIONS[self.function].grows


@frozen
class Cast(Pointwise):
    """Floats become integers by dropping their fraction."""

    dtype: DType = field(converter=np.dtype)
    moves_extents = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return inputs if inputs[0].dtype == self.dtype else super().expand(*inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(self.dtype, inputs[0].shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        keeps_extents = inputs[0].dtype == object and self.dtype.kind == "i"
        if keeps_extents and any(isinstance(item, Sym) for item in inputs[0].flat):
            return [inputs[0]]
        return [inputs[0].astype(self.dtype)]

    def term(self, call: Call) -> Term:
        if self.dtype == BOOL:
            return Term("{0} != 0", BOOL, vector=False)
        if self.dtype == FLOAT16:
            return Term("round_to_half({0})", FLOAT16, vector=False)
        if computed_dtype(call.inputs[0].dtype) == self.dtype == FLOAT32:
            return Term("{0}", FLOAT32, vector=True)
        return Term("({T}){0}", self.dtype, vector=False)

    def needs_range(self, call: Call) -> bool:
        return call.inputs[0].dtype.itemsize > 1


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
