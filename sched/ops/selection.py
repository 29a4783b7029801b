"""Ops whose output's length depends on the data.

The device computes each at its greatest possible length, with a count. The host only trims it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from clsched.errors import ShapeError
from clsched.extent import product
from clsched.graph import Primitive, Value, constant
from clsched.ops.counting import Count, from_extents
from clsched.ops.elementwise import Cast, apply
from clsched.ops.gather import Gather
from clsched.ops.staged import Held, Runner, Staged, as_array
from clsched.ops.views import Expand, Reshape, Take, stacked
from clsched.ops.workspace import team_size
from clsched.site import Site
from clsched.tensor import BOOL, INT64, Array, Shape, TensorType, normal_axis


@frozen
class Compact(Primitive):
    """The flat positions where a mask is true, followed by zeros, and how many those are."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (mask,) = inputs
        spread = mask.call and isinstance(mask.call.op, Expand) and mask.call.inputs[0]
        # Old exporters spell a range as the NonZero of ones.
        if mask.size == 0 or (spread and spread.key and spread.array().all()):
            return [Count(mask.size)(), from_extents(np.array(mask.size, object))]
        return Primitive.expand(self, Cast(BOOL)(mask))

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(INT64, (inputs[0].size,)), TensorType(INT64, ())]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        found = np.flatnonzero(inputs[0])
        return [np.pad(found, (0, inputs[0].size - found.size)), np.array(found.size)]

    def lower(self, site: Site) -> None:
        (mask,), code = site.inputs, site.code()
        threads = team_size(code, mask.size)
        launch = code.launch(
            "compact",
            tiles=1,
            threads=threads,
            local_bytes=4 * threads,
            length=mask.size,
            mask=code.read(mask, range(mask.rank)),
            positions=code.write(site.outputs[0]),
            count=code.write(site.outputs[1]),
        )
        site.emit(launch)


def coordinates(positions: Value, shape: Shape) -> list[Value]:
    """Flat row-major positions, along each axis."""
    found = []
    for axis, extent in enumerate(shape):
        along = positions
        if axis < len(shape) - 1:
            along = apply("div", along, product(shape[axis + 1 :]))
        found.append(apply("mod", along, extent) if axis else along)
    return found


class Trimmed(Staged):
    """`prepare` gives the padded outputs, and last the count to which they are cut."""

    __slots__ = ()
    prepares = True

    @abstractmethod
    def trimmed_axes(self, rank: int) -> Sequence[int | None]:
        """The axis to cut of each output, given the rank of the first."""

    def expand(self, *inputs: Any) -> Sequence[Value]:
        *padded, count = self.prepare(*inputs)
        (length,) = count.extents()
        pairs = zip(padded, self.trimmed_axes(padded[0].rank), strict=True)
        return [x if axis is None else Take(axis, 0, length)(x) for x, axis in pairs]

    def finish(self, run: Runner, *inputs: Held) -> Sequence[Held]:
        *padded, count = map(as_array, inputs)
        pairs = zip(padded, self.trimmed_axes(padded[0].ndim), strict=True)
        return [
            x if axis is None else x[(slice(None),) * axis + (slice(count),)] for x, axis in pairs
        ]


@frozen
class NonZero(Trimmed):
    """The coordinates of the elements that are not zero, as (rank, count)."""

    def prepare(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        positions, count = Compact().expand(source)
        if not source.rank:
            return [constant(np.empty((0, 1), INT64)), count]
        return [stacked(coordinates(positions, source.shape), 0), count]

    def trimmed_axes(self, rank: int) -> Sequence[int | None]:
        return [1]


@frozen
class Compress(Trimmed):
    """The positions along `axis`, or of the flattened input, where a condition holds."""

    axis: int | None = None

    def prepare(self, *inputs: Value) -> Sequence[Value]:
        source, condition = inputs
        if condition.rank != 1:
            raise ShapeError(f"the condition must have one axis, not {condition.shape}")
        if self.axis is None:
            source = Reshape((source.size,))(source)
        axis = normal_axis(self.axis or 0, source.rank)
        if condition.size > source.shape[axis]:  # As in ONNX Runtime, the excess is ignored.
            condition = Take(0, 0, source.shape[axis])(condition)
        positions, count = Compact().expand(condition)
        return [Gather(axis)(source, positions), count]

    def trimmed_axes(self, rank: int) -> Sequence[int | None]:
        return [normal_axis(self.axis or 0, rank)]
