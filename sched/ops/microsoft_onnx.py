"""The fused operators that ONNX Runtime's optimiser leaves in a model.

They have no schema here, so each converter names the attributes that it heeds, with defaults.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve, frozen

from clsched.errors import ModelError
from clsched.graph import Value
from clsched.ops.converter import Converter, OnnxNode, converts
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.elementwise_onnx import swish
from clsched.ops.gather import Gather
from clsched.ops.matmul import MatMul
from clsched.ops.norm import Normalize
from clsched.ops.reduce import Reduce
from clsched.ops.views import Transpose
from clsched.tensor import FLOAT32, INT32

_OPSET = 21
_ACTIVATIONS = {
    "LeakyRelu": "prelu",
    "HardSigmoid": "hard_sigmoid",
    "ThresholdedRelu": "thresholded_relu",
    "ScaledTanh": "scaled_tanh",
    **{name: name.lower() for name in ("Relu", "Tanh", "Sigmoid", "Clip", "Elu", "Softsign")},
    "Softplus": "softplus",
}


@frozen
class Only:
    """In place of a default, for an attribute that asks for nothing at these values."""

    values: tuple[object, ...]


OFF = Only((0,))


def fused(*names: str, **defaults: Any) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        code = converter.__code__
        most = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1

        def checked(node: OnnxNode, *inputs: Value | None) -> Value | Sequence[Value]:
            for name, item in node.attributes.items():
                default = defaults.get(name, Only(()))
                if isinstance(default, Only) and item not in default.values:
                    raise ModelError(f"the attribute {name!r} is not supported at {item!r}")
            if len(inputs) > most:
                raise ModelError(f"its input {len(inputs) - 1} is not supported")
            return converter(evolve(node, attributes=defaults | dict(node.attributes)), *inputs)

        converts(*(f"com.microsoft::{name}" for name in names))(checked)
        return converter

    return register


def short_name(node: OnnxNode) -> str:
    return node.op_type.rpartition(":")[2]


def standard(op_type: str, node: OnnxNode) -> OnnxNode:
    return evolve(node, op_type=op_type, opset=_OPSET)


def plus(x: Value, *addends: Value | None) -> Value:
    for addend in filter(None, addends):
        x = apply("add", x, addend)
    return x


def _activated(x: Value, name: str | None, parameters: Sequence[float]) -> Value:
    if name and name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported")
    return apply(_ACTIVATIONS[name], x, *parameters) if name else x


@fused("Gelu", "BiasGelu", "FastGelu")
def _gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return apply("gelu_tanh" if short_name(node) == "FastGelu" else "gelu", plus(x, bias))


@fused("QuickGelu", alpha=1.702)
def _quick_gelu(node: OnnxNode, x: Value) -> Value:
    return swish(x, node["alpha"])


@fused(
    "FusedConv",
    **dict.fromkeys(("activation", "auto_pad", "dilations", "kernel_shape", "pads", "strides")),
    activation_params=(),
    group=1,
)
def _conv(
    node: OnnxNode, x: Value, w: Value, bias: Value | None = None, addend: Value | None = None
) -> Value:
    total = plus(standard("Conv", node)(x, w, bias), addend)
    return _activated(total, node["activation"], node["activation_params"])


@fused(
    "FusedGemm",
    **dict.fromkeys(("activation", "activation_alpha", "activation_beta", "transA", "transB")),
    alpha=1.0,
    beta=1.0,
)
def _gemm(node: OnnxNode, *inputs: Value) -> Value:
    given = (node["activation_alpha"], node["activation_beta"])
    parameters = [number for number in given if number is not None]
    return _activated(standard("Gemm", node)(*inputs), node["activation"], parameters)


@fused(
    "FusedMatMul", "TransposeMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0
)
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
    return plus(apply("mul", Normalize((x.rank - 1,), epsilon, centre=centre)(x), scale), shift)


@fused("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", epsilon=1e-12)
def _skip_norm(
    node: OnnxNode, x: Value, skip: Value, scale: Value, *biases: Value | None
) -> Sequence[Value]:
    """The second and third outputs are the mean and the inverse of the deviation."""
    centre = short_name(node) == "SkipLayerNormalization"
    shift, bias = (*([] if centre else [None]), *biases, None, None)[:2]
    total = plus(x, bias, skip)
    average, wide = Reduce("mean", (-1,), keepdims=True), Cast(FLOAT32)(total)
    spread = average(apply("square", apply("sub", wide, average(wide)) if centre else wide))
    inverse = apply("div", 1, apply("sqrt", apply("add", spread, node["epsilon"])))
    result = _normalized(total, node["epsilon"], scale, shift, centre=centre)
    return [result, average(wide), inverse, total]


@fused("EmbedLayerNormalization", epsilon=1e-12, mask_index_type=1)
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
    total = plus(
        Gather(0)(token_table, tokens),
        Gather(0)(position_table, places or positions(tokens.shape[1], 1, 2)),
        segments and Gather(0)(segment_table, segments),
    )
    counted = Cast(INT32)(apply("equal", mask, 1)) if mask else apply("mul", Cast(INT32)(tokens), 0)
    return [_normalized(total, node["epsilon"], scale, shift), Reduce("sum", (1,))(counted), total]
