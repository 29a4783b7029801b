"""GELU and SiLU, spelled out."""

import math
from collections.abc import Mapping

from clsched.compiler.matching import beside_scalar, either_way, operands, scaled, squared
from clsched.graph import Call, Value
from clsched.ops.elementwise import apply
from clsched.tensor import FLOAT16, FLOAT32


def silu(call: Call, _: Mapping[Value, int]) -> Value | None:
    for x, gate in either_way(call.outputs[0], "mul"):
        if operands(gate, "sigmoid") == (x,):
            return apply("silu", x)
    return None


def gelu(call: Call, _: Mapping[Value, int]) -> Value | None:
    """The product of 0.5, x and 1 + erf(...) or 1 + tanh(...), in any order."""
    value = call.outputs[0]
    if value.dtype not in (FLOAT16, FLOAT32):
        return None
    whole = _times(value, 0.5)
    for x, gate in either_way(whole or value, "mul"):
        options = [(x, gate)] if whole else [(_times(x, 0.5), gate), (x, _times(gate, 0.5))]
        for source, raised in options:
            curve = beside_scalar(raised, "add") if raised else None
            if source and curve and curve[1] == 1 and (name := _curve(curve[0], source)):
                return apply(name, source)
    return None


def _curve(value: Value, x: Value) -> str | None:
    if inner := operands(value, "erf"):
        return "gelu" if _times(inner[0], math.sqrt(0.5)) is x else None
    inner = operands(value, "tanh")
    cubic = _times(inner[0], math.sqrt(2 / math.pi)) if inner else None
    for linear, term in either_way(cubic, "add") if cubic else ():
        cube = _times(term, 0.044715) if linear is x else None
        if cube and any(a is x and squared(b) is x for a, b in either_way(cube, "mul")):
            return "gelu_tanh"
    return None


def _times(value: Value, factor: float) -> Value | None:
    """x, if the value is x times the factor as its dtype rounds it."""
    found = scaled(value)
    tolerance = 1e-3 if value.dtype == FLOAT16 else 1e-6
    return found[0] if found and math.isclose(found[1], factor, rel_tol=tolerance) else None
