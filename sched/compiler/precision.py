"""Decides which float32 tensors are stored as halves."""

from collections.abc import Sequence

import numpy as np

from clsched.compiler.fuse import Group
from clsched.compiler.rewrite import is_weight
from clsched.extent import same
from clsched.graph import Call, Value
from clsched.ops.elementwise import Cast, Elementwise
from clsched.tensor import FLOAT32

_LARGE = 1e4
"""Constants from here on are masks or the like: halves would overflow, or swallow the addend."""
_BOUNDED = ("sin", "cos", "tanh", "sigmoid", "hard_sigmoid", "erf", "relu6", "softsign", "sign")
_ROUNDINGS = tuple(map(Elementwise, ("round", "floor", "ceil")))


def stored_as_half(groups: Sequence[Group]) -> set[Value]:
    """All but those that a large constant or an input reaches with no op bounding its range.

    Single numbers stay too: they scale whole tensors, and halves would save nothing.
    """
    wide: dict[Value, bool] = {}

    def is_wide(value: Value) -> bool:
        if value not in wide:
            wide[value] = value.dtype == FLOAT32 and (not is_weight(value) or _is_large(value))
        return wide[value]

    calls = [call for group in groups for call in group.calls]
    for call in calls:
        inherited = not _bounds_range(call) and any(map(is_wide, call.inputs))
        for value in call.outputs:
            wide[value] = value.dtype == FLOAT32 and (inherited or call.op.needs_range(call))
    stored = (value for group in groups for value in group.outputs if not same(value.size, 1))
    return {value for value in stored if value.dtype == FLOAT32 and not wide[value]} - _rounded(
        calls
    )


def _rounded(calls: Sequence[Call]) -> set[Value]:
    """What becomes a whole number, where a small error would turn into a whole step."""
    found: set[Value] = set()
    for call in reversed(calls):
        to_integer = isinstance(call.op, Cast) and call.op.dtype.kind in "iu"
        passes_on = not call.op.bounds_range and not found.isdisjoint(call.outputs)
        if to_integer or passes_on or call.op in _ROUNDINGS:
            found.update(value for value in call.inputs if value.dtype == FLOAT32)
    return found


def _bounds_range(call: Call) -> bool:
    op = call.op
    return op.bounds_range or (isinstance(op, Elementwise) and op.function in _BOUNDED)


def _is_large(weight: Value) -> bool:
    contents = weight.array()
    if contents.min(initial=0) > -_LARGE and contents.max(initial=0) < _LARGE:
        return False
    return bool(np.any(np.isfinite(contents) & (np.abs(contents) >= _LARGE)))
