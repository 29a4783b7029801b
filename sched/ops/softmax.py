"""Softmax and its kin."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.ctype import is_float
from clsched.errors import ModelError
from clsched.graph import Op, Primitive, Value
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.reduce import ArgReduce, RowOp
from clsched.ops.rows import Rows
from clsched.site import Site
from clsched.tensor import FLOAT64, Array, TensorType, normal_axis


@frozen
class Softmax(RowOp):
    """exp(x) over its sum along an axis, or the `log` of that."""

    axis: int = -1
    log: bool = False

    @property
    def row_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @property
    def bounds_range(self) -> bool:  # type: ignore[override]
        return not self.log

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return Primitive.expand(Softmax(normal_axis(self.axis, inputs[0].rank), self.log), *inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if not is_float(source.dtype):
            raise ModelError(f"Softmax is not defined for {source.dtype}")
        return [source]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        x = inputs[0].astype(FLOAT64)
        x = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        if self.log:
            return [x - np.logaddexp.reduce(x, self.axis, keepdims=True)]
        return [np.exp(x) / np.exp(x).sum(self.axis, keepdims=True)]

    def lower(self, site: Site) -> None:
        source = site.source
        rows, code = Rows.of(source, self.row_axes, site.device), site.code()
        launch = rows.launch(
            code,
            "softmax",
            source.view.dtype,
            log=self.log,
            held=rows.held_steps(site.device),
            source=rows.read(code, source),
            out=rows.write(code, site.result),
        )
        site.emit(launch)


@frozen
class Hardmax(Op):
    """1 at the first maximum along an axis, and 0 elsewhere."""

    axis: int = -1

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        axis = normal_axis(self.axis, source.rank)
        if source.size == 0:
            return inputs
        places = positions(source.shape[axis], axis, source.rank)
        best = ArgReduce("max", axis, keepdims=True)(source)
        return [Cast(source.dtype)(apply("equal", places, best))]
