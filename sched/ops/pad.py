"""Padding."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from attrs import field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, larger, same
from clsched.graph import AxisMap, Call, Value, constant
from clsched.ops.resample import Filter, Resampling, Taps, along, lower_taps, sampled
from clsched.ops.views import Expand, Reshape, Take, as_tuple
from clsched.site import Site
from clsched.tensor import Array, Shape, TensorType


@frozen
class Pad(Resampling):
    """Adds cells `before` and `after` each axis; negative amounts crop first.

    An optional second input is the scalar that the mode "constant" fills with, zero by default.
    """

    before: Shape = field(converter=as_tuple)
    after: Shape = field(converter=as_tuple)
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"

    @property
    def _axes(self) -> list[Taps]:
        sides = enumerate(zip(self.before, self.after, strict=True))
        return [Taps(axis, 0) for axis, both in sides if not all(same(n, 0) for n in both)]

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        source, *fill = (value for value in inputs if value is not None)
        shape = self.infer(source.type, *(value.type for value in fill))[0].shape
        if not self._axes:
            return [source]
        if self.mode == "constant":
            if source.size != 0:
                return super().expand(source, *fill)
            scalar = Reshape(())(fill[0]) if fill else constant(0, source.dtype)
            return Expand(shape).expand(scalar)
        for taps in self._axes:
            axis = taps.axis
            start, cut = larger(-self.before[axis], 0), larger(-self.after[axis], 0)
            count = source.shape[axis] - start - cut
            if count <= 0 and (count < 0 or shape[axis] != 0):
                raise ShapeError(f"axis {axis} of {source.shape} has no cells left to repeat")
            source = Take(axis, start, count)(source)
        before, after = ([larger(n, 0) for n in side] for side in (self.before, self.after))
        grown = Pad(before, after, self.mode)
        return Resampling.expand(grown, source) if grown._axes else [source]

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, *fill = inputs
        if self.mode not in ("constant", "edge", "reflect", "wrap"):
            raise ModelError(f"unknown mode of padding {self.mode!r}")
        if not len(self.before) == len(self.after) == source.rank:
            raise ShapeError(f"pads {self.before} and {self.after} do not suit {source.shape}")
        if fill and (fill[0].size != 1 or fill[0].dtype != source.dtype):
            raise ModelError(f"the padding's value must be one {source.dtype}")
        shape = [a + b + c for a, b, c in zip(self.before, source.shape, self.after, strict=True)]
        if any(extent < 0 for extent in shape):
            raise ShapeError(f"pads {self.before} and {self.after} crop more than {source.shape}")
        return [TensorType(source.dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, *fill = inputs
        positions = {}
        for axis in (taps.axis for taps in self._axes):
            cells = np.arange(-int(self.before[axis]), source.shape[axis] + int(self.after[axis]))
            positions[axis] = along(axis, source.ndim, cells)
        scalar = fill[0].reshape(()) if fill else 0
        return [sampled(source, Filter("nearest", self.mode), self._axes, positions, scalar)]

    def lower(self, site: Site) -> None:
        fill = site.inputs[1] if len(site.inputs) > 1 else None
        nearest = Filter("nearest", self.mode)
        lower_taps(site, site.code(), "pad", nearest, self._axes, fill, before=self.before)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        padded = {taps.axis for taps in self._axes}
        kept = tuple(None if axis in padded else axis for axis in range(len(self.before)))
        return [kept, *super().axis_maps(call)[1:]]


def resized_with_zeros(value: Value, axis: int, extent: Extent) -> Value:
    """Cut an axis to `extent`, or extend it with zeros."""
    if extent <= value.shape[axis]:
        return Take(axis, 0, extent)(value)
    after = [extent - n if other == axis else 0 for other, n in enumerate(value.shape)]
    return Pad([0] * value.rank, after)(value)
