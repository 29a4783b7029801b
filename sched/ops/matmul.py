"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import same
from clsched.graph import AxisMap, Call, Op, Primitive, Value
from clsched.ops.conv import widened
from clsched.ops.products import Product, lower_product
from clsched.ops.views import Expand, Reshape
from clsched.site import Site
from clsched.tensor import Array, TensorType, broadcast_shapes


@frozen
class BatchProduct(Primitive):
    """(..., e, l) times (..., l, h) with the same leading axes, or times one (l, h) matrix."""

    takes_epilogue = True
    bounds_range = True

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        a, b = inputs
        if a.dtype != b.dtype:
            raise ModelError(f"{a.dtype} cannot be multiplied by {b.dtype}")
        if a.shape[-1] != b.shape[-2] or (b.rank > 2 and a.shape[:-2] != b.shape[:-2]):
            raise ShapeError(f"{a.shape} cannot be multiplied by {b.shape}")
        return [TensorType(a.dtype, (*a.shape[:-1], b.shape[-1]))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [np.matmul(*map(widened, inputs))]

    def lower(self, site: Site) -> None:
        a, b = site.inputs
        batch = b.rank - 2
        weights = b.transposed((*range(batch), batch + 1, batch))
        lower_product(Product(a, weights, site.result, batch, (), site.half), site)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        a, b = call.inputs
        return [(*range(a.rank - 1), None), (*range(b.rank - 2), None, a.rank - 1)]


@frozen
class MatMul(Op):
    """NumPy's `matmul`."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        a, b = inputs
        if not a.rank or not b.rank:
            raise ShapeError("a scalar is no operand of a matrix product")
        if b.rank == 1:
            return Reshape(a.shape[:-1]).expand(self(a, Reshape((*b.shape, 1))(b)))
        if a.rank == 1:
            row = self(Reshape((1, *a.shape))(a), b)
            return Reshape((*b.shape[:-2], b.shape[-1])).expand(row)
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if b.key and all(same(extent, 1) for extent in b.shape[:-2]):
            b = Reshape(b.shape[-2:])(b)
        elif b.rank > 2:
            b = Expand((*batch, *b.shape[-2:]))(b)
        return BatchProduct().expand(Expand((*batch, *a.shape[-2:]))(a), b)
