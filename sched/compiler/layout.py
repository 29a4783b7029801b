"""Chooses where each computed tensor lies, over the whole graph.

Memory orders flow forwards from the ops that care. Destinations flow backwards: a producer
writes straight into a graph output, its piece of a Concat, or the order that a Reshape needs.
"""

from collections.abc import Mapping, Sequence

from attrs import frozen

from clsched.compiler.fuse import Group
from clsched.compiler.options import Precision
from clsched.compiler.precision import stored_as_half
from clsched.graph import Call, Value, ViewOp
from clsched.tensor import FLOAT16, Order, View

_MAX_NESTING = 64
"""Concats within Concats are copied at this depth, or their hazards would take quadratic time."""


@frozen
class Layout:
    homes: Mapping[Value, View]
    """For each group's outputs. A view op only uses its home if it has to copy."""
    outputs: Mapping[str, View]


def choose_layout(
    groups: Sequence[Group], outputs: Mapping[str, Value], precision: Precision
) -> Layout:
    natural, blocked = _natural_views(groups, stored_as_half(groups) if precision == "fp16" else ())
    producers = {value: group.calls[0] for group in groups for value in group.outputs}
    homes: dict[Value, View] = {}

    def steer(value: Value, view: View | None) -> None:
        """Have whatever computes `value` write it at `view`, if it is still free to."""
        while view is not None and value in producers and value not in homes:
            call = producers[value]
            if not isinstance(call.op, ViewOp) or call in blocked:
                if call.op.placeable:
                    homes[value] = view
                return
            value = call.inputs[0]
            view = call.op.source_view(view, value.shape)

    targets = {name: View.fresh(value.dtype, value.shape) for name, value in outputs.items()}
    for name, value in outputs.items():
        steer(value, targets[name])
    for group in reversed(groups):
        call = group.calls[0]
        if call in blocked:
            # Through its home where possible, so that neither of the two copies.
            source, result = call.inputs[0], call.outputs[0]
            home = homes.setdefault(result, natural[result])
            steer(source, home.reshaped(source.shape) or View.fresh(home.dtype, source.shape))
        for value in group.outputs:
            homes.setdefault(value, natural[value])
        pieces = call.op.pieces(call, homes[group.outputs[0]])
        for value, piece in zip(call.inputs, pieces, strict=False):
            if len(piece.part) <= _MAX_NESTING:
                steer(value, piece)
    return Layout(homes, targets)


def _natural_views(
    groups: Sequence[Group], halves: set[Value] | tuple[()]
) -> tuple[dict[Value, View], set[Call]]:
    """Each output in the order that its op prefers, and the view ops that this would make copy."""
    fresh: dict[Value, View] = {}
    seen: dict[Value, View] = {}
    orders: dict[Value, Order] = {}
    blocked: set[Call] = set()
    for group in groups:
        for call in group.calls:
            inputs = [orders.get(value, tuple(range(value.rank))) for value in call.inputs]
            orders[call.outputs[0]] = call.op.order(call, inputs)
        call = group.calls[0]
        order = orders[call.outputs[0] if group.anchor else group.outputs[0]]
        for index, value in enumerate(group.outputs):
            dtype = FLOAT16 if value in halves and call.op.placeable else value.dtype
            seen[value] = fresh[value] = View.fresh(dtype, value.shape, None if index else order)
        orders[group.outputs[0]] = order
        if isinstance(call.op, ViewOp) and call.outputs[0].size != 0:
            source, value = call.inputs[0], call.outputs[0]
            before = seen.get(source) or View.fresh(source.dtype, source.shape)
            if view := call.op.view(before, value.shape):
                seen[value], orders[value] = view, view.order
            else:
                blocked.add(call)
    return fresh, blocked
