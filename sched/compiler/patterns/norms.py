"""LayerNorm and RMSNorm, spelled out."""

from collections.abc import Iterator, Mapping

from clsched.compiler.matching import beside_scalar, either_way, operands, reduced, scalar, squared
from clsched.graph import Call, Value
from clsched.ops.norm import Normalize


def normalisation(call: Call, _: Mapping[Value, int]) -> Value | None:
    """x / sqrt(mean(x * x) + epsilon), where x may be y - mean(y)."""
    for x, divisor in _quotients(call.outputs[0]):
        root = operands(divisor, "sqrt")
        padded = beside_scalar(root[0], "add") if root else None
        variance = reduced(padded[0], "mean") if padded else None
        if not padded or not variance or squared(variance[0]) is not x:
            continue
        axes, epsilon, difference = variance[1], padded[1], operands(x, "sub")
        if difference and reduced(difference[1], "mean") == (difference[0], axes):
            return Normalize(axes, epsilon)(difference[0])
        return Normalize(axes, epsilon, centre=False)(x)
    return None


def _quotients(value: Value) -> Iterator[tuple[Value, ...]]:
    if pair := operands(value, "div"):
        yield pair
    for x, factor in either_way(value, "mul"):
        if (pair := operands(factor, "div")) and scalar(pair[0]) == 1 and x.rank == value.rank:
            yield x, pair[1]
