"""Tensors whose contents are positions or extents."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.extent import Extent, Sym
from clsched.graph import Primitive, Value, constant
from clsched.ops.views import Concat, Reshape
from clsched.site import Site
from clsched.tensor import INT64, Array, DType, Kind, Storage, TensorType, View


@frozen
class Count(Primitive):
    """The `length` integers start, start + step... They take no memory and no launch."""

    length: Extent
    start: Extent = 0
    step: int = 1
    dtype: DType = INT64

    placeable = False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(self.dtype, (self.length,))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [int(self.start) + np.arange(int(self.length)) * self.step]

    def lower(self, site: Site) -> None:
        numbers = Storage(self.dtype, 0, Kind.COUNTING)
        site.outputs = [View(numbers, (self.length,), (self.step,), self.start)]


def from_extents(extents: Array, dtype: DType = INT64) -> Value:
    """A tensor that holds an object array's extents, which may vary."""
    if not any(isinstance(item, Sym) for item in extents.flat):
        return constant(extents, dtype)
    parts = [
        Count(1, item, dtype=dtype)() if isinstance(item, Sym) else constant([item], dtype)
        for item in extents.flat
    ]
    value = Reshape(extents.shape)(Concat(0)(*parts))
    value.data = extents
    return value


def positions(extent: Extent, axis: int, rank: int) -> Value:
    """0, 1... along one of `rank` axes."""
    return Reshape(extent if other == axis else 1 for other in range(rank))(Count(extent)())
