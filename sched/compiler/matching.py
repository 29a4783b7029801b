"""Questions that rewriting rules ask about a value."""

from collections.abc import Iterator

from clsched.extent import same
from clsched.graph import Value
from clsched.ops.elementwise import Elementwise
from clsched.ops.reduce import Reduce
from clsched.ops.views import Expand


def operands(value: Value, function: str) -> tuple[Value, ...]:
    """The inputs, if the value is that elementwise function of them."""
    op = value.call and value.call.op
    found = value.call and isinstance(op, Elementwise) and op.function == function
    return value.call.inputs if value.call and found else ()


def either_way(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """Both orders of a commutative function's inputs."""
    if pair := operands(value, function):
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))


def scalar(value: Value) -> float | None:
    """The number in a constant of one element."""
    return float(value.array().item()) if value.key and same(value.size, 1) else None


def beside_scalar(value: Value, function: str) -> tuple[Value, float] | None:
    """(x, c) if the value is a commutative function of x and a number that leaves its rank."""
    for other, candidate in either_way(value, function):
        if other.rank == value.rank and (number := scalar(candidate)) is not None:
            return other, number
    return None


def scaled(value: Value) -> tuple[Value, float] | None:
    """(x, c) if the value is x times c, perhaps as a division."""
    pair = operands(value, "div")
    if pair and pair[0].rank == value.rank and (divisor := scalar(pair[1])):
        return pair[0], 1 / divisor
    return beside_scalar(value, "mul")


def squared(value: Value) -> Value | None:
    inputs = operands(value, "square") or operands(value, "mul")
    return inputs[0] if inputs and inputs[0] is inputs[-1] else None


def unexpanded(value: Value) -> Value:
    while value.call and isinstance(value.call.op, Expand):
        value = value.call.inputs[0]
    return value


def reduced(value: Value, kind: str) -> tuple[Value, tuple[int, ...]] | None:
    """The source and the axes, if the value is that reduction."""
    if value.call and isinstance(op := value.call.op, Reduce) and op.kind == kind:
        return value.call.inputs[0], op.axes
    return None
