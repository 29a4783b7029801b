"""ONNX's operators on an image's patches: DeformConv gathers them, Col2Im adds them back."""

import math

import numpy as np

from clsched.ctype import computed_dtype
from clsched.errors import ShapeError
from clsched.extent import product
from clsched.graph import Value, constant
from clsched.ops.conv import Conv
from clsched.ops.conv_onnx import window_settings
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.gather import Gather
from clsched.ops.reduce import Reduce
from clsched.ops.resample import Filter
from clsched.ops.sample import GridSample
from clsched.ops.views import Reshape, Take, Transpose
from clsched.ops.window import Axis, slide


@converts("DeformConv")
def _deform_conv(
    node: OnnxNode,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    kernel, groups = tuple(map(int, weights.shape[2:])), node["offset_group"]
    window = slide(x.shape[2:], kernel, **window_settings(node))
    (samples, channels), rank, taps = x.shape[:2], len(window), math.prod(kernel)
    outputs = tuple(axis.outputs for axis in window)
    for value, count in ((offsets, rank), (mask, 1)):
        if value and value.shape != (expected := (samples, groups * taps * count, *outputs)):
            raise ShapeError(f"the offsets or the mask must be {expected}, not {value.shape}")

    wide = Cast(computed_dtype(x.dtype))
    points = Reshape((samples * groups, taps, rank, *outputs))(wide(offsets))
    ones = (1,) * rank
    corners = np.indices(kernel).reshape(rank, taps).T * [axis.dilation for axis in window]
    corners -= [int(axis.before) for axis in window]
    points = apply("add", points, constant(corners.reshape(taps, rank, *ones), wide.dtype))
    for number, axis in enumerate(window):
        step = constant(axis.stride * np.eye(rank)[number].reshape(rank, *ones), wide.dtype)
        points = apply(
            "add", points, apply("mul", wide(positions(axis.outputs, number, rank)), step)
        )
    points = Transpose((0, 1, *range(3, 3 + rank), 2))(Take(2, rank - 1, rank, -1)(points))
    points = Reshape((samples * groups, taps * outputs[0], *outputs[1:], rank))(points)

    images = Reshape((samples * groups, channels // groups, *x.shape[2:]))(x)
    patches = GridSample(Filter("linear", "constant"), "cells")(images, points)
    patches = Reshape((samples, groups, channels // groups, taps, *outputs))(patches)
    if mask is not None:
        patches = apply("mul", patches, Reshape((samples, groups, 1, taps, *outputs))(mask))
    return Conv(groups=node["group"])(
        Reshape((samples, channels * taps, *outputs))(patches),
        Reshape((weights.shape[0], weights.shape[1] * taps, *ones))(weights),
        bias,
    )


@converts("Col2Im")
def _col2im(node: OnnxNode, columns: Value, image_shape: Value, block_shape: Value) -> Value:
    kernel = tuple(map(int, block_shape.extents()))
    window = slide(image_shape.extents(), kernel, **window_settings(node))
    blocks, rank = [axis.outputs for axis in window], len(window)
    if columns.rank != 3 or columns.shape[2] != product(blocks):
        raise ShapeError(f"{columns.shape} does not hold {tuple(blocks)} blocks of {kernel}")
    x = Reshape((columns.shape[0], columns.shape[1] // math.prod(kernel), *kernel, *blocks))(
        columns
    )
    x = Transpose((0, 1, *(2 + n + side for n in range(rank) for side in (0, rank))))(x)
    for number, axis in enumerate(window, 2):
        x = _overlapped(x, number, axis)
    return x


def _overlapped(x: Value, first: int, axis: Axis) -> Value:
    """Add the axes `first` and the next, of taps and blocks, into one axis of the image."""
    lead, rest = x.shape[:first], x.shape[first + 2 :]
    taps, cells = positions(axis.taps, 0, 2), positions(axis.extent, 1, 2)
    start = apply("sub", apply("add", cells, axis.before), apply("mul", taps, axis.dilation))
    block = apply("clip", apply("div", start, axis.stride), 0, axis.outputs - 1)
    covered = apply("equal", apply("mul", block, axis.stride), start)
    places = apply("add", apply("mul", taps, axis.outputs), block)
    parts = Gather(first)(Reshape((*lead, axis.taps * axis.outputs, *rest))(x), places)
    covered = Reshape((*covered.shape, *(1 for _ in rest)))(covered)
    return Reduce("sum", (first,))(apply("where", covered, parts, 0))
