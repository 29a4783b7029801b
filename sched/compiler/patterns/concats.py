"""Concats that grow, as in DenseNet: each has the inputs of an earlier one, and some more."""

from collections.abc import Mapping

from clsched.compiler.rewrite import rewrite
from clsched.graph import Call, Value
from clsched.ops.views import Concat


def nest_concats(outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Make the earlier one a piece of the later. Then all lie in the last, and none is copied."""
    latest: dict[tuple[Concat, Value], tuple[tuple[Value, ...], Value]] = {}

    def nested(call: Call, _: Mapping[Value, int]) -> Value | None:
        if not isinstance(call.op, Concat) or not call.outputs[0].runtime:
            return None
        key, result = (call.op, call.inputs[0]), None
        if key in latest:
            pieces, earlier = latest[key]
            if call.inputs[: len(pieces)] == pieces:
                result = call.op(earlier, *call.inputs[len(pieces) :])
        latest[key] = call.inputs, result or call.outputs[0]
        return result

    return rewrite(outputs, nested)
