"""Finds indices that count evenly, so that a gather by them can be a view."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from attrs import frozen

from clsched.extent import Extent, Sym, product, same, same_shape
from clsched.graph import SMALL, Value
from clsched.ops.counting import Count
from clsched.ops.elementwise import Cast
from clsched.ops.views import Concat, Expand, Reshape, Take
from clsched.tensor import INT64, Shape


@frozen(eq=False)
class Progression:
    """start, start + step... in row-major order through `shape`."""

    start: Extent
    step: int
    shape: Shape

    def take(self, source: Value, axis: int) -> Value | None:
        """Those positions of an axis, unless some are out of range or only some of them wrap."""
        start, count, length = self.start, product(self.shape), source.shape[axis]
        last = start + (count - 1) * self.step
        if start < 0 and last < 0:
            start, last = start + length, last + length
        if not (0 <= start < length and 0 <= last < length):
            return None
        return Take(axis, start, count, self.step)(source)


def progression(indices: Value) -> Progression | None:
    """The progression that gives the indices when it is broadcast to their shape, if any."""
    if indices.runtime or indices.size == 0:
        return None
    if indices.data is not None:
        return _of_contents(indices)
    if found := _of_call(indices):
        return found
    return _of_contents(indices) if indices.key else None


def _of_contents(indices: Value) -> Progression | None:
    if indices.data is not None and indices.data.dtype == object and indices.size <= SMALL:
        extents = indices.extents()
        start, shape, steps = extents[0], indices.shape, {b - a for a, b in pairwise(extents)}
    else:
        numbers = indices.array()
        for axis in range(numbers.ndim):
            if (numbers == (first := numbers.take([0], axis))).all():
                numbers = first
        start, shape = int(numbers.flat[0]), numbers.shape
        steps = set(np.unique(np.diff(numbers.reshape(-1).astype(INT64)))[:2].tolist())
    step = steps.pop() if steps else 1
    if steps or isinstance(step, Sym):
        return None
    return Progression(start, step, shape) if step else Progression(start, 1, (1,) * len(shape))


def _of_call(indices: Value) -> Progression | None:
    if indices.call is None:
        return None
    op, inputs = indices.call.op, indices.call.inputs
    if isinstance(op, Count):
        return Progression(op.start, op.step, indices.shape) if op.step else None
    if isinstance(op, Take) and (part := concat_part(inputs[0], op)):
        return progression(part)
    widens = isinstance(op, Cast) and op.dtype == INT64 and inputs[0].dtype.kind == "i"
    inner = progression(inputs[0]) if widens or isinstance(op, Reshape | Expand | Take) else None
    if inner is None or widens:
        return inner
    if isinstance(op, Expand):
        return Progression(
            inner.start, inner.step, (1,) * (indices.rank - len(inner.shape)) + inner.shape
        )
    if isinstance(op, Take):
        if same(inner.shape[op.axis], 1):
            return inner
        if not same(product(inner.shape), inner.shape[op.axis]):
            return None
        shape = (*inner.shape[: op.axis], op.count, *inner.shape[op.axis + 1 :])
        return Progression(inner.start + op.start * inner.step, inner.step * op.step, shape)
    if same_shape(inner.shape, inputs[0].shape):
        return Progression(inner.start, inner.step, indices.shape)
    # A broadcast only survives a reshape that adds or drops axes of 1.
    old = [n for n, extent in enumerate(inputs[0].shape) if not same(extent, 1)]
    new = [n for n, extent in enumerate(indices.shape) if not same(extent, 1)]
    if not same_shape([inputs[0].shape[n] for n in old], [indices.shape[n] for n in new]):
        return None
    kept = {n: inner.shape[o] for n, o in zip(new, old, strict=True)}
    return Progression(inner.start, inner.step, tuple(kept.get(n, 1) for n in range(indices.rank)))


def concat_part(value: Value, take: Take) -> Value | None:
    """The input of the Concat behind `value` that `take` cuts out again, if there is one."""
    if value.call and isinstance(op := value.call.op, Concat) and op.axis == take.axis:
        start: Extent = 0
        for part in value.call.inputs:
            if same_shape((start, part.shape[op.axis], 1), (take.start, take.count, take.step)):
                return part
            start += part.shape[op.axis]
    return None
