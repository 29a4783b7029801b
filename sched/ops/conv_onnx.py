"""ONNX's convolutions and BatchNormalization."""

from collections.abc import Sequence
from typing import Any

from clsched.errors import ModelError
from clsched.graph import Value
from clsched.ops.conv import BatchNorm, Conv
from clsched.ops.conv_transpose import ConvTranspose
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.elementwise import Cast, apply
from clsched.ops.reduce import Reduce
from clsched.ops.views import Reshape


def window_settings(node: OnnxNode) -> dict[str, Any]:
    """The attributes that convolutions and pools share."""
    automatic = node.get("auto_pad") not in (None, "", "NOTSET")
    return {
        "strides": node.get("strides") or 1,
        "dilations": node.get("dilations") or 1,
        "pads": node["auto_pad"] if automatic else node.get("pads") or 0,
    }


def _check_kernel(node: OnnxNode, weights: Value) -> None:
    if (kernel := node.get("kernel_shape")) and kernel != weights.shape[2:]:
        raise ModelError(f"kernel_shape is {kernel}, but the weights are {weights.shape}")


@converts("Conv")
def _conv(node: OnnxNode, source: Value, weights: Value, bias: Value | None = None) -> Value:
    _check_kernel(node, weights)
    return Conv(groups=node["group"], **window_settings(node))(source, weights, bias)


@converts("ConvTranspose")
def _conv_transpose(
    node: OnnxNode, source: Value, weights: Value, bias: Value | None = None
) -> Value:
    _check_kernel(node, weights)
    shape = node.get("output_shape")
    return ConvTranspose(
        groups=node["group"],
        output_padding=node.get("output_padding") or 0,
        output_shape=shape[2 - source.rank :] if shape else None,
        **window_settings(node),
    )(source, weights, bias)


@converts("BatchNormalization")
def _batch_norm(node: OnnxNode, source: Value, *parameters: Value) -> Sequence[Value]:
    wide = max((source.dtype, parameters[-1].dtype), key=lambda dtype: dtype.itemsize)
    scale, bias, mean, variance = (Cast(wide)(value) for value in parameters)
    values = Cast(wide)(source if source.rank > 1 else Reshape((-1, 1))(source))
    running = []
    if node.get("training_mode"):
        average = Reduce("mean", (0, *range(2, values.rank)), keepdims=True)
        centre = average(values)
        deviation = apply("sub", values, centre)
        spread = average(apply("mul", deviation, deviation))
        current = [Reshape(mean.shape)(value) for value in (centre, spread)]
        for old, new in zip((mean, variance), current, strict=True):
            kept = apply("mul", old, node["momentum"])
            blend = apply("add", kept, apply("mul", new, 1 - node["momentum"]))
            running.append(Cast(parameters[-1].dtype)(blend))
        mean, variance = current
    result = BatchNorm(node["epsilon"])(values, scale, bias, mean, variance)
    return [Reshape(source.shape)(Cast(source.dtype)(result)), *running]
