"""The fused operators that ONNX Runtime's optimiser and quantiser leave in a model.

They have no schema here, so each converter names the attributes that it heeds, with defaults.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from attrs import evolve

from clsched.errors import ModelError, ShapeError
from clsched.extent import ceil_div
from clsched.graph import Value, constant
from clsched.ops.attention import Attention
from clsched.ops.converter import Converter, OnnxNode, converts
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.elementwise_onnx import swish
from clsched.ops.gather import Gather
from clsched.ops.matmul import MatMul
from clsched.ops.norm import Normalize
from clsched.ops.quantize_onnx import centred, integer_product, rounded
from clsched.ops.reduce import Reduce
from clsched.ops.views import Reshape, Take, Transpose
from clsched.tensor import FLOAT32, INT32, INT64

_OPSET = 21
_ACTIVATIONS = {
    "LeakyRelu": "prelu",
    "HardSigmoid": "hard_sigmoid",
    "ThresholdedRelu": "thresholded_relu",
    "ScaledTanh": "scaled_tanh",
    **{name: name.lower() for name in ("Relu", "Tanh", "Sigmoid", "Clip", "Elu", "Softsign")},
    "Softplus": "softplus",
}


def _fused(*names: str, **defaults: Any) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        def checked(node: OnnxNode, *inputs: Value | None) -> Value | Sequence[Value]:
            if unknown := sorted(node.attributes.keys() - defaults.keys()):
                raise ModelError(f"the attribute {unknown[0]!r} is not supported")
            return converter(evolve(node, attributes=defaults | dict(node.attributes)), *inputs)

        converts(*(f"com.microsoft::{name}" for name in names))(checked)
        return converter

    return register


def _name(node: OnnxNode) -> str:
    return node.op_type.rpartition(":")[2]


def _standard(op_type: str, node: OnnxNode) -> OnnxNode:
    return evolve(node, op_type=op_type, opset=_OPSET)


def _plus(x: Value, *addends: Value | None) -> Value:
    for addend in filter(None, addends):
        x = apply("add", x, addend)
    return x


def _activated(x: Value, name: str | None, parameters: Sequence[float]) -> Value:
    if name and name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported")
    return apply(_ACTIVATIONS[name], x, *parameters) if name else x


@_fused("Gelu", "BiasGelu", "FastGelu")
def _gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return apply("gelu_tanh" if _name(node) == "FastGelu" else "gelu", _plus(x, bias))


@_fused("QuickGelu", alpha=1.702)
def _quick_gelu(node: OnnxNode, x: Value) -> Value:
    return swish(x, node["alpha"])


@_fused(
    "FusedConv",
    **dict.fromkeys(("activation", "auto_pad", "dilations", "kernel_shape", "pads", "strides")),
    activation_params=(),
    group=1,
)
def _conv(
    node: OnnxNode, x: Value, w: Value, bias: Value | None = None, addend: Value | None = None
) -> Value:
    total = _plus(_standard("Conv", node)(x, w, bias), addend)
    return _activated(total, node["activation"], node["activation_params"])


@_fused(
    "FusedGemm",
    **dict.fromkeys(("activation", "activation_alpha", "activation_beta", "transA", "transB")),
    alpha=1.0,
    beta=1.0,
)
def _gemm(node: OnnxNode, *inputs: Value) -> Value:
    given = (node["activation_alpha"], node["activation_beta"])
    parameters = [number for number in given if number is not None]
    return _activated(_standard("Gemm", node)(*inputs), node["activation"], parameters)


@_fused("FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def _matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    def turned(x: Value, side: str) -> Value:
        if x.rank < 2:
            return x
        *batch, rows, columns = range(x.rank)
        if node[f"transBatch{side}"]:
            rows, *batch = *batch, rows
        return Transpose((*batch, *(rows, columns)[:: -1 if node[f"trans{side}"] else 1]))(x)

    result = MatMul()(turned(a, "A"), turned(b, "B"))
    return result if node["alpha"] == 1 else apply("mul", result, node["alpha"])


def _normalized(
    x: Value, epsilon: float, scale: Value, shift: Value | None, *, centre: bool = True
) -> Value:
    return _plus(apply("mul", Normalize((x.rank - 1,), epsilon, centre=centre)(x), scale), shift)


@_fused("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", epsilon=1e-12)
def _skip_norm(
    node: OnnxNode, x: Value, skip: Value, scale: Value, *biases: Value | None
) -> Sequence[Value]:
    """The second and third outputs are the mean and the inverse of the deviation."""
    centre = _name(node) == "SkipLayerNormalization"
    shift, bias = (*([] if centre else [None]), *biases, None, None)[:2]
    total = _plus(x, bias, skip)
    average, wide = Reduce("mean", (-1,), keepdims=True), Cast(FLOAT32)(total)
    spread = average(apply("square", apply("sub", wide, average(wide)) if centre else wide))
    inverse = apply("div", 1, apply("sqrt", apply("add", spread, node["epsilon"])))
    result = _normalized(total, node["epsilon"], scale, shift, centre=centre)
    return [result, average(wide), inverse, total]


@_fused("EmbedLayerNormalization", epsilon=1e-12, mask_index_type=1)
def _embed_norm(
    node: OnnxNode,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    places: Value | None = None,
) -> Sequence[Value]:
    total = _plus(
        Gather(0)(token_table, tokens),
        Gather(0)(position_table, places or positions(tokens.shape[1], 1, 2)),
        segments and Gather(0)(segment_table, segments),
    )
    counted = Cast(INT32)(apply("equal", mask, 1)) if mask else apply("mul", Cast(INT32)(tokens), 0)
    return [_normalized(total, node["epsilon"], scale, shift), Reduce("sum", (1,))(counted), total]


@_fused(
    "Attention",
    num_heads=None,
    unidirectional=0,
    qkv_hidden_sizes=None,
    scale=None,
    mask_filter_value=-10000.0,
)
def _attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    addend: Value | None = None,
) -> Value:
    batch, length, _ = x.shape
    heads, projected = node["num_heads"], _plus(MatMul()(x, weights), bias)
    widths = node["qkv_hidden_sizes"] or (weights.shape[1] // 3,) * 3
    swap = Transpose((0, 2, 1, 3))
    q, k, v = (
        swap(Reshape((batch, length, heads, n // heads))(Take(2, sum(widths[:i]), n)(projected)))
        for i, n in enumerate(widths)
    )
    if past is not None:
        raise ModelError("a past state is not supported")
    masks = [addend] if addend else []
    if mask is not None:
        fill = constant(node["mask_filter_value"], x.dtype)
        masks.append(apply("where", _hidden_keys(mask, x), fill, 0))
    attention = Attention(node["scale"] or None, 0 if node["unidirectional"] else None)
    return Reshape((batch, length, widths[2]))(swap(attention(q, k, v, *masks)))


def _hidden_keys(mask: Value, x: Value) -> Value:
    """From each sample's length, or from a zero for each hidden key or pair."""
    batch, length, _ = x.shape
    if mask.shape == (batch,):
        ends = Reshape((batch, 1, 1, 1))(Cast(INT64)(mask))
        return apply("less_equal", ends, positions(length, 0, 1))
    if mask.rank not in (2, 3):
        raise ShapeError(f"a mask of the shape {mask.shape} is not supported")
    rows = mask.shape[1] if mask.rank == 3 else 1
    return apply("less_equal", Reshape((mask.shape[0], 1, rows, length))(mask), 0)


@_fused("MatMulIntegerToFloat")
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
    return _plus(Cast(a_scale.dtype)(apply("mul", sums, scale)), bias)


@_fused("DynamicQuantizeMatMul")
def _dynamic_matmul(node: OnnxNode, x: Value, b: Value, b_scale: Value, *rest: Value) -> Value:
    a, scale, zero = _standard("DynamicQuantizeLinear", node).expand(x)
    fused = evolve(node, op_type="com.microsoft::MatMulIntegerToFloat")
    return fused(a, b, scale, b_scale, zero, *rest)


@_fused("QLinearAdd", "QLinearMul")
def _linear_arithmetic(node: OnnxNode, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, *zero = inputs
    operands = apply("mul", centred(a, a_zero), a_scale), apply("mul", centred(b, b_zero), b_scale)
    exact = apply(_name(node).removeprefix("QLinear").lower(), *operands)
    return rounded(apply("div", exact, scale), next(iter(zero), None), a.dtype)


@_fused("QLinearGlobalAveragePool", channels_last=0)
def _linear_average(
    node: OnnxNode, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value
) -> Value:
    axes = range(1, x.rank - 1) if node["channels_last"] else range(2, x.rank)
    mean = Reduce("mean", axes, keepdims=True)(centred(x, x_zero))
    return rounded(apply("mul", mean, apply("div", x_scale, scale)), zero, x.dtype)


@_fused("MatMulNBits", K=None, N=None, bits=4, block_size=None, accuracy_level=0)
def _matmul_n_bits(
    node: OnnxNode,
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """The weights are unpacked once, into floats."""
    depth, columns, bits, block = node["K"], node["N"], node["bits"], node["block_size"]
    if groups is not None or bits not in (2, 4, 8):
        raise ModelError("only 2, 4 or 8 bits, with no g_idx, are supported")
    blocks = ceil_div(depth, block)

    def unpacked(value: Value, count: int) -> Value:
        if value.dtype == np.uint8:
            shifts = constant(np.arange(0, 8, bits), np.uint8)
            fields = apply("shift_right", Reshape((columns, -1, 1))(value), shifts)
            value = apply("bitwise_and", fields, 2**bits - 1)
        rows = Take(1, 0, blocks * count)(Reshape((columns, -1))(value))
        return Reshape((columns, blocks, count))(rows)

    zero = unpacked(zeros, 1) if zeros else constant(2 ** (bits - 1), FLOAT32)
    weights = apply(
        "mul", centred(unpacked(packed, block), zero), Cast(FLOAT32)(unpacked(scales, 1))
    )
    matrix = Take(1, 0, depth)(Reshape((columns, blocks * block))(Cast(a.dtype)(weights)))
    return _plus(MatMul()(a, Transpose((1, 0))(matrix)), bias)
