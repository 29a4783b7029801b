"""Exact products of 8-bit integers, on kernels that take and give floats.

Float32 holds every integer up to 2**24, so a sum of few enough products is exact in any order.
Longer sums are split, and their parts are added as int32.
"""

import functools
from collections.abc import Callable, Sequence

from attrs import frozen

from clsched.errors import ShapeError
from clsched.extent import Extent, ceil_div, product, smaller
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.ops.conv import Conv, check_ranks
from clsched.ops.elementwise import Cast, Elementwise
from clsched.ops.matmul import LoopBatchMatMul, MatMul
from clsched.ops.views import Expand, Reshape, Take
from clsched.site import Site
from clsched.tensor import INT32, Array, TensorType, broadcast_shapes

_EXACT = 2**24


@frozen
class _WholeProduct(Primitive):
    """A product whose sums are never stored as halves."""

    product: LoopBatchMatMul
    takes_epilogue = True

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return self.product.infer(*inputs)

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return self.product.reference(*inputs)

    def lower(self, site: Site) -> None:
        self.product.lower(site, exact=True)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return self.product.axis_maps(call)

    def needs_range(self, call: Call) -> bool:
        return True


@frozen
class WholeConv(Conv):
    exact = True

    def needs_range(self, call: Call) -> bool:
        return True


def _in_parts(depth: Extent, span: int, part: Callable[[int, Extent], Value]) -> Value:
    span -= span % 8 if span > 8 else 0  # Parts then start at whole vectors.
    starts = range(0, span * max(int(ceil_div(depth, span)), 1), span)
    parts = (Cast(INT32)(part(start, smaller(span, depth - start))) for start in starts)
    return functools.reduce(Elementwise("add"), parts)


def whole_matmul(a: Value, b: Value, largest: int) -> Value:
    """`MatMul` of whole floats as int32. No product of two elements exceeds `largest`."""
    if a.rank < 2 or b.rank < 2:
        return MatMul()(Cast(INT32)(a), Cast(INT32)(b))
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"{a.shape} cannot be multiplied by {b.shape}")
    if b.rank > 2:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (Expand((*batch, *value.shape[-2:]))(value) for value in (a, b))

    def part(start: int, count: Extent) -> Value:
        left, right = Take(a.rank - 1, start, count)(a), Take(b.rank - 2, start, count)(b)
        return _WholeProduct(LoopBatchMatMul.of(left.shape, right.shape))(left, right)

    return _in_parts(a.shape[-1], _EXACT // largest, part)


def whole_conv(conv: WholeConv, source: Value, weights: Value, largest: int) -> Value:
    """Likewise for a convolution."""
    check_ranks(source.type, weights.type, conv.groups)
    span = _EXACT // (largest * max(int(product(weights.shape[2:])), 1))
    if not span:
        return conv(Cast(INT32)(source), Cast(INT32)(weights))
    samples, _, *spatial = source.shape
    grouped = Reshape((samples, conv.groups, weights.shape[1], *spatial))(source)

    def part(start: int, count: Extent) -> Value:
        channels = Reshape((samples, conv.groups * count, *spatial))(Take(2, start, count)(grouped))
        return conv(channels, Take(1, start, count)(weights))

    return _in_parts(weights.shape[1], span, part)
