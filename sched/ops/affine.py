"""Finds integer tensors that are linear in their positions, so that a gather by them is a view."""

import itertools

import numpy as np
from attrs import frozen

from clsched.extent import Extent, Sym, product, same, same_shape
from clsched.graph import Value
from clsched.ops.counting import Count
from clsched.ops.elementwise import Cast, Elementwise
from clsched.ops.views import Concat, Expand, Reshape, Take, Transpose
from clsched.tensor import INT64, Array, Kind, Shape, Storage, View, dense_strides, merged_axes

_MAX_DEPTH = 8
"""How far behind a tensor the search goes."""


@frozen(eq=False)
class Affine:
    """The element at p is `start` plus the sum of p[i] * steps[i]. An axis of 1 has a step of 0."""

    start: Extent
    steps: Shape

    def broadcast(self, rank: int) -> Affine:
        return Affine(self.start, (0,) * (rank - len(self.steps)) + self.steps)

    def __add__(self, other: Affine) -> Affine:
        rank = max(len(self.steps), len(other.steps))
        pairs = zip(self.broadcast(rank).steps, other.broadcast(rank).steps, strict=True)
        return Affine(self.start + other.start, tuple(a + b for a, b in pairs))

    def __mul__(self, factor: Extent) -> Affine:
        return Affine(self.start * factor, tuple(step * factor for step in self.steps))

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    def varying(self, shape: Shape) -> Shape:
        """The shape without its broadcast."""
        return tuple(1 if same(s, 0) else n for n, s in zip(shape, self.steps, strict=True))

    def view(self, shape: Shape) -> View:
        return View(Storage(INT64, 0, Kind.COUNTING), shape, self.steps, self.start)

    def take(self, shape: Shape, source: Value, axis: int) -> Value | None:
        """These positions along an axis, if they count evenly, are in range and wrap alike."""
        count, length = product(self.varying(shape)), source.shape[axis]
        runs = merged_axes(self.varying(shape), self.steps)
        # Exporters index a flattened mask by row * length + column, with a length of its own.
        if not all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(runs)):
            return None
        if isinstance(step := runs[-1][1] if runs else 1, Sym):
            return None
        start, last = self.start, self.start + (count - 1) * step
        if start < 0 and last < 0:
            start, last = start + length, last + length
        if not (0 <= start < length and 0 <= last < length):
            return None
        return Take(axis, start, count, step)(source)


def affine(value: Value, depth: int = _MAX_DEPTH) -> Affine | None:
    if value.runtime or value.dtype.kind not in "iu" or not depth or value.size == 0:
        return None
    found = _of_call(value, depth - 1) if value.data is None else None
    if found is None and (value.key or value.data is not None):
        found = _of_contents(value)
    if found is None:
        return None
    pairs = zip(value.shape, found.broadcast(value.rank).steps, strict=True)
    return Affine(found.start, tuple(0 if same(extent, 1) else step for extent, step in pairs))


def _of_contents(value: Value) -> Affine | None:
    if not value.key:
        first, *rest = value.extents()
        step = rest[0] - first if rest else 0
        even = same_shape(rest, [first + n * step for n in range(1, len(rest) + 1)])
        return Affine(first, tuple(n * step for n in dense_strides(value.shape))) if even else None
    numbers = value.array()
    if max(-int(numbers.min()), int(numbers.max())) >= 2**31:
        return None
    differences: list[Array] = [
        np.diff(numbers.astype(INT64), axis=axis) for axis in range(value.rank)
    ]
    steps = tuple(int(each.max()) if each.size else 0 for each in differences)
    even = all((each == step).all() for each, step in zip(differences, steps, strict=True))
    return Affine(int(numbers.flat[0]), steps) if even else None


def _of_call(value: Value, depth: int) -> Affine | None:
    if value.call is None:
        return None
    op, inputs = value.call.op, value.call.inputs
    if isinstance(op, Count):
        return Affine(op.start, (op.step,))
    if isinstance(op, Take) and (part := _concatenated(inputs[0], op)):
        return affine(part, depth)
    if (
        isinstance(op, Elementwise)
        and op.function in ("add", "sub", "mul")
        and value.dtype == INT64
    ):
        a, b = (affine(each, depth) for each in inputs)
        if a is None or b is None:
            return None
        if op.function != "mul":
            return a + b if op.function == "add" else a - b
        flat = next(
            (pair for pair in ((a, b), (b, a)) if all(same(s, 0) for s in pair[1].steps)), None
        )
        return flat[0] * flat[1].start if flat else None
    if isinstance(op, Cast):
        return affine(inputs[0], depth) if op.dtype == INT64 else None
    if isinstance(op, Reshape | Expand | Take | Transpose) and (inner := affine(inputs[0], depth)):
        view = op.view(inner.view(inputs[0].shape), value.shape)
        return Affine(view.offset, view.strides) if view else None
    return None


def _concatenated(value: Value, take: Take) -> Value | None:
    """The input of the Concat behind `value` that `take` cuts out again, if there is one."""
    if value.call and isinstance(op := value.call.op, Concat) and op.axis == take.axis:
        start: Extent = 0
        for part in value.call.inputs:
            if same_shape((start, part.shape[op.axis], 1), (take.start, take.count, take.step)):
                return part
            start += part.shape[op.axis]
    return None
