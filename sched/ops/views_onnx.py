"""ONNX's operators that rearrange elements."""

from collections.abc import Sequence

import numpy as np

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, Sym, ceil_div, product, same
from clsched.graph import Value, constant
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.views import Concat, Expand, Reshape, Slice, Take, Transpose, cut
from clsched.tensor import Shape, normal_axis


def _integers(value: Value) -> tuple[int, ...]:
    return tuple(map(int, value.extents()))


def _axes(node: OnnxNode, axes: Value | None) -> tuple[int, ...] | None:
    """They were an attribute before they were an input."""
    listed: tuple[int, ...] | None = node.get("axes") if axes is None else _integers(axes)
    return listed


@converts("Dropout")
def _dropout(
    node: OnnxNode, source: Value, ratio: Value | None = None, training: Value | None = None
) -> Sequence[Value]:
    if training and training.array().any() and (ratio is None or ratio.array().any()):
        raise ModelError("Dropout in training mode is not supported: export the model in eval mode")
    return [source, Expand(source.shape)(constant(True))]


@converts("Reshape")
def _reshape(node: OnnxNode, source: Value, shape: Value) -> Value:
    extents = list(shape.extents())
    for axis, extent in enumerate(extents):
        if not node.get("allowzero") and extent == 0:
            if axis >= source.rank:
                raise ShapeError(f"{tuple(extents)} copies axis {axis} of {source.shape}")
            extents[axis] = source.shape[axis]
        elif isinstance(extent, Sym) and extent == -1:
            extents[axis] = -1
    return Reshape(extents)(source)


@converts("Flatten")
def _flatten(node: OnnxNode, source: Value) -> Value:
    axis = source.rank if node["axis"] == source.rank else normal_axis(node["axis"], source.rank)
    return Reshape((product(source.shape[:axis]), product(source.shape[axis:])))(source)


@converts("Squeeze")
def _squeeze(node: OnnxNode, source: Value, axes: Value | None = None) -> Value:
    if (listed := _axes(node, axes)) is None:
        dropped = {axis for axis, extent in enumerate(source.shape) if extent == 1}
    else:
        dropped = {normal_axis(axis, source.rank) for axis in listed}
    if any(source.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"axes {listed} of {source.shape} are not all of extent 1")
    return Reshape(n for axis, n in enumerate(source.shape) if axis not in dropped)(source)


@converts("Unsqueeze")
def _unsqueeze(node: OnnxNode, source: Value, axes: Value | None = None) -> Value:
    listed = _axes(node, axes) or ()
    rank = source.rank + len(listed)
    added = {normal_axis(axis, rank) for axis in listed}
    if len(added) < len(listed):
        raise ModelError(f"the axes {listed} repeat")
    extents = iter(source.shape)
    return Reshape(1 if axis in added else next(extents) for axis in range(rank))(source)


@converts("Transpose")
def _transpose(node: OnnxNode, source: Value) -> Value:
    return Transpose(node.get("perm", range(source.rank)[::-1]))(source)


@converts("Slice")
def _slice(
    node: OnnxNode,
    source: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    strides = None if steps is None else _integers(steps)
    return Slice(starts.extents(), ends.extents(), _axes(node, axes), strides)(source)


def _even_parts(extent: Extent, count: int) -> Shape:
    """The last part is the smaller one."""
    part = extent // count if extent % count == 0 else ceil_div(extent, count)
    return (*(part,) * (count - 1), extent - part * (count - 1))


@converts("Split")
def _split(node: OnnxNode, source: Value, split: Value | None = None) -> Sequence[Value]:
    axis = normal_axis(node["axis"], source.rank)
    parts = node.get("split") if split is None else split.extents()
    parts = parts or _even_parts(source.shape[axis], node.get("num_outputs", node.output_count))
    if len(parts) != node.output_count:
        raise ModelError(f"it has {node.output_count} outputs for {len(parts)} parts")
    return cut(source, axis, parts)


@converts("Concat")
def _concat(node: OnnxNode, *parts: Value) -> Value:
    return Concat(node["axis"])(*parts)


@converts("Expand")
def _expand(node: OnnxNode, source: Value, shape: Value) -> Value:
    return Expand(shape.extents())(source)


@converts("Tile")
def _tile(node: OnnxNode, source: Value, repeats: Value) -> Value:
    counts = repeats.extents()
    if len(counts) != source.rank or any(count < 0 for count in counts):
        raise ShapeError(f"{source.shape} cannot be repeated {counts} times")
    pairs = list(zip(counts, source.shape, strict=True))
    spaced = Reshape(n for _, extent in pairs for n in (1, extent))(source)
    repeated = Expand(n for pair in pairs for n in pair)(spaced)
    return Reshape(count * extent for count, extent in pairs)(repeated)


def _image(node: OnnxNode, source: Value) -> tuple[int, Shape]:
    if source.rank != 4 or node["blocksize"] < 1:
        raise ShapeError(f"{source.shape} has no blocks of {node['blocksize']}")
    if node.get("mode", "DCR") not in ("DCR", "CRD"):
        raise ModelError(f"unknown mode {node['mode']!r}")
    return node["blocksize"], source.shape


@converts("DepthToSpace")
def _depth_to_space(node: OnnxNode, source: Value) -> Value:
    block, (batch, channels, height, width) = _image(node, source)
    depth = channels // block**2
    split: Shape
    if node.get("mode") == "CRD":
        split, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    else:
        split, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    blocks = Transpose(order)(Reshape((batch, *split, height, width))(source))
    return Reshape((batch, depth, height * block, width * block))(blocks)


@converts("SpaceToDepth")
def _space_to_depth(node: OnnxNode, source: Value) -> Value:
    block, (batch, channels, height, width) = _image(node, source)
    rows, columns = height // block, width // block
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    blocks = Transpose(order)(Reshape((batch, channels, rows, block, columns, block))(source))
    return Reshape((batch, channels * block**2, rows, columns))(blocks)


@converts("CenterCropPad")
def _center_crop_pad(node: OnnxNode, source: Value, shape: Value) -> Value:
    zero = constant(np.zeros((), source.dtype))
    for listed, wanted in zip(node.get("axes", range(source.rank)), shape.extents(), strict=True):
        axis = normal_axis(listed, source.rank)
        missing = wanted - source.shape[axis]
        if missing <= 0:
            source = Take(axis, -missing // 2, wanted)(source)
            continue
        before, after = (
            [Expand((*source.shape[:axis], n, *source.shape[axis + 1 :]))(zero)] * (not same(n, 0))
            for n in (missing // 2, missing - missing // 2)
        )
        source = Concat(axis)(*before, source, *after)
    return source
