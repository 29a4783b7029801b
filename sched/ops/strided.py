"""Views whose strides visit an element twice, or step along two axes at once."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from clsched.errors import ShapeError
from clsched.graph import AxisMap, Call, ViewOp
from clsched.tensor import Array, Shape, TensorType, View


@frozen
class Diagonal(ViewOp):
    """Where the positions on the axes `first` < `second` are equal. The second axis goes."""

    first: int
    second: int

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        shape = list(inputs[0].shape)
        if shape[self.first] != shape.pop(self.second):
            raise ShapeError(f"axes {self.first} and {self.second} of {inputs[0].shape} differ")
        return [TensorType(inputs[0].dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [np.moveaxis(inputs[0].diagonal(0, self.first, self.second), -1, self.first)]

    def view(self, source: View, shape: Shape) -> View:
        strides = list(source.strides)
        strides[self.first] += strides.pop(self.second)
        return evolve(source, shape=shape, strides=tuple(strides))

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        axes, both = range(call.inputs[0].rank), (self.first, self.second)
        return [tuple(None if axis in both else axis - (axis > self.second) for axis in axes)]


@frozen
class Frames(ViewOp):
    """One axis as two: the windows of `length` that start every `step`, and the cells of each."""

    axis: int
    length: int
    step: int = 1

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        shape, axis = inputs[0].shape, self.axis
        if self.step < 1 or not 0 < self.length <= shape[axis]:
            raise ShapeError(f"{shape} has no frames of {self.length} at steps of {self.step}")
        count = (shape[axis] - self.length) // self.step + 1
        return [
            TensorType(inputs[0].dtype, (*shape[:axis], count, self.length, *shape[axis + 1 :]))
        ]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        starts = np.arange(0, inputs[0].shape[self.axis] - self.length + 1, self.step)
        return [inputs[0].take(starts[:, None] + np.arange(self.length), self.axis)]

    def view(self, source: View, shape: Shape) -> View:
        strides = list(source.strides)
        strides.insert(self.axis, strides[self.axis] * self.step)
        return evolve(source, shape=shape, strides=tuple(strides))

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        axes = range(call.inputs[0].rank)
        return [tuple(None if axis == self.axis else axis + (axis > self.axis) for axis in axes)]
