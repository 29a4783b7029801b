"""Ops that rearrange elements. Most become strides, and cost no launch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from attrs import field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div, product, same, same_shape
from clsched.graph import AxisMap, Call, Op, Primitive, Value, ViewOp
from clsched.site import Site
from clsched.tensor import (
    MAX_ELEMENTS,
    Array,
    Order,
    Shape,
    TensorType,
    View,
    broadcast_shapes,
    inverse,
    normal_axis,
    row_major,
)


def as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    """`tuple`, in the form that type checkers accept as an attrs converter."""
    return tuple(items)


@frozen
class Reshape(ViewOp):
    """The same elements in row-major order. One extent may be -1."""

    shape: Shape = field(converter=as_tuple)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        shape = self.infer(source.type)[0].shape
        while source.call and isinstance(source.call.op, Reshape) and source.data is None:
            source = source.call.inputs[0]
        if same_shape(shape, source.shape):
            return [source]
        return ViewOp.expand(Reshape(shape), source)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, shape = inputs[0], self.shape
        known = product(extent for extent in shape if not same(extent, -1))
        if sum(same(extent, -1) for extent in shape) == 1 and known != 0:
            shape = tuple(source.size // known if same(extent, -1) else extent for extent in shape)
        if product(shape) != source.size or any(extent < 0 for extent in shape):
            raise ShapeError(f"{source.shape} cannot be reshaped to {self.shape}")
        return [TensorType(source.dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].reshape(self.shape)]

    def view(self, source: View, shape: Shape) -> View | None:
        return source.reshaped(shape)

    def source_view(self, result: View, shape: Shape) -> View | None:
        return result.reshaped(shape)

    def lower(self, site: Site) -> None:
        (source,), (target,) = site.inputs, site.outputs
        if unshaped := target.reshaped(source.shape):
            site.copy(source, unshaped)
        else:
            super().lower(site)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        old, new = call.inputs[0].shape, call.outputs[0].shape

        def kept(axis: int) -> int | None:
            spans = (product(old[:axis]), old[axis])
            matches = (n for n in range(len(new)) if same_shape(spans, (product(new[:n]), new[n])))
            return next(matches, None)

        return [tuple(map(kept, range(len(old))))]


@frozen
class Transpose(ViewOp):
    """Output axis i is input axis `permutation[i]`."""

    permutation: tuple[int, ...] = field(converter=as_tuple)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        self.infer(source.type)
        if source.call and isinstance(earlier := source.call.op, Transpose):
            both = [earlier.permutation[axis] for axis in self.permutation]
            return Transpose(both).expand(source.call.inputs[0])
        return inputs if self.permutation == row_major(source.rank) else super().expand(source)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if sorted(self.permutation) != list(range(source.rank)):
            raise ShapeError(f"{self.permutation} is no order of the axes of {source.shape}")
        return [TensorType(source.dtype, (source.shape[axis] for axis in self.permutation))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [inputs[0].transpose(self.permutation)]

    def view(self, source: View, shape: Shape) -> View:
        return source.transposed(self.permutation)

    def source_view(self, result: View, shape: Shape) -> View:
        return result.transposed(inverse(self.permutation))

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [inverse(self.permutation)]


@frozen
class Expand(ViewOp):
    """Broadcasts against `shape`."""

    shape: Shape = field(converter=as_tuple)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        unchanged = same_shape(self.infer(inputs[0].type)[0].shape, inputs[0].shape)
        return inputs if unchanged else super().expand(*inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(inputs[0].dtype, broadcast_shapes(inputs[0].shape, self.shape))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        shape = np.broadcast_shapes(inputs[0].shape, tuple(map(int, self.shape)))
        return [np.broadcast_to(inputs[0], shape)]

    def view(self, source: View, shape: Shape) -> View:
        return source.broadcast(shape)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [broadcast_axes(call.inputs[0], call.outputs[0])]


def broadcast_axes(source: Value, result: Value) -> AxisMap:
    """Where each axis goes when `source` is broadcast; a stretched one goes nowhere."""
    return tuple(
        axis if same(extent, result.shape[axis]) else None
        for axis, extent in enumerate(source.shape, result.rank - source.rank)
    )


@frozen
class Take(ViewOp):
    """Along one axis, the `count` positions start, start + step..., all of them in range."""

    axis: int
    start: Extent
    count: Extent
    step: int = 1

    def expand(self, *inputs: Value) -> Sequence[Value]:
        whole = (0, inputs[0].shape[self.axis], 1)
        unchanged = same_shape((self.start, self.count, self.step), whole)
        return inputs if unchanged else super().expand(*inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        shape = list(inputs[0].shape)
        ends = (self.start, self.start + (self.count - 1) * self.step)
        if self.count != 0 and not all(0 <= end < shape[self.axis] for end in ends):
            raise ShapeError(f"positions {ends} are outside axis {self.axis} of {tuple(shape)}")
        shape[self.axis] = self.count
        return [TensorType(inputs[0].dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        positions = int(self.start) + np.arange(int(self.count)) * self.step
        return [inputs[0].take(positions, self.axis)]

    def view(self, source: View, shape: Shape) -> View:
        return source.sliced(self.axis, self.start, self.count, self.step)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [all_axes_but(self.axis, call.inputs[0].rank)]


def cut(source: Value, axis: int, parts: Shape) -> list[Value]:
    """Consecutive pieces of these lengths."""
    if sum(parts) != source.shape[axis] or any(part < 0 for part in parts):
        raise ShapeError(f"axis {axis} of {source.shape} cannot be split into {parts}")
    start: Extent = 0
    pieces = []
    for part in parts:
        pieces.append(Take(axis, start, part)(source))
        start += part
    return pieces


def all_axes_but(axis: int, rank: int) -> AxisMap:
    return tuple(None if other == axis else other for other in range(rank))


@frozen
class Slice(Op):
    """ONNX's Slice: negative positions count from the end, and all are clamped to the axis."""

    starts: Shape = field(converter=as_tuple)
    ends: Shape = field(converter=as_tuple)
    axes: Sequence[int] | None = None
    steps: Sequence[int] | None = None

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (value,) = inputs
        axes = range(len(self.starts)) if self.axes is None else self.axes
        steps = [1] * len(self.starts) if self.steps is None else self.steps
        for start, end, axis, step in zip(self.starts, self.ends, axes, steps, strict=True):
            axis = normal_axis(axis, value.rank)
            if step == 0:
                raise ModelError("a slice's step is 0")
            extent, back = value.shape[axis], int(step < 0)
            step = max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))
            start = _clamped(start, extent, 0, extent - back)
            end = _clamped(end, extent, -back, extent - back)
            count = ceil_div(start - end if back else end - start, abs(step))
            if extent == 0 or count <= 0:
                start, count = 0, 0
            if same(count, 1) or (abs(step) > 1 and count <= 1):
                step = 1  # It is never taken, and may be too long for a stride.
            value = Take(axis, start, count, step)(value)
        return [value]


def _clamped(position: Extent, extent: Extent, low: Extent, high: Extent) -> Extent:
    if position < 0:
        position += extent
    return low if position < low else high if position > high else position


@frozen
class Crop(Op):
    """Cuts the first input to the second's extents from `axis` on.

    No offsets means zero, one applies to every cropped axis, and several go one to each.
    """

    axis: int = 2
    offsets: tuple[int, ...] = field(default=(), converter=as_tuple)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        value, like = inputs
        if like.rank != value.rank:
            raise ModelError(f"Crop cannot cut {value.shape} to {like.shape}, of another rank")
        axes = range(normal_axis(self.axis, value.rank), value.rank)
        offsets = self.offsets if len(self.offsets) > 1 else (self.offsets or (0,)) * len(axes)
        if len(offsets) != len(axes):
            raise ModelError(f"Crop has {len(offsets)} offsets for {len(axes)} axes")
        for axis, offset in zip(axes, offsets, strict=True):
            if offset < 0 or offset + like.shape[axis] > value.shape[axis]:
                raise ModelError(
                    f"Crop's offset {offset} and extent {like.shape[axis]} do not fit "
                    f"axis {axis} of {value.shape}"
                )
            value = Take(axis, offset, like.shape[axis])(value)
        return [value]


@frozen
class Concat(Primitive):
    """Its inputs' producers write in place where they can."""

    axis: int
    moves_extents = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        op = Concat(normal_axis(self.axis, inputs[0].rank))
        return inputs if len(inputs) == 1 else Primitive.expand(op, *inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        first, axis = inputs[0], self.axis
        for other in inputs[1:]:
            if other.dtype != first.dtype:
                raise ModelError(f"{first.dtype} and {other.dtype} cannot be concatenated")
            if other.rank != first.rank or any(
                other.shape[n] != first.shape[n] for n in range(first.rank) if n != axis
            ):
                raise ShapeError(f"{first.shape} and {other.shape} do not join on axis {axis}")
        total = sum(kind.shape[axis] for kind in inputs)
        return [TensorType(first.dtype, (*first.shape[:axis], total, *first.shape[axis + 1 :]))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [np.concatenate(inputs, self.axis)]

    def pieces(self, call: Call, result: View) -> Sequence[View]:
        views = []
        start: Extent = 0
        for index, value in enumerate(call.inputs):
            count = value.shape[self.axis]
            views.append(result.sliced(self.axis, start, count).piece(call.identity, index))
            start += count
        return views

    def lower(self, site: Site) -> None:
        for source, piece in zip(site.inputs, self.pieces(site.call, site.outputs[0]), strict=True):
            site.copy(source, piece)

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        plain = row_major(call.outputs[0].rank)
        return next((order for order in inputs if order != plain), plain)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [all_axes_but(self.axis, value.rank) for value in call.inputs]


def stacked(values: Sequence[Value], axis: int) -> Value:
    """Joined along a new axis."""
    axis = normal_axis(axis, values[0].rank + 1)
    return Concat(axis)(*(Reshape((*v.shape[:axis], 1, *v.shape[axis:]))(v) for v in values))


def picked(source: Value, axis: int, position: Extent) -> Value:
    """One position along an axis, without that axis."""
    rest = (*source.shape[:axis], *source.shape[axis + 1 :])
    return Reshape(rest)(Take(axis, position, 1)(source))
