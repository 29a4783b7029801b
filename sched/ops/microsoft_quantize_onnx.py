"""The operators that ONNX Runtime's quantiser leaves in a model."""

from collections.abc import Sequence

from attrs import evolve

from clsched.graph import Value
from clsched.ops.converter import OnnxNode
from clsched.ops.elementwise import Cast, apply
from clsched.ops.microsoft_attention_onnx import ATTENTION_SETTINGS, self_attention
from clsched.ops.microsoft_onnx import fused, plus, short_name, standard
from clsched.ops.quantize_onnx import centred, integer_product, rounded
from clsched.ops.views import Concat, Reshape, Transpose
from clsched.tensor import FLOAT32, channels_last, inverse


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return apply("mul", centred(x, zero), scale)


def _quantized(exact: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    return rounded(apply("div", exact, scale), zero, (zero or like).dtype)


@fused("MatMulIntegerToFloat")
def _matmul_integer_to_float(
    node: OnnxNode,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = Cast(FLOAT32)(integer_product(a, b, a_zero, b_zero))
    scale = apply("mul", *map(Cast(FLOAT32), (a_scale, b_scale)))
    return plus(Cast(a_scale.dtype)(apply("mul", sums, scale)), bias)


@fused("QAttention", **ATTENTION_SETTINGS)
def _attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
) -> Sequence[Value]:
    operands = (x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    product = OnnxNode("com.microsoft::MatMulIntegerToFloat", node.opset, {})
    return self_attention(node, product(*operands), mask, past, None)


@fused("QEmbedLayerNormalization", epsilon=1e-12)
def _embed_norm(node: OnnxNode, tokens: Value, segments: Value, *inputs: Value) -> Sequence[Value]:
    """Three tables, a scale and a shift; the mask; the five's scales; their zero points."""
    quantized = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    weights = (x and _real(x, scale, zero) for x, scale, zero in quantized)
    plain = evolve(node, op_type="com.microsoft::EmbedLayerNormalization")
    return plain.expand(tokens, segments, *weights, inputs[5])[:2]


@fused("DynamicQuantizeMatMul")
def _dynamic_matmul(node: OnnxNode, x: Value, b: Value, b_scale: Value, *rest: Value) -> Value:
    a, scale, zero = standard("DynamicQuantizeLinear", node).expand(x)
    fused = evolve(node, op_type="com.microsoft::MatMulIntegerToFloat")
    return fused(a, b, scale, b_scale, zero, *rest)


@fused("QGemm", alpha=1.0, transA=0, transB=0)
def _gemm(node: OnnxNode, *inputs: Value) -> Value:
    """With no scale for the result, it is in floats."""
    a, a_scale, a_zero, b, b_scale, b_zero, *rest = inputs
    a, b = (
        Transpose((1, 0))(x) if node[f"trans{n}"] else x for n, x in zip("AB", (a, b), strict=True)
    )
    sums = Cast(FLOAT32)(plus(integer_product(a, b, a_zero, b_zero), *rest[:1]))
    exact = apply("mul", sums, apply("mul", apply("mul", a_scale, b_scale), node["alpha"]))
    return _quantized(exact, a, *rest[1:]) if rest[1:] else exact


@fused(
    "DynamicQuantizeLSTM",
    **dict.fromkeys(("activations", "activation_alpha", "activation_beta", "clip", "hidden_size")),
    direction="forward",
    input_forget=0,
)
def _lstm(node: OnnxNode, x: Value, *inputs: Value) -> Sequence[Value]:
    """Only the weights are quantised. ONNX Runtime also rounds the input and each state."""

    def matrix(weights: Value, *parameters: Value) -> Value:
        scale, zero = map(Reshape((weights.shape[0], 1, -1)), parameters)
        return Transpose((0, 2, 1))(_real(weights, scale, zero))

    w, r = matrix(inputs[0], *inputs[7:9]), matrix(inputs[1], *inputs[9:])
    return standard("LSTM", node).expand(x, w, r, *inputs[2:7])


@fused("QLinearAdd", "QLinearMul")
def _linear_arithmetic(node: OnnxNode, *inputs: Value) -> Value:
    exact = _unquantized(node)(_real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantized(exact, inputs[0], *inputs[6:])


@fused("QLinearSigmoid", "QLinearLeakyRelu", alpha=0.01)
def _linear_activation(node: OnnxNode, *inputs: Value) -> Value:
    return _quantized(_unquantized(node)(_real(*inputs[:3])), inputs[0], *inputs[3:])


@fused("QLinearSoftmax", axis=-1, opset=13)
def _linear_softmax(node: OnnxNode, *inputs: Value) -> Value:
    softmax = evolve(_unquantized(node), opset=node["opset"])
    return _quantized(softmax(_real(*inputs[:3])), inputs[0], *inputs[3:])


@fused("QLinearWhere")
def _linear_where(node: OnnxNode, condition: Value, *inputs: Value) -> Value:
    exact = apply("where", condition, _real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantized(exact, inputs[0], *inputs[6:])


@fused("QLinearConcat", axis=None)
def _linear_concat(node: OnnxNode, scale: Value, zero: Value, *inputs: Value) -> Value:
    parts = (_real(*inputs[n : n + 3]) for n in range(0, len(inputs), 3))
    return Concat(node["axis"])(*(_quantized(part, zero, scale, zero) for part in parts))


@fused(
    "QLinearAveragePool",
    "QLinearGlobalAveragePool",
    **dict.fromkeys(("auto_pad", "kernel_shape", "pads", "strides")),
    **dict.fromkeys(("ceil_mode", "channels_last", "count_include_pad"), 0),
)
def _linear_average(node: OnnxNode, x: Value, *parameters: Value) -> Value:
    order = channels_last(x.rank) if node["channels_last"] else range(x.rank)
    means = _unquantized(node)(Transpose(inverse(order))(_real(x, *parameters[:2])))
    return Transpose(order)(_quantized(means, x, *parameters[2:]))


def _unquantized(node: OnnxNode) -> OnnxNode:
    return standard(short_name(node).removeprefix("QLinear"), node)
