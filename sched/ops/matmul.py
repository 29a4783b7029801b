"""Matrix products."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, product, same, same_shape
from clsched.graph import AxisMap, Call, Op, Primitive, Value
from clsched.ops.addressing import Addressing, Strided
from clsched.ops.conv import widened
from clsched.ops.elementwise import apply
from clsched.ops.gather import LoopGather
from clsched.ops.indices import require_indices
from clsched.ops.products import Product, lower_product
from clsched.ops.views import Expand, Reshape, as_tuple
from clsched.site import Site
from clsched.tensor import Array, Shape, TensorType, broadcast_shapes


@frozen
class LoopBatchMatMul(Primitive):
    """`loop_number` products of an e x l matrix by an l x h one, where `size` is (e, l, h).

    Each matrix is dense where its `Addressing` puts it; a step of 0 broadcasts it. The inputs
    are A, B, the bias if there is one, and the indices of each of A, B, bias and output that is
    `indexed`. The output has `shape`, and is zero where no product lands.

    Every form expands to views and gathers around the one that `of` makes.
    """

    loop_number: Extent
    size: Shape = field(converter=as_tuple)
    a: Addressing
    b: Addressing
    output: Addressing
    shape: Shape = field(converter=as_tuple)
    bias: Addressing | None = None
    transpose_a: bool = False
    transpose_b: bool = False

    takes_epilogue = True
    bounds_range = True

    @staticmethod
    def of(a: Shape, b: Shape) -> LoopBatchMatMul:
        """(..., e, l) times (..., l, h) with the same leading axes, or times one (l, h) matrix."""
        *batch, rows, depth = a
        if depth != b[-2] or (len(b) > 2 and a[:-2] != b[:-2]):
            raise ShapeError(f"{a} cannot be multiplied by {b}")
        return LoopBatchMatMul(
            product(batch),
            (rows, depth, b[-1]),
            Addressing(step=rows * depth),
            Addressing(step=depth * b[-1] if len(b) > 2 else 0),
            Addressing(step=rows * b[-1]),
            (*batch, rows, b[-1]),
        )

    def _is_plain(self, a: Shape, b: Shape) -> bool:
        if len(a) < 2 or len(b) < 2 or a[-1] != b[-2] or (len(b) > 2 and a[:-2] != b[:-2]):
            return False
        return self == LoopBatchMatMul.of(a, b)

    @property
    def _sides(self) -> list[tuple[Addressing, Shape]]:
        """A, B, any bias and the output, each with the strides and the shape of its matrix."""
        if len(self.size) != 3 or any(extent < 0 for extent in (self.loop_number, *self.size)):
            raise ModelError(f"there cannot be {self.loop_number} products of {self.size}")
        rows, depth, columns = self.size
        sides = [
            (self.a, (rows, depth), self.transpose_a),
            (self.b, (depth, columns), self.transpose_b),
            (self.bias, (1, columns), False),
            (self.output, (rows, columns), False),
        ]
        if any(side and side.stride for side, _, _ in sides):
            raise ModelError("the matrices of a LoopBatchMatMul are dense, and take no stride")
        return [
            (evolve(side, stride=(0, 1, block[0]) if flipped else (0, block[1], 1)), (1, *block))
            for side, block, flipped in sides
            if side
        ]

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        given = [value for value in inputs if value is not None]
        self.infer(*(value.type for value in given))
        if self._is_plain(given[0].shape, given[1].shape):
            return Primitive.expand(self, *given)
        *operands, (output, block) = self._sides
        indices, loops = given[len(operands) :], self.loop_number

        def stacked(block: Shape) -> Addressing:
            return Addressing(0, product(block), (0, block[2], 1))

        matrices = []
        for value, (side, size) in zip(given, operands, strict=False):
            shape = (loops, *size[1:])
            if side.indexed:
                value = LoopGather(loops, size, side, stacked(size), shape)(value, indices.pop(0))
            else:
                value = Strided(side, 1 if same(side.step, 0) else loops, size)(value)
            matrices.append(Reshape((value.shape[0], *size[1:]))(value))
        a, b, *bias = matrices
        result = MatMul()(Expand((loops, 1, 1))(a), b)
        if bias:
            result = apply("add", result, *bias)
        packed = same_shape((output.offset, output.step), (0, product(block)))
        if packed and not output.indexed and result.size == product(self.shape):
            return Reshape(self.shape).expand(result)
        return LoopGather(loops, block, stacked(block), output, self.shape).expand(result, *indices)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        sides, result = self._sides, TensorType(inputs[0].dtype, self.shape)
        operands, indices = inputs[: len(sides) - 1], inputs[len(sides) - 1 :]
        expected = len(sides) - 1 + sum(side.indexed for side, _ in sides)
        if len(inputs) != expected:
            raise ModelError(f"this LoopBatchMatMul takes {expected} inputs, not {len(inputs)}")
        for kind in operands:
            if kind.dtype != result.dtype:
                raise ModelError(f"{result.dtype} cannot be multiplied by {kind.dtype}")
        require_indices(*indices)
        if any(kind.size != self.loop_number for kind in indices):
            raise ShapeError(f"an indexed operand needs {self.loop_number} indices")
        if not self._is_plain(inputs[0].shape, inputs[1].shape):
            for kind, (side, block) in zip((*operands, result), sides, strict=True):
                side.reach(self.loop_number, block, kind.size)
        return [result]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        if self._is_plain(inputs[0].shape, inputs[1].shape):
            return [np.matmul(*map(widened, inputs))]
        sides, result = self._sides, np.zeros(tuple(map(int, self.shape)), inputs[0].dtype)
        operands, indices = inputs[: len(sides) - 1], iter(inputs[len(sides) - 1 :])
        *reads, writes = (
            side.elements(
                self.loop_number, block, array.size, next(indices) if side.indexed else None
            )
            for array, (side, block) in zip((*operands, result), sides, strict=True)
        )
        a, b, *bias = (widened(x.take(at)) for x, at in zip(operands, reads, strict=True))
        result.put(writes, sum(bias, a @ b))
        return [result]

    def lower(self, site: Site, *, exact: bool = False) -> None:
        a, b = site.inputs
        batch = b.rank - 2
        weights = b.transposed((*range(batch), batch + 1, batch))
        lower_product(Product(a, weights, site.result, batch, (), site.half, exact), site)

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
        a = Expand((*batch, *a.shape[-2:]))(a)
        return LoopBatchMatMul.of(a.shape, b.shape).expand(a, b)
