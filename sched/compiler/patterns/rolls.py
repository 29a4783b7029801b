"""Slices of one tensor that are joined in another order, as in torch.roll."""

from collections.abc import Mapping

import numpy as np

from clsched.extent import same_shape
from clsched.graph import Call, Value, constant
from clsched.ops.indexed import GatherAt
from clsched.ops.views import Concat, Reshape, Take
from clsched.tensor import INT32

_MAX_POSITIONS = 1024
"""A larger constant would be a new weight in each plan."""


def rolled(call: Call, uses: Mapping[Value, int]) -> Value | None:
    """One gather instead of a copy for each slice. It takes an epilogue, and further rolls."""
    result = call.outputs[0]
    if not isinstance(call.op, Concat) or call.op.axis == result.rank - 1 or not result.runtime:
        return None
    axis, length = call.op.axis, result.shape[call.op.axis]
    if not isinstance(length, int) or not 0 < length <= _MAX_POSITIONS:
        return None
    sources, positions = set(), []
    for part in call.inputs:
        take = part.call.op if part.call else None
        if not part.call or not isinstance(take, Take) or take.axis != axis:
            return None
        if not isinstance(take.start, int) or not isinstance(take.count, int):
            return None
        sources.add(part.call.inputs[0])
        positions += [take.start + n * take.step for n in range(take.count)]
    source = sources.pop()
    if sources or not same_shape(source.shape, result.shape):
        return None
    order = constant(np.array(positions, INT32))
    indices = {axis: Reshape((length, *(1,) * (result.rank - 1 - axis)))(order)}
    if (
        uses[source] <= len(call.inputs)
        and (earlier := _roll_indices(source))
        and axis not in earlier
    ):
        assert source.call
        source, indices = source.call.inputs[0], indices | earlier
    places = [None if n in indices else n for n in range(result.rank)]
    return GatherAt(places, result.shape)(source, *(indices[n] for n in sorted(indices)))


def _roll_indices(value: Value) -> dict[int, Value]:
    """By their axes, if the value gathers with indices that each vary along their own axis only."""
    if value.call is None or not isinstance(op := value.call.op, GatherAt):
        return {}
    indices = dict(zip(op.indexed_axes, value.call.inputs[1:], strict=True))
    own = all(
        same_shape(index.shape, (value.shape[axis], *(1,) * (value.rank - 1 - axis)))
        for axis, index in indices.items()
        if axis < value.rank
    )
    walks = op.places == tuple(None if n in indices else n for n in range(value.rank))
    return indices if own and walks else {}
