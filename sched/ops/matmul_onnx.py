"""ONNX's matrix products."""

from clsched.errors import ShapeError
from clsched.graph import Value
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.elementwise import Cast, apply
from clsched.ops.matmul import MatMul
from clsched.ops.views import Transpose
from clsched.tensor import FLOAT64


@converts("MatMul")
def _matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    return MatMul()(a, b)


@converts("Gemm")
def _gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise ShapeError(f"Gemm takes matrices, not {a.shape} and {b.shape}")
    if node["transA"] and a.rank > 1:
        a = Transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2))(a)
    product = MatMul()(a, Transpose((1, 0))(b) if node["transB"] else b)
    alpha, beta = node["alpha"], node["beta"]
    fractional = a.dtype.kind in "iu" and not (alpha.is_integer() and beta.is_integer())

    def scaled(value: Value, factor: float) -> Value:
        value = Cast(FLOAT64)(value) if fractional else value
        return value if factor == 1 else apply("mul", value, factor)

    result = scaled(product, alpha)
    if c is not None and beta != 0:
        result = apply("add", result, scaled(c, beta))
        if result.shape != product.shape:
            raise ShapeError(f"the addend {c.shape} does not broadcast to {product.shape}")
    return Cast(a.dtype)(result)
