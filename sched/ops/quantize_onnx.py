"""ONNX's quantisation operators."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from clsched.ctype import is_float, limits
from clsched.errors import ModelError, ShapeError
from clsched.extent import ceil_div
from clsched.graph import Value, constant
from clsched.ops.conv_onnx import window_settings
from clsched.ops.converter import OnnxNode, converts, numpy_dtype
from clsched.ops.elementwise import Cast, Elementwise, apply
from clsched.ops.elementwise_onnx import cast
from clsched.ops.reduce import Reduce
from clsched.ops.views import Expand, Reshape, Take
from clsched.ops.whole_products import WholeConv, whole_conv, whole_matmul
from clsched.tensor import FLOAT32, DType, normal_axis

_UINT8 = np.dtype(np.uint8)
_float = Cast(FLOAT32)


def spread(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the whole of `x`, an axis or blocks, as it broadcasts to `x`."""
    if parameter.size == 1:
        return Reshape(())(parameter)
    axis = normal_axis(axis, x.rank)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    expected = (*before, ceil_div(extent, block), *after) if block else (extent,)
    if parameter.shape != expected:
        raise ShapeError(f"a scale or zero point must be {expected}, not {parameter.shape}")
    if not block:
        return Reshape((extent, *(1 for _ in after)))(parameter)
    blocks = expected[axis]
    repeated = Expand((*before, blocks, block, *after))(
        Reshape((*before, blocks, 1, *after))(parameter)
    )
    return Take(axis, 0, extent)(Reshape((*before, blocks * block, *after))(repeated))


@frozen
class _Bounded(Elementwise):
    bounds_range = True


@frozen
class _ToBytes(Cast):
    """For whole floats within the dtype's range. Saturating them would take a CPU long."""

    def _truncates(self, source: DType) -> bool:
        return False


def rounded(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """Round to even, add the zero point and saturate."""
    # Adding 0 turns -0 into 0.
    shifted = apply("add", apply("round", _float(steps)), _float(zero) if zero else 0)
    lowest, highest = limits(dtype)
    clipped = apply("clip", shifted, lowest, highest)
    if dtype not in (np.int8, np.uint8):
        return Cast(dtype)(clipped)
    without_nan = _Bounded("thresholded_relu")(clipped, constant(lowest - 1, FLOAT32))
    return _ToBytes(dtype)(without_nan)


def centred(x: Value, zero: Value | None) -> Value:
    """What was quantised just before need never be an integer."""
    whole = x.call.inputs[0] if x.call and isinstance(x.call.op, _ToBytes) else _float(x)
    return whole if zero is None else apply("sub", whole, _float(zero))


def _parameters(
    node: OnnxNode, x: Value, scale: Value, zero: Value | None
) -> tuple[Value, Value | None]:
    layout = node.get("axis", 1), node.get("block_size", 0)
    return spread(scale, x, *layout), zero and spread(zero, x, *layout)


def _named_dtype(node: OnnxNode, attribute: str, default: DType) -> DType:
    return numpy_dtype(node[attribute]) if node.get(attribute) else default


@converts("QuantizeLinear", "com.microsoft::QuantizeLinear")
def _quantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = zero.dtype if zero else _named_dtype(node, "output_dtype", _UINT8)
    scale, zero = _parameters(node, x, scale, zero)
    halves = is_float(scale.dtype) and scale.dtype.itemsize == 2
    narrowed = Cast(_named_dtype(node, "precision", scale.dtype if halves else FLOAT32))
    steps = narrowed(apply("div", _float(narrowed(x)), _float(narrowed(scale))))
    if not is_float(dtype):
        return rounded(steps, zero, dtype)
    return cast(node, apply("add", _float(steps), _float(zero)) if zero else steps, dtype)


@converts("DequantizeLinear", "com.microsoft::DequantizeLinear")
def _dequantize(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = _named_dtype(node, "output_dtype", scale.dtype)
    scale, zero = _parameters(node, x, scale, zero)
    return Cast(dtype)(apply("mul", centred(x, zero), _float(scale)))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode, x: Value) -> Sequence[Value]:
    low, high = (apply(kind, Reduce(kind, range(x.rank))(x), 0) for kind in ("min", "max"))
    span = apply("sub", high, low)
    scale = apply("where", apply("equal", span, 0), 1, apply("div", span, 255))
    zero = rounded(apply("div", apply("neg", low), scale), None, _UINT8)
    return [rounded(apply("div", x, scale), zero, _UINT8), scale, zero]


def _reach(x: Value, zero: Value | None) -> int:
    """How far an element can lie from its zero point."""
    if is_float(x.dtype) or x.dtype.itemsize > 1:
        raise ModelError(f"an integer product needs 8-bit integers, not {x.dtype}")
    lowest, highest = map(int, limits(x.dtype))
    points = [0] if zero is None else zero.array().ravel() if zero.key else [lowest, highest]
    return max(highest - int(np.min(points)), int(np.max(points)) - lowest)


def _per_row(parameter: Value, a: Value) -> Value:
    """A vector is one number for each row of the left operand."""
    return spread(parameter, a, -2) if parameter.rank == 1 else parameter


@converts("MatMulInteger")
def _matmul_integer(node: OnnxNode, *inputs: Value) -> Value:
    return integer_product(*inputs)


def integer_product(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left = centred(a, a_zero and _per_row(a_zero, a))
    return whole_matmul(left, centred(b, b_zero), _reach(a, a_zero) * _reach(b, b_zero))


@converts("ConvInteger")
def _conv_integer(
    node: OnnxNode, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    source = centred(x, x_zero and Reshape(())(x_zero))
    weights = centred(w, w_zero and spread(w_zero, w, 0))
    conv = WholeConv(groups=node["group"], **window_settings(node))
    return whole_conv(conv, source, weights, _reach(x, x_zero) * _reach(w, w_zero))


def _requantized(sums: Value, scales: Sequence[Value], zero: Value) -> Value:
    """`scales` are those of both operands and of the result."""
    first, second, result = map(_float, scales)
    factor = apply("div", apply("mul", first, second), result)
    return rounded(apply("mul", _float(sums), factor), zero, zero.dtype)


@converts("QLinearMatMul")
def _linear_matmul(node: OnnxNode, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = integer_product(a, b, a_zero, b_zero)
    scales = _per_row(a_scale, a), b_scale, _per_row(scale, sums)
    return _requantized(sums, scales, _per_row(zero, sums))


@converts("QLinearConv")
def _linear_conv(node: OnnxNode, *inputs: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = evolve(node, op_type="ConvInteger")(x, w, x_zero, w_zero)
    if bias and bias[0]:
        sums = apply("add", sums, spread(bias[0], sums, 1))
    scales = [spread(each, sums, 1) for each in (x_scale, w_scale, scale)]
    return _requantized(sums, scales, spread(zero, sums, 1))
