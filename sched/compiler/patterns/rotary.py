"""Rotary embeddings, spelled out."""

from collections.abc import Mapping

from clsched.compiler.matching import either_way, operands
from clsched.extent import same, same_shape
from clsched.graph import Call, Value
from clsched.ops.attention import rotated
from clsched.ops.views import Concat, Reshape, Take


def rotary_embedding(call: Call, _: Mapping[Value, int]) -> Value | None:
    """x * cos + concat(-x[half:], x[:half]) * sin, which needs no Concat."""
    value = call.outputs[0]
    for direct, turned in either_way(value, "add"):
        for x, cos in either_way(direct, "mul"):
            for swapped, sin in either_way(turned, "mul"):
                if not _is_turned(swapped, x) or not same_shape(x.shape, value.shape):
                    continue
                if all(same_shape(each.shape[-1:], x.shape[-1:]) for each in (cos, sin)):
                    return Reshape(value.shape)(rotated(_halves(x), _halves(cos), _halves(sin), -2))
    return None


def _is_turned(value: Value, x: Value) -> bool:
    if value.call is None or value.call.op != Concat(x.rank - 1) or len(value.call.inputs) != 2:
        return False
    negated, half = operands(value.call.inputs[0], "neg"), x.shape[-1] // 2
    return same(2 * half, x.shape[-1]) and all(
        part.call and part.call.inputs == (x,) and part.call.op == Take(x.rank - 1, start, half)
        for part, start in ((negated[0] if negated else x, half), (value.call.inputs[1], 0))
    )


def _halves(value: Value) -> Value:
    return Reshape((*value.shape[:-1], 2, value.shape[-1] // 2))(value)
