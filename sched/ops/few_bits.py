"""Products of a few rows with weights of a few bits, as when a decoder makes one token.

Their time is that of reading the weights, so a CPU unpacks those in its registers.
"""

from collections.abc import Sequence

from attrs import evolve, frozen

from clsched.codegen import Access, Code
from clsched.ctype import computed_dtype
from clsched.extent import ceil_div, multiple_of, product, typical
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.ops.matmul import LoopBatchMatMul, MatMul
from clsched.ops.products import Product
from clsched.ops.weights import WeightLayout, packed
from clsched.site import Site
from clsched.tensor import FLOAT32, Array, TensorType, View

_FEW_ROWS = 8
"""More would unpack the weights so often that reading floats is quicker."""
_VECTORS, _ROWS = 4, 2
"""A block of sums. Fewer would wait for each other, and more would leave AVX2's registers."""
_TILE_BYTES = 32 << 10
_WORD_BYTES = 4


def few_bit_matmul(a: Value, matrix: Value, bits: int, block: int, *packing: Value) -> Value:
    """`a @ matrix`. `packing` has the same weights, with a row for each of the matrix's columns.

    It is bytes that hold the first code in their low bits, a float32 scale for each `block` of
    codes, and perhaps a float32 zero point. Without those, codes lie around their range's middle.
    """
    suits = (
        a.rank > 1
        and 0 < typical(product(a.shape[:-1])) <= _FEW_ROWS
        and computed_dtype(a.dtype) == FLOAT32
        and all(value.key for value in packing)
        and matrix.size != 0
        and multiple_of(matrix.shape[0], block)
        and all(value.size * block == matrix.size for value in packing[1:])
        and multiple_of(block * bits, 8 * _WORD_BYTES)
    )
    if not suits:
        return MatMul()(a, matrix)
    plain = LoopBatchMatMul.of(a.shape, matrix.shape)
    return _FewBitProduct(plain, bits, block)(a, matrix, *packing)


@frozen
class _FewBitProduct(Primitive):
    """Only the form of the weights that a device reads is ever computed and uploaded."""

    plain: LoopBatchMatMul
    bits: int
    block: int

    takes_epilogue = True
    bounds_range = True

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return self.plain.infer(*inputs[:2])

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return self.plain.reference(*inputs[:2])

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [(*range(call.inputs[0].rank - 1), None), *super().axis_maps(call)[1:]]

    def lower(self, site: Site) -> None:
        source, matrix, codes, *per_block = site.inputs
        if not site.device.is_cpu:
            self.plain.lower(evolve(site, inputs=(source, matrix)))
            return
        source = site.arranged(source, dtype=FLOAT32)
        problem = Product(source, matrix.transposed((1, 0)), site.result)
        code, width = Code(site.device, general=True), site.device.vector_width
        panel = _VECTORS * width
        panels = WeightLayout((("o", None), ("r", None), ("o", panel)))

        def read(view: View, layout: WeightLayout = panels) -> Access:
            laid = packed(site, view, ((), (0,), (), (1,)), layout, view.dtype)
            return code.read(laid, (0,), range(1, laid.rank))

        tile = panel * max(1, _TILE_BYTES // (panel * typical(codes.shape[1])))
        launch = code.launch(
            "products/few_bits",
            tiles=ceil_div(problem.columns, tile),
            threads=1,
            flops=problem.flops,
            op=self,
            problem=problem,
            width=width,
            vectors=range(_VECTORS),
            rows=range(min(_ROWS, typical(problem.rows))),
            tile_columns=code.argument(tile),
            ragged=not multiple_of(problem.columns, width),
            source=problem.read_source(code),
            codes=read(codes, WeightLayout((*panels.axes, ("r", _WORD_BYTES)))),
            per_block=[read(view) for view in per_block],
            out=problem.write_result(code),
        )
        site.emit(launch)
