"""Folds what is known before a request: shape arithmetic, identities, repeated work and BatchNorm.

Constants need no pass: `Primitive.expand` marks them, and they are computed when the device
first asks for them.
"""

from collections.abc import Mapping

from clsched.compiler.matching import either_way, operands, scalar, unexpanded
from clsched.compiler.rewrite import rewrite
from clsched.graph import Call, Value, constant
from clsched.ops.affine import affine
from clsched.ops.counting import from_extents
from clsched.ops.elementwise import Elementwise
from clsched.ops.views import Expand


def fold(outputs: Mapping[str, Value]) -> dict[str, Value]:
    for rule in (_shape_arithmetic, _identities):
        outputs = rewrite(outputs, rule)
    return rewrite(without_repeats(outputs), _channel_scaling)


def without_repeats(outputs: Mapping[str, Value]) -> dict[str, Value]:
    seen: dict[object, Value] = {}

    def repeated(call: Call, _: Mapping[Value, int]) -> Value | None:
        if not call.op.foldable or len(call.outputs) > 1:
            return None
        key = (call.op, *(value.key or value for value in call.inputs))
        first = seen.setdefault(key, call.outputs[0])
        return None if first is call.outputs[0] else first

    return rewrite(outputs, repeated)


def _identities(call: Call, _: Mapping[Value, int]) -> Value | None:
    """Drop what exporters leave behind: x * 1, x and true, and a test that positions are >= 0."""
    value = call.outputs[0]
    for x, other in (*either_way(value, "mul"), *either_way(value, "and")):
        if scalar(unexpanded(other)) == 1:
            return Expand(value.shape)(x)
    pair = operands(value, "less_equal")
    found = affine(pair[1]) if pair and scalar(pair[0]) == 0 else None
    if found and all(isinstance(n, int) and n >= 0 for n in (found.start, *found.steps)):
        return Expand(value.shape)(constant(True))
    return None


def _shape_arithmetic(call: Call, _: Mapping[Value, int]) -> Value | None:
    """Where a kernel reads a computed shape, hand it the answer."""
    value = call.outputs[0]
    if value.data is None or not call.inputs:
        return None
    return from_extents(value.data, value.dtype)


def _channel_scaling(call: Call, uses: Mapping[Value, int]) -> Value | None:
    """Move a constant factor or addend into the constants of the op before it."""
    if call.op not in (Elementwise("mul"), Elementwise("add")):
        return None
    for source, other in (call.inputs, call.inputs[::-1]):
        if source.call is not None and source.runtime and uses[source] == 1 and other.key:
            one, zero = constant(1, other.dtype), constant(0, other.dtype)
            scale, shift = (other, zero) if call.op == Elementwise("mul") else (one, other)
            return source.call.op.scale_channels(source.call, scale, shift)
    return None
