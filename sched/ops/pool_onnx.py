"""ONNX's pools."""

from collections.abc import Sequence
from typing import Literal

from attrs import evolve

from clsched.ctype import computed_dtype
from clsched.errors import ModelError, ShapeError
from clsched.extent import product
from clsched.graph import Value, constant
from clsched.ops.conv_onnx import window_settings
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.elementwise import Cast, apply
from clsched.ops.indexed import ScatterAt
from clsched.ops.pool import Pool
from clsched.ops.pool_indices import PoolIndices
from clsched.ops.views import Expand, Reshape, Take
from clsched.ops.window import explicit_pads, is_same_padding, per_axis, tap_count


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
    pool = _pool(node, "average")
    if pool.ceil_mode and pool.count_padding:
        window = pool.window(source.shape)
        if not any(axis.padded for axis in window) and any(
            axis.dilation > 1 and axis.reach(axis.outputs) > axis.extent for axis in window
        ):
            raise ModelError(
                "ONNX's tests and ONNX Runtime disagree on whether count_include_pad counts what "
                "a dilated window overhangs in ceil mode; with no pads, set it to 0"
            )
    return pool(source)


@converts("MaxPool", "GlobalMaxPool")
def _max_pool(node: OnnxNode, source: Value) -> Sequence[Value]:
    pool = _pool(node, "max")
    if node.output_count == 1:
        return [pool(source)]
    return [pool(source), PoolIndices(pool, bool(node["storage_order"]))(source)]


@converts("LpPool")
def _lp_pool(node: OnnxNode, source: Value) -> Value:
    pool, power = evolve(_pool(node, "average"), count_padding=True), node["p"]
    window = pool.window(source.shape)
    if pool.ceil_mode and not is_same_padding(pool.pads):
        # With every window inside the padding, each average is the sum over the same count.
        after = (int(axis.after) + axis.stride - 1 for axis in window)
        pool = evolve(pool, pads=(*(int(axis.before) for axis in window), *after), ceil_mode=False)
    wide = Cast(computed_dtype(source.dtype))(source)
    means = pool(apply("pow", apply("abs", wide), power))
    for number, axis in enumerate(window, 2):
        means = Take(number, 0, axis.outputs)(means)
    return Cast(source.dtype)(apply("pow", apply("mul", means, tap_count(window)), 1 / power))


@converts("MaxUnpool")
def _max_unpool(
    node: OnnxNode, source: Value, indices: Value, wanted: Value | None = None
) -> Value:
    rank = source.rank - 2
    strides = per_axis(node.get("strides") or 1, rank, "strides")
    sides = explicit_pads(node.get("pads") or 0, rank)
    axes = zip(source.shape[2:], node["kernel_shape"], strides, sides, strict=True)
    shape = (
        *source.shape[:2],
        *((n - 1) * step + taps - sum(pads) for n, taps, step, pads in axes),
    )
    if wanted is not None and wanted.extents() != shape:
        raise ModelError(
            f"an output_shape other than {shape} is not supported: "
            "ONNX's tests and ONNX Runtime disagree on what the indices then mean"
        )
    if indices.shape != source.shape:
        raise ShapeError(f"indices {indices.shape} do not suit the input {source.shape}")
    zeros = Expand((product(shape),))(constant(0, source.dtype))
    return Reshape(shape)(ScatterAt((None,))(zeros, source, indices))
