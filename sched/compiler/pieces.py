"""Lets a GPU start on the first rows of a large input while the others are still on their way.

The input becomes several pieces. The leading ops that treat its rows apart run once for each, as
far as their tensors are large enough to keep the device busy, and write into a Concat.
"""

from collections.abc import Collection, Mapping, Sequence

from attrs import evolve

from clsched.compiler.fuse import Group, fuse
from clsched.compiler.hazards import dependencies
from clsched.errors import Error
from clsched.extent import same, same_shape, typical
from clsched.graph import Call, Value, ViewOp, label_calls
from clsched.kernel import DeviceInfo
from clsched.ops.views import Concat
from clsched.plan import Step, Upload
from clsched.tensor import Storage, TensorType

_PIECES = 2
"""Each costs launches, which a busy device gains nothing for."""
_LEAST_BYTES = 8 << 20
_LEAST_ROWS = 8
_BUSY_ELEMENTS = 16_000
"""Of a piece's result, for each compute unit."""
_ELEMENTS_A_BYTE = 8
"""A device computes about so many elements of results while a byte is staged and uploaded."""


def in_pieces(
    inputs: Mapping[str, Value], outputs: dict[str, Value], device: DeviceInfo
) -> tuple[dict[str, list[Value]], dict[str, Value]]:
    """Of these inputs, which come from the host, those to take in pieces; and the new outputs."""
    sizes = {name: typical(x.size) * x.dtype.itemsize for name, x in inputs.items()}
    name = max(sizes, key=sizes.__getitem__, default="")
    if device.is_cpu or sizes.get(name, 0) < _LEAST_BYTES:
        return {}, outputs
    whole = inputs[name]
    if whole.dtype.kind != "f" or typical(rows := whole.shape[0]) < _LEAST_ROWS:
        return {}, outputs
    counts = [rows // _PIECES] * (_PIECES - 1)
    counts.insert(0, rows - sum(counts))
    types = (TensorType(whole.dtype, (count, *whole.shape[1:])) for count in counts)
    pieces = {whole: [Value(kind, runtime=True) for kind in types]}

    groups = fuse(outputs)
    leading = _leading(groups, pieces, sizes[name] * _ELEMENTS_A_BYTE, device)
    others = [call for group in groups if group not in leading for call in group.calls]
    needed = {*outputs.values(), *(value for call in others for value in call.inputs)}
    if not leading or whole in needed:
        return {}, outputs

    joined = {}
    for value in (value for group in leading for value in group.outputs if value in needed):
        joined[value] = Concat(0)(*pieces[value])
        label_calls((joined[value],), value.call.label if value.call else name)
    for call in others:
        call.inputs = tuple(joined.get(value, value) for value in call.inputs)
    return {name: pieces[whole]}, {key: joined.get(y, y) for key, y in outputs.items()}


def _leading(
    groups: Sequence[Group], pieces: dict[Value, list[Value]], budget: int, device: DeviceInfo
) -> Collection[Group]:
    """The groups to run for each piece. Adds their results to `pieces`."""
    able: list[Group] = []
    count = 0
    for group in groups:
        if budget <= 0:
            break
        # A group that fails midway leaves only results that no other group reads.
        if all(_repeat(call, pieces) for call in group.calls):
            able.append(group)
            if not (group.deferred or isinstance(group.calls[0].op, ViewOp | Concat)):
                budget -= (elements := typical(group.outputs[0].size))
                if group.anchor and elements >= _PIECES * _BUSY_ELEMENTS * device.compute_units:
                    count = len(able)
    return dict.fromkeys(able[:count])


def _repeat(call: Call, pieces: dict[Value, list[Value]]) -> bool:
    """Make the call for each piece, if that gives the pieces of its results."""
    parted = [pieces[value] for value in call.inputs if value in pieces]
    if not (parted and call.op.foldable and _keeps_rows_apart(call, pieces)):
        return False
    results = []
    for number, source in enumerate(parted[0]):
        try:
            made = call.op.expand(*(pieces[x][number] if x in pieces else x for x in call.inputs))
        except Error:
            return False
        # An op whose parameters name the number of rows fails here.
        wanted = [(source.shape[0], *value.shape[1:]) for value in call.outputs]
        if len(made) != len(wanted) or not all(
            map(same_shape, (y.shape for y in made), wanted, strict=True)
        ):
            return False
        label_calls(tuple(made), call.label)
        results.append(made)
    pieces.update(zip(call.outputs, map(list, zip(*results, strict=True)), strict=True))
    return True


def _keeps_rows_apart(call: Call, parted: Collection[Value]) -> bool:
    for value, axes in zip(call.inputs, call.op.axis_maps(call), strict=True):
        if value in parted and axes[0] != 0:
            return False
        if value not in parted and 0 in axes and not same(value.shape[axes.index(0)], 1):
            return False
    return True


def piece_by_piece(
    steps: Sequence[Step], pieces: Sequence[Storage], queue: int, device: DeviceInfo
) -> list[Step]:
    """Put each piece's upload on that queue, after all the steps that need only earlier ones."""
    turns: list[tuple[int, bool]] = []
    placed = []
    for step, needs in zip(steps, dependencies(steps, device), strict=True):
        if isinstance(step.action, Upload) and step.action.storage in pieces:
            turns.append((pieces.index(step.action.storage), False))
            step = evolve(step, queue=queue)
        else:
            turns.append((max((turns[need][0] for need in needs), default=0), True))
        placed.append(step)
    return [placed[index] for index in sorted(range(len(steps)), key=turns.__getitem__)]
