"""ONNX's pools."""

from collections.abc import Sequence
from typing import Literal

from clsched.graph import Value
from clsched.ops.conv_onnx import window_settings
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.pool import Pool


def _pool(node: OnnxNode, mode: Literal["max", "average"]) -> Pool:
    return Pool(
        mode,
        node.get("kernel_shape"),
        ceil_mode=bool(node.get("ceil_mode")),
        count_padding=bool(node.get("count_include_pad")),
        **window_settings(node),
    )


@converts("AveragePool", "GlobalAveragePool")
def _average_pool(node: OnnxNode, source: Value) -> Value:
    return _pool(node, "average")(source)


@converts("MaxPool", "GlobalMaxPool")
def _max_pool(node: OnnxNode, source: Value) -> Sequence[Value]:
    return _pool(node, "max").expand(source)
