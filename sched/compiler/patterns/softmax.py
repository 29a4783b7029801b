"""Softmax and LogSoftmax, spelled out."""

from collections.abc import Mapping

from clsched.compiler.matching import operands, reduced
from clsched.graph import Call, Value
from clsched.ops.softmax import Softmax


def softmax(call: Call, _: Mapping[Value, int]) -> Value | None:
    """exp(d) / sum(exp(d)) or d - log(sum(exp(d))), where d is x - max(x)."""
    value = call.outputs[0]
    pair = operands(value, "div") or operands(value, "sub")
    logarithm = operands(pair[1], "log") if operands(value, "sub") else ()
    total = reduced(logarithm[0] if logarithm else pair[1], "sum") if pair else None
    if total is None or len(total[1]) != 1 or bool(logarithm) == bool(operands(value, "div")):
        return None
    weights, axes = total
    exponent = operands(weights, "exp")
    shifted = operands(exponent[0], "sub") if exponent else ()
    if not shifted or pair[0] is not (exponent[0] if logarithm else weights):
        return None
    x, top = shifted
    return Softmax(axes[0], bool(logarithm))(x) if reduced(top, "max") == (x, axes) else None
