"""ONNX's elementwise operators, activations and casts."""

import functools
import math

import numpy as np

from clsched.ctype import computed_dtype, is_float, limits
from clsched.errors import ModelError
from clsched.graph import Value
from clsched.ops.converter import OnnxNode, converts, numpy_dtype
from clsched.ops.elementwise import BitCast, Cast, Elementwise, apply
from clsched.ops.views import Expand
from clsched.tensor import FLOAT32, FLOAT64, INT64, DType

_SAME_NAME = """Add Sub Mul Div Neg Abs Sign Floor Ceil Round Relu PRelu Sigmoid Softplus Tanh Erf
    Exp Log Sqrt Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Equal Less And Or Xor Not
    Softsign Expm1 Log1p"""
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME.split()} | {
    "IsNaN": "is_nan",
    "LessOrEqual": "less_equal",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "BitwiseNot": "bitwise_not",
}
_MAX_PRODUCT = 8
"""Whole exponents up to this become products, whose rounding errors stay within `pow`'s."""


@converts(*_FUNCTIONS)
def _function(node: OnnxNode, *inputs: Value) -> Value:
    return Elementwise(_FUNCTIONS[node.op_type])(*inputs)


@converts("Greater", "GreaterOrEqual")
def _greater(node: OnnxNode, a: Value, b: Value) -> Value:
    return apply("less" if node.op_type == "Greater" else "less_equal", b, a)


@converts("Sum", "Mean", "Max", "Min")
def _variadic(node: OnnxNode, *inputs: Value) -> Value:
    function = Elementwise({"Max": "max", "Min": "min"}.get(node.op_type, "add"))
    total = functools.reduce(function, inputs)
    return apply("div", total, len(inputs)) if node.op_type == "Mean" else total


@converts("Mod")
def _mod(node: OnnxNode, a: Value, b: Value) -> Value:
    return apply("fmod" if node["fmod"] else "mod", a, b)


@converts("BitShift")
def _bit_shift(node: OnnxNode, x: Value, distance: Value) -> Value:
    return apply(f"shift_{node['direction'].lower()}", x, distance)


@converts("Reciprocal")
def _reciprocal(node: OnnxNode, x: Value) -> Value:
    return apply("div", 1, x)


@converts("Pow")
def _pow(node: OnnxNode, base: Value, exponent: Value) -> Value:
    if is_float(base.dtype):
        if exponent.key and exponent.size == 1 and exponent.rank <= base.rank:
            return power(base, float(exponent.array().item()))
        working = computed_dtype(base.dtype)
    elif is_float(exponent.dtype):
        working = FLOAT64
    else:
        working = INT64
    return Cast(base.dtype)(apply("pow", Cast(working)(base), Cast(working)(exponent)))


def power(base: Value, exponent: float) -> Value:
    """A float tensor to a constant power."""
    if exponent == 0.5:
        return apply("sqrt", base)
    if exponent in (-0.5, -1):
        return apply("div", 1, power(base, -exponent))
    if exponent == 1:
        return base
    if exponent not in range(2, _MAX_PRODUCT + 1):
        wide = Cast(computed_dtype(base.dtype))(base)
        return Cast(base.dtype)(apply("pow", wide, exponent))
    if exponent % 2:
        return apply("mul", power(base, exponent - 1), base)
    return apply("square", power(base, exponent // 2))


@converts("IsInf")
def _is_inf(node: OnnxNode, x: Value) -> Value:
    x = Cast(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)(x)
    if node["detect_positive"] and node["detect_negative"]:
        return apply("equal", apply("abs", x), math.inf)
    target = math.inf if node["detect_positive"] else -math.inf
    return apply(
        "equal", x, target if node["detect_positive"] or node["detect_negative"] else math.nan
    )


@converts("Clip")
def _clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low is not None and high is not None:
        return apply("clip", x, low, high)
    if low is not None:
        return apply("max", x, low)
    return x if high is None else apply("min", x, high)


@converts("Where")
def _where(node: OnnxNode, condition: Value, yes: Value, no: Value) -> Value:
    result = apply("where", condition, yes, no)
    settled = condition.data if condition.key and result.runtime else None
    if settled is not None and settled.all() == settled.any():  # It could hide a pattern.
        return Expand(result.shape)(yes if settled.all() else no)
    return result


@converts("Cast", "CastLike")
def _cast(node: OnnxNode, x: Value, like: Value | None = None) -> Value:
    dtype = like.dtype if like else numpy_dtype(node["to"])
    if is_float(x.dtype) and dtype.name.endswith(("int2", "int4")):
        raise ModelError(
            f"a cast from {x.dtype} to {dtype} is not supported, since what overflows has "
            "no agreed result: use QuantizeLinear"
        )
    return cast(node, x, dtype)


def cast(node: OnnxNode, x: Value, dtype: DType) -> Value:
    """`Cast` with the node's rules for 8-bit floats."""
    if dtype.itemsize > 1 or not is_float(dtype) or x.dtype == dtype:
        return Cast(dtype)(x)
    x = Cast(FLOAT32)(x)
    if dtype.name == "float8_e8m0fnu":
        return BitCast(dtype)(Cast(np.uint8)(_exponent(node, x)))
    return Cast(dtype)(apply("clip", x, *limits(dtype)) if node.get("saturate", 1) else x)


def _exponent(node: OnnxNode, x: Value) -> Value:
    """The biased exponent of a power of two near `x`; 255 stands for NaN."""
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[node.get("round_mode", "up")]
    bits = BitCast(np.uint32)(apply("abs", x))
    exponent = apply("shift_right", apply("add", bits, carry), 23)
    # The smallest power is a subnormal float, whose exponent field is 0 already.
    exponent = apply("where", apply("less_equal", bits, 2**22), 0, exponent)
    if node.get("saturate", 1):
        return apply("where", apply("is_nan", x), 255, apply("min", exponent, 254))
    return apply("where", apply("less", bits, 2**22), 255, apply("min", exponent, 255))


@converts("BitCast")
def _bit_cast(node: OnnxNode, x: Value) -> Value:
    return BitCast(numpy_dtype(node["to"]))(x)


@converts("LeakyRelu")
def _leaky_relu(node: OnnxNode, x: Value) -> Value:
    return apply("prelu", x, node["alpha"])


@converts("Elu")
def _elu(node: OnnxNode, x: Value) -> Value:
    return apply("elu", x, node["alpha"])


@converts("Selu")
def _selu(node: OnnxNode, x: Value) -> Value:
    return apply("mul", apply("elu", x, node["alpha"]), node["gamma"])


@converts("Celu")
def _celu(node: OnnxNode, x: Value) -> Value:
    alpha = node["alpha"]
    curve = apply("mul", apply("expm1", apply("div", x, alpha)), alpha)
    return apply("add", apply("relu", x), apply("min", curve, 0))


@converts("ThresholdedRelu")
def _thresholded_relu(node: OnnxNode, x: Value) -> Value:
    return apply("thresholded_relu", x, node["alpha"])


@converts("HardSigmoid")
def _hard_sigmoid(node: OnnxNode, x: Value) -> Value:
    return apply("hard_sigmoid", x, node["alpha"], node["beta"])


@converts("HardSwish")
def _hard_swish(node: OnnxNode, x: Value) -> Value:
    return apply("mul", x, apply("hard_sigmoid", x, 1 / 6, 0.5))


@converts("Mish")
def _mish(node: OnnxNode, x: Value) -> Value:
    return apply("mul", x, apply("tanh", apply("softplus", x)))


@converts("Swish")
def _swish(node: OnnxNode, x: Value) -> Value:
    return swish(x, node["alpha"])


def swish(x: Value, alpha: float) -> Value:
    if alpha == 1:
        return apply("silu", x)
    return apply("mul", x, apply("sigmoid", apply("mul", x, alpha)))


@converts("Gelu")
def _gelu(node: OnnxNode, x: Value) -> Value:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[node["approximate"]], x)
