"""Softmax and LogSoftmax, spelled out."""

from collections.abc import Mapping

from clsched.compiler.matching import operands
from clsched.graph import Call, Value
from clsched.ops.reduce import Reduce
from clsched.ops.softmax import Softmax


def softmax(call: Call, _: Mapping[Value, int]) -> Value | None:
    """exp(d) / sum(exp(d)) or d - log(sum(exp(d))), where d is x - max(x)."""
    value = call.outputs[0]
    pair = operands(value, "div") or operands(value, "sub")
    logarithm = operands(pair[1], "log") if operands(value, "sub") else ()
    total = _reduced(logarithm[0] if logarithm else pair[1], "sum") if pair else None
    if total is None or bool(logarithm) == bool(operands(value, "div")):
        return None
    weights, axis = total
    exponent = operands(weights, "exp")
    shifted = operands(exponent[0], "sub") if exponent else ()
    if not shifted or pair[0] is not (exponent[0] if logarithm else weights):
        return None
    x, top = shifted
    return Softmax(axis, bool(logarithm))(x) if _reduced(top, "max") == (x, axis) else None


def _reduced(value: Value, kind: str) -> tuple[Value, int] | None:
    """The source and the one axis of a reduction."""
    op = value.call and value.call.op
    if value.call and isinstance(op, Reduce) and op.kind == kind and len(op.axes) == 1:
        return value.call.inputs[0], op.axes[0]
    return None
