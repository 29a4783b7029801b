"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from clsched.extent import product, typical
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.ops.views import Reshape, as_tuple
from clsched.site import Site
from clsched.tensor import Array, TensorType, normal_axis


@frozen
class Reduce(Primitive):
    kind: str
    axes: tuple[int, ...] = field(converter=as_tuple)
    keepdims: bool = False

    takes_epilogue = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        axes = sorted({normal_axis(axis, source.rank) for axis in self.axes})
        (kept,) = Primitive.expand(Reduce(self.kind, axes, keepdims=True), source)
        rest = [extent for axis, extent in enumerate(source.shape) if axis not in axes]
        return [kept if self.keepdims else Reshape(rest)(kept)]

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        shape = (1 if axis in self.axes else n for axis, n in enumerate(inputs[0].shape))
        return [TensorType(inputs[0].dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [getattr(np, self.kind)(inputs[0], self.axes, keepdims=True)]

    def lower(self, site: Site) -> None:
        (source,) = site.inputs
        kept = [axis for axis in range(source.rank) if axis not in self.axes]
        count = product(source.shape[axis] for axis in self.axes)
        code = site.code()
        launch = code.launch_items(
            "reduce",
            site.result.view.size,
            typical(count),
            kind=self.kind,
            length=count,
            source=code.read(source, kept, self.axes),
            out=code.result(site.result, range(source.rank)),
        )
        site.emit(launch)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [tuple(None if axis in self.axes else axis for axis in range(call.inputs[0].rank))]
