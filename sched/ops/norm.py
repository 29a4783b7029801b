"""Normalisation by a row's own statistics."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched import ctype
from clsched.errors import ModelError
from clsched.graph import Primitive, Value
from clsched.ops.reduce import RowOp, normal_axes
from clsched.ops.rows import Rows
from clsched.ops.views import as_tuple
from clsched.site import Site
from clsched.tensor import FLOAT64, Array, TensorType


@frozen
class Normalize(RowOp):
    """(x - mean) / sqrt(variance + epsilon) over some axes; RMSNorm if it does not `centre`.

    A scale and a bias that follow it join its kernel, like any elementwise op.
    """

    axes: tuple[int, ...] = field(default=(-1,), converter=as_tuple)
    epsilon: float = 1e-5
    centre: bool = True

    bounds_range = True

    @property
    def row_axes(self) -> tuple[int, ...]:
        return self.axes

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return Primitive.expand(evolve(self, axes=normal_axes(self.axes, inputs[0].rank)), *inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if not ctype.is_float(source.dtype):
            raise ModelError(f"{source.dtype} cannot be normalised")
        return [source]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        x = inputs[0].astype(FLOAT64)
        if not x.size:
            return [x]
        if self.centre:
            x = x - x.mean(self.axes, keepdims=True)
        return [x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon)]

    def lower(self, site: Site) -> None:
        (source,) = site.inputs
        rows, code = Rows.of(source, self.axes, site.device), site.code()
        launch = rows.launch(
            code,
            "normalize",
            source.dtype,
            centre=self.centre,
            epsilon=ctype.literal(np.asarray(self.epsilon, ctype.computed_dtype(source.dtype))),
            held=0 if site.device.is_cpu else rows.held_steps(site.device),
            source=rows.read(code, source),
            out=rows.write(code, site.result),
        )
        site.emit(launch)
