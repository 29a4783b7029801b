"""How the loop ops walk a tensor's elements in row-major order."""

import math
from collections.abc import Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, larger, same, smaller
from clsched.graph import ViewOp
from clsched.ops.indices import wrapped
from clsched.ops.views import as_tuple
from clsched.tensor import Array, Shape, TensorType, View

type Groups = tuple[tuple[int, ...], ...]


@frozen
class Addressing:
    """Iteration t starts at `offset + step * (indices[t] if indexed else t)`, in elements.

    `stride` is that of the block which one iteration touches. `limit` is the length of the axis
    that the indices count along; by default, as many steps as the tensor has room for.
    """

    offset: Extent = 0
    step: Extent = 0
    stride: Shape = field(default=(), converter=as_tuple)
    indexed: bool = False
    limit: Extent | None = None

    def reach(self, loops: Extent, block: Shape, total: Extent) -> Extent:
        """The positions that this side can take. Raises if it leaves a tensor of `total`."""
        if len(self.stride) != len(block):
            raise ModelError(f"the stride {self.stride} does not suit a block of {block}")
        if loops == 0 or 0 in block:
            return 0
        low = high = self.offset
        for extent, stride in zip(block, self.stride, strict=True):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        count = self.limit if self.indexed else loops
        if count is None:
            if self.step == 0:
                raise ModelError("indices with a step of 0 need a limit")
            count = (low if self.step < 0 else total - 1 - high) // abs(self.step) + 1
        if self.indexed and count == 0:
            return 0  # Every index is bad, and is refused as such.
        walked = (count - 1) * self.step
        if count < 0 or low + smaller(walked, 0) < 0 or high + larger(walked, 0) >= total:
            raise ShapeError(f"{self} reaches outside a tensor of {total} elements")
        return count

    def view(self, dense: View, count: Extent, block: Shape) -> View:
        """(position, *block) within a row-major view."""
        strides, offset = (self.step, *self.stride), dense.offset + self.offset
        return evolve(dense, shape=(count, *block), strides=strides, offset=offset)

    def groups(self, shape: Shape, count: Extent, block: Shape) -> Groups | None:
        """The axes of `shape` that make up each of (position, *block), if they tile it."""
        extents, strides = (count, *block), (self.step, *self.stride)
        found: list[tuple[int, ...]] = [()] * len(extents)
        left = [n for n, extent in enumerate(extents) if not same(extent, 1)]
        axes = [axis for axis, extent in enumerate(shape) if not same(extent, 1)]
        covered: Extent = 1
        while (n := next((n for n in left if same(strides[n], covered)), None)) is not None:
            left.remove(n)
            while axes and not same(covered, strides[n] * extents[n]):
                covered *= shape[axes[-1]]
                found[n] = (axes.pop(), *found[n])
            if not same(covered, strides[n] * extents[n]):
                return None
        return tuple(found) if same(self.offset, 0) and not left and not axes else None

    def overlaps(self, count: Extent, block: Shape) -> bool:
        """Whether two of (position, *block) may name one element."""
        pairs = zip((self.step, *self.stride), (count, *block), strict=True)
        span: Extent = 0
        for stride, extent in sorted((abs(s), n) for s, n in pairs if n != 1):
            if stride <= span:
                return True
            span += stride * (extent - 1)
        return False

    def elements(
        self, loops: Extent, block: Shape, total: int, indices: Array | None = None
    ) -> Array:
        """The flat offset of each of (iteration, *block), for references."""
        shape = tuple(map(int, (loops, *block)))
        if not math.prod(shape):
            return np.zeros(shape, int)
        walk = list(np.indices(shape, sparse=True))
        if indices is not None:
            limit = int(self.reach(loops, block, total))
            walk[0] = wrapped(indices, limit).reshape(walk[0].shape)
        strides: Sequence[Extent] = (self.step, *self.stride)
        steps = (p * int(s) for p, s in zip(walk, strides, strict=True))
        return np.asarray(sum(steps, int(self.offset)))


@frozen
class Strided(ViewOp):
    """The first `count` blocks of a side that has no indices."""

    side: Addressing
    count: Extent
    block: Shape

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        self.side.reach(self.count, self.block, inputs[0].size)
        return [TensorType(inputs[0].dtype, (self.count, *self.block))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].take(self.side.elements(self.count, self.block, inputs[0].size))]

    def view(self, source: View, shape: Shape) -> View | None:
        return self.side.view(source, self.count, self.block) if source.is_dense() else None
